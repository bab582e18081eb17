"""Faults and refusals of kernels written in PTX."""

import numpy as np
import pytest

from tests.emulator.harness import aligned, emulate, kernel
from tests.emulator.idioms import IDIOMS
from torch_tiles.emulator import Buffer, Program
from torch_tiles.errors import CompilationError, KernelFault, LaunchError


def words(count=64):
    return np.arange(count, dtype=np.int32)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r0, [%x_i+4];", "out-of-bounds read of 4 bytes at byte 256 of 'x'.*\n.*thread 63"),
        ("st.b32 [%y_i+-4], 1;", "out-of-bounds write of 4 bytes at byte -4 of 'y'.*\n.*thread 0"),
        ("red.global.add.u32 [%x+256], 1;", "out-of-bounds atomic"),
        ("mov.b64 %d0, 0; ld.global.b32 %r0, [%d0];", "out-of-bounds read"),
        ("ld.global.v2.b32 {%r0, %r1}, [%x+4];", "misaligned read of 8 bytes at byte 4 of 'x'"),
        ("st.shared.v4.b32 [%s_t], {%t, %t, %t, %t};", "misaligned write of 16 bytes at byte 4 of shared"),
        ("st.shared.b32 [%s+1024], 1;", "out-of-bounds write at byte 1024 of 1024 bytes of shared"),
        ("st.shared.b32 [%s+-4], 1;", "out-of-bounds write at byte -4"),
        ("st.shared.b8 [%s_t], 1; ld.shared.b16 %r0, [%s_t];", "read of unwritten memory at byte 1 of shared"),
        ("atom.shared.add.u32 %r0, [%s], 1;", "atomic of unwritten memory"),
        (".local .b32 frame; st.local.b32 [frame+16], 1;", "out-of-bounds write at byte 16 of 16 bytes of local"),
        ("mapa.shared::cluster.u32 %r0, %s, 1; st.shared::cluster.b32 [%r0], 1;", "block 1 in a cluster of 1"),
        ("setp.lt.u32 %p0, %t, 40; @%p0 bar.sync 0;", "(?s)not all threads reach.*40 wait here and 24 have exited"),
        ("setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0; @!%p0 bar.sync 0;", "not all threads reach"),
        ("setp.lt.u32 %p0, %t, 8; @%p0 shfl.sync.idx.b32 %r0, %t, 9, 31, 255;", "reads a lane that takes no part"),
        ("shfl.sync.idx.b32 %r0, %t, 0, 31, 255;", "not in the member mask"),
        ("setp.eq.u32 %p0, %t, 9; @%p0 trap;", "ran a trap\n.*thread 9"),
        ("cp.async.ca.shared.global [%s_t], [%x_i+4], 4;", "out-of-bounds read"),
    ],
)
def test_faults(body, message):
    with pytest.raises(KernelFault, match=message):
        emulate(kernel(body, "x y"), 1, x=words(), y=words())


def test_an_overrun_into_the_next_tensor_is_caught():
    both = aligned(words(128))
    buffers = [Buffer("x", both.ctypes.data, 256), Buffer("y", both.ctypes.data + 256, 256)]
    arguments = [buffer.address.to_bytes(8, "little") for buffer in buffers]
    with pytest.raises(KernelFault, match="at byte 256 of 'x'"):
        Program(kernel("ld.global.b32 %r0, [%x_i+256];", "x y")).launch((1, 1, 1), arguments, buffers)


def test_arguments_that_share_a_storage_can_race():
    both = aligned(words(65))
    buffers = [Buffer(name, both.ctypes.data, both.nbytes) for name in "xy"]
    program = Program(kernel("ld.global.b32 %r0, [%x_i]; add.u32 %r0, %r0, 9; st.global.b32 [%y_i], %r0;", "x y"))
    program.launch((1, 1, 1), [both.ctypes.data.to_bytes(8, "little")] * 2, buffers)
    np.testing.assert_array_equal(both[:64], words() + 9)
    with pytest.raises(KernelFault, match="race at byte 4 of 'x' and 'y'"):
        program.launch((1, 1, 1), [(both.ctypes.data + step).to_bytes(8, "little") for step in (0, 4)], buffers)


def test_one_instruction_may_reach_several_tensors():
    body = """setp.lt.u32 %p0, %t, 5; selp.b64 %d0, %x_i, %y_i, %p0; ld.b32 %r0, [%d0]; add.u32 %r0, %r0, 1;
        st.b32 [%d0], %r0;"""
    result = emulate(kernel(body, "x y"), 1, x=words(5), y=-words())
    np.testing.assert_array_equal(result["x"], words(5) + 1)
    np.testing.assert_array_equal(result["y"], (words() >= 5) - words())


