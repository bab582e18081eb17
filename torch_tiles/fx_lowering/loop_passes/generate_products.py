"""Turns library products with few rows into contractions, and fuses their neighbours into them.

Each product is fused on trial, with what computes its weights and with what uses its result. Then cost decides
between that kernel and the library call. Last, a row or two of inputs are computed in place too.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from torch_tiles.fx_lowering.fusion.group import Group
from torch_tiles.fx_lowering.fusion.inlining import Dataflow, fills_its_buffers, inlined, loads_of
from torch_tiles.fx_lowering.loop_passes.product_calls import as_contraction, record_choice, take_over
from torch_tiles.fx_lowering.loop_passes.unpack_weights import with_codes_unrolled
from torch_tiles.fx_lowering.loop_passes.unroll_pieces import with_pieces_unrolled
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.dependencies import remove_dead_steps
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, postorder
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Call, Nest, Program
from torch_tiles.fx_lowering.plans import product_costs
from torch_tiles.runtime import Target

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, aten.mv.default)
_MOST_EXPRESSIONS = 400  # in a kernel; each is repeated for every element that a thread holds
_LEAST_WEIGHT_SHARE = 16  # a buffer with under this fraction of the weights' elements stays stored, unless it is cheap
_MOST_CHEAP_LOADS = 4  # for an element that many programs or threads repeat: the row, a residual, a gain and a bias
_LEAST_GAIN = 0.25  # microseconds, by which the estimates of small products may be off
_MANY_PRODUCTS = 4  # as in one layer of a transformer; the host issues fewer while the GPU still has earlier work

Changes = dict[int, Nest | None]  # the new step for some places


def generate_products(program: Program) -> None:
    calls = [(n, step) for n, step in enumerate(program.steps) if isinstance(step, Call) and step.target in _PRODUCTS]
    if not calls or program.keeps_library_products:
        return
    flow = Dataflow(program)
    nests = [(place, call, nest) for place, call in calls if (nest := as_contraction(call, flow)) is not None]
    small = [each for each in nests if product_costs.is_small(each[2], flow.hinted)]
    few_rows = [n for _, _, n in nests if not product_costs.why_not_generated(n, flow.hinted, program.target(n.device))]
    is_among_many = len(few_rows) >= _MANY_PRODUCTS
    for place, call, nest in (each for each in nests if each not in small):
        record_choice(program, call, _choose(flow, place, call, nest, is_among_many, program.target(nest.device)))
    # Among generated products, a call such as a mixture's router would stop launches from overlapping.
    generating = {step.device for step in flow.steps if isinstance(step, Contraction)}
    for place, call, nest in small:
        target = program.target(nest.device)
        if target.is_gpu and nest.device in generating:
            record_choice(program, call, _choose(flow, place, call, nest, True, target))
        else:
            record_choice(program, call, "the library, since it is small")
    for place, step in enumerate(flow.steps):
        if isinstance(step, Contraction):
            flow.steps[place] = _with_inputs_computed(flow, place, step, program.target(step.device))
    program.steps = [step for step in flow.steps if step is not None]
    remove_dead_steps(program)


def _choose(flow: Dataflow, place: int, call: Call, plain: Contraction, is_among_many: bool, target: Target) -> str:
    """Puts the faster of the two in the product's place, and says which and why."""
    if reason := product_costs.why_not_generated(plain, flow.hinted, target):
        return f"the library, since {reason}"
    nest, spared = _with_weights_computed(flow, place, plain)
    if not nest.is_quantised and (why := product_costs.why_not_dense(plain, is_among_many, flow.hinted, target)):
        return f"the library, since {why}"
    changes = _in_its_readers(flow, place, nest, target) or {place: nest}
    replaced = (flow.steps[other] for other in changes)  # products that are generated already may share its kernel
    ours = _generated_time(flow, changes.values(), target) - _generated_time(flow, replaced, target)
    library = product_costs.library_time(plain, spared, len(changes) - 1, is_among_many, flow.hinted, target)
    estimates = f"about {ours:.1f} us, against {library:.1f} for the library and the kernels that it needs"
    if library - ours < _LEAST_GAIN:
        return f"the library, since a generated kernel would take {estimates}"
    take_over(call)
    for other, step in changes.items():
        flow.put(other, step)
    return f"generated, since that takes {estimates}"


