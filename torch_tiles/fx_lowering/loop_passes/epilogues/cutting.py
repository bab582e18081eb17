"""Cuts a product's reader into the part that can be an epilogue, and kernels before and after it for the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from torch_tiles.fx_lowering.fusion.inlining import fills_its_buffers, loads_of
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, Rewriter, load, postorder
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Step, Store
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.plans.epilogue_costs import is_random
from torch_tiles.fx_lowering.plans.planned_nest import through_memory


class Cut(NamedTuple):
    before: list[Nest]
    epilogue: Nest
    after: list[Nest]

    @property
    def steps(self) -> list[Step]:
        return [*self.before, self.epilogue, *self.after]


def cuts(reader: Nest, results: Collection[Buffer]) -> Iterator[Cut]:
    """Those that fuse more come first."""
    products = [read for result in results for read in loads_of(reader, result)]
    yield _after_drawing(reader, products, [])
    for early in (_stored_before_norm(reader, products), _sum_of(reader, products)):
        first = replace(reader, stores=early)
        if fills_its_buffers(first) and set(first.writes()).isdisjoint(reader.reads()):
            second = _reading(reader, early)
            if set(results).isdisjoint(second.reads()):
                yield _after_drawing(first, products, [second])
    if reader.folds and any(read.axes != set(reader.axes) for read in products):
        yield from _before_picking(reader, products[0].detail.buffer.name)


def _before_picking(reader: Nest, name: str) -> Iterator[Cut]:
    """What uses the totals of a row with one element of it, such as a label's logit, waits for the stored product."""
    kept = tuple(axis for axis in reader.axes if axis not in reader.folds[0].detail.axes)
    is_alike = all(fold.op == "reduce" and fold.axes == set(kept) for fold in reader.folds)
    if is_alike and all(set(store.axes) == set(kept) for store in reader.stores):
        stores, _ = through_memory(tuple(reader.folds), kept, reader.device, f"{name}_total")
        yield Cut([], replace(reader, stores=stores), [replace(_reading(reader, stores), axes=kept)])


def _reading(nest: Nest, stores: tuple[Store, ...]) -> Nest:
    """What is left of a nest once these stores have been made."""
    rewrite = Rewriter()
    for store in stores:
        # A sum is rounded only for its way through memory, so the nest itself lacks that cast.
        value = store.value if store.value in nest.exprs else store.value.operands[0]
        rewrite.done[value] = load(store.buffer, store.index).to(value.dtype)
    return replace(nest, stores=tuple(store.rewritten(rewrite) for store in nest.stores if store not in stores))


def _stored_before_norm(reader: Nest, products: list[Expr]) -> tuple[Store, ...]:
    """A tile never holds whole rows. But if a norm needs only what is stored anyway, such as a product's sum with a
    residual, those stores can be the epilogue, and the norm a second kernel that reads them."""
    whole = {store: set(postorder([store.value])) for store in reader.stores if len(store.axes) == len(reader.axes)}
    late = [store for store, exprs in whole.items() if not exprs.isdisjoint(reader.folds)]
    early = tuple(store for store, exprs in whole.items() if store not in late and not exprs.isdisjoint(products))
    return early if late else ()


def _sum_of(reader: Nest, products: list[Expr]) -> tuple[Store, ...]:
    """Products that are first of all added up, as are an input's gradients from several layers, are stored as one."""
    sums = set(products)
    for expr in reader.exprs:
        if expr.op in ("add", "cast") and expr.dtype.is_floating_point and sums.issuperset(expr.operands):
            sums.add(expr)
    totals = [expr for expr in reader.exprs if expr in sums and expr.op == "add"]
    if not totals or not all(read.operands[0] is TRUE for read in products):
        return ()
    return (_stored_like(products[0], totals[-1].to(products[0].dtype), reader, "sum"),)


def _after_drawing(reader: Nest, products: list[Expr], after: list[Nest]) -> Cut:
    """Dropout's mask comes from a kernel of its own, in which a thread holds all that one call of Philox gives."""
    drawn, loaded = set[Expr](), set[Expr]()
    for expr in reader.exprs:
        if is_random(expr) or not drawn.isdisjoint(expr.children):
            drawn.add(expr)
        if (expr.op in ("load", "reduce", "scan") and expr.axes) or not loaded.isdisjoint(expr.children):
            loaded.add(expr)
    masks = [e for e in reader.exprs if e in drawn - loaded and e.dtype == torch.bool and e.axes == set(reader.axes)]
    if not masks or not products:
        return Cut([], reader, after)
    stored = {store.value: store for store in reader.stores}
    stores = tuple(
        stored.get(mask) or _stored_like(products[0], mask, reader, f"mask{n}") for n, mask in enumerate(masks)
    )
    drawing = replace(reader, stores=stores, origins=tuple(each for each in reader.origins if each.op == "philox"))
    return Cut([drawing], _reading(reader, stores), after) if fills_its_buffers(drawing) else Cut([], reader, after)


def _stored_like(product: Expr, value: Expr, reader: Nest, role: str) -> Store:
    """In a new buffer, with its axes in the order that they have in the product."""
    steps = product.detail.index.terms
    axes = tuple(sorted(reader.axes, key=lambda axis: -SizeValues({})(steps.get(axis, 0))))
    (store,), _ = through_memory((value,), axes, reader.device, f"{product.detail.buffer.name}_{role}")
    return store
