"""The forward pass: an online softmax, which keeps a running peak, mass and weighted total for each query."""

from __future__ import annotations

from typing import Any

import torch_tiles.language as tl
from torch_tiles.kernels.flex.parts import (
    Run,
    add_product,
    head_start,
    hide,
    load_rows,
    own_tile,
    pointers,
    row_numbers,
    row_products,
    runs_of,
    start_of,
    store_rows,
    visible_in,
    within,
)
from torch_tiles.language.extra import cuda
from torch_tiles.runtime import jit

STATE_PADDING = 4  # after a part's total: its peak, its mass, and a gap that keeps the next one on 16 bytes
_SCANNED_KEYS = 512  # at a time, in the search for visible ones: a few for each thread


@jit
def _finite(peak: Any) -> Any:
    """What to subtract from the scores. Until a query has seen a key, its peak would make them NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@jit
def _exponentials(scores: Any, shift: Any, hooks: Any) -> Any:
    if hooks.bounded:
        return tl.exp2(tl.fma(scores, hooks.gain, shift * -hooks.gain))
    return tl.exp2((scores - shift) * hooks.gain)


@jit
def _decay(peak: Any, shift: Any, hooks: Any) -> Any:
    """What moves sums from an old peak to a new one. It rounds as `_exponentials` did, so equal peaks give 1."""
    return tl.exp2(peak * hooks.gain - shift * hooks.gain if hooks.bounded else (peak - shift) * hooks.gain)


@jit
def _attend(
    q: Any, k: Any, v: Any, rows: Any, shared_head: Any, runs: Any, hooks: Any, tiling: Any, part: Any, PARTS: Any
) -> Any:
    """The state of the softmax after one in every `PARTS` of the runs' tiles. `rows` is (batch, head, queries)."""
    lanes = tl.arange(0, tiling.key_tile)
    k_ptrs = pointers(k, rows[0], shared_head, lanes[:, None])
    v_ptrs = pointers(v, rows[0], shared_head, lanes[:, None])
    peak, mass = tl.full([q.shape[0]], float("-inf"), tl.float32), tl.zeros([q.shape[0]], tl.float32)
    total = tl.zeros([q.shape[0], v.width], tl.float32)
    for run in runs:
        for tile in range(run.first + part, run.last, PARTS):
            start = start_of(run, tile, tiling.keys, tiling.key_tile)
            present = within(lanes[:, None], tiling.keys - start, run.ragged)
            keys = load_rows(k, k_ptrs + start.to(tl.int64) * k.strides[2], present).to(q.dtype)
            scores = row_products(q, keys, tiling)
            at = (*rows, start + lanes[None, :], hooks.captured)
            columns = within(lanes[None, :], tiling.keys - start, run.ragged)
            visible = visible_in(run, hooks, at, columns)
            if hooks.score is not None:
                scores = tl.broadcast_to(hooks.score(scores, *at), scores.shape)
            scores = hide(scores, visible, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            shift = _finite(higher)
            weights, decay = _exponentials(scores, shift[:, None], hooks), _decay(peak, shift, hooks)
            peak, mass = higher, tl.fma(mass, decay, tl.sum(weights, 1))
            if hooks.weight is not None:
                weights *= hide(hooks.weight(*at), columns, 0.0)
            values = load_rows(v, v_ptrs + start.to(tl.int64) * v.strides[2], present).to(q.dtype)
            total = add_product(total * decay[:, None], weights, values, tiling)
    return peak[:, None], mass[:, None], total


@jit
def _finish(state: Any, out: Any, statistics: Any, rows: Any, present: Any, hooks: Any, tiling: Any) -> None:
    peak, mass, total = state
    numbers = row_numbers(tiling, *rows)
    APART: tl.constexpr = statistics.shift is not None and not hooks.bounded
    if statistics.shift is not None:
        tl.store(statistics.shift + numbers, _finite(peak) if APART else 0.0, present)
    if statistics.log is not None:
        tl.store(statistics.log + numbers, tl.log2(mass) if APART else peak * hooks.gain + tl.log2(mass), present)
    if statistics.peak is not None:
        tl.store(statistics.peak + numbers, peak * hooks.gain, present)
    store_rows(out, pointers(out, *rows), total * tl.where(mass == 0, hooks.hidden_row, 1.0 / mass), present)


@jit
def forward(q: Any, k: Any, v: Any, out: Any, statistics: Any, blocks: Any, hooks: Any, tiling: Any) -> None:
    tiles = tl.cdiv(tiling.queries, tiling.query_tile)
    batch, head, tile = own_tile(tiling.batch, tiling.heads, tiles, tiling.section)
    first = (tiles - 1 - tile) * tiling.query_tile  # under a causal mask the last queries have the most work
    rows = (batch, head, first + tl.arange(0, tiling.query_tile)[:, None])
    present = within(rows[2], tiling.queries, tiling.ragged_queries)
    runs = runs_of(blocks, hooks, batch, head, first, tiling.keys, tiling.key_tile, tiling.ragged_keys)
    state = _attend(load_rows(q, pointers(q, *rows), present), k, v, rows, head, runs, hooks, tiling, 0, 1)
    _finish(state, out, statistics, rows, present, hooks, tiling)


@jit
def _visible_run(rows: Any, hooks: Any, tiling: Any, part: Any, PARTS: tl.constexpr) -> Any:
    """The run that leaves out the hidden tiles at both ends of this part's share, as of a cache that is not full."""
    last, lanes = tl.zeros([], tl.int32), tl.arange(0, _SCANNED_KEYS)
    first = last + tl.cdiv(tiling.keys, tiling.key_tile)
    for scanned in range(0, tl.cdiv(first, PARTS) * tiling.key_tile, _SCANNED_KEYS):
        tiles = (scanned + lanes[None, :]) // tiling.key_tile * PARTS
        keys = (tiles + part) * tiling.key_tile + (scanned + lanes[None, :]) % tiling.key_tile
        visible = hooks.mask(*rows, tl.minimum(keys, tiling.keys - 1), hooks.captured) & (keys < tiling.keys)
        if visible.shape[0] > 1:
            visible &= rows[2] < tiling.queries
        first = tl.minimum(first, tl.min(tl.where(visible, tiles, first)))
        last = tl.maximum(last, tl.max(tl.where(visible, tiles + part + 1, 0)))
    return Run(first, last, True, tiling.ragged_keys)


@jit
def _own_part(tiling: Any, PARTS: tl.constexpr) -> Any:
    """A split kernel's batch, first head, part and first row. Programs that read the same keys are neighbours."""
    tiles, groups = tl.cdiv(tiling.queries * tiling.packed, tiling.query_tile), tiling.heads // tiling.packed
    share, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return share // PARTS // groups, share // PARTS % groups * tiling.packed, share % PARTS, tile * tiling.query_tile


@jit
def prefetch_split(k: Any, v: Any, tiling: Any, PARTS: tl.constexpr) -> None:
    """Starts bringing `forward_split`'s first tiles into L2, which is safe while another kernel still writes to them.

    The rows of a head must have no gaps between them.
    """
    batch, head, part, _ = _own_part(tiling, PARTS)
    first = part * tiling.key_tile
    for x in (k, v):
        start = head_start(x, batch, head) + first.to(tl.int64) * x.size
        cuda.prefetch(start, tl.minimum(tiling.key_tile, tiling.keys - first) * x.size)


@jit
def forward_split(
    q: Any, k: Any, v: Any, out: Any, statistics: Any, blocks: Any, hooks: Any, tiling: Any,
    states: Any, PARTS: tl.constexpr, SKIPS: tl.constexpr,
) -> None:  # fmt: skip
    """For few queries. A tile has a row for each of the heads that share keys, and programs share out the keys.

    With more than one part, each leaves its total, peak and mass in `states` for `merge_splits`.
    """
    batch, head, part, first = _own_part(tiling, PARTS)
    lanes = first + tl.arange(0, tiling.query_tile)[:, None]
    rows = (batch, head + lanes % tiling.packed, lanes // tiling.packed)
    present = lanes < tiling.queries * tiling.packed
    queries = load_rows(q, pointers(q, *rows), present)
    if SKIPS:
        runs = (_visible_run(rows, hooks, tiling, part, PARTS),)
    else:
        own = first // tiling.packed
        runs = runs_of(blocks, hooks, batch, head, own, tiling.keys, tiling.key_tile, tiling.ragged_keys)
    peak, mass, total = _attend(queries, k, v, rows, head, runs, hooks, tiling, part, PARTS)
    if PARTS == 1:
        _finish((peak, mass, total), out, statistics, rows, present, hooks, tiling)
    else:
        state = _state_of(states, out, row_numbers(tiling, *rows) * PARTS + part)
        tl.store(state + tl.arange(0, out.width)[None, :], total, present)
        tl.store(state + out.width, peak, present)
        tl.store(state + out.width + 1, mass, present)


@jit
def _state_of(states: Any, out: Any, number: Any) -> Any:
    return states + number * (out.width + STATE_PADDING)


@jit
def merge_splits(out: Any, statistics: Any, hooks: Any, tiling: Any, states: Any, PARTS: tl.constexpr) -> None:
    """A program for each query."""
    number = tl.program_id(0)
    state = _state_of(states, out, number.to(tl.int64) * PARTS + tl.arange(0, PARTS)[:, None])
    totals = tl.load(state + tl.arange(0, out.width)[None, :])
    peaks, masses = tl.load(state + out.width), tl.load(state + out.width + 1)
    peak = tl.max(peaks, 0, keep_dims=True)
    decays = _decay(peaks, _finite(peak), hooks)
    merged = (peak, tl.sum(masses * decays, 0, keep_dims=True), tl.sum(totals * decays, 0, keep_dims=True))
    pair = number // tiling.queries
    rows = (pair // tiling.heads, pair % tiling.heads, number % tiling.queries + tl.zeros([1, 1], tl.int32))
    _finish(merged, out, statistics, rows, None, hooks, tiling)