def _generated_time(flow: Dataflow, steps: Iterable[object], target: Target) -> float:
    nests = (with_codes_unrolled(step) for step in steps if isinstance(step, Contraction))
    return sum(product_costs.generated_time(nest, flow.hinted, target) for nest in nests)


def _with_weights_computed(flow: Dataflow, place: int, nest: Contraction) -> tuple[Contraction, list[Nest]]:
    """Also gives the nests that are then not needed, if the weights' other users fuse them too."""
    least = flow.points(nest.terms[0].operands[1].axes) / _LEAST_WEIGHT_SHARE
    spared: list[Nest] = []
    fused, pending = {place}, [each.detail.buffer for each in nest.weight_loads]
    while pending:
        buffer = pending.pop()
        if (found := flow.definition(buffer)) is None or found[0] in fused:
            continue
        start, writer = found
        others = (flow.steps[reader] for reader in flow.readers[buffer] - fused)
        is_worthwhile = flow.points(writer.axes) >= least or (writer.loads and _is_cheap(writer.exprs))
        if writer.folds or not is_worthwhile or not flow.may_wait(writer, start, place):
            continue
        # The library's other calls need the stored weights anyway, unless they have as few rows.
        if not all(isinstance(other, Call) and _is_alike(other, flow.steps[place]) for other in others):
            continue
        if isinstance(trial := inlined(nest, writer), Contraction) and _is_sound(trial):
            nest = trial
            spared.append(writer)
            fused.add(start)
            pending += writer.reads()
    return nest, spared


def _is_alike(call: Call, other: object) -> bool:
    return isinstance(other, Call) and call.target is other.target and call.result.shape == other.result.shape


def _is_sound(nest: Contraction) -> bool:
    return len(nest.exprs) <= _MOST_EXPRESSIONS and nest.is_regular


def _in_its_readers(flow: Dataflow, place: int, nest: Contraction, target: Target) -> Changes | None:
    """Computes a product where it is used, as often as that repeats none of its work."""
    (buffer,) = nest.writes()
    if buffer in flow.outputs or not flow.writers[buffer] <= {place} or not fills_its_buffers(nest):
        return None
    changes: Changes = {place: None}
    room = flow.points(nest.stores[0].axes)
    for start in sorted(flow.readers[buffer]):
        if not isinstance(reader := flow.steps[start], Nest) or start in changes:
            return None
        places, reader = _with_its_users(flow, start, reader)
        if not isinstance(reader, Contraction):
            if reader.folds or not reader.stores:
                return None
            reader = with_pieces_unrolled(Group.of(0, reader).as_nest(reader.writes()), target)
        loads = loads_of(reader, buffer)
        room -= len(loads) * flow.points(reader.stores[0].axes)
        is_whole = all(each.operands[0] is TRUE and each.axes == set(reader.stores[0].axes) for each in loads)
        is_free = changes.keys().isdisjoint(places) and flow.may_wait(nest, place, places[-1])
        if room < 0 or not is_whole or not is_free or (fused := _fused(flow, nest, reader)) is None:
            return None
        changes |= {**dict.fromkeys(places), places[-1]: fused}
    return changes if len(changes) > 1 else None


