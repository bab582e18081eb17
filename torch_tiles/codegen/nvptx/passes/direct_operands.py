"""Finds the operands of batched dots that can go from global memory straight into `mma.sync` fragments.

A sum does not mind in which order it takes k, as long as both operands agree. So where the instruction wants a lane
to hold k = 2t, 2t + 1, 2t + 8 and 2t + 9, the lane may as well hold 16 bytes of neighbours: one load, no shared memory
and no barrier. That pays when each warp has a part of `a` to itself, as when a few rows meet a large matrix.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch_tiles.codegen.analysis.facts import Facts
from torch_tiles.codegen.nvptx.layouts.mma import DotPlan, with_long_runs
from torch_tiles.codegen.nvptx.layouts.registers import LANE_DIGITS, Layout
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.ir import OPS, Op, Value

_LANES_ALONG_K = 4


def load_directly(dot: Op, plan: DotPlan, facts: Facts) -> tuple[DotPlan, dict[Value, Layout]]:
    """The dot's plan, and the layouts of the loads that then need no conversion."""
    a, b, _ = dot.operands
    if len(a.shape) != 3 or plan.instruction is None or plan.a.positions(None):
        return plan, {}
    widest = max((_best_run(op, layout, facts) for op, layout in _sources(a, plan.a)), default=1)
    run = math.gcd(widest, a.shape[-1] // _LANES_ALONG_K)
    if a.shape[-1] % _LANES_ALONG_K or run < 2 * plan.run:
        return plan, {op.result: at for op, at in _sources(a, plan.a) if _is_scale(op, at, facts)}
    plan = with_long_runs(plan, run)
    sources, of_b = list(_sources(a, plan.a)), list(_sources(b, plan.b))
    # Lanes that are replicas would each repeat b's arithmetic, which is cheaper done once and then converted.
    is_repeated = any(position < LANE_DIGITS for position in plan.b.positions(None))
    if not (is_repeated and any(op.opcode == "mul" for op, _ in of_b)):
        sources += of_b
    loads = [(op, layout) for op, layout in sources if op.opcode == "load"]
    return plan, {op.result: at for op, at in loads if not _runs_across_k(op, at, facts)}


def _sources(root: Value, root_layout: Layout) -> Iterator[tuple[Op, Layout]]:
    """The ops that make a value element by element, back to its loads, each with the layout in which nothing moves."""
    pending: list[tuple[Value, Layout | None]] = [(root, root_layout)]
    seen = set()
    while pending:
        value, layout = pending.pop()
        if (op := value.producer) is None or layout is None or value in seen:
            continue
        seen.add(value)
        yield op, layout
        if op.opcode == "permute":
            order = list(op.attributes["order"])
            pending.append((op.operands[0], layout.permuted([order.index(dim) for dim in range(len(order))])))
        elif op.opcode == "split":
            pending.append((op.operands[0], layout.with_axis(len(layout.shape), 2)))
        elif op.opcode == "reshape":
            pending.append((op.operands[0], layout.reshaped(op.operands[0].shape)))
        elif OPS[op.opcode].elementwise:
            pending += [(operand, layout) for operand in op.operands]


def _best_run(op: Op, layout: Layout, facts: Facts) -> int:
    if op.opcode == "load" and _runs_along_k(op, layout, facts):
        return VECTOR_BYTES // op.result.dtype.itemsize
    if op.opcode == "read_shared" and op.attributes["buffer"].fast == layout.threads[0].dim:
        return 4 // op.result.dtype.itemsize  # one word, which `ldmatrix` reads without bank conflicts
    return 1


def _runs_along_k(load: Op, layout: Layout, facts: Facts) -> bool:
    k = layout.threads[0].dim
    return k is not None and facts[load.operands[0]].contiguity(k) > 1


def _runs_across_k(load: Op, layout: Layout, facts: Facts) -> bool:
    """Such a load is faster in a layout of its own."""
    is_contiguous = any(facts[load.operands[0]].contiguity(dim) > 1 < size for dim, size in enumerate(layout.shape))
    return is_contiguous and not _runs_along_k(load, layout, facts) and not _is_scale(load, layout, facts)


def _is_scale(op: Op, layout: Layout, facts: Facts) -> bool:
    """Whether it loads elements that each serve a stretch of k, and so few that their order does not matter."""
    k = layout.threads[0].dim
    return op.opcode == "load" and k is not None and facts[op.operands[0]].constancy(k) > 1
