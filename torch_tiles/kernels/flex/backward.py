"""The backward pass. It makes each tile of weights twice, for the queries' gradient and for the keys' and values'.

Neither kernel then adds to what another program writes, so the gradients have the same bits on every run.
"""

from __future__ import annotations

import math
from typing import Any

import torch_tiles.language as tl
from torch_tiles.kernels.flex.parts import (
    FEW_ROWS,
    add_product,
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
def _meet_keys(own: Any, k: Any, v: Any, run: Any, step: Any, hooks: Any, tiling: Any) -> Any:
    """A tile of keys, their products, their weights' gradient and factors, the hooks' arguments and what is visible."""
    rows, queries, grads = own
    start, lanes = start_of(run, step, tiling.keys, tiling.key_tile), tl.arange(0, tiling.key_tile)
    present = within(lanes[:, None], tiling.keys - start, run.ragged)
    keys = load_tile(k, *rows[:2], start, tiling.key_tile, present).to(queries.dtype)
    values = load_tile(v, *rows[:2], start, tiling.key_tile, present).to(queries.dtype)
    products, dweights = row_products(queries, keys, tiling), row_products(grads, values, tiling)
    at = (*rows, start + lanes[None, :], hooks.captured)
    columns = within(lanes[None, :], tiling.keys - start, run.ragged)
    factors = 1.0 if hooks.weight is None else hide(hooks.weight(*at), columns, 0.0)
    return keys, products, dweights, factors, at, visible_in(run, hooks, at, columns)


@jit
def _reciprocal(mass: Any) -> Any:
    return tl.where(mass == 0, 0.0, 1.0 / mass)


@jit
def backward_queries(
    q: Any, k: Any, v: Any, out: Any, dout: Any, dq: Any, statistics: Any, dlog: Any,
    logs: Any, offsets: Any, corrections: Any, blocks: Any, hooks: Any, tiling: Any,
) -> None:  # fmt: skip
    """Also fills in three numbers of each query for `backward_keys`.

    `logs` turns scores into weights. It is rounded, so they do not quite add up to 1; where that shows, they are
    multiplied by `corrections`. `offsets` is the weighted mean of their gradients, which a softmax subtracts. It equals
    `sum(out * dout)`, but `out` is rounded too. Without `out`, it is added up in a walk of its own.
    """
    tiles = tl.cdiv(tiling.queries, tiling.query_tile)
    batch, head, tile = own_tile(tiling.batch, tiling.heads, tiles, tiling.section)
    first = (tiles - 1 - tile) * tiling.query_tile
    rows = (batch, head, first + tl.arange(0, tiling.query_tile)[:, None])
    inside, numbers = within(rows[2], tiling.queries, tiling.ragged_queries), row_numbers(tiling, *rows)
    runs = runs_of(blocks, hooks, batch, head, first, tiling.keys, tiling.key_tile, tiling.ragged_keys)
    queries, grads = load_rows(q, pointers(q, *rows), inside), load_rows(dout, pointers(dout, *rows), inside)
    own, results = (rows, queries, grads), None if out is None else load_rows(out, pointers(out, *rows), inside)
    log = tl.load(statistics.log + numbers, inside)
    is_blind = log == float("-inf")  # a query that sees no key gives each a weight of zero, even if its result is NaN
    log = tl.where(is_blind, float("inf"), log)
    shift = None if statistics.shift is None else tl.load(statistics.shift + numbers, inside)
    if shift is not None and hooks.bounded:  # the forward pass may not have known that
        log += shift * _LOG2_E
    unit: Any = 1.0  # of the weights
    if results is None:
        offset, mass, top = tl.zeros_like(log), tl.zeros_like(log), tl.zeros_like(log)
        for run in runs:
            for step in range(run.first, run.last):
                _, products, dweights, factors, at, visible = _meet_keys(own, k, v, run, step, hooks, tiling)
                weights = hide(_weights(products, log, shift, at, hooks), visible, 0.0)
                offset += tl.sum(weights * dweights * factors, 1, keep_dims=True)
                mass += tl.sum(weights, 1, keep_dims=True)
                top = tl.maximum(top, tl.max(weights, 1, keep_dims=True))
        offset *= _reciprocal(mass)
        if corrections is not None:  # exponents near zero round least
            unit = tl.where(top > 0, top, 1.0)
            log += tl.log2(unit)
    else:
        offset = tl.sum(results.to(tl.float32) * grads.to(tl.float32), 1, keep_dims=True)
    if dlog is not None:
        offset -= tl.load(dlog + numbers, inside)
    offset = tl.where(is_blind, 0.0, offset)
    tl.store(logs + numbers, log, inside)
    tl.store(offsets + numbers, offset, inside)

    total, mass = tl.zeros([tiling.query_tile, q.width], tl.float32), tl.zeros_like(log)
    for run in runs:
        for step in range(run.first, run.last):
            keys, products, dweights, factors, at, visible = _meet_keys(own, k, v, run, step, hooks, tiling)
            weights = _weights(products, log, shift, at, hooks)
            slopes = _slopes(products, weights, visible, at, hooks)
            if corrections is not None:
                mass += tl.sum(hide(weights, visible, 0.0), 1, keep_dims=True)
            centred = dweights - offset if hooks.weight is None else tl.fma(dweights, factors, -offset)
            if hooks.accumulate is not None:
                hooks.accumulate(products, weights * centred * unit, True if visible is None else visible, *at)
            dproducts = slopes * centred
            if keys.dtype.is_fp32() and tiling.query_tile <= FEW_ROWS:
                total += tl.sum(dproducts[:, :, None] * keys[None, :, :], 1)
            else:
                total = add_product(total, dproducts, keys, tiling)
    if corrections is not None:
        tl.store(corrections + numbers, _reciprocal(mass), inside)
        total *= _reciprocal(mass)
    store_rows(dq, pointers(dq, *rows), total * hooks.gradient_gain, inside)


@jit
def backward_keys(
    q: Any, k: Any, v: Any, dout: Any, dk: Any, dv: Any, statistics: Any, logs: Any, offsets: Any, corrections: Any,
    blocks: Any, hooks: Any, tiling: Any, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposed scores, so that they feed the next dots from registers.

    `PARTS` programs share out the queries of a tile of keys. Each has its own batch in `dk` and `dv`, for `add_parts`.
    """
    tiles = tl.cdiv(tiling.keys, tiling.key_tile)
    batch, group, share = own_tile(tiling.batch, tiling.heads // dk.shared, tiles * PARTS, tiling.section)
    tile, part = share // PARTS, share % PARTS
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
            for step in range(run.first * tiling.packed + part, run.last * tiling.packed, PARTS):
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
                if corrections is not None:
                    weights *= tl.load(corrections + numbers, columns)
                slopes, applied = _slopes(products, weights, visible, at, hooks), hide(weights, visible, 0.0)
                if hooks.weight is not None:
                    factors = hide(hooks.weight(*at), columns, 0.0)
                    applied *= factors
                offset = tl.load(offsets + numbers, columns)  # no sooner, to spare registers
                dproducts = slopes * (dweights - offset if hooks.weight is None else tl.fma(dweights, factors, -offset))
                value_total = add_product(value_total, applied, grads, tiling)
                key_total = add_product(key_total, dproducts, queries, tiling)
    store_rows(dk, pointers(dk, batch * PARTS + part, *rows[1:]), key_total * hooks.gradient_gain, inside)
    store_rows(dv, pointers(dv, batch * PARTS + part, *rows[1:]), value_total, inside)


@jit
def add_parts(key_parts: Any, value_parts: Any, dk: Any, dv: Any, tiling: Any, PARTS: tl.constexpr) -> None:
    """In a fixed order, so that the sums have the same bits on every run."""
    batch, group, tile = own_tile(tiling.batch, tiling.heads // dk.shared, tl.cdiv(tiling.keys, tiling.key_tile), 1)
    at = (group * dk.shared, tile * tiling.key_tile + tl.arange(0, tiling.key_tile)[:, None])
    inside = within(at[1], tiling.keys, tiling.ragged_keys)
    for parts, result in ((key_parts, dk), (value_parts, dv)):
        total = tl.zeros([tiling.key_tile, result.width], tl.float32)
        for part in tl.static_range(PARTS):
            total += load_rows(parts, pointers(parts, batch * PARTS + part, *at), inside)
        store_rows(result, pointers(result, batch, *at), total, inside)
