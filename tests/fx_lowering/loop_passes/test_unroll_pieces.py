import pytest
import torch

from tests.fx_lowering.harness import check, check_lowered


def stacked(count, dim=-1):
    return lambda x, y: torch.stack([x * k + y for k in range(count)], dim)


def swapped_halves(x, y):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1) * y


@pytest.mark.parametrize(
    ("function", "width", "stores"),
    [
        (stacked(2), 40, 2),
        (stacked(3), 40, 1),
        (stacked(4), 40, 1),
        (stacked(9), 40, 1),
        (stacked(3, 0), 40, 3),
        (swapped_halves, 48, 2),
        (swapped_halves, 40, 1),
    ],
)
def test_a_gpu_stores_pieces_apart_only_if_they_fill_sectors(device, function, width, stores):
    (kernel,) = check_lowered(function, *torch.randn(2, 37, width, device=device)).kernels
    assert kernel.source_for("sm_90").count("tl.store") == stores


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("count", [2, 4, 17, 33])
def test_thin_pieces_of_a_slice_and_their_gradients(device, count, dynamic):
    def function(x, y):
        return torch.nn.functional.pad(stacked(count)(x[1:], y[:-1]), (0, 0, 2, 3)).flatten(1)[:, 1:]

    check(function, *(torch.randn(7, 12, device=device, requires_grad=True) for _ in range(2)), dynamic=dynamic)
