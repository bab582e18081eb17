import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.ir import Parameter
from torch_tiles.runtime.launch import pointer_tables


@tt.jit
def double_each(sources, target, n):
    at = tl.arange(0, 64)
    source = tl.load(sources + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    doubled = 2 * tl.load(source + at, at < n)
    tl.store(target.to(tl.int64).to(tl.pointer_type(tl.float32)) + tl.program_id(0) * n + at, doubled, at < n)


def addresses(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device=tensors[0].device)


def test_a_kernel_reaches_tensors_through_their_addresses(device):
    sources, out = [torch.randn(50, device=device)[10:] for _ in range(3)], torch.zeros(3, 40, device=device)
    double_each[(3,)](addresses(sources), out.data_ptr(), 40)
    assert torch.equal(out, 2 * torch.stack(sources))


def test_an_address_that_fits_in_32_bits_is_recognised(monkeypatch):
    storage = torch.zeros(4).untyped_storage()
    monkeypatch.setattr(pointer_tables, "_live_storages", lambda: {4096: storage})
    assert [name for name, _ in pointer_tables.listed_storages([(Parameter("out", tl.int32), 4100)])] == ["*out"]


def test_the_emulator_still_checks_their_bounds():
    sources, out = [torch.randn(40), torch.randn(39)], torch.zeros(2, 40)
    with tt.emulate(), pytest.raises(tt.KernelFault, match=r"out-of-bounds read .* byte 156 of '\*sources\[1\]'"):
        double_each[(2,)](addresses(sources), out, 40)
