import copy
import math
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.runtime.samples import Matrix, axpy, blocks, described, increment, put, scaled_copy
from torch_tiles.runtime import Options, Parameter, Target

OFFSET = 1


def test_arguments_go_by_position_or_name(device):
    x, y, out = (torch.randn(300, device=device) for _ in range(3))
    axpy[(3,)](x, y, out, 2.0, 300)
    assert torch.equal(out, 2 * x + y)
    axpy[blocks](n=300, a=4.0, out=out, y=y, x=x, BLOCK=64, num_warps=2)
    assert torch.equal(out, 4 * x + y)


def test_each_program_of_a_3d_grid_runs_once(device):
    @tt.jit
    def number(out):
        at = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        tl.atomic_add(out + at, at + 1)

    out = torch.zeros(24, dtype=torch.int32, device=device)
    number[[2, np.int64(3), 4]](out)
    assert out.tolist() == list(range(1, 25))


@pytest.mark.parametrize("grid", [(0,), (1, 0), (5, 5, 0)])
def test_an_empty_grid_does_nothing(device, grid):
    out = torch.zeros(1, device=device)
    put[grid](out, 1.0)
    assert out.item() == 0


@pytest.mark.parametrize(
    ("value", "dtype", "compiled_as"),
    [
        (-(2**31), torch.int64, tl.int32),
        (2**31 - 1, torch.int64, tl.int32),
        (2**31, torch.int64, tl.int64),
        (-(2**63), torch.int64, tl.int64),
        (2**64 - 1, torch.uint64, tl.uint64),
        (np.int64(7), torch.int64, tl.int32),
        (True, torch.bool, tl.int1),
        (-0.375, torch.float64, tl.float32),
        (math.inf, torch.float64, tl.float32),
    ],
)
def test_scalars_arrive_whole(device, value, dtype, compiled_as):
    out = torch.zeros(1, dtype=dtype, device=device)
    assert described(put[(1,)](out, value))["value"].type == compiled_as
    assert out.item() == value


def test_a_float_too_large_for_fp32_becomes_infinite(device):
    out = torch.zeros(1, device=device)
    put[(1,)](out, -1e300)
    assert out.item() == -math.inf


def test_a_tuple_holds_run_time_arguments(device):
    def launch(x, out, scale):
        expected = x * scale
        kernel = scaled_copy[(len(x),)]((x, out), Matrix(x.shape[1], x.stride()), (scale, tl.constexpr(16)))
        assert torch.equal(out, expected)
        return kernel

    kernels = [
        launch(torch.randn(3, width, device=device), torch.empty(3, width, device=device), scale)
        for width, scale in [(5, 2.0), (7, 3.0), (9, 4.0)]
    ]
    assert kernels[0] is kernels[1] is kernels[2]
    x = torch.randn(3, 5, device=device)
    assert not described(launch(x, x, 2.0))["tensors[1]"].distinct
    launch(x.double().T, torch.empty(5, 3, dtype=torch.float64, device=device), 0.5)


def test_annotations_in_tritons_other_spellings():
    @tt.jit
    def spelled(out, a: float, b: "i64", c: "fp64", d: "u8"):  # noqa: F821
        tl.store(out, a + b + c + d)

    for _ in range(2):
        kernel = spelled[(1,)](torch.zeros(1), 2, 2, 2, 2)
    assert [each.type for each in kernel.parameters[1:]] == [tl.float32, tl.int64, tl.float64, tl.uint8]


def test_annotations_set_scalar_types(device):
    @tt.jit
    def annotated(out, a: tl.int8, b: tl.float64, c: "tl.bfloat16", d: tl.float16, e: tl.int64, f: tl.float32):
        tl.store(out, a)
        tl.store(out + 1, b)
        tl.store(out + 2, c)
        tl.store(out + 3, d)
        tl.store(out + 4, e << 40)
        tl.store(out + 5, f / 2)

    out = torch.zeros(6, dtype=torch.float64, device=device)
    annotated[(1,)](out, -5, 0.1, 0.1, 0.1, 1, 3)
    halves = [torch.tensor(0.1).to(dtype).item() for dtype in (torch.bfloat16, torch.float16)]
    assert out.tolist() == [-5, 0.1, *halves, 2**40, 1.5]


