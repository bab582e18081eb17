"""The backward pass. It makes each tile of weights twice, for the queries' gradient and for the keys' and values'.

Neither kernel then adds to what another program writes, so the gradients have the same bits on every run.
"""

from __future__ import annotations

import math
from typing import Any

import torch_tiles.language as tl
from torch_tiles.kernels.flex.parts import (
    FEW_ROWS,
    hide,
    load_rows,
    load_tile,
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
from torch_tiles.runtime import jit

_LOG2_E = math.log2(math.e)


@jit
def _weights(products: Any, log: Any, shift: Any, at: Any, hooks: Any) -> Any:
    scores = products if hooks.score is None else tl.broadcast_to(hooks.score(products, *at), products.shape)
    if hooks.bounded:
        return tl.exp2(tl.fma(scores, hooks.gain, -log))
    return tl.exp2(scores * hooks.gain - log if shift is None else tl.fma(scores - shift, hooks.gain, -log))


@jit
def _slopes(products: Any, weights: Any, visible: Any, at: Any, hooks: Any) -> Any:
    """The gradient of the products, but for its last factor. So far it can be made while that factor's dot runs."""
    if hooks.gradient is not None:
        weights = tl.broadcast_to(hooks.gradient(products, weights, *at), products.shape)
    return hide(weights, visible, 0.0)


@jit
def backward_queries(
    q: Any, k: Any, v: Any, out: Any, dout: Any, dq: Any, statistics: Any, dlog: Any, logs: Any, offsets: Any,
    blocks: Any, hooks: Any, tiling: Any,
) -> None:  # fmt: skip
    """Also fills in `logs` and `offsets`, the two numbers of each query that `backward_keys` subtracts."""
    tiles = tl.cdiv(tiling.queries, tiling.query_tile)
    batch, head, tile = own_tile(tiling.batch, tiling.heads, tiles, tiling.section)
    first = (tiles - 1 - tile) * tiling.query_tile
    rows = (batch, head, first + tl.arange(0, tiling.query_tile)[:, None])
    inside, numbers = within(rows[2], tiling.queries, tiling.ragged_queries), row_numbers(tiling, *rows)
    runs = runs_of(blocks, hooks, batch, head, first, tiling.keys, tiling.key_tile, tiling.ragged_keys)
    queries, grads = load_rows(q, pointers(q, *rows), inside), load_rows(dout, pointers(dout, *rows), inside)
    results = load_rows(out, pointers(out, *rows), inside)
    offset = tl.sum(results.to(tl.float32) * grads.to(tl.float32), 1, keep_dims=True)
    if dlog is not None:
        offset -= tl.load(dlog + numbers, inside)
    log = tl.load(statistics.log + numbers, inside)
    is_blind = log == float("-inf")  # a query that sees no key gives each a weight of zero, even if its result is NaN
    log, offset = tl.where(is_blind, float("inf"), log), tl.where(is_blind, 0.0, offset)
    shift = None if statistics.shift is None else tl.load(statistics.shift + numbers, inside)
    if shift is not None and hooks.bounded:  # the forward pass may not have known that
        log += shift * _LOG2_E
    tl.store(logs + numbers, log, inside)
    tl.store(offsets + numbers, offset, inside)

    lanes = tl.arange(0, tiling.key_tile)
    k_ptrs, v_ptrs = pointers(k, batch, head, lanes[:, None]), pointers(v, batch, head, lanes[:, None])
    total = tl.zeros([tiling.query_tile, q.width], tl.float32)
    for run in runs:
        for step in range(run.first, run.last):
            start = start_of(run, step, tiling.keys, tiling.key_tile)
            present = within(lanes[:, None], tiling.keys - start, run.ragged)
            keys = load_rows(k, k_ptrs + start.to(tl.int64) * k.strides[2], present).to(queries.dtype)
            values = load_rows(v, v_ptrs + start.to(tl.int64) * v.strides[2], present).to(queries.dtype)
            products = row_products(queries, keys, tiling)
            dweights = row_products(grads, values, tiling)
            at = (*rows, start + lanes[None, :], hooks.captured)
            columns = within(lanes[None, :], tiling.keys - start, run.ragged)
            visible, weights = visible_in(run, hooks, at, columns), _weights(products, log, shift, at, hooks)
            slopes = _slopes(products, weights, visible, at, hooks)
            if hooks.weight is not None:
                dweights *= hide(hooks.weight(*at), columns, 0.0)
            if hooks.accumulate is not None:
                hooks.accumulate(products, weights * (dweights - offset), True if visible is None else visible, *at)
            dproducts = slopes * (dweights - offset)
            if keys.dtype.is_fp32() and tiling.query_tile <= FEW_ROWS:
                total += tl.sum(dproducts[:, :, None] * keys[None, :, :], 1)
            else:
                total = tl.dot(dproducts.to(keys.dtype), keys, total, input_precision=tiling.precision)
    store_rows(dq, pointers(dq, *rows), total * hooks.gradient_gain, inside)


@jit
def backward_keys(
    q: Any, k: Any, v: Any, dout: Any, dk: Any, dv: Any, statistics: Any, logs: Any, offsets: Any,
    blocks: Any, hooks: Any, tiling: Any,
) -> None:  # fmt: skip
    """Works on transposed scores, so that they feed the next dots from registers."""
    tiles = tl.cdiv(tiling.keys, tiling.key_tile)
    batch, group, tile = own_tile(tiling.batch, tiling.heads // dk.shared, tiles, tiling.section)
    rows = (batch, group * dk.shared, tile * tiling.key_tile + tl.arange(0, tiling.key_tile)[:, None])
    inside, lanes = within(rows[2], tiling.keys, tiling.ragged_keys), tl.arange(0, tiling.query_tile)
    keys = load_rows(k, pointers(k, *rows), inside).to(q.ptr.dtype.element_ty)
    values = load_rows(v, pointers(v, *rows), inside).to(keys.dtype)
    key_total = tl.zeros([tiling.key_tile, k.width], tl.float32)
    value_total = tl.zeros([tiling.key_tile, v.width], tl.float32)
    for first_head in range(rows[1], rows[1] + dk.shared, tiling.packed):
        own = tile * tiling.key_tile
        for run in runs_of(
            blocks, hooks, batch, first_head, own, tiling.queries, tiling.query_tile, tiling.ragged_queries
        ):
            # Heads with the same blocks share a loop, and so the filling of its pipeline.
            for step in range(run.first * tiling.packed, run.last * tiling.packed):
                head = first_head + step % tiling.packed
                start = start_of(run, step // tiling.packed, tiling.queries, tiling.query_tile)
                present = within(lanes[:, None], tiling.queries - start, run.ragged)
                queries = load_tile(q, batch, head, start, tiling.query_tile, present)
                grads = load_tile(dout, batch, head, start, tiling.query_tile, present)
                products = row_products(keys, queries, tiling)
                dweights = row_products(values, grads, tiling)
                at = (batch, head, start + lanes[None, :], rows[2], hooks.captured)
                columns = within(lanes[None, :], tiling.queries - start, run.ragged)
                numbers = row_numbers(tiling, *at[:3])
                log = tl.load(logs + numbers, columns)
                shift = None if statistics.shift is None else tl.load(statistics.shift + numbers, columns)
                visible, weights = visible_in(run, hooks, at, columns), _weights(products, log, shift, at, hooks)
                slopes, applied = _slopes(products, weights, visible, at, hooks), hide(weights, visible, 0.0)
                if hooks.weight is not None:
                    factors = hide(hooks.weight(*at), columns, 0.0)
                    applied, dweights = applied * factors, dweights * factors
                dproducts = slopes * (dweights - tl.load(offsets + numbers, columns))  # no sooner, to spare registers
                value_total = tl.dot(applied.to(keys.dtype), grads, value_total, input_precision=tiling.precision)
                key_total = tl.dot(dproducts.to(keys.dtype), queries, key_total, input_precision=tiling.precision)
    store_rows(dk, pointers(dk, *rows), key_total * hooks.gradient_gain, inside)
    store_rows(dv, pointers(dv, *rows), value_total, inside)
