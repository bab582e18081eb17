"""Embedding bags, distances and masked updates."""

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.harness import check, check_lowered


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_of_one_length(mode, ptx_device):
    table = torch.randn(6, 5, device=ptx_device, requires_grad=True)
    ids = torch.tensor([[0, 2, 5], [2, 2, 2], [4, 4, 1]], device=ptx_device)
    check_lowered(lambda table, ids: F.embedding_bag(ids, table, mode=mode, padding_idx=2), table, ids)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_only_the_forward_pass_of_ragged_bags_is_pytorchs(mode, ptx_device):
    def function(table, weights, ids, offsets):
        weights = weights if mode == "sum" else None
        return F.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights, include_last_offset=True)

    floats = [torch.randn(shape, device=ptx_device, requires_grad=True) for shape in [(6, 5), (7,)]]
    args = *floats, *(torch.tensor(each, device=ptx_device) for each in ([0, 2, 5, 2, 2, 4, 1], [0, 0, 3, 3, 7, 7]))
    check(function, *args, dynamic=True)
    assert len(tt.explain(function, *args).fallbacks) == 1


@pytest.mark.parametrize("order", [0.5, 2, torch.inf])
def test_distances_with_a_repeated_point(order, device):
    x = torch.randn(4, 3, device=device)[[0, 1, 2, 1, 3]].requires_grad_()
    check_lowered(lambda x: (F.pdist(x, order), torch.cdist(x, x[:2], order)), x)


def test_a_row_is_put_wherever_a_mask_holds(device):
    def function(x, mask, token):
        x[:, mask] = token

    x = torch.randn(2, 3, 4, 5, device=device)
    check_lowered(function, x, x[0, ..., 0] > 0, torch.randn(2, 1, 5, device=device))


@pytest.mark.parametrize("rows", [3, 7])
def test_the_gradient_of_masked_scatter(rows, device):
    x, source = (torch.randn(count, 4, device=device, requires_grad=True) for count in (5, rows))
    check_lowered(torch.masked_scatter, x, torch.tensor([1, 0, 0, 1, 0], device=device).bool()[:, None], source)


def test_a_strided_part_of_a_temporary_is_replaced(device):
    def function(x):
        y = x.t() * 2
        y.as_strided((2, 3), (7, 2), 1).neg_()
        return y, y.as_strided((3, 2), (1, 5), 2) + 1

    check_lowered(function, torch.randn(4, 5, device=device, requires_grad=True))


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm_and_shrinking(dim, device):
    direction = torch.randn(4, 3, 5, device=device, requires_grad=True)
    size = torch.norm_except_dim(torch.randn_like(direction), 2, dim).requires_grad_()
    check_lowered(lambda *parts: F.softshrink(torch._weight_norm(*parts, dim)), direction, size)


@pytest.mark.parametrize(("median", "dim", "keepdim"), [(torch.median, 0, True), (torch.nanmedian, -1, False)])
def test_medians_of_rows(median, dim, keepdim, device):
    x = torch.randn(6, 9, device=device)
    x[1, 2] = x[4, 5] = torch.nan
    check_lowered(lambda x: tuple(median(x, dim, keepdim)), x.requires_grad_())


def test_a_median_breaks_ties_as_eager_does():
    x = torch.randint(3, (20, 8))
    check_lowered(lambda x, y: (*x.median(1), *y.median(1), *y.nanmedian(1)), x, x / x)
