"""Correct idioms pass, and each fails once a piece of its synchronisation is taken away."""

import numpy as np
import pytest

from tests.emulator.harness import assemble, emulate, kernel
from tests.emulator.idioms import IDIOMS
from torch_tiles.errors import KernelFault

SHARED_RACE, GLOBAL_RACE = r"race at byte \d+ of (block \d's )?shared memory", r"race at byte \d+ of '(x|y)'"
EARLY_EXIT = "a block exits while a peer can still access its shared memory"


@pytest.mark.parametrize("name", IDIOMS)
def test_correct_idioms_pass(name):
    idiom = IDIOMS[name]
    assert assemble(idiom.ptx)
    np.testing.assert_array_equal(emulate(idiom.ptx, idiom.blocks, **idiom.arrays)["x"], idiom.expected)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("shared exchange", "bar.sync 0;", "", SHARED_RACE),
        ("shared exchange", "bar.sync 0;", "bar.warp.sync -1;", SHARED_RACE),
        ("shared exchange", "st.shared.b32 [%s_t], %i;", "", "read of unwritten memory at byte 252 of shared memory"),
        ("shared reuse", "barrier.sync 0;", "", "this write after another thread's read"),
        ("global exchange", "bar.sync 0;", "", GLOBAL_RACE),
        ("global exchange", "xor.b32 %r1, %i, 63", "mov.b32 %r1, %t", GLOBAL_RACE),
        ("global exchange", "ld.global", "ld.global.nc", "read-only cache after a write"),
        ("warp exchange", "bar.warp.sync -1;", "", SHARED_RACE),
        ("half-warp exchange", "%s_t, 4;", "%s_t, 64;", SHARED_RACE),
        ("equal writes", "[%y], 7", "[%y], %b", "this write after another thread's write"),
        ("lock", "acquire", "relaxed", GLOBAL_RACE),
        ("lock", "release", "relaxed", GLOBAL_RACE),
        ("lock", "gpu", "cta", GLOBAL_RACE),
        ("lock", "barrier.sync 0;", "", GLOBAL_RACE),
        ("lock", "held: bar.sync 0;", "held:", GLOBAL_RACE),
        ("lock with fences", "membar.gl;", "", GLOBAL_RACE),
        ("lock with fences", "fence.acq_rel.gpu;", "", GLOBAL_RACE),
        ("lock for each thread", "st.release.gpu", "st", "race at byte 0 of 'flag'"),
        ("last block done", " bar.sync 0;", "", GLOBAL_RACE),
        ("last block done", "acq_rel", "release", GLOBAL_RACE),
        ("last block done", "%r0, 149", "%r0, 148", GLOBAL_RACE),
        ("flag from the last block", "ld.acquire.gpu", "ld.volatile", GLOBAL_RACE),
        ("contended atomics", "atom.acq", "st.global.b32 [%x], 1; atom.acq", GLOBAL_RACE),
        ("cluster read", "barrier.cluster.arrive;", "barrier.cluster.arrive.relaxed;", SHARED_RACE),
        ("cluster read", "barrier.cluster.wait.acquire;", "", EARLY_EXIT),
        ("cluster read", "arrive.release", "arrive.relaxed", EARLY_EXIT),
        ("cluster write", "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "", "may not have started"),
        ("cluster write", "barrier.cluster.arrive.release;", "", "not all threads reach this barrier"),
        ("asynchronous copies", "wait_group 1", "wait_group 2", "before the wait for a cp.async"),
        ("asynchronous copies", "wait_group 0", "wait_group 1", "before the wait for a cp.async"),
        (
            "asynchronous copies",
            "cp.async.wait_group 1; bar.sync 0;",
            "bar.sync 0; cp.async.wait_group 1;",
            SHARED_RACE,
        ),
    ],
)
def test_broken_idioms_fault(name, old, new, message):
    idiom = IDIOMS[name]
    assert old in idiom.ptx
    with pytest.raises(KernelFault, match=message):
        emulate(idiom.ptx.replace(old, new), idiom.blocks, **idiom.arrays)


def test_an_early_reader_is_remembered_behind_later_ones():
    body = """setp.eq.u32 %p0, %i, 0; @%p0 ld.global.b32 %r0, [%x]; setp.eq.u32 %p0, %b, 0; @%p0 ret;
        ld.global.b32 %r0, [%x]; bar.sync 0; st.global.b32 [%x], 1;"""
    with pytest.raises(KernelFault, match=r"earlier read was by program \(0, 0, 0\), thread 0"):
        emulate(kernel(body), 2, x=np.zeros(1, np.int32))


@pytest.mark.parametrize("size", [64, 2**21])
def test_races_are_tracked_by_the_byte(size):
    body = """mad.wide.u32 %d0, %t, {stride}, %x; st.global.b32 [%d0], %t; bar.sync 0; st.global.b8 [%d0+1], 1;
        xor.b32 %r0, %t, 1; mad.wide.u32 %d1, %r0, {stride}, %x; ld.global.b8 %r1, [%d1+{byte}];"""
    x = np.zeros(size, np.int32)
    assert emulate(kernel(body.format(stride=size // 16, byte=2)), 1, x=x)["x"][size // 64] == 257
    with pytest.raises(KernelFault, match=f"race at byte {size // 16 + 1} of 'x'"):
        emulate(kernel(body.format(stride=size // 16, byte=1)), 1, x=x)