def test_integers_specialise_on_one_and_on_multiples_of_16():
    out = torch.zeros(1, dtype=torch.int32)
    kernels = {n: put[(1,)](out, n) for n in (0, 1, 2, 16, 17, -32, 33)}
    assert "value" not in described(kernels[1])
    assert kernels[0] is kernels[16] is kernels[-32] and described(kernels[16])["value"].divisor == 16
    assert kernels[2] is kernels[17] is kernels[33] and described(kernels[17])["value"].divisor == 1


def test_specialisation_can_be_turned_off():
    out = torch.zeros(2, dtype=torch.int32)
    never = tt.jit(do_not_specialize=["value", 0])(put.fn)
    assert never[(1,)](out, 1) is never[(1,)](out, 16) is never[(1,)](out[1:], 3)
    assert out.tolist() == [16, 3]
    on_one = tt.jit(do_not_specialize_on_alignment=["value"])(put.fn)
    assert on_one[(1,)](out, 16) is on_one[(1,)](out, 3) is not on_one[(1,)](out, 1)


def test_a_launch_can_pass_the_divisors_that_the_backend_does():
    out, exact = torch.zeros(8, dtype=torch.int32), tt.jit(specialize_on_divisor=["out", "value"])(put.fn)
    for start, value, divisors in [
        (0, 24, [16, 8]),
        (0, 40, [16, 8]),
        (0, 6, [16, 2]),
        (2, 6, [8, 2]),
        (1, 6, [4, 2]),
    ] * 2:
        assert [parameter.divisor for parameter in exact[(1,)](out[start:], value).parameters] == divisors
        assert out[start] == value


@pytest.mark.parametrize("compiles", [False, True])
def test_a_negated_view_is_read_and_written_with_its_own_sign(compiles, device):
    def launch(x, out):
        scaled_copy[(2,)]((x, out), Matrix(4, x.stride()), (3, tl.constexpr(4)))

    launch = torch.compile(launch, backend="tiles", fullgraph=True) if compiles else launch
    z, out = torch.randn(2, 4, dtype=torch.complex64, device=device), torch.zeros(2, 4, device=device)
    for x in (z.imag, z.imag, z.conj().imag, z.conj().imag, z.imag):
        before, real = x.clone(), z.real.clone()
        launch(x, out)
        torch.testing.assert_close(out, before * 3)
        increment[(1,)](x, 1, 1)
        before[0, 0] += 1
        torch.testing.assert_close((x.clone(), z.real), (before, real))


def test_a_misaligned_view_gets_its_own_code(device):
    x = torch.zeros(513, device=device)
    assert described(increment[(1,)](x, 512, 512))["x"].divisor == 16
    assert described(increment[(1,)](x[1:], 512, 512))["x"].divisor == 1
    assert x.tolist() == [1, *[2] * 511, 1]


def test_constants_that_are_merely_equal_compile_apart():
    @tt.jit
    def constant(out, VALUE: tl.constexpr):
        tl.store(out, VALUE)

    out = torch.zeros(1)
    assert len({constant[(1,)](out, value) for value in (1, 1.0, True, 0.0, -0.0)}) == 5
    assert out.signbit()
    assert constant[(1,)](out, math.nan) is constant[(1,)](out, float("nan"))
    assert constant[(1,)](out, tl.constexpr(1)) is constant[(1,)](out, 1)


