import torch

from tests.language.harness import check, normal


def test_sigmoid_and_softmax(device):
    x = normal(6, 20) * 4
    expected = {
        "tl.sigmoid(x)": x.sigmoid(),
        "x.sigmoid()": x.sigmoid(),
        "tl.softmax(x)": x.softmax(0),
        "x.softmax(dim=1)": x.softmax(1),
        "tl.softmax(tl.ravel(x) + 100, ieee_rounding=True)": (x.flatten() + 100).softmax(0),
    }
    check(device, {"x": x}, expected, rtol=1e-5)


def test_swizzle2d_walks_groups_of_rows_by_column(device):
    walk = [(row, column) for group in ([0, 1], [2, 3], [4]) for column in range(3) for row in group]
    rows, columns = torch.tensor(walk, dtype=torch.int32).view(5, 3, 2).unbind(2)
    call = "tl.swizzle2d(tl.arange(0, 5)[:, None], tl.arange(0, 3)[None, :], 5, 3, 2)"
    check(device, {}, {f"{call}[0]": rows, f"{call}[1]": columns})