@pytest.mark.parametrize(
    ("use", "matters"),
    [
        ("st.global.b32 [%x_i], %r0;", True),
        ("@%p0 st.global.b32 [%x_i], %r0;", False),
        ("selp.b32 %r0, %r0, 0, %p0; st.global.b32 [%x_i], %r0;", False),
        ("shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; @%p0 st.global.b32 [%x_i], %r0;", True),
        ("mad.wide.u32 %d0, %r0, 0, %x; ld.global.b32 %r1, [%d0];", True),
        ("setp.gt.u32 %p1, %r0, 0; @%p1 st.global.b32 [%x_i], 1;", True),
        ("setp.gt.u32 %p1, %r0, 0; and.pred %p1, %p1, %p0; @%p1 st.global.b32 [%x_i], 1;", False),
        ("st.shared.b32 [%s_t], %r0; ld.shared.b32 %r1, [%s_t]; @%p0 st.global.b32 [%x_i], %r1;", False),
        ("st.shared.b32 [%s_t], %r0; bar.sync 0; ld.shared.b32 %r1, [%s]; @%p0 st.global.b32 [%x_i], %r1;", True),
    ],
)
def test_division_by_zero_faults_where_its_result_matters(use, matters):
    ptx = kernel(f"setp.ne.u32 %p0, %t, 0; div.u32 %r0, 63, %t; {use}")
    if matters:
        with pytest.raises(KernelFault, match=r"integer division by zero\n.*\n  at div\.u32"):
            emulate(ptx, 1, x=words())
    else:
        assert emulate(ptx, 1, x=words())["x"][[0, 63]].tolist() == [0, 1]


@pytest.mark.parametrize("work", ["", "ld.volatile.global.b32 %r0, [%x]; add.u32 %r1, %r1, 1;"])
def test_an_endless_loop_ends_at_the_step_limit(work):
    with pytest.raises(KernelFault, match="step limit of 1,000 instructions"):
        emulate(kernel(f"again: {work} bra again;"), 300, x=words(), options={"step_limit": 1000})


def test_waiting_for_a_block_that_cannot_start_is_a_deadlock():
    idiom = IDIOMS["flag from the last block"]  # its 300 blocks need room for three on each multiprocessor
    emulate(idiom.ptx, idiom.blocks, options={"shared_bytes": 70 << 10}, **idiom.arrays)
    with pytest.raises(KernelFault, match=r"deadlock.*\n.*\n  at ld\.acquire"):
        emulate(idiom.ptx, idiom.blocks, options={"shared_bytes": 80 << 10}, **idiom.arrays)


def test_a_fault_names_its_kernel_line_program_and_thread(tmp_path):
    source = tmp_path / "é; b.py"
    source.write_text("first\n    second line\n")
    escaped = "".join(f"\\{byte:03o}" if byte > 127 else chr(byte) for byte in bytes(source))
    ptx = kernel(".loc 1 2 4\nld.global.b32 %r0, [%x_i];") + f'.file 1 "{escaped}"\n.section .debug_info {{\n.b8 1\n}}'
    with pytest.raises(KernelFault) as fault:
        emulate(ptx, 3, x=words(135))
    assert str(fault.value).splitlines() == [
        "out-of-bounds read of 4 bytes at byte 540 of 'x', whose storage has 540 bytes",
        "  in kernel example, program (2, 0, 0), thread 7",
        "  é; b.py:2, at ld.global.b32",
        "    second line",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tex.1d.v4.f32.s32 %r0, [%x];", r"does not know the PTX instruction tex\.1d\.v4\.f32\.s32"),
        ("add.rz.s32 %r0, %t, %t;", r"instruction add\.rz\.s32"),
        ("add.s32 %r0, %t;", "with 1 results and 2 sources, not 1 and 1"),
        ("bar.red.popc.u32 %r0, 1, 32, %p0;", r"bar\.red\.popc\.u32 with 1 results and 2 sources, not 1 and 3"),
        ("mov.u32 %r0, %pm0;", "operand %pm0"),
        ("bra nowhere;", "nowhere, which is not a label"),
        ("call malloc, ();", "cannot call malloc"),
    ],
)
def test_what_it_does_not_know_is_named(body, message):
    with pytest.raises(CompilationError, match=message):
        Program(kernel(body))


@pytest.mark.parametrize(
    ("grid", "arguments", "message"),
    [
        ((2, 1, 1), [], r"takes arguments of \[8\] bytes"),
        ((2, 1, 1), [bytes(4)], r"takes arguments of \[8\] bytes"),
        ((3, 1, 1), [bytes(8)], "whole number of"),
        ((2**30, 1, 1), [bytes(8)], "emulator's limit"),
    ],
)
def test_bad_launches_are_refused(grid, arguments, message):
    with pytest.raises(LaunchError, match=message):
        Program(kernel("", cluster=2)).launch(grid, arguments, [])
