"""The copy engine: what it moves, and the faults of not waiting for it."""

import numpy as np
import pytest
import torch

from tests.emulator.bulk_copies import (
    ACQUIRE,
    ALL_COPIES,
    FINISH,
    RELEASE,
    THREADS,
    WAIT,
    arrays,
    by_one_thread,
    copy_out,
    load,
    make_map,
    store,
)
from tests.emulator.harness import assemble, emulate, run_on_gpu
from torch_tiles.errors import KernelFault

READ, OVERWRITE = copy_out("%tile", "%z", 0, 1024), "st.shared.b32 [%tile], 7;"
FENCE, LOAD, STORE = "fence.proxy.async.shared::cta;", load((4, 2), 1024), store((0, 0))
ROUND_TRIP = by_one_thread(
    make_map("x", (36, 9), (32, 8), swizzle=128) + LOAD + WAIT + READ + OVERWRITE + FENCE
    + make_map("y", (32, 8), (32, 8), swizzle=128) + STORE + FINISH
)  # fmt: skip


def test_every_form_assembles_and_runs():
    assert assemble(ALL_COPIES)
    found = emulate(ALL_COPIES, 1, **arrays())
    assert found["z"].any()
    assert (found["y"] != arrays()["y"]).any()


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
def test_every_form_agrees_with_the_gpu():
    emulated, real = emulate(ALL_COPIES, 1, **arrays()), run_on_gpu(ALL_COPIES, 1, THREADS, **arrays())
    for name in "zy":
        np.testing.assert_array_equal(emulated[name], real[name])


def test_a_box_is_padded_and_swizzled():
    found, expected = emulate(ROUND_TRIP, 1, **arrays()), np.zeros((8, 32), np.uint32)
    expected[:7] = arrays()["x"][: 9 * 36].reshape(9, 36)[2:, 4:]
    swizzled = np.stack([row.reshape(8, 4)[np.arange(8) ^ at] for at, row in enumerate(expected)])
    np.testing.assert_array_equal(found["z"][:256], swizzled.ravel())
    expected[0, 0] = 7
    np.testing.assert_array_equal(found["y"][:256], expected.ravel())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (WAIT, "", "before the wait for the phase of the mbarrier"),
        ("%parity, 0;", "%parity, 1;", "(?s)deadlock.* is in phase 1"),
        ("[%full], 1024;", "[%full], 1040;", "16 bytes fewer have arrived than were expected"),
        ("[%full], 1024;", "[%full], 512;", "512 bytes more have arrived than were expected"),
        ("[%full], 3;", "[%full], 4;", "awaits 1 arrivals"),
        ("mbarrier.init.shared.b64 [%full], 3;", "", "before mbarrier.init"),
        (FENCE, "", "no fence.proxy.async follows the write"),
        (FINISH, "", "exits before the wait for a bulk copy"),
        (FINISH, OVERWRITE.replace("7", "8") + FINISH, "before the wait for a bulk copy that reads it"),
        (RELEASE, "", "no fence.proxy.tensormap has released"),
        (ACQUIRE, "", "has not acquired"),
        ("{4, 2}", "{3, 2}", "no multiple of 16 bytes"),
        ("{0, 0}]", "{0, -1}]", "negative place"),
        ("[%tile], [%map", "[%tile+128], [%map", "multiple of 1024 bytes"),
        ("u32 40;", "u32 48;", "(?s)deadlock.*setmaxnreg"),
    ],
)
def test_each_missing_piece_is_a_fault(old, new, message):
    assert old in ROUND_TRIP
    with pytest.raises(KernelFault, match=message):
        emulate(ROUND_TRIP.replace(old, new), 1, **arrays())
