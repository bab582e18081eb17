"""The backward pass. It makes each tile of weights twice, for the queries' gradient and for the keys' and values'.

Neither kernel then adds to what another program writes, so the gradients have the same bits on every run.
"""

from __future__ import annotations

import math
from typing import Any

import torch_tiles.language as tl
from torch_tiles.kernels.flex.parts import (
    hide,
    load_rows,
    own_tile,
    pointers,
    row_numbers,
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
def _product_gradient(products: Any, dscores: Any, visible: Any, at: Any, hooks: Any) -> Any:
    if hooks.gradient is not None:
        dscores = tl.broadcast_to(hooks.gradient(products, dscores, *at), products.shape)
    return hide(dscores, visible, 0.0)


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
    log = tl.where(log == float("-inf"), float("inf"), log)  # a query that sees no key gives each a weight of zero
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
            products = tl.dot(queries, tl.trans(keys), input_precision=tiling.precision)
            dweights = tl.dot(grads, tl.trans(values), input_precision=tiling.precision)
            at = (*rows, start + lanes[None, :], hooks.captured)
            visible = visible_in(run, hooks, at, within(lanes[None, :], tiling.keys - start, run.ragged))
            weights = _weights(products, log, shift, at, hooks)
            if hooks.weight is not None:
                dweights *= hooks.weight(*at)
            dscores = weights * (dweights - offset)
            if hooks.accumulate is not None:
                hooks.accumulate(products, dscores, True if visible is None else visible, *at)
            dproducts = _product_gradient(products, dscores, visible, at, hooks)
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
                q_ptrs = pointers(q, batch, head, lanes[:, None]) + start.to(tl.int64) * q.strides[2]
                dout_ptrs = pointers(dout, batch, head, lanes[:, None]) + start.to(tl.int64) * dout.strides[2]
                queries, grads = load_rows(q, q_ptrs, present), load_rows(dout, dout_ptrs, present)
                products = tl.dot(keys, tl.trans(queries), input_precision=tiling.precision)
                dweights = tl.dot(values, tl.trans(grads), input_precision=tiling.precision)
                at = (batch, head, start + lanes[None, :], rows[2], hooks.captured)
                columns = within(lanes[None, :], tiling.queries - start, run.ragged)
                numbers = row_numbers(tiling, *at[:3])
                log = tl.load(logs + numbers, columns)
                shift = None if statistics.shift is None else tl.load(statistics.shift + numbers, columns)
                visible = visible_in(run, hooks, at, columns)
                weights = applied = hide(_weights(products, log, shift, at, hooks), visible, 0.0)
                if hooks.weight is not None:
                    factors = hooks.weight(*at)
                    applied, dweights = hide(weights * factors, columns, 0.0), dweights * factors
                offset = tl.load(offsets + numbers, columns)  # no sooner, since registers are scarce
                dproducts = _product_gradient(products, weights * (dweights - offset), visible, at, hooks)
                value_total = tl.dot(applied.to(keys.dtype), grads, value_total, input_precision=tiling.precision)
                key_total = tl.dot(dproducts.to(keys.dtype), queries, key_total, input_precision=tiling.precision)
    store_rows(dk, pointers(dk, *rows), key_total * hooks.gradient_gain, inside)
    store_rows(dv, pointers(dv, *rows), value_total, inside)
