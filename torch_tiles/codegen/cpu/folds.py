"""Reductions and scans, which run the kernel's combiner on whole vectors.

A sum of 100,003 numbers with 32 lanes:

    3,125 vectors   in 49 chunks of up to 64, each summed on its own, so that rounding errors do not pile up
    3 numbers       join the first three lanes
    32 lanes        fold in halves

No identity element is needed: the first vector of a loop replaces the accumulator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.cpu.loops import Index
from torch_tiles.codegen.cpu.points import Point, Sweep, axes_of, extents_of
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.codegen.llvm import I1, I32, I64
from torch_tiles.errors import CompilationError
from torch_tiles.ir import OPS, Block, Op, Value

Numbers = list[ll.Value]  # one for each operand of the ops
_LONGEST_CHAIN = 64


class _Combiner:
    """The combiners of several ops side by side."""

    def __init__(self, tiles: Tiles, ops: Sequence[Op]) -> None:
        self.tiles, self.ops = tiles, ops
        self.operands = [operand for op in ops for operand in op.operands]

    def __call__(self, left: Numbers, right: Numbers) -> Numbers:
        combined: Numbers = []
        for op in self.ops:
            own = slice(len(combined), len(combined) + len(op.operands))
            known = dict(zip(op.regions[0].arguments, left[own] + right[own], strict=True))
            combined += self._run(op.regions[0], known)
        return [self.tiles.spread(number, llvm.lanes_of(left[0])) for number in combined]

    def _run(self, block: Block, known: dict[Value, ll.Value]) -> Numbers:
        tiles = self.tiles
        for op in block.ops:
            operands = [known[value] if value in known else tiles.scalar(value) for value in op.operands]
            if op.opcode == "if":
                for result, *sides in zip(op.results, *(self._run(side, known) for side in op.regions), strict=True):
                    lanes = next(filter(None, map(llvm.lanes_of, [*operands, *sides])), None)
                    known[result] = tiles.builder.select(*(tiles.spread(x, lanes) for x in [*operands, *sides]))
            elif op.opcode == "constant" or OPS[op.opcode].elementwise:
                known[op.result] = tiles.lower(op, operands)
            elif op.opcode != "yield":
                hint = "a combiner may do arithmetic on scalars, and branch"
                raise CompilationError(f"`{op.opcode}` cannot be part of a combiner", op.location, hint)
        return operands

    def inputs(self, point: Point) -> Numbers:
        return [self.tiles.lanes_at(operand, point) for operand in self.operands]

    def variables(self, lanes: int | None) -> Numbers:
        tiles = self.tiles
        variables = [tiles.loops.variable(tiles.arithmetic.type_of(value.element, lanes)) for value in self.operands]
        self.assign(variables, [ll.Constant(variable.allocated_type, None) for variable in variables])
        return variables

    def assign(self, variables: Numbers, numbers: Numbers) -> None:
        for variable, number in zip(variables, numbers, strict=True):
            self.tiles.builder.store(number, variable)

    def read(self, variables: Numbers) -> Numbers:
        return [self.tiles.loops.read(variable) for variable in variables]

    def select(self, condition: ll.Value, chosen: Numbers, others: Numbers) -> Numbers:
        return [self.tiles.builder.select(condition, a, b) for a, b in zip(chosen, others, strict=True)]

    def shuffle(self, numbers: Numbers, order: Sequence[int]) -> Numbers:
        """Those lanes of each vector. A single lane is a scalar."""
        builder = self.tiles.builder
        if llvm.lanes_of(numbers[0]) is None:
            return [self.tiles.spread(number, len(order) if len(order) > 1 else None) for number in numbers]
        if len(order) == 1:
            return [builder.extract_element(number, I32(order[0])) for number in numbers]
        return [llvm.shuffle(builder, number, order) for number in numbers]

    def over(
        self,
        start: ll.Value | int,
        stop: ll.Value | int,
        step: int,
        lanes: int | None,
        term: Callable[[Index], Numbers],
    ) -> Numbers:
        """Combine the terms of a range that is not empty."""
        loops, totals = self.tiles.loops, self.variables(lanes)
        with loops.count(start, stop, step) as index:
            terms = term(index)
            is_first = loops.builder.icmp_signed("==", index.value, loops.index(start).value)
            self.assign(totals, self.select(is_first, terms, self(self.read(totals), terms)))
        return self.read(totals)


def _lane_flags(flags: Sequence[bool]) -> ll.Constant:
    return ll.Constant(ll.VectorType(I1, len(flags)), [int(flag) for flag in flags])


def emit_reductions(tiles: Tiles, sweep: Sweep, axis: int, ops: Sequence[Op], also: Callable[[Point], None]) -> None:
    """Reduce along one of the sweep's dimensions, and run `also` at each point once its operands have been read."""
    combine, builder = _Combiner(tiles, ops), tiles.builder
    results = [result for op in ops for result in op.results]
    buffers = [tiles.allocate(result) for result in results if extents_of(result)]
    step, whole, left = sweep.steps(axis)

    def fold(outer: Point) -> None:
        lanes = step if step > 1 else outer.lanes

        def term(index: Index, count: int = step) -> Numbers:
            point = outer.moved(axis, index, count)
            terms = combine.inputs(point)
            also(point)
            return terms

        if whole // step <= _LONGEST_CHAIN:
            totals = combine.over(0, whole, step, lanes, term)
        else:
            span = step << ((whole // step).bit_length() + 1) // 2

            def chunk(start: Index) -> Numbers:
                stop = llvm.intrinsic(builder, "smin", builder.add(start.value, I64(span)), I64(whole))
                return combine.over(start.value, stop, step, lanes, term)

            totals = combine.over(0, whole, span, lanes, chunk)
        if left:
            rest = combine.shuffle(term(tiles.loops.index(whole), left), [lane % left for lane in range(step)])
            totals = combine.select(_lane_flags([lane < left for lane in range(step)]), combine(totals, rest), totals)
        width = step
        while width := width // 2:
            totals = combine(combine.shuffle(totals, range(width)), combine.shuffle(totals, range(width, 2 * width)))
        if not buffers:
            tiles.held.update(zip(results, totals, strict=True))
            return
        for buffer, total in zip(buffers, totals, strict=True):
            tiles.write(buffer, outer.pick([dim for dim in range(len(sweep.extents)) if dim != axis]), total)

    sweep.run(tiles.loops, fold, skip=axis)
    tiles.held.update(zip(results, buffers, strict=False))


def emit_scan(tiles: Tiles, sweep: Sweep, op: Op) -> None:
    """Each vector is scanned in log2(lanes) steps, and then combined with what the vectors before it came to."""
    combine, loops = _Combiner(tiles, [op]), tiles.loops
    axis, reverse = axes_of(op.operands[0]).index(op.attributes["axis"]), bool(op.attributes.get("reverse"))
    buffers = [tiles.allocate(result) for result in op.results]
    step, whole, left = sweep.steps(axis)

    def scan_line(outer: Point) -> None:
        carry = combine.variables(outer.lanes)

        def visit(index: Index, count: int) -> None:
            point, order = outer.moved(axis, index, count), range(count)[:: -1 if reverse else 1]
            numbers = combine.inputs(point)
            if count > 1:
                numbers = _scan_lanes(combine, combine.shuffle(numbers, order), count)
            before = combine.shuffle(combine.read(carry), [0] * count) if count > 1 else combine.read(carry)
            first = (whole if left else whole - step) if reverse else 0
            is_first = tiles.builder.icmp_signed("==", index.value, I64(first))
            numbers = combine.select(is_first, numbers, combine(before, numbers))
            combine.assign(carry, combine.shuffle(numbers, [count - 1]) if count > 1 else numbers)
            for buffer, number in zip(buffers, combine.shuffle(numbers, order) if count > 1 else numbers, strict=True):
                tiles.write(buffer, point, number)

        if left and reverse:
            visit(loops.index(whole), left)
        if whole:
            with loops.count(whole - step, -1, -step) if reverse else loops.count(0, whole, step) as index:
                visit(index, step)
        if left and not reverse:
            visit(loops.index(whole), left)

    sweep.run(loops, scan_line, skip=axis)
    tiles.held.update(zip(op.results, buffers, strict=True))


def _scan_lanes(combine: _Combiner, numbers: Numbers, lanes: int) -> Numbers:
    """In blocks of 2, 4, 8... lanes, the upper half takes in the last lane of the lower half."""
    for half in (1 << level for level in range((lanes - 1).bit_length())):
        earlier = combine.shuffle(numbers, [(lane & -half) - 1 if lane & half else lane for lane in range(lanes)])
        upper = _lane_flags([bool(lane & half) for lane in range(lanes)])
        numbers = combine.select(upper, combine(earlier, numbers), numbers)
    return numbers
