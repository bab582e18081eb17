"""Gives each axis of a product's reader its part in a tiled product, and checks that the reader can be an epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch_tiles.fx_lowering.fusion.group import Group
from torch_tiles.fx_lowering.fusion.inlining import loads_of
from torch_tiles.fx_lowering.fusion.merge import Refusal
from torch_tiles.fx_lowering.loop_passes.unroll_pieces import with_pieces_unrolled
from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, Rewriter, postorder
from torch_tiles.fx_lowering.loops.folds import FOLDS, PLAIN_OPS, Axes
from torch_tiles.fx_lowering.loops.index import Axis, Index, flattened
from torch_tiles.fx_lowering.loops.program import Buffer, Nest
from torch_tiles.fx_lowering.loops.sizes import SizeValues, exact_quotient, known_nonnegative, product
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct
from torch_tiles.fx_lowering.plans.planned_nest import with_online_softmax
from torch_tiles.runtime import Target

IRREGULAR = "its reader does not take its elements in order, each at most once"
_STRANDS = (2, 4)  # in a group. Between neighbouring columns only two, which one thread holds
_GROUP_MULTIPLE = 16  # columns, of which the tensor cores take no fewer


def aligned_with(reader: Nest, result: Buffer, hinted: SizeValues, target: Target) -> TiledProduct:
    """The reader, with its axes cut where a row of the result ends, and where a matrix of a batch does."""
    _check_stores(reader)
    if not _are_plain(loads_of(reader, result), reader.axes) and not reader.folds:
        # A concatenation reads it once for each piece, and then becomes a store for each.
        reader = with_pieces_unrolled(Group.of(0, reader).as_nest(reader.writes()), target)
    *matrices, height, width = result.shape
    ends = [width, product([height, width])][: 1 + len(matrices)]
    reader = _rewritten(reader, {axis: Index() for axis in reader.axes if axis.size == 1})
    for end in ends:
        steps = _index_into(reader, result).terms
        inner = {axis: exact_quotient(end, steps[axis]) or 1 for axis in reader.axes}
        outer = {axis: exact_quotient(axis.size, inner[axis]) or 1 for axis in reader.axes}
        cut = (axis for axis in reader.axes if 1 not in (inner[axis], outer[axis]))
        reader = _rewritten(reader, {axis: flattened([Axis(outer[axis]), Axis(inner[axis])]) for axis in cut})
    steps = _index_into(reader, result).terms
    axes = tuple(sorted(reader.axes, key=lambda axis: -hinted(steps[axis])))
    columns, rows, batch = (
        tuple(axis for axis in axes if sum(exact_quotient(steps[axis], end) is not None for end in ends) == level)
        for level in range(3)
    )
    if not rows or not columns:
        raise Refusal(IRREGULAR)
    nest = TiledProduct(reader.device, axes, reader.stores, reader.origins, batch=batch, rows=rows, columns=columns)
    return _with_strands(nest, {read.detail.index for read in loads_of(nest, result)})


def _are_plain(loads: list[Expr], axes: Axes) -> bool:
    return all(read.operands[0] is TRUE and read.axes == set(axes) for read in loads)


def _index_into(reader: Nest, result: Buffer) -> Index:
    index = next((read.detail.index for read in loads_of(reader, result)), Index())
    if not index.is_affine() or index.axes != set(reader.axes):
        raise Refusal(IRREGULAR)
    return index


def _rewritten(nest: Nest, mapping: dict[Axis, Index]) -> Nest:
    if not mapping:
        return nest
    rewrite = Rewriter(mapping)
    return replace(nest, axes=rewrite.axes(nest.axes), stores=tuple(store.rewritten(rewrite) for store in nest.stores))


def _with_strands(nest: TiledProduct, indices: set[Index]) -> TiledProduct:
    """If the loads of the result take turns along a row."""
    if len(indices) not in _STRANDS or any(type(index.constant) is not int for index in indices):
        return nest
    first, strand, columns = min(indices, key=lambda index: index.constant), Axis(len(indices)), nest.columns
    ways = [replace(nest, groups=columns[:n], columns=columns[n:], strand=strand) for n in _group_ends(columns)]
    for way in [*ways, *[replace(nest, strand=strand, interleaves=True)] * (strand.size == 2)]:
        steps = flattened(way.product_columns).terms
        is_woven = indices == {first + steps[strand] * number for number in range(strand.size)}
        if is_woven and all(first.terms.get(axis) == steps[axis] for axis in columns):
            return way
    return nest


def _group_ends(columns: Axes) -> list[int]:
    """After how many of its axes a row can be cut into groups."""
    if any(type(axis.size) is not int for axis in columns):
        return []
    return [n for n in range(1, len(columns)) if product(axis.size for axis in columns[n:]) % _GROUP_MULTIPLE == 0]


def checked_loads(nest: TiledProduct, result: Buffer, must_cover: bool) -> list[Expr]:
    """The loads of a result, for each of which a tile computes a product."""
    loads, axes = loads_of(nest, result), nest.result_axes
    left_out = product(result.shape) - product([len(loads), *(axis.size for axis in axes)])
    if not loads or not _are_plain(loads, axes) or not known_nonnegative(left_out):
        raise Refusal(IRREGULAR)
    if must_cover:
        strand = nest.strand or Axis(len(loads))
        whole = flattened([*nest.batch, *nest.rows, *([] if nest.strand else [strand]), *nest.product_columns])
        pieces = {whole.rewrite({strand: Index((), number)}, lambda expr: expr) for number in range(strand.size)}
        if left_out != 0 or {read.detail.index for read in loads} != pieces:
            raise Refusal("its reader takes a part of it, and another step needs the rest")
    return loads


def _check_stores(reader: Nest) -> None:
    written = reader.writes()
    is_new = all(buffer.owned for buffer in written) and set(memories(written)).isdisjoint(memories(reader.reads()))
    if not is_new or any(store.combine or not store.index.is_affine() for store in reader.stores):
        raise Refusal("its reader scatters, or updates a tensor in place")
    if any(store.mask is not TRUE for store in reader.stores):
        raise Refusal("its reader stores only some elements")


def arrangements(nest: TiledProduct) -> list[TiledProduct]:
    """The ways to tile an aligned reader, the plainest first.

    Outer axes of the rows may join the batch, and those of the columns may become groups. A reduction over what is
    left then fits a tile, and tensors such as RoPE's tables, or heads that are stored apart, suit the copy engine.
    """
    found = [each for each in map(_with_tile_folds, _regrouped(nest)) if each is not None]
    if not found:
        raise Refusal("its reader needs whole rows or columns at once")
    return found


def _regrouped(nest: TiledProduct) -> Iterator[TiledProduct]:
    for outer in range(len(nest.rows)):
        batched = replace(nest, batch=(*nest.batch, *nest.rows[:outer]), rows=nest.rows[outer:])
        yield batched
        for end in () if nest.groups else _group_ends(nest.columns):
            yield replace(batched, groups=nest.columns[:end], columns=nest.columns[end:])


def _with_tile_folds(nest: TiledProduct) -> TiledProduct | None:
    """With its reductions as tiles compute them, or None if they cannot."""
    everything, folded = frozenset(nest.axes), {frozenset(fold.detail.axes) for fold in nest.folds}
    results = [everything, *(everything - axes for axes in folded)]
    if len(folded) > 1 or any(frozenset(store.axes) not in results for store in nest.stores):
        return None
    if not folded:
        return nest
    if any(fold.op != "reduce" or FOLDS[fold.detail.kind].ordered for fold in nest.folds):
        return None
    if nest.groups:
        return nest.rewritten(_spelt_out) if folded == {frozenset(nest.columns)} else None
    nest, (axes,) = with_online_softmax(nest), folded
    in_tile = [root for store in nest.tile_stores for root in store.roots()]
    in_tile += [operand for fold in nest.folds for operand in fold.operands]
    is_mergeable = all(fold.detail.kind in (*PLAIN_OPS, "softmax") for fold in nest.folds)
    spans_tile = axes.issuperset(nest.rows) or axes.issuperset(nest.columns)
    return nest if is_mergeable and spans_tile and set(nest.folds).isdisjoint(postorder(in_tile)) else None


def _spelt_out(expr: Expr) -> Expr:
    if expr.op != "reduce":
        return expr
    return FOLDS[expr.detail.kind].direct(expr.operands, expr.detail.axes)[expr.detail.component]
