"""Kernels written straight in the IR, so that these tests need no front end."""

import functools

import numpy as np
import pytest
import torch

from torch_tiles.codegen.cpu import compile_function
from torch_tiles.ir import Builder, Parameter, PointerType, TileType, Value, types
from torch_tiles.ir.passes import optimize

DTYPES = {
    torch.bool: types.int1,
    torch.float8_e4m3fn: types.float8e4nv,
    torch.float8_e5m2: types.float8e5,
    **{getattr(torch, n): getattr(types, n) for n in ("float16", "bfloat16", "float32", "float64")},
    **{getattr(torch, f"{u}int{n}"): getattr(types, f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)},
}


class Kernel(Builder):
    """`k.add(x, 1)` appends that op, broadcasting its operands and making constants of Python numbers."""

    def __init__(self, *arguments, distinct=True):
        scalars = {int: types.int32, float: types.float32}
        kinds = [scalars.get(type(a)) or PointerType(DTYPES[a.dtype]) for a in arguments]
        super().__init__("probe", [Parameter(f"a{i}", kind, distinct=distinct) for i, kind in enumerate(kinds)])
        self.arguments, self.parameters = arguments, self.block.arguments

    def __getattr__(self, opcode):
        def append(*operands, **attributes):
            results = self.op(opcode.rstrip("_"), *self.aligned(operands), **attributes).results
            return results[0] if len(results) == 1 else results

        return append

    def aligned(self, operands):
        values = [x for x in operands if isinstance(x, Value)]
        shape = tuple(np.broadcast_shapes(*(value.shape for value in values)))
        numbers = [v.dtype for v in values if not v.dtype.is_bool()] or [types.int32]
        operands = [x if isinstance(x, Value) else self.constant(x, numbers[0]) for x in operands]
        return [self.to_shape(value, shape) for value in operands]

    def to_shape(self, value, shape):
        while 0 < len(value.shape) < len(shape):
            value = self.value("expand_dims", value, axis=0)
        return value if value.shape == shape else self.value("broadcast", value, shape=shape)

    def iota(self, *shape):
        """Each element's place in row-major order."""
        total = self.constant(0, types.int32)
        for axis, size in enumerate(shape):
            line = self.value("arange", start=0, size=size)
            line = self.value("reshape", line, shape=tuple(size if d == axis else 1 for d in range(len(shape))))
            total = self.add(self.mul(total, size), line)
        return total

    def read(self, position):
        return self.load(self.offset(self.parameters[position], self.iota(*self.arguments[position].shape)))

    def write(self, position, value):
        self.store(self.offset(self.parameters[position], self.iota(*value.shape)), value)

    def fold(self, opcode, combine, *operands, **attributes):
        """`combine` is an opcode, or a function of the combiner's arguments."""
        with self.region([TileType(x.element) for x in operands] * 2) as block:
            combined = (
                getattr(self, combine)(*block.arguments) if isinstance(combine, str) else combine(*block.arguments)
            )
            self.op("yield", *(combined if isinstance(combined, tuple) else [combined]))
        return getattr(self, opcode)(*operands, regions=[block], **attributes)

    def loop(self, bounds, body, *carried):
        bounds = [x if isinstance(x, Value) else self.constant(x, types.int32) for x in bounds]
        with self.region([bounds[0].type, *(value.type for value in carried)]) as block:
            self.op("yield", *body(*block.arguments))
        return self.op("for", *bounds, *carried, regions=[block]).results

    @functools.cached_property
    def compiled(self):
        optimize(self.function)
        return compile_function(self.function)

    def run(self, grid=(1, 1, 1), threads=1, compiled=None):
        arguments = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in self.arguments]
        (compiled or self.compiled).load()(*grid, threads, *arguments)


@pytest.fixture(scope="session")
def kernel():
    return Kernel


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
