"""Compiling, loading and launching."""

import pickle
import platform
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from llvmlite import binding
from torch.testing import assert_close

from torch_tiles.codegen.cpu.host import Host, this_host
from torch_tiles.codegen.cpu.kernel import compile_for
from torch_tiles.ir import types

SKYLAKE = Host("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+avx512f,+avx512bw")


@pytest.mark.parametrize("grid", [(1, 1, 1), (5, 3, 7), (0, 4, 1), (1000, 1, 1)])
@pytest.mark.parametrize("threads", [1, 3])
def test_each_program_runs_once(kernel, grid, threads):
    count = grid[0] * grid[1] * grid[2]
    visits = torch.zeros(count + 1, dtype=torch.int32)
    k = kernel(visits)
    number = k.constant(0, types.int32)
    for axis in range(3):
        number = k.add(k.mul(number, k.num_programs(axis=axis)), k.program_id(axis=axis))
    k.atomic(k.offset(k.parameters[0], number), 1, kind="add", sem="relaxed", scope="gpu")
    k.run(grid, threads)
    assert visits.tolist() == [1] * count + [0]


def test_a_pickled_kernel_takes_scalars(kernel):
    out = torch.empty(())
    k = kernel(out, -3, 0.25)
    k.write(0, k.mul(k.cast(k.parameters[1], to=types.float32), k.parameters[2]))
    k.run(compiled=pickle.loads(pickle.dumps(k.compiled)))
    assert out == -0.75


@pytest.mark.parametrize("size", [100, 100_000], ids=["stack", "heap"])
def test_python_threads_compile_and_launch_at_once(kernel, size):
    def cumulative_sum():
        k = kernel(*[torch.empty(0, dtype=torch.int32)] * 2)
        at = k.add(k.mul(k.program_id(axis=0), size), k.iota(size))
        k.store(k.offset(k.parameters[1], at), k.fold("scan", "add", k.load(k.offset(k.parameters[0], at)), axis=0))
        return k.compiled.load()

    shared = cumulative_sum()

    def job(fill):
        x, out = torch.full((2, 4, size), fill, dtype=torch.int32)
        for run in (cumulative_sum(), shared, shared):
            run(4, 1, 1, 2, x.data_ptr(), out.zero_().data_ptr())
            assert torch.equal(out, x.cumsum(1).int())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(1, 7)))


def masked_mixture(kernel, x, out):
    k = kernel(x, out, 90)
    at = k.iota(*x.shape)
    tile = k.cast(k.load(k.offset(k.parameters[0], at), k.lt(at, k.parameters[2]), 0), to=types.float32)
    k.write(1, k.fold("reduce", "add", k.math(k.math(tile, function="sin"), function="exp"), axis=1))
    return k


@pytest.mark.parametrize(
    ("host", "register"),
    [
        (SKYLAKE, "<32 x float>"),
        (Host("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), "<8 x float>"),
    ],
)
def test_other_processors_get_their_own_vectors(kernel, host, register):
    k = masked_mixture(kernel, torch.empty(3, 64, dtype=torch.bfloat16), torch.empty(3))
    compiled = compile_for(k.function, host)
    assert f"call {register} @llvm.fmuladd" in compiled.llvm_ir
    assert compiled.object_code.startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=str)
def test_a_load_does_not_wait_for_the_condition_that_picks_it(kernel, dtype):
    k = kernel(*(torch.empty(256, dtype=dtype) for _ in range(3)))
    k.write(2, k.select(k.lt(k.read(0), 3), k.read(1), 0))
    with binding.parse_assembly(compile_for(k.function, SKYLAKE).llvm_ir) as module:
        masked = re.findall(r".*\{%k.*", SKYLAKE.target_machine().emit_assembly(module))
    assert masked and [line for line in masked if "(%r" in line and "(%rip" not in line] == []


def test_a_processor_without_extensions(kernel):
    x, out = torch.randn(3, 37, dtype=torch.bfloat16), torch.empty(3)
    k = masked_mixture(kernel, x, out)
    k.run(compiled=without_extensions(k))
    assert_close(out, x.float().where(torch.arange(111).view(3, 37) < 90, 0).sin().exp().sum(1))


def without_extensions(k):
    return compile_for(
        k.function, Host(this_host().triple, "x86-64" if platform.machine() == "x86_64" else "generic", "")
    )


def test_fp16_needs_no_instructions_of_its_own(kernel):
    halves = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.float16)
    exact = halves.float()
    ties = (exact + exact.roll(-1)) / 2
    near = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    singles = torch.cat([exact, ties, *near, torch.tensor([65519.99, 65520.0, 1e30, 1e-30, -1e-45])])
    for source, dtype, element in ((halves, torch.float32, types.float32), (singles, torch.float16, types.float16)):
        out, want = torch.empty_like(source, dtype=dtype), source.to(dtype)
        k = kernel(source, out)
        k.write(1, k.cast(k.read(0), to=element, rounding="rtne"))
        k.run(compiled=without_extensions(k))
        assert_close(out, want, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(out.signbit()[~want.isnan()], want.signbit()[~want.isnan()])
