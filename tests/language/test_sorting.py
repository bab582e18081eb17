import pytest
import torch

from tests.language.harness import check, integers


@pytest.mark.parametrize("shape", [(1, 64), (5, 21), (2, 1000)])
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
