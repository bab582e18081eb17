"""Computes large matrix products inside the kernel that reads them, which so becomes their epilogue.

It runs after fusion, when a reader is all that it will be. The reader takes in every product that it can, and cost
decides between that one kernel and the library's calls followed by the reader.
"""

from __future__ import annotations

import torch

from torch_tiles.fx_lowering.fusion.inlining import Dataflow
from torch_tiles.fx_lowering.fusion.merge import Refusal
from torch_tiles.fx_lowering.loop_passes.epilogues.cutting import Cut, cuts
from torch_tiles.fx_lowering.loop_passes.epilogues.joining import Product, joined
from torch_tiles.fx_lowering.loop_passes.order_steps import Lifetimes
from torch_tiles.fx_lowering.loop_passes.product_calls import record_choice, take_over
from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Program, Step, View
from torch_tiles.fx_lowering.loops.sizes import product
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct
from torch_tiles.fx_lowering.plans import epilogue_costs
from torch_tiles.fx_lowering.plans.product_costs import may_use_tensor_cores

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)

Changes = dict[int, list[Step]]  # the new steps for some places


class _Memory:
    """A product that waits for its reader holds its operands meanwhile, and not its result."""

    def __init__(self, program: Program) -> None:
        lifetimes = Lifetimes(program)
        self.bytes, self.spans = lifetimes.bytes, lifetimes.spans(program.steps)
        self.in_use = lifetimes.in_use(program.steps)
        self.peak, self.hinted = max(self.in_use), program.hinted()

    def delay(self, products: list[Product], place: int, fused: TiledProduct, cut: Cut) -> bool:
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
        unborn = sum(self.bytes[buffer] for nest in cut.after for buffer in set(nest.writes()) if buffer.owned)
        passed_on = {store.buffer for store in (*fused.tile_stores, *(s for nest in cut.before for s in nest.stores))}
        passed_on -= self.bytes.keys()
        in_use[place] += sum(self.hinted(product(buffer.shape)) * buffer.dtype.itemsize for buffer in passed_on)
        if max([*in_use[min(each.place for each in products) : place], in_use[place] - unborn]) > self.peak:
            return False
        self.in_use = in_use
        self.spans |= {buffer: (self.spans[buffer][0], max(self.spans[buffer][1], place)) for buffer in operands}
        return True


def fuse_epilogues(program: Program) -> None:
    calls = {place: step for place, step in enumerate(program.steps) if _suits_tensor_cores(step, program)}
    if not calls or program.keeps_library_products:
        return
    flow, unread = Dataflow(program), dict[Buffer, Product]()
    for place, step in calls.items():
        assert isinstance(step, Call)
        if (each := Product.of(place, step, flow)) and epilogue_costs.is_worth_trying(each.nest, flow.hinted):
            unread[step.result] = each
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
    if not all(isinstance(each, View) and each.buffer.plain and 0 not in each.shape for each in step.args):
        return False
    target = program.target(step.result.device)
    return may_use_tensor_cores(step.result.dtype) and target.is_gpu and target.architecture.has_wgmma


def _choose(flow: Dataflow, memory: _Memory, place: int, read: list[Product], program: Program) -> Changes:
    """Fuses the products that one step reads, if that is faster. Records for each product what was chosen and why."""
    reader = program.steps[place]
    assert isinstance(reader, Nest)
    for cut in cuts(reader, [each.result for each in read]):
        taken, nest = list[Product](), None
        for each in sorted(read, key=lambda each: -flow.hinted(each.depth.size)):
            try:
                nest = joined(flow, place, cut, [*taken, each], program)
                taken.append(each)
            except Refusal as refusal:
                record_choice(program, each.call, f"the library, since {refusal}")
        if nest is None:
            continue
        cut = Cut([*(copy for each in taken for copy in each.copies), *cut.before], nest, cut.after)
        wins, verdict = _compare(nest, cut, taken, reader, program)
        if wins and not memory.delay(taken, place, nest, cut):
            wins, verdict = False, "keeping its operands for its reader would raise the peak of memory"
        for each in taken:
            record_choice(program, each.call, f"{'generated' if wins else 'the library'}, since {verdict}")
            if wins:
                take_over(each.call)
        if wins:
            return {place: cut.steps, **{each.place: [] for each in taken}}
    return {}


def _compare(nest: TiledProduct, cut: Cut, taken: list[Product], reader: Nest, program: Program) -> tuple[bool, str]:
    """Whether the generated kernels beat the library's calls and the reader, and why."""
    target, hinted = program.target(reader.device), program.hinted()
    ours = epilogue_costs.fused_time(nest, hinted, target)
    ours += epilogue_costs.separate_time([], [*cut.before, *cut.after], hinted, target)
    library = epilogue_costs.separate_time([each.nest for each in taken], [reader], hinted, target)
    if program.fastest_steps and epilogue_costs.may_gain(ours, library):
        winner = program.fastest_steps([[*(each.call for each in taken), reader], cut.steps], program)
        if winner is not None:
            return winner == 1, f"that was faster when both were timed with {reader.name}"
    estimates = f"about {ours:.0f} us, against {library:.0f} for the library and {reader.name}"
    if epilogue_costs.is_clear_gain(ours, library):
        return True, f"with its epilogue that takes {estimates}"
    return False, f"a generated kernel would take {estimates}"
