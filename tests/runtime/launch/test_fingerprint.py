"""The one call that reads a launch's tensors, against asking each tensor from Python."""

import itertools
import sys

import torch

from torch_tiles.runtime.launch.fingerprint import fingerprinter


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
