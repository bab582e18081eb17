"""The forward pass of `attention` on Hopper. Descriptors load its tiles, and pad the last ones and narrow heads.

The mathematics is that of `attention_tiles.py`, but the loop is skewed. It starts the next scores and the last weights'
product together, and takes the softmax of the first while the second runs.
"""

from __future__ import annotations

from typing import Any

import torch_tiles.language as tl
from torch_tiles.kernels.attention_tiles import hide, key_ranges
from torch_tiles.runtime import jit


@jit
def _describe(ptr: Any, shape: Any, strides: Any, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    return tl.make_tensor_descriptor(ptr, shape, [*strides, 1], [1, 1, ROWS, WIDTH])


@jit
def _load(tensor: Any, batch: Any, head: Any, start: Any) -> Any:
    return tensor.load([batch, head, start, 0]).reshape(tensor.block_shape[2:])


@jit
def _softmax_step(scores: Any, peak: Any, mass: Any, scale2: Any) -> Any:
    higher = tl.maximum(peak, tl.max(scores, 1) * scale2)
    weights, decay = tl.exp2(scores * scale2 - higher[:, None]), tl.exp2(peak - higher)
    return weights, decay, higher, mass * decay + tl.sum(weights, 1)


@jit
def attention_persistent(
    q_ptr: Any, k_ptr: Any, v_ptr: Any, out_ptr: Any, log_ptr: Any,
    q_strides: Any, k_strides: Any, v_strides: Any, out_strides: Any,
    batches: Any, heads: Any, queries: Any, keys: Any, scale2: Any,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """Programs take tiles in turn: under a causal mask a long one with a short one, so that all end together."""
    ours, theirs = (batches, heads, queries, DIM), (batches, heads // GROUP, keys, DIM)
    q_tiles, out_tiles = (
        _describe(q_ptr, ours, q_strides, QUERIES, WIDTH),
        _describe(out_ptr, ours, out_strides, QUERIES, WIDTH),
    )
    k_tiles, v_tiles = (
        _describe(k_ptr, theirs, k_strides, KEYS, WIDTH),
        _describe(v_ptr, theirs, v_strides, KEYS, WIDTH),
    )
    tiles = tl.cdiv(queries, QUERIES)
    per_head = tl.cdiv(tiles, 1 + CAUSAL)
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    for work in range(tl.program_id(0), batches * heads * per_head, tl.num_programs(0)):
        batch, head, place = work // per_head // heads, work // per_head % heads, work % per_head
        for side in range(1 + (2 * place + 1 < tiles) if CAUSAL else 1):
            first = tl.where(side == 0, tiles - 1 - place, place) * QUERIES
            rows, q = first + tl.arange(0, QUERIES), _load(q_tiles, batch, head, first)
            scores = tl.dot(q, _load(k_tiles, batch, head // GROUP, 0).T)
            if EDGES:
                scores = hide(scores, rows, tl.arange(0, KEYS), keys, CAUSAL)
            weights, _, peak, mass = _softmax_step(scores, tl.full([QUERIES], float("-inf"), tl.float32), 0.0, scale2)
            weights, total = weights.to(q.dtype), tl.zeros([QUERIES, WIDTH], tl.float32)
            ends = key_ranges(first, keys, CAUSAL, QUERIES, KEYS)
            for masked in tl.static_range(1 + EDGES):
                for start in range(tl.maximum(ends[0], KEYS) if masked else KEYS, ends[masked], KEYS):
                    scores = tl.dot(q, _load(k_tiles, batch, head // GROUP, start).T)
                    total = tl.dot(weights, _load(v_tiles, batch, head // GROUP, start - KEYS), total)
                    if masked:
                        scores = hide(scores, rows, start + tl.arange(0, KEYS), keys, CAUSAL)
                    fresh, decay, peak, mass = _softmax_step(scores, peak, mass, scale2)
                    weights, total = fresh.to(q.dtype), total * decay[:, None]
            total = tl.dot(weights, _load(v_tiles, batch, head // GROUP, (ends[1] - 1) // KEYS * KEYS), total)
            tl.store(log_ptr + (work // per_head).to(tl.int64) * queries + rows, peak + tl.log2(mass), rows < queries)
            out_tiles.store([batch, head, first, 0], (total * (1.0 / mass)[:, None])[None, None, :, :])
