"""Ragged descriptors keep each access inside its run of rows."""

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.tools.ragged_tma import atomic_add_ragged, create_ragged_descriptor, load_ragged, store_ragged


@tt.jit
def move_run(source, copied, added, seen, first, count, DIM: tl.constexpr):
    block = load_ragged(source, first, count, [0, 0, 0], DIM)
    store_ragged(copied, first, count, [0, 0, 0], block + 1, DIM)
    atomic_add_ragged(added, first, count, [0, 0, 0], block + 1, DIM)
    tl.store(seen, tl.sum(block))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_block_that_is_longer_than_its_run_touches_only_the_run(device, dim):
    x = torch.arange(20 * 8 * 32, device=device).float().view(20, 8, 32).transpose(0, dim).contiguous() % 7
    copied, added, seen = torch.zeros_like(x), torch.ones_like(x), x.new_zeros(1)
    move_run[(1,)](*(create_ragged_descriptor(each, [8, 8, 32], dim) for each in (x, copied, added)), seen, 6, 5, dim)
    expected = torch.zeros_like(x)
    expected.narrow(dim, 6, 5).copy_(x.narrow(dim, 6, 5) + 1)
    assert torch.equal(copied, expected) and torch.equal(added, expected + 1) and seen == x.narrow(dim, 6, 5).sum()


@pytest.mark.parametrize(("shape", "dim", "message"), [((4, 8), -1, "before the last"), ((8,), 0, "2 or 3 dimensions")])
def test_what_cannot_be_ragged_is_refused(shape, dim, message):
    with pytest.raises(ValueError, match=message):
        create_ragged_descriptor(torch.empty(shape), shape, dim)
