"""Computes large matrix products inside the kernel that reads them, which so becomes their epilogue.

It runs after fusion, when a reader is all that it will be. The reader takes in every product that it can, and cost
decides between that one kernel and the library's calls followed by the reader.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from torch_tiles.fx_lowering.fusion.group import Group
from torch_tiles.fx_lowering.fusion.inlining import Dataflow, fills_its_buffers, inlined, loads_of
from torch_tiles.fx_lowering.loop_passes.order_steps import Lifetimes
from torch_tiles.fx_lowering.loop_passes.product_calls import as_contraction, record_choice, take_over
from torch_tiles.fx_lowering.loop_passes.simplify_epilogues import with_cheap_tanh, with_sums_merged
from torch_tiles.fx_lowering.loop_passes.unroll_pieces import with_pieces_unrolled
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, Rewriter, load, postorder
from torch_tiles.fx_lowering.loops.folds import PLAIN_OPS
from torch_tiles.fx_lowering.loops.index import Axis, Index, flattened
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Program, Step, Store
from torch_tiles.fx_lowering.loops.sizes import exact_quotient, product
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct
from torch_tiles.fx_lowering.plans import epilogue_costs

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default)
_DTYPES = (torch.float16, torch.bfloat16)
_IRREGULAR = "its reader does not take each element once, row by row"

Changes = dict[int, list[Step]]  # the new steps for some places


class _Refusal(Exception):
    """The message is what `explain` shows."""


class _Product(NamedTuple):
    place: int
    call: Call
    nest: Contraction

    @property
    def result(self) -> Buffer:
        return self.call.result

    @property
    def depth(self) -> Axis:
        return self.nest.roles.depth[0]


class _Memory:
    """A product that waits for its reader holds its operands meanwhile, and not its result."""

    def __init__(self, program: Program) -> None:
        lifetimes = Lifetimes(program)
        self.bytes, self.spans = lifetimes.bytes, lifetimes.spans(program.steps)
        self.in_use = lifetimes.in_use(program.steps)
        self.peak = max(self.in_use)

    def delay(self, products: list[_Product], place: int, fused: Nest, rest: list[Nest]) -> bool:
        """Unless that would raise the peak."""
        in_use = list(self.in_use)
        operands = self.spans.keys() & memories(buffer for each in products for buffer in each.call.reads())
        for buffer in operands:
            for step in range(self.spans[buffer][1] + 1, place + 1):
                in_use[step] += self.bytes[buffer]
        for each in products:
            for step in range(each.place, place + (each.result not in fused.writes())):
                in_use[step] -= self.bytes[each.result]
        # What the rest of the reader writes does not exist yet.
        unborn = sum(self.bytes[buffer] for nest in rest for buffer in set(nest.writes()) if buffer.owned)
        if max([*in_use[min(each.place for each in products) : place], in_use[place] - unborn]) > self.peak:
            return False
        self.in_use = in_use
        self.spans |= {buffer: (self.spans[buffer][0], max(self.spans[buffer][1], place)) for buffer in operands}
        return True


def fuse_epilogues(program: Program) -> None:
    calls = {place: step for place, step in enumerate(program.steps) if _suits_tensor_cores(step, program)}
    if not calls or program.keeps_library_products:
        return
    flow, unread = Dataflow(program), dict[Buffer, _Product]()
    for place, step in calls.items():
        assert isinstance(step, Call)
        nest = as_contraction(step, flow)
        if nest and nest.roles.rows and epilogue_costs.is_worth_trying(nest, flow.hinted):
            unread[step.result] = _Product(place, step, nest)
            record_choice(program, step, "the library, since no kernel of ours reads it")
    memory, replaced = _Memory(program), Changes()
    for place, reader in enumerate(program.steps):
        if type(reader) is Nest and not reader.horizontal and not reader.given:
            read = [unread.pop(buffer) for buffer in dict.fromkeys(reader.reads()) if buffer in unread]
            replaced |= _choose(flow, memory, place, read, program) if read else {}
    program.steps = [new for place, step in enumerate(program.steps) for new in replaced.get(place, [step])]


def _suits_tensor_cores(step: Step, program: Program) -> bool:
    """Only with `wgmma` are our products measured to be level with the library's."""
    if not isinstance(step, Call) or step.target not in _PRODUCTS or not step.result.plain:
        return False
    target = program.target(step.result.device)
    return step.result.dtype in _DTYPES and target.is_gpu and target.architecture.has_wgmma


