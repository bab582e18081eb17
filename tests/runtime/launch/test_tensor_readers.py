"""The calls that read many tensors at once, against asking each tensor from Python."""

import array
import itertools
import sys

import pytest
import torch

import torch_tiles as tt
from tests.runtime.samples import increment
from torch_tiles.runtime.launch.tensor_readers import address_reader, fingerprinter
from torch_tiles.torch_internals import launching


def asked_in_python(written, tensors):
    def overlap(a, b):
        return -a.nbytes() < a.data_ptr() - b.data_ptr() < b.nbytes()

    storages = [tensor.untyped_storage() for tensor in tensors]
    shared = [
        any(i != j and (written[i] or written[j]) and overlap(a, b) for j, b in enumerate(storages))
        for i, a in enumerate(storages)
    ]
    return tuple((t.dtype, t.device, t.data_ptr() % 16 == 0, s) for t, s in zip(tensors, shared, strict=True))


def test_descriptions_are_equal_just_when_the_facts_are(device):
    x, y = torch.zeros(64, device=device), torch.zeros(64, device=device)
    pool = [x, x[1:], x[60:], x.view(torch.int16)[8:], torch.nn.Parameter(y), torch.zeros(4)]
    pool += [torch.from_dlpack(part) for part in (x[:32], x[32:], x[28:36])]
    for written in (b"\0\0\1", b"\1\0\1", b"\0\0\0"):
        pairs = set()
        for tensors in itertools.product(pool, repeat=3):
            description, *addresses = fingerprinter()(written, *tensors)
            assert addresses == [tensor.data_ptr() for tensor in tensors]
            pairs.add((description, asked_in_python(written, tensors)))
        assert len(pairs) == len({ours for ours, _ in pairs}) == len({theirs for _, theirs in pairs})


def test_only_plain_tensors_with_memory_are_described():
    class Subclass(torch.Tensor):
        pass

    x = torch.zeros(4)
    for other in (None, 3, x.numpy(), x.as_subclass(Subclass), x.to("meta"), x[:0], x.to_sparse()):
        assert fingerprinter()(b"\1\1", x, other) is None


def test_no_reference_is_kept_or_lost():
    x, written = torch.zeros(4), bytes([1, 0])
    before = sys.getrefcount(x), sys.getrefcount(written)
    result = fingerprinter()(written, x, x)
    assert (sys.getrefcount(x), sys.getrefcount(written), sys.getrefcount(result)) == (*before, 2)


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


@pytest.fixture
def unknown_layout(monkeypatch):
    monkeypatch.setattr(launching, "TENSOR_HANDLE_OFFSET", launching.TENSOR_HANDLE_OFFSET + 8)
    remembered = (launching.tensor_library, fingerprinter, address_reader)
    for function in remembered:
        function.cache_clear()
    yield
    for function in remembered:
        function.cache_clear()


def test_tensors_of_an_unknown_layout_are_read_in_python(unknown_layout):
    x, kernel = torch.zeros(8), tt.jit(increment.fn)
    with pytest.warns(UserWarning, match="launches take longer"):
        for _ in range(3):
            kernel[(1,)](x, 8, 8)
    assert x.tolist() == [3] * 8 and addresses(x, None) == [x.data_ptr(), 0]
