"""Kernels that several of the runtime's tests launch."""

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


def blocks(meta):
    return (tt.cdiv(meta["n"], meta["BLOCK"]),)


def described(kernel):
    return {parameter.name: parameter for parameter in kernel.parameters}
