"""Kernels that several of the runtime's tests launch."""

from collections import namedtuple

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def axpy(x, y, out, a, n, BLOCK: tl.constexpr = 128):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, a * tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@tt.jit
def put(out, value):
    tl.store(out, value)


@tt.jit
def increment(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


Matrix = namedtuple("Matrix", ["width", "strides"])


@tt.jit
def scaled_copy(tensors, matrix, settings):
    row, columns = tl.program_id(0), tl.arange(0, settings[1])
    x = tl.load(tensors[0] + row * matrix.strides[0] + columns * matrix.strides[1], columns < matrix.width)
    tl.store(tensors[1] + row * matrix.width + columns, x * settings[0], columns < matrix.width)


def blocks(meta):
    return (tt.cdiv(meta["n"], meta["BLOCK"]),)


def described(kernel):
    return {parameter.name: parameter for parameter in kernel.parameters}
