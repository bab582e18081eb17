"""`wgmma`: its results, and the faults of using its registers or its operands too early."""

import numpy as np
import pytest
import torch

from tests.emulator.harness import assemble, emulate, kernel, run_on_gpu
from tests.emulator.warpgroups import (
    BARRIER,
    FENCE,
    THREADS,
    TYPES,
    all_shapes,
    arrays,
    descriptor,
    multiply,
    with_tile,
)
from torch_tiles.errors import KernelFault

TOTALS = {name: np.int32 if name in ("s8", "u8") else np.float32 for name in TYPES}
COMMIT, WAIT = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
READ, OVERWRITE = "st.global.f32 [%y_i], %f0;", "xor.b32 %r2, %r0, 1008; st.shared.b32 [%r2], 77;"
ONE_PRODUCT = with_tile(
    f"""{descriptor("%d1", 4096, 32)} {descriptor("%d2", 0, 32)} wgmma.fence.sync.aligned;
    {multiply("f16", 16)} {multiply("f16", 16, True, 1, (1, 1))} {COMMIT} {WAIT} {READ} barrier.sync 0; {OVERWRITE}"""
)


@pytest.mark.parametrize("name", TYPES)
def test_every_shape_assembles_and_runs(name):
    assert assemble(all_shapes(name))
    assert emulate(all_shapes(name), 1, **arrays(name))["y"].reshape(-1, THREADS).any(axis=1).all()


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
@pytest.mark.parametrize("name", TYPES)
def test_every_shape_agrees_with_the_gpu(name):
    ptx = all_shapes(name)
    np.testing.assert_array_equal(
        emulate(ptx, 1, **arrays(name))["y"].view(TOTALS[name]),
        run_on_gpu(ptx, 1, THREADS, **arrays(name))["y"].view(TOTALS[name]),
    )


def test_a_product_is_that_of_the_matrices_which_the_descriptors_name():
    inputs = arrays("f16")
    halves = inputs["x"].view(np.float16).astype(np.float32).reshape(-1, 2, 8)
    # With a swizzle of 32 bytes, the two halves of a row change places in rows 4 to 7 of every 8.
    rows = np.where((np.arange(len(halves)) & 4 > 0)[:, None, None], halves[:, ::-1], halves).reshape(-1, 16)
    product = rows[128:192] @ rows[:16].T
    found = emulate(ONE_PRODUCT.replace(multiply("f16", 16, True, 1, (1, 1)), ""), 1, **inputs)["y"][:THREADS]
    thread = np.arange(THREADS)
    np.testing.assert_array_equal(found, product[thread // 32 * 16 + thread % 32 // 4, thread % 4 * 2])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f"{WAIT} {READ}", f"{READ} {WAIT}", "a result of wgmma is read before its wait"),
        (WAIT, WAIT.replace("0", "1"), "a result of wgmma is read before its wait"),
        (COMMIT, "", "a result of wgmma is read before its wait"),
        (WAIT, f"mov.b32 %f3, 0; {WAIT}", "a register of wgmma is written before its wait"),
        (WAIT, f"mov.b32 %a2, 0; {WAIT}", "a register of wgmma is written before its wait"),
        (WAIT, f"{BARRIER} {OVERWRITE} {WAIT}", "before the wait for a wgmma that reads it"),
        (f"{WAIT} {READ} barrier.sync 0;", f"{BARRIER} {WAIT}", "this write after another thread's read"),
        ("wgmma.fence.sync.aligned;", "", "no wgmma.fence since their last use"),
        ("wgmma.fence.sync.aligned;", "wgmma.fence.sync.aligned; mov.b32 %a2, 0;", "no wgmma.fence since"),
        (FENCE, "", "no fence.proxy.async follows the write"),
        (BARRIER, "", "this read after another thread's write"),
        ("shr.u32 %r1, %tile, 4;", "shr.u32 %r1, %r0, 4;", "different descriptors"),
    ],
)
def test_each_missing_piece_is_a_fault(old, new, message):
    assert old in ONE_PRODUCT
    emulate(ONE_PRODUCT, 1, **arrays("f16"))
    with pytest.raises(KernelFault, match=message):
        emulate(ONE_PRODUCT.replace(old, new), 1, **arrays("f16"))


def test_a_barrier_with_a_count_waits_for_that_many_threads():
    body = "setp.lt.u32 %p0, %t, 64; @!%p0 bar.sync 1, 128; @%p0 bar.arrive 1, 128; st.global.b32 [%x_i], 1;"
    assert emulate(kernel(body, threads=128), 2, x=np.zeros(256, np.int32))["x"].all()
    with pytest.raises(KernelFault, match="not all threads reach this barrier"):
        emulate(kernel(body.replace("arrive 1", "arrive 2"), threads=128), 2, x=np.zeros(256, np.int32))
