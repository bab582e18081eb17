"""Taking any barrier, mask or replica guard out of the compiler's PTX shows without a GPU."""

import re

import numpy as np
import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.emulator.harness import emulate
from torch_tiles.kernels import blocks

GUARD = r"@!?%p\d+\s+(?={})"


@tt.jit
def softmax(x, y, WIDTH: tl.constexpr):
    offsets = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + offsets)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + offsets, weights / tl.sum(weights, 0))


@tt.jit
def scan_in_a_loop(x, y, WIDTH: tl.constexpr):
    offsets = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + offsets)
    for _ in range(tl.num_programs(0)):
        row = tl.associative_scan(row, 0, blocks.larger)
    tl.store(y + offsets, row)


@tt.jit
def transpose(x, y, WIDTH: tl.constexpr):
    i = tl.arange(0, WIDTH)
    offsets = tl.program_id(0) * WIDTH * WIDTH + i[:, None] * WIDTH + i[None, :]
    tl.store(y + offsets, tl.trans(tl.load(x + offsets)))


@tt.jit
def reverse_through_memory(x, y, WIDTH: tl.constexpr):
    start, i = tl.program_id(0) * WIDTH, tl.arange(0, WIDTH)
    tl.store(x + start + i, tl.load(x + start + i) + 1)
    tl.store(y + start + i, tl.load(x + start + WIDTH - 1 - i))


@tt.jit
def double_head(x, y, WIDTH: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < 2 * WIDTH), mask=i < 2 * WIDTH)


@tt.jit
def add_atomically(x, y, WIDTH: tl.constexpr):
    i = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.atomic_add(y + i, tl.load(x + i))


class Subject:
    """Two programs of a compiled kernel, checked against PyTorch before any mutation."""

    def __init__(self, kernel, shape, reference, num_ctas=1):
        self.x, self.blocks = torch.randn(2, *shape), 2 * num_ctas
        self.compiled = kernel.compile(self.x, self.x.clone(), WIDTH=shape[0], num_ctas=num_ctas, target="sm_90")
        torch.testing.assert_close(self.run(self.compiled.ptx), reference(self.x))

    def run(self, ptx):
        options = {"shared_bytes": self.compiled.shared_bytes}
        arrays = emulate(ptx, self.blocks, x=self.x.numpy(), y=np.zeros_like(self.x.numpy()), options=options)
        return torch.from_numpy(arrays["y"])

    def mutants(self, pattern):
        ptx = self.compiled.ptx
        matches = list(re.finditer(pattern, ptx))
        assert matches
        return [ptx[: match.start()] + ptx[match.end() :] for match in matches]


@pytest.mark.parametrize(
    ("kernel", "shape", "reference"),
    [
        (softmax, (1024,), lambda x: x.softmax(1)),
        (transpose, (64, 64), lambda x: x.mT),
        (reverse_through_memory, (256,), lambda x: x.flip(1) + 1),
    ],
)
def test_each_barrier_is_missed(kernel, shape, reference):
    subject = Subject(kernel, shape, reference)
    for mutant in subject.mutants(r"bar(rier)?(\.cta)?\.sync[^;]*;"):
        with pytest.raises(tt.KernelFault, match=r"race at|unwritten"):
            subject.run(mutant)


def test_the_opening_cluster_barrier_is_missed():
    subject = Subject(softmax, (4096,), lambda x: x.softmax(1), num_ctas=4)
    with pytest.raises(tt.KernelFault, match="a block that may not have started"):
        subject.run(subject.mutants(r"barrier\.cluster\.wait[^;]*;")[0])


def test_the_closing_cluster_barrier_is_missed():
    subject = Subject(scan_in_a_loop, (4096,), lambda x: x.cummax(1).values, num_ctas=4)
    with pytest.raises(tt.KernelFault, match=r"exits while a peer|has exited|race at|unwritten"):
        subject.run(subject.mutants(r"barrier\.cluster\.wait[^;]*;")[-1])


@pytest.mark.parametrize(("opcode", "message"), [("ld", "read .* of 'x'"), ("st", "write .* of 'y'")])
def test_each_mask_is_missed(opcode, message):
    subject = Subject(double_head, (101,), lambda x: 2 * x)
    for mutant in subject.mutants(GUARD.format(rf"{opcode}\.global")):
        with pytest.raises(tt.KernelFault, match=f"out-of-bounds {message}"):
            subject.run(mutant)


def test_the_replica_guard_of_an_atomic_is_missed():
    subject = Subject(add_atomically, (32,), lambda x: x)
    for mutant in subject.mutants(GUARD.format("(atom|red)")):
        torch.testing.assert_close(subject.run(mutant), 4 * subject.x)  # Each of the four warps adds its replica.
