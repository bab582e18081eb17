"""Index facts: what is known of a tile's values without running the kernel.

Along each dimension a tile falls into aligned runs, inside which it is `start + step * coordinate`:

    i = pid * 1024 + arange(0, 1024)    one run, step 1, start divisible by 1024
    i % 768                             runs of 256, step 1, starts divisible by 256
    i // 768                            runs of 256, step 0
    i < 1000                            runs of 8, step 0

Lengths and divisors are powers of two, and a dimension's end may cut its last run short. Pointers count in
elements. A sign is assumed to survive arithmetic (offsets must not overflow), so it may shape an access but must
never change how a value is computed.

Two kinds of fact can be wrong in a kernel that is right. Those of `//` and `%` assume that nothing overflowed, which
holds of addresses and their masks but not of a hash. And `max_contiguous(rows % M, 128)` is a common way to ask for
vectors even where the rows do wrap, so it is believed only within one vector.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch_tiles.ir import OPS, Block, Effect, Function, Op, Value, constant_of, effect_of
from torch_tiles.ir.ops import CONTROL_FLOW, MASK_POSITION, ORDERINGS
from torch_tiles.ir.provenance import value_flows

UNBOUNDED = 1 << 30
_LOGIC = ("and", "or", "xor", "broadcast", "expand_dims")


def _power_of_two_in(number: int) -> int:
    return min(number & -number or UNBOUNDED, UNBOUNDED)


@dataclass(frozen=True, slots=True)
class Runs:
    length: int = 1
    step: int = 0
    divisor: int = 1  # of each run's first value

    def divisor_at(self, length: int) -> int:
        """What divides the values at coordinates that are multiples of `length`."""
        return self.divisor if length >= self.length else min(self.divisor, _power_of_two_in(length * self.step))

    def cut(self, length: int) -> Runs:
        length = min(length, self.length)
        return Runs(length, self.step if length > 1 else 0, self.divisor_at(length))


@dataclass(frozen=True, slots=True)
class Fact:
    runs: tuple[Runs, ...]  # by dimension
    divisor: int = 1  # of every value
    nonnegative: bool = False

    def contiguity(self, dim: int) -> int:
        """The length of the runs that count up by one."""
        return self.runs[dim].length if self.runs[dim].step == 1 else 1

    def constancy(self, dim: int) -> int:
        """The length of the runs of equal values."""
        return self.runs[dim].length if self.runs[dim].step == 0 else 1

    def aligned_run(self, dim: int) -> int:
        """The largest n such that runs of n count up by one from a multiple of n: the widest aligned access."""
        return min(self.contiguity(dim), self.runs[dim].divisor)


Facts = dict[Value, Fact]


def analyze(function: Function) -> Facts:
    """A fact for every value of the function."""
    facts: Facts = {}
    for parameter, value in zip(function.parameters, function.body.arguments, strict=True):
        unit = value.dtype.itemsize if value.element.is_ptr() else 1
        facts[value] = Fact((), max(1, parameter.divisor // unit))
    _analyze_block(function.body, facts)
    return facts


def hinted_values(body: Block) -> set[Value]:
    """The tiles whose facts rest on a promise of contiguity."""
    return _downstream(body, lambda op: op.opcode == "hint" and op.attributes["kind"] == "max_contiguous")


def steady_comparisons(body: Block) -> set[Value]:
    """The comparisons that need computing only once in each run over which the facts call them constant."""
    ops = list(body.walk())
    masks = {op.operands[MASK_POSITION[op.opcode]] for op in ops if op.opcode in MASK_POSITION and op.operands[2:]}
    for op in reversed(ops):
        if op.opcode in _LOGIC and op.result in masks:
            masks.update(op.operands)
    doubtful = _downstream(body, lambda op: op.opcode in ("div", "rem", "hint")) - masks
    return {op.result for op in ops if op.opcode in ORDERINGS and op.result not in doubtful}


def _downstream(body: Block, is_source: Callable[[Op], bool]) -> set[Value]:
    """The tiles computed from the tiles that some ops give."""
    ops = list(body.walk())
    found = {result for op in ops if is_source(op) for result in op.results if result.shape}
    flows = [flow for op in ops for flow in value_flows(op)] if found else []
    count = 0
    while count < len(found):
        count = len(found)
        for source, target in flows:
            if source in found:
                found.add(target)
    return found


def _unknown(value: Value) -> Fact:
    return Fact((Runs(),) * len(value.shape), nonnegative=value.dtype.kind == "uint")


def _analyze_block(block: Block, facts: Facts) -> None:
    for op in block.ops:
        if op.opcode in CONTROL_FLOW:
            _analyze_control_flow(op, facts)
        elif op.opcode == "assume":
            _note_assumption(op.operands[0], facts)
        else:
            for region in op.regions:
                facts.update({argument: _unknown(argument) for argument in region.arguments})
                _analyze_block(region, facts)
            for result in op.results:
                facts[result] = _infer(op, result, [facts[operand] for operand in op.operands])


def _analyze_control_flow(op: Op, facts: Facts) -> None:
    flows = list(value_flows(op))
    if op.opcode == "for":
        start, stop, step = (facts[bound] for bound in op.operands[:3])
        nonnegative = start.nonnegative and (step.nonnegative or stop.nonnegative)
        facts[op.regions[0].arguments[0]] = Fact((), min(start.divisor, step.divisor), nonnegative)
    carried: Facts = {}
    if op.opcode != "if":
        entering = op.operands[len(op.operands) - len(op.results) :]
        for receivers in (op.results, *(r.arguments[len(r.arguments) - len(entering) :] for r in op.regions)):
            carried.update(zip(receivers, (facts[value] for value in entering), strict=True))
    while True:
        inner = facts | carried  # a copy, since what a region assumes holds only inside it
        merged = dict(carried)
        for region in op.regions:
            scope = dict(inner)
            _analyze_block(region, scope)
            inner |= {value: fact for value, fact in scope.items() if value not in inner}
        for source, target in flows:
            merged[target] = _meet(merged.get(target, inner[source]), inner[source])
        if merged == carried or op.opcode == "if":
            facts.update(inner | merged)
            return
        carried = merged


def _meet(a: Fact, b: Fact) -> Fact:
    runs = []
    for x, y in zip(a.runs, b.runs, strict=True):
        length = min(x.length, y.length) if x.step == y.step else 1
        runs.append(replace(x.cut(length), divisor=min(x.divisor_at(length), y.divisor_at(length))))
    return Fact(tuple(runs), min(a.divisor, b.divisor), a.nonnegative and b.nonnegative)


def _note_assumption(condition: Value, facts: Facts) -> None:
    op = condition.producer
    if op is not None and op.opcode in ("ge", "gt") and facts[op.operands[1]].nonnegative:
        facts[op.operands[0]] = replace(facts[op.operands[0]], nonnegative=True)


def _infer(op: Op, result: Value, inputs: list[Fact]) -> Fact:
    if op.opcode in _STRUCTURAL:
        return _STRUCTURAL[op.opcode](op, inputs)
    if not (OPS[op.opcode].elementwise or op.opcode == "load") or effect_of(op) & Effect.OTHER:
        return _unknown(result)
    if op.attributes.get("pack", 1) > 1:
        return _unknown(result)
    # Equal operands give equal results, whatever the op.
    runs = tuple(Runs(min(fact.constancy(dim) for fact in inputs)) for dim in range(len(result.shape)))
    fact = replace(_unknown(result), runs=runs)
    counts = all(value.element.is_ptr() or value.dtype.is_int() for value in (*op.operands, result))
    if op.opcode not in _INTEGER_RULES or not counts:
        return fact
    fact = _INTEGER_RULES[op.opcode](op, fact, *inputs)
    if may_wrap(op, inputs[0]):
        # That never happens inside an aligned run.
        limit = 1 << (result.element.bits - 1)
        runs = tuple(r.cut(min(r.divisor, limit) if r.step == 1 else 1) if r.step else r for r in fact.runs)
        return Fact(runs, fact.divisor, result.dtype.kind == "uint")
    return replace(fact, nonnegative=fact.nonnegative or result.dtype.kind == "uint")


def may_wrap(op: Op, first: Fact) -> bool:
    """Whether an integer op wraps around in ordinary use, given the fact of its first operand."""
    if op.opcode in ORDERINGS or op.result.element.is_ptr():
        return False
    before, after = op.operands[-1].dtype, op.result.dtype
    if op.opcode == "cast":
        fits = after.bits - after.is_int_signed() >= before.bits - before.is_int_signed()
        return not (fits and (after.is_int_signed() or first.nonnegative))
    return after.bits < 32 or (not after.is_int_signed() and op.opcode in ("sub", "neg"))


def _constant(op: Op, inputs: list[Fact]) -> Fact:
    number = op.attributes["value"]
    return Fact((), _power_of_two_in(number), number >= 0) if isinstance(number, int) else Fact(())


def _arange(op: Op, inputs: list[Fact]) -> Fact:
    start = op.attributes["start"]
    divisor = _power_of_two_in(start)
    return Fact((Runs(UNBOUNDED, 1, divisor),), divisor if op.attributes["size"] == 1 else 1, start >= 0)


def _broadcast(op: Op, inputs: list[Fact]) -> Fact:
    (source,), before = inputs, op.operands[0].shape
    flat = Runs(UNBOUNDED, 0, source.divisor)
    runs = (source.runs[d] if before and before[d] == size else flat for d, size in enumerate(op.result.shape))
    return replace(source, runs=tuple(runs))


def _expand_dims(op: Op, inputs: list[Fact]) -> Fact:
    (source,), axis = inputs, op.attributes["axis"]
    return replace(source, runs=(*source.runs[:axis], Runs(UNBOUNDED, 0, source.divisor), *source.runs[axis:]))


def _reshape(op: Op, inputs: list[Fact]) -> Fact:
    (source,), before, after = inputs, op.operands[0].shape, op.result.shape
    runs = [Runs(1, 0, source.divisor)] * len(after)
    if before and after:
        shared = UNBOUNDED if before[-1] == after[-1] else _power_of_two_in(before[-1] | after[-1])
        runs[-1] = source.runs[-1].cut(shared)
    return replace(source, runs=tuple(runs))


def _hint(op: Op, inputs: list[Fact]) -> Fact:
    (source,), kind = inputs, op.attributes["kind"]
    values = [_power_of_two_in(value) for value in op.attributes["values"]]
    unit = op.result.dtype.itemsize if op.result.element.is_ptr() else 1
    if not source.runs:
        return replace(source, divisor=max(source.divisor, values[0] // unit)) if kind == "multiple_of" else source
    runs = []
    for known, value in zip(source.runs, values, strict=True):
        step = int(kind == "max_contiguous")
        if kind == "multiple_of":
            # As in Triton, this speaks of the starts of runs, which a following max_contiguous may lengthen.
            runs.append(replace(known, divisor=max(known.divisor, value // unit)))
        elif value > 1 and (known.step != step or known.length < value):
            runs.append(Runs(value, step, known.divisor_at(value)))
        else:
            runs.append(known)
    return replace(source, runs=tuple(runs))


_STRUCTURAL: dict[str, Callable[[Op, list[Fact]], Fact]] = {
    "constant": _constant,
    "program_id": lambda op, inputs: Fact((), nonnegative=True),
    "num_programs": lambda op, inputs: Fact((), nonnegative=True),
    "arange": _arange,
    "broadcast": _broadcast,
    "expand_dims": _expand_dims,
    "reshape": _reshape,
    "permute": lambda op, inputs: replace(inputs[0], runs=tuple(inputs[0].runs[d] for d in op.attributes["order"])),
    "hint": _hint,
}


def _sum(op: Op, plain: Fact, a: Fact, b: Fact) -> Fact:
    sign = -1 if op.opcode == "sub" else 1
    runs = []
    for x, y in zip(a.runs, b.runs, strict=True):
        x, y = x.cut(y.length), y.cut(x.length)
        runs.append(Runs(x.length, x.step + sign * y.step, min(x.divisor, y.divisor)))
    return Fact(tuple(runs), min(a.divisor, b.divisor), a.nonnegative and b.nonnegative and sign > 0)


def _scaled(fact: Fact, factor: int) -> Fact:
    gain = _power_of_two_in(factor)
    runs = tuple(Runs(r.length, r.step * factor, min(r.divisor * gain, UNBOUNDED)) for r in fact.runs)
    return Fact(runs, min(fact.divisor * gain, UNBOUNDED), fact.nonnegative and factor >= 0)


def _with_divisor(plain: Fact, divisor: int, nonnegative: bool) -> Fact:
    divisor = min(divisor, UNBOUNDED)
    return Fact(tuple(replace(runs, divisor=divisor) for runs in plain.runs), divisor, nonnegative)


def _product(op: Op, plain: Fact, a: Fact, b: Fact) -> Fact:
    for fact, other in ((a, op.operands[1]), (b, op.operands[0])):
        if isinstance(factor := constant_of(other), int):
            return _scaled(fact, factor)
    return _with_divisor(plain, a.divisor * b.divisor, a.nonnegative and b.nonnegative)


def _shift_left(op: Op, plain: Fact, a: Fact, b: Fact) -> Fact:
    count = constant_of(op.operands[1])
    return _scaled(a, 1 << count) if isinstance(count, int) and 0 <= count < 31 else plain


def _between_multiples(counter: Runs, bound: Runs) -> int:
    """The run length over which `counter` counts up without passing a multiple of what divides `bound`."""
    if counter.step != 1 or bound.step != 0:
        return 1
    return min(counter.length, counter.divisor, bound.length, bound.divisor)


def _quotient(op: Op, plain: Fact, a: Fact, b: Fact) -> Fact:
    if not a.nonnegative:
        return plain
    lengths = (max(p.length, _between_multiples(x, y)) for p, x, y in zip(plain.runs, a.runs, b.runs, strict=True))
    return Fact(tuple(Runs(length) for length in lengths), 1, b.nonnegative)


def _remainder(op: Op, plain: Fact, a: Fact, b: Fact) -> Fact:
    plain = _with_divisor(plain, min(a.divisor, b.divisor), a.nonnegative)
    runs = list(plain.runs)
    for dim, (x, y) in enumerate(zip(a.runs, b.runs, strict=True)):
        if a.nonnegative and (length := _between_multiples(x, y)) > 1:
            runs[dim] = Runs(length, 1, min(x.divisor_at(length), y.divisor))
    return replace(plain, runs=tuple(runs))


def _ordering(op: Op, plain: Fact, a: Fact, b: Fact) -> Fact:
    counter, bound = (a, b) if op.opcode in ("lt", "ge") else (b, a)
    triples = zip(plain.runs, counter.runs, bound.runs, strict=True)
    return replace(plain, runs=tuple(Runs(max(p.length, _between_multiples(x, y))) for p, x, y in triples))


def _select(op: Op, plain: Fact, condition: Fact, a: Fact, b: Fact) -> Fact:
    either = _meet(a, b)
    return replace(either, runs=tuple(runs.cut(condition.constancy(d)) for d, runs in enumerate(either.runs)))


def _extremum(op: Op, plain: Fact, a: Fact, b: Fact) -> Fact:
    nonnegative = (any if op.opcode == "max" else all)((a.nonnegative, b.nonnegative))
    return _with_divisor(plain, min(a.divisor, b.divisor), nonnegative)


def _cast(op: Op, plain: Fact, source: Fact) -> Fact:
    return plain if op.result.dtype.is_bool() else source


def _bitcast(op: Op, plain: Fact, source: Fact) -> Fact:
    before, after = op.operands[0], op.result
    if not (before.element.is_ptr() and after.element.is_ptr()):
        return plain
    ratio = after.dtype.itemsize // before.dtype.itemsize
    if not 0 < ratio <= source.divisor or any(r.step % ratio for r in source.runs):
        return plain
    runs = tuple(Runs(r.length, r.step // ratio, max(1, r.divisor // ratio)) for r in source.runs)
    return Fact(runs, source.divisor // ratio, source.nonnegative)


_INTEGER_RULES: dict[str, Callable[..., Fact]] = {
    **dict.fromkeys(("add", "sub", "offset"), _sum),
    **dict.fromkeys(ORDERINGS, _ordering),
    **dict.fromkeys(("min", "max"), _extremum),
    "mul": _product,
    "neg": lambda op, plain, a: _scaled(a, -1),
    "shl": _shift_left,
    "div": _quotient,
    "rem": _remainder,
    "and": lambda op, plain, a, b: _with_divisor(plain, max(a.divisor, b.divisor), a.nonnegative or b.nonnegative),
    "select": _select,
    "cast": _cast,
    "bitcast": _bitcast,
}