def test_pointers_are_distinct_only_when_nothing_written_overlaps():
    def distinct(*tensors):
        launched = axpy[(1,)](*tensors, 1.0, 16)
        assert axpy.compile(*tensors, 1.0, 16) is launched
        return {name for name, parameter in described(launched).items() if parameter.distinct}

    x, y, out = torch.zeros(32), torch.zeros(32), torch.zeros(32)
    assert distinct(x, y, out) == distinct(x, x, out) == {"x", "y", "out"}
    assert distinct(x, y, x) == distinct(x[:16], y, x[16:]) == {"y"}
    assert distinct(x, torch.from_numpy(out.numpy()[4:]), out) == {"x"}  # two storages over the same bytes


def test_no_pointer_is_distinct_when_one_is_made_from_a_number():
    @tt.jit
    def indirect(table, out):
        tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))

    x, out = torch.tensor([3.0]), torch.zeros(1)
    assert not any(parameter.distinct for parameter in indirect[(1,)](torch.tensor([x.data_ptr()]), out).parameters)
    assert out.item() == 3


def test_one_tensor_passed_twice_sees_its_own_stores(device):
    @tt.jit
    def write_then_read(a, b, out):
        at = tl.arange(0, 256)
        before = tl.load(b + 255 - at)
        tl.store(a + at, at)
        tl.store(out + at, before + tl.load(b + 255 - at))

    x, other, out = (torch.ones(256, dtype=torch.int32, device=device) for _ in range(3))
    write_then_read[(1,)](other, x, out)
    assert out.tolist() == [2] * 256
    write_then_read[(1,)](x, x, out)
    assert out.tolist() == list(range(256, 0, -1))


def test_a_changed_global_recompiles(monkeypatch):
    @tt.jit
    def offset(out):
        tl.store(out, OFFSET)

    out = torch.zeros(1)
    offset[(1,)](out)
    monkeypatch.setitem(globals(), "OFFSET", 5)
    offset[(1,)](out)
    assert out.item() == 5


def test_parameters_may_be_named_like_builtins_and_options():
    @tt.jit
    def awkward(type, grid, int, self, num_warps: tl.constexpr):
        tl.store(type, grid + int + self + num_warps)

    out = torch.zeros(1)
    assert awkward[(1,)](out, grid=100, int=20, self=1000, num_warps=2).options.num_warps == 2
    assert out.item() == 1122


def test_reinterpret_passes_bytes_as_another_type(device):
    out = torch.zeros(1, dtype=torch.int32, device=device)
    put[(1,)](tt.reinterpret(out, tl.float32), 1.0)
    assert out.item() == 0x3F800000


def test_threads_may_compile_and_launch_at_once(device):
    kernel = tt.jit(increment.fn)
    tensors = [torch.zeros(100, device=device) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: [kernel[(2,)](x, 100, 64) for _ in range(5)], tensors))
    assert torch.stack(tensors).eq(5).all()


def test_a_model_that_holds_a_kernel_can_be_copied():
    model = torch.nn.Module()
    model.kernel = put
    assert copy.deepcopy(model).kernel is put


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_compile_needs_no_gpu_and_no_data(arch):
    x, y, out = (torch.empty(4096, dtype=torch.bfloat16, device="meta") for _ in range(3))
    kernel = axpy.compile(x, y, out, 2.0, 4096, BLOCK=1024, target=arch)
    assert "kernel axpy(" in kernel.ir and "ptx_kernel" in kernel.llvm_ir and f".target {arch}" in kernel.ptx
    assert 8 <= kernel.registers <= 64 and kernel.spills == 0


def test_spills_are_reported():
    @tt.jit
    def center(x):
        row = tl.load(x + tl.arange(0, 8192))
        tl.store(x + tl.arange(0, 8192), row - tl.sum(row, 0))

    kernel = center.compile(torch.empty(8192), target="sm_90", maxnreg=32)
    assert kernel.registers <= 32 and kernel.spills > 0