def _choose(flow: Dataflow, memory: _Memory, place: int, read: list[_Product], program: Program) -> Changes:
    """Fuses the products that one step reads, if that is faster. Records for each product what was chosen and why."""
    reader = program.steps[place]
    assert isinstance(reader, Nest)
    target, taken, nest = program.target(reader.device), list[_Product](), None
    epilogue, *rest = _cut_before_norm(reader, {each.result for each in read})
    for each in sorted(read, key=lambda each: -flow.hinted(each.depth.size)):
        try:
            _check_order(flow, each, place)
            nest = _fused(flow, place, epilogue, [*taken, each], program)
            taken.append(each)
        except _Refusal as refusal:
            record_choice(program, each.call, f"the library, since {refusal}")
    if nest is None:
        return {}
    ours = epilogue_costs.fused_time(nest, flow.hinted, target)
    ours += epilogue_costs.separate_time([], rest, flow.hinted, target)
    library = epilogue_costs.separate_time([each.nest for each in taken], [reader], flow.hinted, target)
    estimates = f"about {ours:.0f} us, against {library:.0f} for the library and {reader.name}"
    if not epilogue_costs.is_clear_gain(ours, library):
        _record(program, taken, f"the library, since a generated kernel would take {estimates}")
        return {}
    if not memory.delay(taken, place, nest, rest):
        _record(program, taken, "the library, since keeping its operands for its reader would raise the peak of memory")
        return {}
    _record(program, taken, f"generated, since with its epilogue that takes {estimates}")
    for each in taken:
        take_over(each.call)
    return {place: [nest, *rest], **{each.place: [] for each in taken}}


def _record(program: Program, products: list[_Product], verdict: str) -> None:
    for each in products:
        record_choice(program, each.call, verdict)


def _cut_before_norm(reader: Nest, results: set[Buffer]) -> list[Nest]:
    """A tile never holds whole rows. But if a norm needs only what is stored anyway, such as a product's sum with a
    residual, those stores can be the epilogue, and the norm a second kernel that reads them."""
    whole = {store: set(postorder([store.value])) for store in reader.stores if len(store.axes) == len(reader.axes)}
    products = [read for result in results for read in loads_of(reader, result)]
    late = [store for store, exprs in whole.items() if not exprs.isdisjoint(reader.folds)]
    early = tuple(store for store, exprs in whole.items() if store not in late and not exprs.isdisjoint(products))
    if not late or not fills_its_buffers(first := replace(reader, stores=early)):
        return [reader]
    rewrite = Rewriter()
    rewrite.done = {store.value: load(store.buffer, store.index) for store in early}
    second = replace(reader, stores=tuple(store.rewritten(rewrite) for store in reader.stores if store not in early))
    return [first, second] if results.isdisjoint(second.reads()) else [reader]


def _check_order(flow: Dataflow, product: _Product, place: int) -> None:
    if min(flow.readers[product.result]) < place or flow.writers[product.result] != {product.place}:
        raise _Refusal("another step needs its result first")
    if not flow.may_wait(product.nest, product.place, place):
        raise _Refusal("its operands may change before its result is read")


def _fused(flow: Dataflow, place: int, reader: Nest, products: list[_Product], program: Program) -> TiledProduct:
    if any(read.operands[0] is not TRUE for read in loads_of(reader, products[0].result)) and not reader.folds:
        # A concatenation reads it once for each piece, and then becomes a store for each.
        reader = with_pieces_unrolled(Group.of(0, reader).as_nest(reader.writes()), program.target(reader.device))
    nest = _over_rows_and_columns(flow, reader, products[0].result)
    _check_epilogue(nest)
    # The shallow products come first, so that the deep one can add to what they give.
    sizes = sorted(dict.fromkeys(each.depth.size for each in products), key=flow.hinted)
    depths = {size: Axis(size) for size in sizes}
    for each in products:
        loads = _whole_loads(nest, each.result)
        if each.result in flow.outputs or flow.readers[each.result] != {place}:
            kept = (Store(each.result, read.detail.index, read, (*nest.rows, *nest.columns)) for read in loads)
            nest = replace(nest, stores=(*kept, *nest.stores))
        longer = inlined(nest, each.nest, {each.depth: Index.of(depths[each.depth.size])})
        assert isinstance(longer, TiledProduct)
        nest = longer
    nest = replace(nest, axes=(*nest.rows, *nest.columns, *depths.values()))
    if not all(nest.operand(read) for depth in nest.depths for read in nest.operands_over(depth)):
        raise _Refusal("its operands' rows are not dense multiples of 16 bytes")
    symbols = {symbol for axis in nest.axes if type(axis.size) is not int for symbol in axis.size.free_symbols}
    if not symbols <= program.hints.keys():
        raise _Refusal("its size depends on data")
    nest = with_cheap_tanh(nest if program.rounds_every_op else with_sums_merged(nest))
    if not epilogue_costs.fits(nest, program.target(nest.device)):
        raise _Refusal("its reader is too large for an epilogue")
    return nest


