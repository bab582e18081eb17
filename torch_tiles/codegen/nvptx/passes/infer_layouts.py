"""Layout inference: the layouts that values arise in. A value with none can be made in whatever layout needs it.

    cols = arange(0, 768)                      none: an index
    w = load(weight + cols)[None, :]           none: it is broadcast, so it follows its user
    x = load(src + rows[:, None] * 768 + cols) the blocked layout of [4, 768] along dimension 1
    s = sum(x * x, 1)                          that layout without dimension 1
    y = x * w                                  x's

All accesses of one shape and one contiguous dimension share a layout, whatever their types.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch_tiles.codegen.analysis.facts import UNBOUNDED
from torch_tiles.codegen.nvptx.layouts.blocked import Usage, blocked_layout, widest_access
from torch_tiles.codegen.nvptx.layouts.mma import (
    DotPlan,
    Split,
    as_accumulated,
    plan_dot,
    wgmma_layout,
    wgmma_rows_layout,
)
from torch_tiles.codegen.nvptx.layouts.registers import LANE_DIGITS, Layout
from torch_tiles.codegen.nvptx.passes.direct_operands import load_directly
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.merge_reductions import identities_of
from torch_tiles.devices import CACHE_LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES
from torch_tiles.ir import OPS, Block, Op, Shape, Value
from torch_tiles.ir.ops import ACCESSES, CONTROL_FLOW, DOTS, FOLDS, ONE_TO_ONE_VIEWS
from torch_tiles.ir.provenance import value_flows

_ITERATIONS = 8  # a guess at how often a loop runs
_STRIDED_LOAD_BYTES = 8  # between neighbouring lanes
_MANY_TOTALS = 8  # in a thread; with fewer, sharing them out saves less than a later change of layout may cost


class LayoutInference:
    def __init__(self, kernel: KernelIR) -> None:
        self.facts, self.cta, self.arch = kernel.facts, kernel.cta, kernel.arch
        self._inferred: dict[Value, tuple[Layout, ...]] = {}
        self._blocked: dict[tuple[Shape, int], Layout] = {}
        self._fragments: set[Layout] = set()
        ops = list(kernel.body.walk())
        # Rings keep their memory through an epilogue, which then has little room to change layouts in.
        self._beside_rings = {op.result.shape for op in ops if op.opcode == "wgmma" and kernel.rings}
        self._spread = _feeding(ops, (op.operands[0] for op in ops if op.opcode == "broadcast"))
        self._usage = _usage_by_shape(kernel.body)
        self._streams: dict[tuple[Shape, int], list[Op]] = defaultdict(list)
        self._strided: dict[Shape, list[Op]] = defaultdict(list)
        for op in (op for op in ops if op.opcode in ACCESSES):
            if (dim := self._stream_dim(op)) is not None:
                self._streams[op.operands[0].shape, dim].append(op)
            elif self._spread.isdisjoint(op.results):
                self._strided[op.operands[0].shape].append(op)
        dots = [op for op in ops if op.opcode in DOTS]
        split = _split_of(ops, dots)
        self.dots: dict[Op, DotPlan] = {op: plan_dot(op, self.cta, self.arch, split) for op in dots}
        computed = _fed_by(ops, (op.result for op in dots))
        self._direct: dict[Value, Layout] = {}  # loads that go straight into fragments
        for op in dots:
            if op.opcode == "dot" and op.operands[0] in computed:
                self.dots[op] = as_accumulated(self.dots[op])
            self.dots[op], direct = load_directly(op, self.dots[op], self.facts)
            self._direct = direct | self._direct
        self._fragments.update(self._direct.values())
        for plan in self.dots.values():
            self._fragments.update(layout for layout in (plan.a, plan.b, plan.total) if layout.shape)
        self._visit(kernel.body)

    def __getitem__(self, value: Value) -> tuple[Layout, ...]:
        """The layouts that the value's sources are in, the one dearest to leave first."""
        return self._inferred.get(value, ())

    def first(self, values: Sequence[Value], shape: Shape) -> Layout:
        return next(iter(self._merged(values)), None) or self._as_staged(values) or self.plain(shape)

    def _as_staged(self, values: Sequence[Value]) -> Layout | None:
        """For tiles that come from a buffer, the layout that reads it in vectors."""
        pending, seen = list(values), set()
        while pending:
            if (op := pending.pop().producer) is not None and op not in seen:
                seen.add(op)
                if op.opcode == "read_shared":
                    shape, buffer, itemsize = op.result.shape, op.attributes["buffer"], op.result.dtype.itemsize
                    return blocked_layout(
                        self.cta, shape, buffer.fast, VECTOR_BYTES // itemsize, itemsize, self._usage[shape]
                    )
                pending += op.operands if OPS[op.opcode].elementwise else ()
        return None

    def plain(self, shape: Shape) -> Layout:
        """The layout for a tile that nothing else decides."""
        if not shape:
            return self.cta.replicated()
        dims = [dim for other, dim in self._streams if other == shape]
        return self._blocked_along(shape, dims[0] if dims else max(range(len(shape)), key=lambda d: (shape[d] > 1, d)))

    def after_reducing(self, op: Op, layout: Layout) -> Layout:
        """Down a dot's columns each thread has many totals. Lanes share those out, unless a broadcast needs them."""
        axis = op.attributes["axis"]
        result = layout.without(axis)
        is_many = layout in self._fragments and result.register_count >= _MANY_TOTALS
        if not is_many or not self._spread.isdisjoint(op.results) or identities_of(op.regions[0]) is None:
            return result
        lanes = [position for position in layout.positions(axis) if position in self.cta.lanes]
        return result if any(map(result.has_padding, range(len(result.shape)))) else result.scattered(lanes)

    def for_access(self, op: Op, offered: Iterable[Layout]) -> Layout:
        """The first layout on offer in which the access is efficient, or else its own."""
        if op.results and op.results[0] in self._direct:
            return self._direct[op.results[0]]
        shape, dim = op.operands[0].shape, self._stream_dim(op)
        own = self.plain(shape) if dim is None else self._blocked_along(shape, dim)
        return next((layout for layout in offered if self._suits(op, layout, own)), own)

    def _suits(self, op: Op, layout: Layout, own: Layout) -> bool:
        dim = self._stream_dim(op)
        if dim is None:
            return op.opcode != "load" or layout not in self._fragments or op.result in self._spread
        if layout == own or own.register_count == 1:
            return True
        is_fragment = layout in self._fragments
        if not is_fragment and layout.run(dim) % min(self._width(op, dim), own.run(dim)):
            return False
        stretch = layout.run(dim)
        for digit in sorted(layout.threads[:LANE_DIGITS], key=lambda digit: digit.stride):
            if digit.dim == dim and digit.stride == stretch:
                stretch *= digit.size
        itemsize = op.operands[0].dtype.itemsize
        if is_fragment:  # accumulators of 32 bits fill a sector in each row
            return (
                op.opcode == "store" and stretch * itemsize >= SECTOR_BYTES and self._width(op, dim) >= layout.run(dim)
            )
        # Rows shorter than a sector share it with their neighbours, which only the access's own layout keeps together.
        wanted = min(2 * SECTOR_BYTES // itemsize, max(layout.shape[dim], SECTOR_BYTES // itemsize))
        return stretch >= wanted and layout.run(dim) * itemsize <= 2 * SECTOR_BYTES

    def _stream_dim(self, op: Op) -> int | None:
        """The dimension along which the access is contiguous, unless it is a load that will be broadcast."""
        pointer = op.operands[0]
        if op.opcode == "load" and op.result in self._spread:
            return None
        fact = self.facts[pointer]
        dims = [dim for dim, size in enumerate(pointer.shape) if size > 1 and fact.contiguity(dim) > 1]
        return max(reversed(dims), key=lambda dim: min(fact.contiguity(dim), pointer.shape[dim]), default=None)

    def _width(self, op: Op, dim: int) -> int:
        pointer = op.operands[0]
        widest = widest_access(op, self.arch) // pointer.dtype.itemsize
        return min(self.facts[pointer].aligned_run(dim), widest)

    def _blocked_along(self, shape: Shape, dim: int) -> Layout:
        if (shape, dim) not in self._blocked:
            accesses = self._streams.get((shape, dim), [])
            narrowest = min((op.operands[0].dtype.itemsize for op in accesses), default=4)
            # The narrowest type wants a whole vector, as far as the other accesses allow.
            wanted = max((self._width(op, dim) for op in accesses), default=1)
            run = min([wanted, *(self._longest_run(op, dim) for op in (*accesses, *self._strided[shape]))])
            beside = dim == 1 and shape in self._beside_rings and wgmma_rows_layout(self.cta, shape, run, narrowest)
            self._blocked[shape, dim] = beside or blocked_layout(
                self.cta, shape, dim, run, narrowest, self._usage[shape]
            )
        return self._blocked[shape, dim]

    def _longest_run(self, op: Op, dim: int) -> int:
        """A longer one would spread each of the access's instructions over sectors that it uses little of."""
        pointer = op.operands[0]
        itemsize, step = pointer.dtype.itemsize, abs(self.facts[pointer].runs[dim].step)
        if self._stream_dim(op) == dim:
            # L2 takes half a sector as slowly as a whole one, which matters where stores are much of the work.
            fills_sectors = op.opcode == "store" and itemsize <= 4 and not self._usage[pointer.shape].folds
            return (VECTOR_BYTES if fills_sectors else SECTOR_BYTES) // itemsize
        if step < 2 or step * itemsize >= CACHE_LINE_BYTES:
            return UNBOUNDED
        return 2 if op.opcode == "load" and 2 * step * itemsize <= _STRIDED_LOAD_BYTES else 1

    def _merged(self, values: Iterable[Value]) -> tuple[Layout, ...]:
        found = dict.fromkeys(layout for value in values for layout in self[value])
        return tuple(sorted(found, key=lambda layout: layout not in self._fragments))

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.opcode in CONTROL_FLOW:
                self._visit_control_flow(op)
            elif op.opcode == "wait_dots":
                self._inferred.update({result: (wgmma_layout(self.cta, result.shape),) for result in op.results})
            elif op.results and op.results[0].shape:
                self._inferred.update(dict.fromkeys(op.results, self._derive(op)))

    def _visit_control_flow(self, op: Op) -> None:
        """A loop's values live where its body makes them, so the body is seen once before they have a layout."""
        for _ in range(1 if op.opcode == "if" else 2):
            for region in op.regions:
                self._visit(region)
            sources = defaultdict(list)
            for source, target in reversed(list(value_flows(op))):
                sources[target].append(source)
            self._inferred.update({target: self._merged(values)[:1] for target, values in sources.items()})

    def _derive(self, op: Op) -> tuple[Layout, ...]:
        shape, merged = op.results[0].shape, self._merged(op.operands)
        match op.opcode:
            case "load" if op.result in self._direct:
                return (self._direct[op.result],)
            case "load" if self._stream_dim(op) is not None and self.for_access(op, ()).register_count > 1:
                return (self.for_access(op, merged),)
            case "load":
                return merged
            case "atomic" | "atomic_cas":
                return (self.for_access(op, merged),)
            case "dot" | "wgmma":
                return (self.dots[op].total,)
            case "reduce":
                return (self.after_reducing(op, self.first(op.operands, op.operands[0].shape)),)
            case "scan":
                return (self.first(op.operands, shape),)
            case "gather":
                return (self.first(op.operands[1:], shape),)
            case "expand_dims":
                return tuple(layout.with_axis(op.attributes["axis"]) for layout in merged)
            case "permute":
                return tuple(layout.permuted(op.attributes["order"]) for layout in merged)
            case "reshape":
                reshaped = tuple(found for layout in merged if (found := layout.reshaped(shape)))
                return reshaped or ((self.plain(shape),) if merged else ())
            case "join":
                return tuple(layout.with_axis(len(shape) - 1, 2) for layout in merged)
            case "split":
                return tuple(layout.without(len(shape)) for layout in merged)
        return merged if OPS[op.opcode].elementwise else ()


def _feeding(ops: list[Op], ends: Iterable[Value]) -> set[Value]:
    """The values that reach one of `ends` element by element."""
    found = set(ends)
    for op in reversed(ops):
        passes_on = (
            OPS[op.opcode].elementwise
            or op.opcode in ("load", "gather_shared", "wait_dots")
            or op.opcode in ONE_TO_ONE_VIEWS
        )
        if passes_on and not found.isdisjoint(op.results):
            found.update(op.operands)
    return found


def _split_of(ops: list[Op], dots: list[Op]) -> Split:
    """One for the whole kernel, so that results of one shape have one layout."""

    def is_computed(value: Value) -> bool:
        while value.producer is not None and value.producer.opcode in ("permute", "cast"):
            value = value.producer.operands[0]
        return value.producer is not None and OPS[value.producer.opcode].elementwise

    factors = _feeding(ops, (op.operands[0] for op in dots))
    if any(op.result in factors for op in dots):
        return Split.ROWS
    only_second = all(is_computed(op.operands[1]) and not is_computed(op.operands[0]) for op in dots)
    return Split.COLUMNS if only_second else Split.SQUARE


def _fed_by(ops: list[Op], starts: Iterable[Value]) -> set[Value]:
    """The values that come from one of `starts` element by element."""
    found = set(starts)
    for op in ops:
        if OPS[op.opcode].elementwise or op.opcode == "wait_dots" or op.opcode in CONTROL_FLOW:
            sources = [*op.operands, *(value for region in op.regions for value in region.yielded)]
            found.update(op.results if not found.isdisjoint(sources) else ())
    return found


def frequencies(block: Block, iterations: int = 1) -> dict[Value, int]:
    """A guess at how often each value is made."""
    found = dict.fromkeys([*block.arguments, *(result for op in block.ops for result in op.results)], iterations)
    for op in block.ops:
        for region in op.regions:
            found |= frequencies(region, iterations if op.opcode == "if" else iterations * _ITERATIONS)
    return found


def _usage_by_shape(body: Block) -> dict[Shape, Usage]:
    usage: dict[Shape, Usage] = defaultdict(Usage)
    busiest: dict[Shape, int] = defaultdict(int)
    accessed: dict[Shape, int] = defaultdict(int)  # how often the busiest access runs

    def visit(block: Block, iterations: int) -> None:
        for op in block.ops:
            for value in op.operands:
                busiest[value.shape] = max(busiest[value.shape], iterations)
            if op.opcode in ACCESSES or op.opcode in ("copy", "read_shared"):
                shape = (op.results or op.operands)[-1].shape
                accessed[shape] = max(accessed[shape], iterations)
            if op.opcode == "scan":
                usage[op.operands[0].shape].scanned.add(op.attributes["axis"])
            if op.opcode in FOLDS:
                folds, axis = usage[op.operands[0].shape].folds, op.attributes["axis"]
                folds[axis] = folds.get(axis, 0) + iterations * len(op.operands)
            elif op.opcode == "broadcast" and op.operands[0].shape:
                broadcasts, source = usage[op.result.shape].broadcasts, op.operands[0].shape
                broadcasts[source] = broadcasts.get(source, 0) + iterations
            elif op.opcode in CONTROL_FLOW:
                for region in op.regions:
                    visit(region, iterations if op.opcode == "if" else iterations * _ITERATIONS)

    visit(body, 1)
    for shape, each in usage.items():
        each.folds = {axis: count / busiest[shape] for axis, count in each.folds.items()}
        each.broadcasts = {source: count / max(1, busiest[shape]) for source, count in each.broadcasts.items()}
        each.is_accessed, each.is_resident = accessed[shape] > 0, busiest[shape] > max(1, accessed[shape])
    return usage
