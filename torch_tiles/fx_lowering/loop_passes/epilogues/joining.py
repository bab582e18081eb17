"""Makes a tiled product of a reader and the products that it loads."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from torch_tiles.fx_lowering.fusion.inlining import Dataflow, inlined, value_at
from torch_tiles.fx_lowering.fusion.merge import Refusal
from torch_tiles.fx_lowering.loop_passes.epilogues.aligning import aligned_with, arrangements, checked_loads
from torch_tiles.fx_lowering.loop_passes.epilogues.cutting import Cut
from torch_tiles.fx_lowering.loop_passes.epilogues.simplifying import (
    with_cheap_tanh,
    with_products_unrounded,
    with_sums_merged,
)
from torch_tiles.fx_lowering.loop_passes.product_calls import as_contraction
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.expr import Expr, load
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Origin, Program, Store, View
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct
from torch_tiles.fx_lowering.plans import epilogue_costs
from torch_tiles.fx_lowering.plans.planned_nest import through_memory


class Product(NamedTuple):
    place: int
    call: Call
    nest: Contraction
    copies: list[Nest]  # that make operands for it which the tensor cores can read

    @staticmethod
    def of(place: int, call: Call, flow: Dataflow) -> Product | None:
        readable, copies = _with_depth_contiguous(call)
        nest = as_contraction(readable, flow)
        return Product(place, call, nest, copies) if nest and nest.roles.rows else None

    @property
    def result(self) -> Buffer:
        return self.call.result

    @property
    def input(self) -> View:
        return self.call.args[-2]

    @property
    def depth(self) -> Axis:
        return self.nest.roles.depth[0]


def _with_depth_contiguous(call: Call) -> tuple[Call, list[Nest]]:
    """The tensor cores transpose only 16-bit types, so other operands are copied if they lie the other way."""
    args, copies = list(call.args), list[Nest]()
    for place, depth in ((-2, -1), (-1, -2)):
        view = args[place]
        if view.buffer.dtype.itemsize != 2 and view.strides[depth] != 1:
            axes = [Axis(size) for size in view.shape]
            order = tuple(sorted(axes, key=lambda axis: axis is axes[depth]))
            element = load(view.buffer, Index(zip(axes, view.strides, strict=True), view.offset))
            (store,), _ = through_memory(
                (element,), order, view.buffer.device, f"{call.result.name}_operand{len(copies)}"
            )
            copies.append(
                Nest(view.buffer.device, order, (store,), (Origin("", "transpose", call.origin.source_line),))
            )
            args[place] = View(store.buffer, view.shape, tuple(store.index.terms[axis] for axis in axes))
    return replace(call, args=tuple(args)), copies


def _check_order(flow: Dataflow, product: Product, place: int) -> None:
    if min(flow.readers[product.result]) < place or flow.writers[product.result] != {product.place}:
        raise Refusal("another step needs its result first")
    if not all(flow.may_wait(nest, product.place, place) for nest in (product.nest, *product.copies)):
        raise Refusal("its operands may change before its result is read")


def joined(flow: Dataflow, place: int, cut: Cut, products: list[Product], program: Program) -> TiledProduct:
    """In the fastest arrangement. Raises a `Refusal` if there is none."""
    _check_order(flow, products[-1], place)
    target = program.target(cut.epilogue.device)
    aligned = aligned_with(cut.epilogue, products[0].result, flow.hinted, target)
    kept = {each.result for each in products if each.result in flow.outputs or flow.readers[each.result] != {place}}
    kept.update(buffer for nest in cut.after for buffer in nest.reads())
    if aligned.strand and products[1:]:
        raise Refusal("its reader already takes another product apart")
    found, refusals = list[TiledProduct](), list[Refusal]()
    for nest in arrangements(aligned):
        try:
            found.append(nest := _with_products(nest, products, kept, program))
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        if all(map(nest.loaded_tile, nest.tile_loads)) and all(map(nest.stored_tile, nest.tile_stores)):
            break  # the later ones gain only by giving more to the copy engine
    if not found:
        raise refusals[0]
    return min(found, key=lambda nest: epilogue_costs.fused_time(nest, flow.hinted, target)) if found[1:] else found[0]


def _with_products(nest: TiledProduct, products: list[Product], kept: set[Buffer], program: Program) -> TiledProduct:
    """It also stores the results that are `kept` for other steps."""
    # Products of one input share a loop. The shallow ones come first, so that the deep one can add to what they give.
    in_order = sorted(products, key=lambda each: program.hinted()(each.depth.size))
    depths, results = {each.input: Axis(each.depth.size) for each in in_order}, list[Expr]()
    for each in products:
        loads = checked_loads(nest, each.result, must_cover=each.result in kept)
        if each.result in kept:
            stores = (Store(each.result, read.detail.index, read, nest.result_axes) for read in loads)
            nest = replace(nest, stores=(*stores, *nest.stores))
        folded = {each.depth: Index.of(depths[each.input])}
        results += [value_at(each.nest, read, folded) for read in loads]
        longer = inlined(nest, each.nest, folded)
        assert isinstance(longer, TiledProduct)
        nest = longer
    nest = replace(nest, axes=(*nest.result_axes, *depths.values()))
    if not all(nest.operand(read) for depth in nest.depths for read in nest.operands_over(depth)):
        raise Refusal("its operands' rows are not dense multiples of 16 bytes, in the order that its reader takes them")
    symbols = {symbol for axis in nest.axes if type(axis.size) is not int for symbol in axis.size.free_symbols}
    if not symbols <= program.hints.keys():
        raise Refusal("its size depends on data")
    if not program.rounds_every_op:
        nest = with_products_unrounded(nest, results)
        nest = nest if nest.strand else with_sums_merged(nest)
    nest = with_cheap_tanh(nest)
    if not epilogue_costs.fits(nest, program.target(nest.device)):
        raise Refusal("its reader is too large for an epilogue")
    return nest
