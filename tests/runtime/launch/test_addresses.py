"""The one call that reads many tensors' addresses, against asking each tensor."""

import array
import sys

import pytest
import torch

from torch_tiles.runtime.launch.addresses import address_reader


class Marked(torch.nn.Parameter):
    pass


def addresses(*values):
    return array.array("Q", address_reader()(*values)).tolist()


@pytest.mark.parametrize("repeats", [0, 1, 3000])
def test_each_tensor_gives_its_own_address(device, repeats):
    x = torch.zeros(8, device=device)
    tensors = [x, x[3:], x.view(torch.uint8)[1:], torch.nn.Parameter(x + 1), Marked(x + 2), x[:0]] * repeats
    assert addresses(*tensors) == [tensor.data_ptr() for tensor in tensors]


def test_what_is_no_tensor_gives_zero():
    x = torch.zeros(2)
    assert addresses(None, x, 7, "text") == [0, x.data_ptr(), 0, 0]


def test_no_reference_is_kept():
    x = torch.zeros(2)
    before = sys.getrefcount(x)
    result = address_reader()(x, x)
    assert sys.getrefcount(x) == before and sys.getrefcount(result) == 2
