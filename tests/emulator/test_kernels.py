"""Faults of kernels written in the language: each names the kernel, the line, the program and the thread."""

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.language.extra import cuda, libdevice


@pytest.fixture(autouse=True)
def emulated():
    with tt.emulate(step_limit=20_000):
        yield


def fault_of(kernel, programs, *arguments, line, **options):
    with pytest.raises(tt.KernelFault) as fault:
        kernel[(programs,)](*arguments, **options)
    message = str(fault.value)
    assert f"in kernel {kernel.__name__}, program (" in message
    assert "test_kernels.py:" in message
    assert line in message
    return message


@tt.jit
def copy(source, target, n):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    values = tl.load(source + i, mask=i <= n)
    tl.store(target + i, values, mask=i < n)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_read_past_the_end(arch):
    with tt.emulate(arch):
        message = fault_of(copy, 3, torch.zeros(300), torch.zeros(300), 300, line="values = tl.load(source + i")
    assert "out-of-bounds read of 4 bytes at byte 1200 of 'source'" in message
    assert "program (2, 0, 0), thread 44" in message


def test_write_past_the_end():
    message = fault_of(copy, 3, torch.zeros(301), torch.zeros(299), 300, line="tl.store(target + i")
    assert "out-of-bounds write of 4 bytes at byte 1196 of 'target'" in message


def test_a_view_may_reach_the_rest_of_its_storage():
    source, target = torch.arange(301.0), torch.zeros(300)
    copy[(3,)](source[:10], target, 300)
    assert torch.equal(target, source[:300])


@tt.jit
def shifted(x, y, shift):
    i = tl.multiple_of(shift + tl.arange(0, 512), 16)
    tl.store(y + tl.arange(0, 512), tl.load(x + i))


def test_a_false_promise_of_alignment():
    message = fault_of(shifted, 1, torch.zeros(600), torch.zeros(512), 3, line="tl.load(x + i)")
    assert "misaligned read of 16 bytes at byte 12 of 'x'" in message


@tt.jit
def divide(x, y, out, n, REMAINDER: tl.constexpr):
    i = tl.arange(0, 2048)
    a, b = tl.load(x + i, mask=i < n), tl.load(y + i, mask=i < n)
    quotient = a % b if REMAINDER else a // b
    tl.store(out + i, quotient, mask=i < n)
    tl.store(out + n, tl.max(tl.where(i < n, quotient, 0), 0))


@pytest.mark.parametrize("remainder", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_division_by_zero_counts_only_in_lanes_that_are_on(dtype, remainder):
    x, y, out = (torch.full((1002,), value, dtype=dtype) for value in (30, 5 + 20 * remainder, 0))
    divide[(1,)](x, y, out, 1001, REMAINDER=remainder)
    assert out.tolist() == [6 - remainder] * 1002
    y[1000] = 0
    assert "integer division by zero" in fault_of(divide, 1, x, y, out, 1001, REMAINDER=remainder, line="quotient = a")


@tt.jit
def positive(x):
    values = tl.load(x + tl.program_id(0) * 128 + tl.arange(0, 128))
    tl.device_assert(values > 0, 'x is "100%" positive')


def test_failed_assertion():
    x = torch.ones(256)
    positive[(2,)](x)
    x[133] = -1
    message = fault_of(positive, 2, x, line="tl.device_assert(values > 0")
    assert 'device assertion failed: x is "100%" positive' in message
    assert "program (1, 0, 0), thread 5" in message


@tt.jit
def accumulate(x, total):
    before = tl.load(total)
    tl.store(total, before + tl.load(x + tl.program_id(0)))


def test_race_between_programs():
    x, total = torch.ones(2), torch.zeros(1)
    accumulate[(1,)](x, total)
    message = fault_of(accumulate, 2, x, total, line="tl.store(total, before")
    assert "race at byte 0 of 'total'" in message
    assert "before = tl.load(total)" in message


@tt.jit
def locked_sum(x, total, lock, SEM: tl.constexpr):
    i = tl.arange(0, 256)
    row = tl.load(x + tl.program_id(0) * 256 + i)
    while tl.atomic_cas(lock, 0, 1, sem=SEM) == 1:
        pass
    tl.store(total + i, tl.load(total + i) + row)
    tl.atomic_xchg(lock, 0, sem=SEM)


def test_a_lock_orders_programs_unless_it_is_relaxed():
    x, total, lock = torch.randn(9, 256), torch.zeros(256), torch.zeros(1, dtype=torch.int32)
    locked_sum[(9,)](x, total, lock, SEM="acq_rel")
    torch.testing.assert_close(total, x.sum(0))
    assert "of 'total'" in fault_of(locked_sum, 9, x, total, lock, SEM="relaxed", line="tl.load(total + i) + row")


def test_a_lock_that_is_never_free():
    tensors = torch.zeros(3, 256), torch.zeros(256), torch.ones(1, dtype=torch.int32)
    assert "deadlock" in fault_of(locked_sum, 3, *tensors, SEM="acq_rel", line="while tl.atomic_cas(lock")


@tt.jit
def halve(x):
    value = tl.load(x)
    while value != 1:
        value = value * 0.5 - 1
    tl.store(x, value)


def test_an_endless_loop_ends_at_the_step_limit():
    assert "step limit of 20,000 instructions" in fault_of(halve, 1, torch.tensor([3.0]), line="value")


@tt.jit
def show(x):
    tl.device_print("100%d:", tl.load(x + tl.arange(0, 2)))


def test_prints_reach_pythons_stdout(capsys):
    show[(1,)](torch.tensor([1.5, -2.0]))
    lines = capsys.readouterr().out.splitlines()
    assert [float(line.partition("100%d:")[2]) for line in lines] == [1.5, -2.0]


@tt.jit
def assembly(x, TEXT: tl.constexpr):
    i = tl.arange(0, 128)
    result = tl.inline_asm_elementwise(TEXT, "=r,r", [i], dtype=tl.int32, is_pure=False, pack=1)
    tl.store(x + i, result)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{ .shared .b32 w; ld.shared.b32 $0, [w]; }", "read of unwritten memory at byte 0 of shared memory"),
        ("{ .shared .b32 w; st.shared.b32 [w], $1; mov.b32 $0, 0; }", "race at byte 0 of shared memory"),
        ("{ .reg .pred p; setp.lt.u32 p, $1, 64; @p bar.sync 0; mov.b32 $0, 0; }", "not all threads reach"),
    ],
)
def test_faults_in_inline_assembly(text, expected):
    x = torch.zeros(128, dtype=torch.int32)
    assert expected in fault_of(assembly, 1, x, TEXT=text, line="result = tl.inline_asm_elementwise")


@tt.jit
def waves(x, y, ticks):
    i = tl.arange(0, 128)
    start = cuda.globaltimer()
    values = tl.load(x + i)
    tl.store(y + i, libdevice.sin(values) + libdevice.pow(tl.abs(values), 1 / values))
    tl.store(ticks, cuda.globaltimer() - start)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice_takes_its_slow_paths_in_some_lanes(dtype):
    x, y, ticks = torch.logspace(0, 30, 128, dtype=dtype), torch.empty(128, dtype=dtype), torch.tensor([0])
    waves[(1,)](x, y, ticks)
    torch.testing.assert_close(y, x.sin() + x ** (1 / x))
    assert ticks.item() > 0