def _over_rows_and_columns(flow: Dataflow, reader: Nest, result: Buffer) -> TiledProduct:
    """The reader, with its axes cut where a row of the result ends."""
    index = next((read.detail.index for read in loads_of(reader, result)), Index())
    axes = [axis for axis in reader.axes if axis.size != 1]
    if not index.is_affine() or index.axes != set(axes):
        raise _Refusal(_IRREGULAR)
    columns = sorted(axes, key=lambda axis: -flow.hinted(index.terms[axis]))
    rows: list[Axis] = []
    left, mapping = result.shape[0], {axis: Index() for axis in reader.axes if axis.size == 1}
    while left != 1 and columns:
        axis = columns.pop(0)
        if (rest := exact_quotient(left, axis.size)) is not None:
            rows, left = [*rows, axis], rest
        elif (beyond := exact_quotient(axis.size, left)) is not None:
            outer, inner = Axis(left), Axis(beyond)
            rows, columns, left = [*rows, outer], [inner, *columns], 1
            mapping[axis] = flattened([outer, inner])
        else:
            break
    if left != 1 or not columns:
        raise _Refusal(_IRREGULAR)
    rewrite = Rewriter(mapping)
    stores = tuple(store.rewritten(rewrite) for store in reader.stores)
    return TiledProduct(
        reader.device, (*rows, *columns), stores, reader.origins, rows=tuple(rows), columns=tuple(columns)
    )


def _whole_loads(nest: TiledProduct, result: Buffer) -> list[Expr]:
    """The loads of a result, which must read it whole or cut into equal ranges of columns."""
    loads, width = loads_of(nest, result), product(axis.size for axis in nest.columns)
    first = flattened(nest.rows) * result.shape[1] + flattened(nest.columns)
    pieces = {first + width * number for number in range(len(loads))}
    is_whole = (product(axis.size for axis in nest.rows), product([width, len(loads)])) == result.shape
    if not is_whole or {read.detail.index for read in loads if read.operands[0] is TRUE} != pieces:
        raise _Refusal(_IRREGULAR)
    return loads


def _check_epilogue(nest: TiledProduct) -> None:
    written = nest.writes()
    is_new = all(buffer.owned for buffer in written) and set(memories(written)).isdisjoint(memories(nest.reads()))
    if not is_new or any(store.combine or not store.index.is_affine() for store in nest.stores):
        raise _Refusal("its reader scatters, or updates a tensor in place")
    if any(store.mask is not TRUE for store in nest.stores):
        raise _Refusal("its reader stores only some elements")
    folded = {frozenset(fold.detail.axes) for fold in nest.folds}
    everything, sides = frozenset(nest.axes), [frozenset(nest.rows), frozenset(nest.columns)]
    in_tile = [root for store in nest.tile_stores for root in store.roots()]
    in_tile += [operand for fold in nest.folds for operand in fold.operands]
    results = [everything, *(everything - axes for axes in folded)]
    if (
        len(folded) > 1
        or any(axes not in sides for axes in folded)
        or any(fold.op != "reduce" or fold.detail.kind not in PLAIN_OPS for fold in nest.folds)
        or not set(nest.folds).isdisjoint(postorder(in_tile))
        or any(frozenset(store.axes) not in results for store in nest.stores)
    ):
        raise _Refusal("its reader needs whole rows or columns at once")
