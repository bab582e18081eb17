"""The index facts against enumeration, and the facts of the usual idioms."""

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from torch_tiles.codegen.analysis.facts import UNBOUNDED, Runs, analyze
from torch_tiles.ir import Builder, Parameter, PointerType, Value, types
from torch_tiles.ir.types import float32, int32

INTEGERS = [getattr(types, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
SHAPES = [(4, 16), (3, 24), (8, 6), (1, 300)]
NUMBERS = st.sampled_from([0, 1, 2, 3, 4, 5, 8, 12, 16, 48, 100, 120, 128, 250, 256, 768, -1, -4, -16, -120, 1 << 15])


def quotient(a, b):
    return abs(a) // abs(b) * (-1 if a * b < 0 else 1) if b else a


RULES = {
    **{name: getattr(int, f"__{name}__") for name in ("add", "sub", "mul", "and", "or", "xor", "neg", "abs")},
    **{name: getattr(int, f"__{name}__") for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "div": quotient,
    "rem": lambda a, b: a - b * quotient(a, b) if b else 0,
    "min": min,
    "max": max,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "select": lambda condition, a, b: a if condition else b,
    "cast": int,
}
BINARY = ["add", "sub", "mul", "div", "rem"] * 3 + ["and", "or", "xor", "min", "max", "shl", "shr"]
VIEWS = {
    "broadcast": lambda x, shape: np.broadcast_to(x, shape),
    "reshape": lambda x, shape: x.reshape(shape),
    "expand_dims": lambda x, axis: np.expand_dims(x, axis),
    "permute": lambda x, order: x.transpose(order),
}


def enumerate_block(block, known, seen):
    """Run the ops on Python's integers, and note each tile that each value ever holds."""
    seen += [(argument, known[argument]) for argument in block.arguments]
    for op in block.ops:
        inputs, attributes = [known[operand] for operand in op.operands], op.attributes
        if op.opcode == "yield":
            return inputs
        if op.opcode == "for":
            results, (body,) = inputs[3:], op.regions
            for counter in range(*map(int, inputs[:3])):
                arguments = dict(zip(body.arguments, [np.array(counter, object), *results], strict=True))
                results = enumerate_block(body, known | arguments, seen)
        elif op.opcode == "if":
            results = enumerate_block(op.regions[0 if inputs[0] else 1], known, seen)
        elif op.opcode == "constant":
            results = [np.array(attributes["value"], object)]
        elif op.opcode == "arange":
            results = [(np.arange(attributes["size"]) + attributes["start"]).astype(object)]
        elif op.opcode in VIEWS:
            results = [VIEWS[op.opcode](*inputs, **attributes)]
        else:
            dtype, exact = op.result.dtype, np.array(np.frompyfunc(RULES[op.opcode], len(inputs), 1)(*inputs), object)
            wrap = (lambda n: int(n != 0)) if op.opcode == "cast" and dtype.is_bool() else dtype.wrap
            results = [np.array(np.frompyfunc(wrap, 1, 1)(exact), object)]
            # The facts take it that arithmetic in 32 and 64 bits does not overflow, nor divide by zero.
            may_wrap = op.opcode == "cast" or (op.opcode in ("sub", "neg") and dtype.kind == "uint")
            assume(dtype.bits < 32 or may_wrap or (results[0] == exact).all())
            assume(op.opcode not in ("div", "rem") or (inputs[1] != 0).all())
        known.update(zip(op.results, results, strict=True))
        seen += zip(op.results, results, strict=True)


class RandomProgram(Builder):
    def __init__(self, draw, shape, divisor):
        super().__init__("random", [Parameter("n", int32, divisor)])
        self.draw, self.shape = draw, shape
        lines = [self.value("arange", start=self.pick([0, 0, 8, 3, -16]), size=size) for size in shape]
        rows, columns = (self.spread(self.value("expand_dims", line, axis=1 - d)) for d, line in enumerate(lines))
        self.grow([self.spread(self.block.arguments[0]), rows, columns], draw(st.integers(2, 9)), nested=False)

    def pick(self, choices):
        return choices[self.draw(st.integers(0, len(choices) - 1))]

    def spread(self, value):
        return self.value("broadcast", value, shape=self.shape)

    def partner(self, pool, value):
        if self.draw(st.booleans()):
            return self.constant(self.draw(NUMBERS), value.dtype, self.shape)
        return self.value("cast", self.pick(pool), to=value.dtype)

    def grow(self, pool, steps, nested):
        for _ in range(steps):
            pool = [*pool, self.step(pool, self.pick([*pool, pool[-1], pool[-1]]), nested)]
        return pool[-1]

    def step(self, pool, x, nested):
        kind = self.pick(["binary"] * 6 + ["cast", "cast", "unary", "select", "view"] + ["for", "if"] * (not nested))
        if kind == "binary":
            operands = [x, self.partner(pool, x)]
            return self.value(self.pick(BINARY), *operands[:: self.pick([1, 1, 1, -1])])
        if kind == "cast":
            return self.value("cast", x, to=self.pick(INTEGERS))
        if kind == "unary":
            return self.value(self.pick(["neg", "abs"]), x)
        if kind == "select":
            condition = self.value(self.pick(["lt", "le", "gt", "ge", "eq"]), x, self.partner(pool, x))
            return self.value("select", condition, self.partner(pool, x), self.partner(pool, x))
        if kind == "view":
            other = self.pick([(x.type.numel,), self.shape[::-1], (2, 2, x.type.numel // 4)])
            x = self.value("reshape", x, shape=other)
            x = self.value("permute", x, order=tuple(self.draw(st.permutations(range(len(other))))))
            return self.value("reshape", x, shape=self.shape)
        if kind == "if":
            regions = []
            for _ in range(2):
                with self.region() as region:
                    self.op("yield", self.value("cast", self.grow(pool, 1, nested=True), to=x.dtype))
                regions.append(region)
            return self.value("if", self.constant(self.pick([0, 1]), types.int1), regions=regions)
        bounds = [self.constant(n, int32) for n in self.pick([(0, 3, 1), (8, 40, 16), (4, -9, -4), (16, 0, -8)])]
        with self.region([bounds[0].type, x.type]) as body:
            last = self.grow([*pool, self.spread(body.arguments[0]), body.arguments[1]], 2, nested=True)
            self.op("yield", self.value("cast", last, to=x.dtype))
        return self.value("for", *bounds, x, regions=[body])


def check(fact, tile):
    assert np.all(tile % fact.divisor == 0)
    assert not fact.nonnegative or np.all(tile >= 0)
    for dim, runs in enumerate(fact.runs):
        lines = np.moveaxis(tile, dim, -1)
        within = np.arange(lines.shape[-1]) % runs.length
        starts = lines[..., np.arange(lines.shape[-1]) - within]
        assert (lines == starts + runs.step * within.astype(object)).all()
        assert (starts % runs.divisor == 0).all()


@settings(max_examples=600, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.data(), st.sampled_from(SHAPES), st.sampled_from([1, 4, 16]), NUMBERS)
def test_every_fact_holds(data, shape, divisor, multiple):
    function = RandomProgram(data.draw, shape, divisor).function
    facts, seen = analyze(function), []
    enumerate_block(function.body, {function.body.arguments[0]: np.array(divisor * multiple, object)}, seen)
    for value, tile in seen:
        check(facts[value], tile)


class Idioms(Builder):
    def __init__(self):
        pointer = Parameter("p", PointerType(float32), divisor=16)
        super().__init__("idioms", [pointer, Parameter("n", int32), Parameter("m", int32, divisor=16)])
        self.p, self.n, self.m = (self.value("broadcast", each, shape=(1024,)) for each in self.block.arguments)
        first = self.value("mul", self.value("program_id", axis=0), self.constant(1024, int32))
        self.i = self("add", self.value("broadcast", first, shape=(1024,)), self.value("arange", start=0, size=1024))

    def __call__(self, opcode, *operands, **attributes):
        operands = [x if isinstance(x, Value) else self.constant(x, int32, (1024,)) for x in operands]
        return self.value(opcode, *operands, **attributes)


@pytest.mark.parametrize(
    ("idiom", "expected"),
    [
        (lambda k: k.i, Runs(UNBOUNDED, 1, 1024)),
        (lambda k: k("add", k.i, 6), Runs(UNBOUNDED, 1, 2)),
        (lambda k: k("mul", k.i, 3), Runs(UNBOUNDED, 3, 1024)),
        (lambda k: k("sub", 4096, k.i), Runs(UNBOUNDED, -1, 1024)),
        (lambda k: k("rem", k.i, 768), Runs(256, 1, 256)),
        (lambda k: k("div", k.i, 768), Runs(256, 0, 1)),
        (lambda k: k("rem", k.i, 1001), Runs(1, 0, 1)),
        (lambda k: k("rem", k("sub", k.i, 1024), 256), Runs(1, 0, 1)),  # may be negative
        (lambda k: k("lt", k.i, 1000), Runs(8, 0, 1)),
        (lambda k: k("lt", k.i, k.m), Runs(16, 0, 1)),
        (lambda k: k("lt", k.i, k.n), Runs(1, 0, 1)),
        (lambda k: k("le", k.i, 1000), Runs(1, 0, 1)),  # changes after 1000, not at it
        (lambda k: k("offset", k.p, k.i), Runs(UNBOUNDED, 1, 4)),  # 16 bytes are 4 elements
        (lambda k: k("load", k("offset", k.p, k("div", k.i, 64))), Runs(64, 0, 1)),
        (lambda k: k("cast", k.i, to=types.int64), Runs(UNBOUNDED, 1, 1024)),
        (lambda k: k("cast", k.i, to=types.int8), Runs(128, 1, 128)),
        (lambda k: k("cast", k("sub", k.i, 4), to=types.uint32), Runs(4, 1, 4)),  # jumps where it passes zero
    ],
)
def test_idioms(idiom, expected):
    k = Idioms()
    value = idiom(k)
    assert analyze(k.function)[value].runs == (expected,)