def _with_its_users(flow: Dataflow, place: int, nest: Nest) -> tuple[list[int], Nest]:
    """A pointwise nest inlined into the chain of those that alone use it, and all their places."""
    places = [place]
    while not nest.folds and len(nest.stores) == 1 and flow.definition(buffer := nest.writes()[0]):
        if len(flow.readers[buffer]) != 1 or not isinstance(user := flow.steps[end := min(flow.readers[buffer])], Nest):
            break
        axes = user.stores[0].axes if user.stores else ()
        is_epilogue = bool(user.stores) and all(each.axes == set(axes) for each in loads_of(user, buffer))
        if (user.folds and not isinstance(user, Contraction)) or not is_epilogue:
            break
        if flow.points(axes) > flow.points(nest.axes) or not flow.may_wait(nest, places[-1], end):
            break
        places, nest = [*places, end], inlined(user, nest)
    return places, nest


def _fused(flow: Dataflow, product: Contraction, reader: Nest) -> Contraction | None:
    (k,) = product.roles.depth
    (depth,) = reader.roles.depth if isinstance(reader, Contraction) else (Axis(k.size),)
    if depth.size != k.size or (isinstance(reader, Contraction) and reader.dtype != product.dtype):
        return None
    nest = inlined(reader, product, {k: Index.of(depth)})
    fused = replace(product, axes=tuple(dict.fromkeys([*nest.axes, depth])), stores=nest.stores, origins=nest.origins)
    if not _is_sound(fused):
        return None
    keeps_rows = all(flow.points(a) == flow.points(b) for a, b in zip(fused.roles[:2], product.roles[:2], strict=True))
    return fused if keeps_rows else None


def _with_inputs_computed(flow: Dataflow, place: int, nest: Contraction, target: Target) -> Contraction:
    """Each program computes the inputs anew, a norm's statistics included, which spares a launch and its wait."""
    inputs = {term.operands[0] for term in nest.terms}
    if len(inputs) > 1 or not product_costs.may_compute_inputs(with_codes_unrolled(nest), flow.hinted, target):
        return nest
    (k,), inner, trial, fused = nest.roles.depth, Axis(nest.roles.depth[0].size), nest, set[int]()
    pending = [expr.detail.buffer for expr in postorder(inputs) if expr.op == "load"]
    while pending:
        buffer = pending.pop()
        if (found := flow.definition(buffer)) is None or not loads_of(trial, buffer):
            continue
        start, writer = found
        others = (flow.steps[reader] for written in writer.writes() for reader in flow.readers[written] - fused)
        folded = {fold.detail.axes for fold in writer.folds}
        is_row_fold = all(len(axes) == 1 and axes[0].size == k.size for axes in folded) and len(folded) <= 1
        if isinstance(writer, Contraction) or not is_row_fold or any(fold.op != "reduce" for fold in writer.folds):
            continue
        if not all(isinstance(other, Contraction) for other in others) or not flow.may_wait(writer, start, place):
            continue
        elsewhere = [*trial.epilogue, *postorder(term.operands[1] for term in trial.terms)]
        if any(expr.op == "load" and expr.detail.buffer in writer.writes() for expr in elsewhere):
            continue
        # A reduction's result that varies along the depth would be found anew for each element.
        if folded and any(each.axes & {k, inner} for each in loads_of(trial, buffer)):
            continue
        wider = replace(trial, axes=tuple(dict.fromkeys([*trial.axes, inner]))) if folded else trial
        result = inlined(wider, writer, {axes[0]: Index.of(inner) for axes in folded})
        assert isinstance(result, Contraction)
        if _is_sound(result) and _has_cheap_inputs(result):
            trial = result
            fused.add(start)
            pending += writer.reads()
    return trial


def _has_cheap_inputs(nest: Contraction) -> bool:
    each_element = [expr for expr in postorder([nest.terms[0].operands[0]]) if nest.roles.depth[0] in expr.axes]
    return _is_cheap(each_element)


def _is_cheap(exprs: list[Expr]) -> bool:
    is_simple = all(expr.op not in ("call", "div", "divide", "checked") or expr.detail == "tl.fma" for expr in exprs)
    return is_simple and sum(expr.op == "load" for expr in exprs) <= _MOST_CHEAP_LOADS
