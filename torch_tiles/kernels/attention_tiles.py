"""The kernels of `attention`. Scores are made a tile at a time and never stored.

The forward pass keeps a running maximum and sum for each query, and saves their logarithm. From that the backward
pass makes each tile of weights again, once for the queries' gradient and once for the keys' and values', so it needs
no atomics. Exponentials are in base 2, and `scale2` is the scale times log2(e). Only the tiles on the diagonal or at
the end of the keys are masked, in a loop of their own; `EDGES` says whether there are any.

Each tensor comes with its strides for the batch, the head and the position; its last dimension is contiguous.
"""

from __future__ import annotations

from typing import Any

import torch_tiles.language as tl
from torch_tiles.runtime import jit


@jit
def _head(ptr: Any, strides: Any, head: Any) -> Any:
    return ptr + tl.program_id(2).to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@jit
def _tile(ptr: Any, stride: Any, start: Any, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    return ptr + (start + tl.arange(0, ROWS)).to(tl.int64)[:, None] * stride + tl.arange(0, WIDTH)[None, :]


@jit
def _inside(start: Any, stop: Any, ROWS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr) -> Any:
    return (tl.arange(0, ROWS)[:, None] < stop - start) & (tl.arange(0, WIDTH)[None, :] < DIM)


@jit
def key_ranges(first: Any, keys: Any, CAUSAL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> Any:
    """For a tile of queries: where the tiles of keys that they all see end, and where those that any sees do."""
    seen_by_all, seen = keys, keys
    if CAUSAL:
        seen_by_all, seen = tl.minimum(first + 1, keys), tl.minimum(first + QUERIES, keys)
    return seen_by_all // KEYS * KEYS, seen


@jit
def hide(scores: Any, rows: Any, columns: Any, keys: Any, CAUSAL: tl.constexpr) -> Any:
    last = keys - 1
    if CAUSAL:
        last = tl.minimum(rows, last)[:, None]
    return tl.where(columns[None, :] <= last, scores, float("-inf"))


@jit
def attention_forward(
    q_ptr: Any, k_ptr: Any, v_ptr: Any, out_ptr: Any, log_ptr: Any,
    q_batch: Any, q_head: Any, q_row: Any, k_batch: Any, k_head: Any, k_row: Any,
    v_batch: Any, v_head: Any, v_row: Any, queries: Any, keys: Any, scale2: Any,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    # Under a causal mask the last queries have the most work, so they start first.
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES, tl.program_id(1)
    rows, inside = first + tl.arange(0, QUERIES), _inside(first, queries, QUERIES, WIDTH, DIM)
    q = tl.load(_tile(_head(q_ptr, (q_batch, q_head), head), q_row, first, QUERIES, WIDTH), inside, 0.0)
    k_ptrs = _tile(_head(k_ptr, (k_batch, k_head), head // GROUP), k_row, 0, KEYS, WIDTH)
    v_ptrs = _tile(_head(v_ptr, (v_batch, v_head), head // GROUP), v_row, 0, KEYS, WIDTH)
    peak, mass = tl.full([QUERIES], float("-inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, WIDTH], tl.float32)
    ends = key_ranges(first, keys, CAUSAL, QUERIES, KEYS)
    for masked in tl.static_range(1 + EDGES):
        for start in range(ends[0] if masked else 0, ends[masked], KEYS):
            present = _inside(start, keys, KEYS, WIDTH, DIM) if masked else tl.arange(0, WIDTH)[None, :] < DIM
            scores = tl.dot(
                q, tl.trans(tl.load(k_ptrs + tl.cast(start, tl.int64) * k_row, present, 0.0)), input_precision=PRECISION
            )
            if masked:
                scores = hide(scores, rows, start + tl.arange(0, KEYS), keys, CAUSAL)
            higher = tl.maximum(peak, tl.max(scores, 1) * scale2)
            weights, decay = tl.exp2(scores * scale2 - higher[:, None]), tl.exp2(peak - higher)
            peak, mass = higher, mass * decay + tl.sum(weights, 1)
            v = tl.load(v_ptrs + tl.cast(start, tl.int64) * v_row, present, 0.0)
            total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision=PRECISION)
    before = (tl.program_id(2) * tl.num_programs(1) + head).to(tl.int64) * queries
    tl.store(log_ptr + before + rows, peak + tl.log2(mass), rows < queries)
    out = total * (1.0 / mass)[:, None]
    tl.store(_tile(out_ptr + before * DIM, DIM, first, QUERIES, WIDTH), out.to(q.dtype), inside)


@jit
def attention_backward_queries(
    q_ptr: Any, k_ptr: Any, v_ptr: Any, out_ptr: Any, log_ptr: Any, dout_ptr: Any, offset_ptr: Any, dq_ptr: Any,
    q_batch: Any, q_head: Any, q_row: Any, k_batch: Any, k_head: Any, k_row: Any,
    v_batch: Any, v_head: Any, v_row: Any, queries: Any, keys: Any, scale2: Any,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores each query's `sum(out * dout)`, which softmax's gradient subtracts, for the other kernel."""
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES, tl.program_id(1)
    rows, inside = first + tl.arange(0, QUERIES), _inside(first, queries, QUERIES, WIDTH, DIM)
    before = (tl.program_id(2) * tl.num_programs(1) + head).to(tl.int64) * queries
    q = tl.load(_tile(_head(q_ptr, (q_batch, q_head), head), q_row, first, QUERIES, WIDTH), inside, 0.0)
    dout = tl.load(_tile(dout_ptr + before * DIM, DIM, first, QUERIES, WIDTH), inside, 0.0)
    out = tl.load(_tile(out_ptr + before * DIM, DIM, first, QUERIES, WIDTH), inside, 0.0)
    log = tl.load(log_ptr + before + rows, rows < queries, 0.0)
    offset = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    tl.store(offset_ptr + before + rows, offset, rows < queries)
    k_ptrs = _tile(_head(k_ptr, (k_batch, k_head), head // GROUP), k_row, 0, KEYS, WIDTH)
    v_ptrs = _tile(_head(v_ptr, (v_batch, v_head), head // GROUP), v_row, 0, KEYS, WIDTH)
    dq = tl.zeros([QUERIES, WIDTH], tl.float32)
    ends = key_ranges(first, keys, CAUSAL, QUERIES, KEYS)
    for masked in tl.static_range(1 + EDGES):
        for start in range(ends[0] if masked else 0, ends[masked], KEYS):
            present = _inside(start, keys, KEYS, WIDTH, DIM) if masked else tl.arange(0, WIDTH)[None, :] < DIM
            k, v = (
                tl.load(k_ptrs + tl.cast(start, tl.int64) * k_row, present, 0.0),
                tl.load(v_ptrs + tl.cast(start, tl.int64) * v_row, present, 0.0),
            )
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            dweights = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
            if masked:
                scores = hide(scores, rows, start + tl.arange(0, KEYS), keys, CAUSAL)
            dscores = tl.exp2(scores * scale2 - log[:, None]) * (dweights - offset[:, None])
            dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision=PRECISION)
    dq *= scale2 * 0.6931471805599453
    tl.store(_tile(dq_ptr + before * DIM, DIM, first, QUERIES, WIDTH), dq.to(q.dtype), inside)


@jit
def attention_backward_keys(
    q_ptr: Any, k_ptr: Any, v_ptr: Any, log_ptr: Any, dout_ptr: Any, offset_ptr: Any, dk_ptr: Any, dv_ptr: Any,
    q_batch: Any, q_head: Any, q_row: Any, k_batch: Any, k_head: Any, k_row: Any,
    v_batch: Any, v_head: Any, v_row: Any, queries: Any, keys: Any, scale2: Any,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposed scores, so that they feed the next dots from registers. Absent queries add zeros."""
    first, shared_head = tl.program_id(0) * KEYS, tl.program_id(1)
    inside = _inside(first, keys, KEYS, WIDTH, DIM)
    k = tl.load(_tile(_head(k_ptr, (k_batch, k_head), shared_head), k_row, first, KEYS, WIDTH), inside, 0.0)
    v = tl.load(_tile(_head(v_ptr, (v_batch, v_head), shared_head), v_row, first, KEYS, WIDTH), inside, 0.0)
    dk, dv = tl.zeros([KEYS, WIDTH], tl.float32), tl.zeros([KEYS, WIDTH], tl.float32)
    bounds = (first // QUERIES * QUERIES, tl.cdiv(first + KEYS, QUERIES) * QUERIES, queries) if CAUSAL else (0, queries)
    for member in range(GROUP):
        head = shared_head * GROUP + member
        before = (tl.program_id(2) * tl.num_programs(1) * GROUP + head).to(tl.int64) * queries
        q_ptrs = _tile(_head(q_ptr, (q_batch, q_head), head), q_row, 0, QUERIES, WIDTH)
        dout_ptrs = _tile(dout_ptr + before * DIM, DIM, 0, QUERIES, WIDTH)
        for part in tl.static_range(1 + CAUSAL):
            for start in range(bounds[part], tl.minimum(bounds[part + 1], queries), QUERIES):
                columns, present = start + tl.arange(0, QUERIES), _inside(start, queries, QUERIES, WIDTH, DIM)
                q = tl.load(q_ptrs + tl.cast(start, tl.int64) * q_row, present, 0.0)
                dout = tl.load(dout_ptrs + tl.cast(start, tl.int64) * DIM, present, 0.0)
                scores = tl.dot(k, tl.trans(q), input_precision=PRECISION)
                dweights = tl.dot(v, tl.trans(dout), input_precision=PRECISION)
                log = tl.load(log_ptr + before + columns, columns < queries, 0.0)
                weights = tl.exp2(scores * scale2 - log[None, :])
                if CAUSAL and part == 0:
                    weights = tl.where((first + tl.arange(0, KEYS))[:, None] <= columns[None, :], weights, 0.0)
                offset = tl.load(offset_ptr + before + columns, columns < queries, 0.0)
                dscores = weights * (dweights - offset[None, :])
                dv = tl.dot(weights.to(q.dtype), dout, dv, input_precision=PRECISION)
                dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision=PRECISION)
    earlier = (tl.program_id(2) * tl.num_programs(1) + shared_head).to(tl.int64) * keys * DIM
    dk *= scale2 * 0.6931471805599453
    tl.store(_tile(dk_ptr + earlier, DIM, first, KEYS, WIDTH), dk.to(k.dtype), inside)
    tl.store(_tile(dv_ptr + earlier, DIM, first, KEYS, WIDTH), dv.to(v.dtype), inside)
