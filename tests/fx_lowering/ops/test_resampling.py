"""Sampling at points, antialiased resizing, and folding patches."""

import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.harness import check, check_lowered


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "corners"),
    [(2, "bilinear", "reflection", False), (2, "bicubic", "border", True), (3, "bilinear", "zeros", False)],
)
def test_grid_sample_and_its_gradients(rank, mode, padding, corners, ptx_device):
    image = torch.randn(2, 3, *(4, 5, 3)[:rank], device=ptx_device, requires_grad=True)
    grid = torch.randn(2, *(3, 2, 2)[:rank], rank, device=ptx_device, requires_grad=True)
    check_lowered(lambda image, grid: F.grid_sample(image, grid, mode, padding, corners), image, grid)


def test_points_outside_an_image_read_nothing(device):
    image = torch.full((1, 2, 3, 3), torch.inf, device=device)
    grid = torch.tensor([[[[5, 0], [0, -1e20], [0.1, 0.1]]]], device=device)
    check(lambda image, grid: F.grid_sample(image, grid, "nearest", align_corners=False), image, grid, dynamic=True)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("bilinear", {"scale_factor": (0.3, 1.7)}), ("bicubic", {"size": (13, 4), "align_corners": True})],
)
def test_antialiased_resizing(mode, options, device):
    x = torch.randn(1, 2, 11, 9, device=device, requires_grad=True)
    check_lowered(lambda x: F.interpolate(x, mode=mode, antialias=True, **options), x)


def test_a_scale_that_keeps_the_size(device):
    x = torch.randn(1, 1, 6, 7, device=device)
    check(lambda x: F.interpolate(x, scale_factor=(1.1, 2), mode="bilinear", antialias=True), x)


def test_overlapping_patches_are_summed(device):
    def function(x):
        geometry = {"kernel_size": (3, 2), "dilation": (2, 1), "padding": (2, 0), "stride": (3, 1)}
        return F.fold(F.unfold(x, **geometry) * 2, x.shape[2:], **geometry), x.unfold(2, 4, 3).sin()

    check_lowered(function, torch.randn(2, 3, 9, 5, device=device, requires_grad=True))


@pytest.mark.parametrize("options", [{"scale_factor": 2}, {"size": (20, 3), "mode": "nearest-exact"}])
def test_nearest_upsampling_by_powers_of_two_scatters_nothing(options, device):
    x = torch.randn(2, 4, 5, 3, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    report = check_lowered(lambda x: F.interpolate(x, **options), x)
    assert len(report.kernels) == 2 and not any("atomic" in kernel.source for kernel in report.kernels)


def test_indices_that_only_count(device):
    def function(x):
        rows = torch.arange(3, device=device)
        picks = x[rows * 2, rows + 1], x[rows[:, None] + rows], x[rows * -1], x[((rows + 0.5) * 0.5).long()]
        return *picks, x[:3].index_put((rows * -1 + 2,), x[2:], True), x[:3].index_put((rows,), x[2:], True)

    check_lowered(function, torch.randn(5, 4, device=device, requires_grad=True))
