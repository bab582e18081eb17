"""Random tile programs against PyTorch. Values stay small integers, so that every dtype must agree exactly."""

import math

import torch
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

from tests.language.harness import FLOATS, SIGNED, along, assert_matches, integers, make_kernel, tl_name

MAX_ELEMENTS = 4096
SIZES = st.sampled_from([8, 3, 32, 1, 2, 4, 5, 7, 12, 16, 24, 33, 64, 96, 127, 128, 200, 768])
DTYPES = st.sampled_from(FLOATS + SIGNED)


class Program:
    """Source that computes a tile `x`, beside the value that it must have."""

    def __init__(self, draw):
        self.draw, self.lines, self.arguments = draw, [], {}
        self.dtype, shape = draw(DTYPES), []
        for _ in range(draw(st.sampled_from([2, 1, 3]))):
            shape.append(min(draw(SIZES), MAX_ELEMENTS // math.prod(shape)))
        source, self.x = self.load(shape)
        self.lines.append(f"x = {source}")

    def argument(self, value):
        name = f"arg{len(self.arguments)}"
        self.arguments[name] = value
        return name

    def axis(self):
        return self.draw(st.integers(0, self.x.ndim - 1))

    def address(self, shape, dtype):
        """A buffer with drawn strides and alignment, its view of this shape, and source for the pointers."""
        strides, extent = [0] * len(shape), 1
        for dim in self.draw(st.permutations(range(len(shape))))[::-1]:
            strides[dim], extent = extent, extent * shape[dim] + self.draw(st.sampled_from([0, 0, 1, 8]))
        start = self.draw(st.sampled_from([0, 0, 1, 4]))
        buffer = integers(-9, 10, start + extent, dtype=dtype, seed=len(self.arguments))
        terms = [f"{along(size, dim, len(shape))} * {strides[dim]}" for dim, size in enumerate(shape)]
        name = self.argument(buffer)
        return name, (shape, strides, start), " + ".join([name, str(start), *terms])

    def mask(self, shape):
        terms, inside = ["True"], torch.ones(shape, dtype=torch.bool)
        for dim, size in enumerate(shape):
            if self.draw(st.booleans()):
                limit = size - self.draw(st.integers(0, size // 2))
                terms.append(f"({along(size, dim, len(shape))} < {self.argument(limit)})")
                inside.narrow(dim, limit, size - limit).fill_(False)
        return " & ".join(terms), inside

    def load(self, shape):
        (name, view, pointers), (mask, inside) = self.address(shape, self.dtype), self.mask(shape)
        values = self.arguments[name].as_strided(*view).long()
        return f"tl.load({pointers}, mask={mask}, other=-3)", torch.where(inside, values, -3)

    def assign(self, source, value, small=True):
        if not small:
            source, value = f"({source}).to(tl.int32) % 11", value.fmod(11)
        self.lines.append(f"x = ({source}).to({tl_name(self.dtype)})")
        self.x = value.long()

    def combine(self):
        source, y = self.load([size if self.draw(st.booleans()) else 1 for size in self.x.shape])
        self.lines.append(f"y = {source}")
        x = self.x
        choices = {"x * y": x * y, "x - y": x - y, "tl.where(x > y, x, -y)": torch.where(x > y, x, -y)}
        source = self.draw(st.sampled_from(list(choices)))
        self.assign(source, choices[source], small=False)

    def cast(self):
        self.dtype = self.draw(DTYPES)
        self.assign("x", self.x)

    def permute(self):
        order = tuple(self.draw(st.permutations(range(self.x.ndim))))[::-1]
        self.assign(f"tl.permute(x, {order})", self.x.permute(order))

    def reshape(self):
        count = self.x.numel()
        rows = self.draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0]))
        self.assign(f"tl.reshape(x, {rows}, {count // rows})", self.x.reshape(rows, -1))

    def reduce(self):
        axis, name = self.axis(), self.draw(st.sampled_from(["sum", "max", "min", "argmax"]))
        keep = self.x.ndim == 1 or self.draw(st.booleans())
        function = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "argmax": torch.argmax}[name]
        source = f"tl.{name}({'x.to(tl.float32)' if name == 'sum' else 'x'}, {axis}, keep_dims={keep})"
        self.assign(source, function(self.x, axis, keepdim=keep), small=False)

    def centre(self):
        axis = self.axis()
        source = f"x - tl.sum(x.to(tl.int32), {axis}, keep_dims=True) % 5"
        self.assign(source, self.x - self.x.sum(axis, keepdim=True).fmod(5), small=False)

    def scan(self):
        axis, reverse = self.axis(), self.draw(st.booleans())
        value = self.x.flip(axis).cumsum(axis).flip(axis) if reverse else self.x.cumsum(axis)
        self.assign(f"tl.cumsum(x.to(tl.int32), {axis}, reverse={reverse})", value, small=False)

    def flip(self):
        axis = self.axis()
        self.assign(f"tl.flip(x, {axis})", self.x.flip(axis))

    def loop(self):
        axis, count = self.axis(), self.draw(st.integers(0, 3))
        self.lines += [
            f"for k in range({self.argument(count)}):",
            "    if k != 1:",
            f"        x = ((x.to(tl.int32) + tl.max(x, {axis}, keep_dims=True).to(tl.int32) + k) % 11).to(x.dtype)",
        ]
        for k in set(range(count)) - {1}:
            self.x = (self.x + self.x.amax(axis, keepdim=True) + k).fmod(11)

    def store(self):
        """End the program, and give the name of its output and what that must hold."""
        shape = list(self.x.shape)
        (name, view, pointers), (mask, inside) = self.address(shape, self.dtype), self.mask(shape)
        self.lines.append(f"tl.store({pointers}, x, mask={mask})")
        expected = self.arguments[name].clone()
        window = expected.as_strided(*view)
        window.copy_(torch.where(inside, self.x, window))
        return name, expected


STEPS = ["reduce", "permute", "combine", "scan", "centre", "reshape", "cast", "flip", "loop"]


@settings(
    max_examples=80,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # each attempt at shrinking would compile a kernel
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(data=st.data())
def test_random_programs_agree_with_pytorch(device, data):
    program = Program(data.draw)
    for step in data.draw(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5)):
        getattr(program, step)()
    output, expected = program.store()
    num_warps = data.draw(st.sampled_from([4, 1, 2, 8]))
    note("\n".join([*program.lines, f"{num_warps=}"]))
    arguments = {name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in program.arguments.items()}
    make_kernel(arguments, program.lines)[(1,)](**arguments, num_warps=num_warps)
    assert_matches(arguments[output], expected)
