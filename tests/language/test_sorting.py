import pytest
import torch

from tests.language.harness import check, integers


@pytest.mark.parametrize("shape", [(1, 64), (5, 21), (2, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16], ids=str)
def test_sort(device, shape, dtype):
    x = integers(-20, 20, *shape, dtype=dtype)
    if dtype.is_floating_point:
        x[0, 1], x[0, 7], x[-1, 2] = float("nan"), float("nan"), -float("inf")
    expected = {
        "tl.sort(x)": x.sort().values,
        "tl.sort(x, descending=True)": x.sort(descending=True).values,
        "x.sort(dim=0)": x.sort(0).values,
    }
    check(device, {"x": x}, expected)


def test_topk_and_merge(device):
    x = integers(-20, 20, 3, 24).float()
    expected = {
        "tl.topk(x, 5)": x.topk(5).values,
        "tl.topk(x, 1, dim=0)": x.topk(1, 0).values,
        "tl.bitonic_merge(tl.cat(tl.sort(x), tl.sort(x, descending=True), dim=1))": x.repeat(1, 2).sort().values,
    }
    check(device, {"x": x}, expected)


@pytest.mark.parametrize(
    ("size", "bins", "dtype"), [(1, 4, torch.int32), (256, 32, torch.uint8), (77, 300, torch.int64)]
)
def test_histogram(device, size, bins, dtype):
    x = integers(-3, bins + 3, size, dtype=dtype)
    matches = x.long()[:, None] == torch.arange(bins)
    expected = {
        f"tl.histogram(x, {bins})": matches.sum(0).int(),
        f"x.histogram({bins}, mask=x % 3 != 0)": matches[x % 3 != 0].sum(0).int(),
    }
    check(device, {"x": x}, expected)


def test_a_tuple_sorts_by_its_first_tile_and_then_by_the_next(device):
    x, places = integers(-3, 3, 3, 50).double(), torch.arange(50).expand(3, 50).contiguous()
    x[0, 9] = x[0, 4] = float("nan")
    values, order = x.sort(stable=True)
    check(device, {"x": x, "places": places}, {"tl.sort((x, places))[0]": values, "tl.sort((x, places))[1]": order})


def test_a_large_tile_sorts_in_a_loop(device):
    x = integers(-99, 99, 700, 6).float()
    check(device, {"x": x}, {"tl.sort(x, descending=True)": x.sort(descending=True).values})