def test_specialize_compiles_from_descriptions(device):
    out = torch.zeros(1, device=device)
    arguments = {"out": Parameter("out", tl.pointer_type(tl.float32), 16, True), "value": Parameter("value", tl.int32)}
    kernel = put.specialize(arguments, Options(num_warps=1), Target.for_device(out.device))
    assert kernel is put.specialize(dict(arguments), Options(num_warps=1), Target.for_device(out.device))
    assert kernel.parameters == tuple(arguments.values())
    kernel.launcher(out.device)(1, 1, 1, out, 7)
    assert out.item() == 7


def test_grid_arithmetic():
    assert [tt.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert [tt.next_power_of_2(n) for n in (1, 2, 3, 1024, 1025)] == [1, 2, 4, 1024, 2048]


def test_grid_arithmetic_works_on_constants_inside_a_kernel():
    @tt.jit
    def sizes(out, N: tl.constexpr):
        tl.store(out + tl.arange(0, tt.next_power_of_2(N)), tt.cdiv(N, 2))

    out = torch.zeros(9)
    sizes[(1,)](out, 5)
    assert out.tolist() == [3] * 8 + [0]


def test_a_launch_is_never_mistaken_for_the_one_before(device):
    x, y, out = (torch.randn(65, device=device) for _ in range(3))
    usual = {"x": x, "y": y, "out": out, "a": 2.0, "n": 64}
    changes = [{"x": x[1:]}, {"x": x.half()}, {"out": x}, {"a": 2}, {"n": 1}, {"n": 63}, {"n": 2**31}, {"BLOCK": 64}]
    changes += [{"num_warps": 2}, {"y": torch.nn.Parameter(y)}, {"y": torch.from_dlpack(out[4:])}]
    changes += [{"num_stages": 2}, {"num_stages": 3}, {"enable_fp_fusion": False}, {"x": x[:0]}, {"n": True}]
    kernel = tt.jit(axpy.fn)
    for change in changes * 2:  # the second time, each is already prepared
        for arguments in (usual, usual | change, usual | change):
            assert kernel[(0,)](**arguments) is kernel.compile(**arguments)


def test_programs_may_choose_between_arguments(device):
    @tt.jit
    def either(a, b, a_value, b_value):
        out, value = a, a_value
        if tl.program_id(0) > 0:
            out, value = b, b_value
        tl.store(out + tl.arange(0, 64), value)

    a, b = torch.zeros(64, device=device), torch.zeros(64, device=device)
    either[(2,)](a, b, 2.0, 3.0)
    assert a.eq(2).all() and b.eq(3).all()


def test_numpy_booleans_are_booleans():
    flag = np.True_

    @tt.jit
    def count(out, argument, CONSTANT: tl.constexpr):
        tl.store(out, tl.where(argument, 1, 0) + 2 * CONSTANT + 4 * flag)

    out = torch.zeros(1)
    count[(1,)](out, np.True_, np.True_)
    assert out.item() == 7


def test_tritons_other_keywords_for_jit_are_accepted():
    out = torch.zeros(1)
    tt.jit(repr=str, launch_metadata=dict, debug=True, noinline=True)(put.fn)[(1,)](out, 3)
    assert out.item() == 3


def test_a_launch_like_the_one_before_sees_each_kind_of_change(monkeypatch):
    settings, table, scale = types.SimpleNamespace(shift=0), [0], 1

    @tt.jit
    def plain(out):
        tl.store(out, max(OFFSET * scale + settings.shift, 0))

    @tt.jit
    def listed(out):
        tl.store(out, table[0])

    def result(kernel):
        kernel[(1,)](out := torch.zeros(1))
        return out.item()

    assert [result(plain), result(plain), result(listed), result(listed)] == [1, 1, 0, 0]
    monkeypatch.setitem(globals(), "OFFSET", 2)
    assert [result(plain), result(plain)] == [2, 2]
    scale = 3
    assert [result(plain), result(plain)] == [6, 6]
    settings.shift, table[0] = 1, 5
    assert [result(plain), result(plain), result(listed)] == [7, 7, 5]
    monkeypatch.setitem(globals(), "max", tl.minimum)
    assert result(plain) == 0
