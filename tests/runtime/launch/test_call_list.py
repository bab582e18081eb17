"""A list of calls, against a stand-in for the driver."""

import struct
import sys

import pytest
import torch

import torch_tiles as tt
from tests.runtime.fake_driver import STATUS
from tests.runtime.launch.test_driver import fake  # noqa: F401
from tests.runtime.samples import increment
from torch_tiles.runtime.launch import call_list
from torch_tiles.runtime.launch.call_list import OTHER_ALIGNMENT, CallList, in_tensor


@pytest.fixture
def driver(fake):  # noqa: F811
    call_list._issue.cache_clear()
    fake.argument_sizes = [8]
    yield fake
    call_list._issue.cache_clear()


def launches(*places):
    kernel, calls = tt.jit(increment.fn).compile(torch.zeros(4), 1, 4, target="sm_90"), CallList([16, 4])
    for number, place in enumerate(places, 1):
        calls.launch(kernel.packet(torch.device("cuda:0"), number, 1, 1, 0), [place], f"kernel {number}")
    return calls


def test_each_launch_gets_its_address_and_the_stream_of_this_call(driver):
    issue = launches(in_tensor(1, 8), in_tensor(0)).issuer()
    for stream in (0, 0x7F00_0000_3000):
        x, y = torch.zeros(8), torch.zeros(8)[1:]
        references = sys.getrefcount(x)
        assert issue(stream, x, y) == 0 and sys.getrefcount(x) == references
        seen = [(each.grid[0], each.stream or 0, *struct.unpack("Q", *each.arguments)) for each in driver.launches[-2:]]
        assert seen == [(1, stream, y.data_ptr() + 8), (2, stream, x.data_ptr())]


def test_nothing_starts_if_a_tensor_is_aligned_otherwise_than_promised(driver):
    x = torch.zeros(8)
    issue = launches(in_tensor(1)).issuer()
    assert issue(0, x[1:], x[1:]) == issue(0, x, x) == OTHER_ALIGNMENT and not driver.launches


def test_a_failure_ends_the_list_and_names_its_kernel(driver):
    x, calls = torch.zeros(8), launches(in_tensor(0), in_tensor(1))
    driver.launch_status = STATUS.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(tt.LaunchError, match="launching kernel 1 failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        raise calls.error(calls.issuer()(0, x, x[1:]))
    assert len(driver.launches) == 1
