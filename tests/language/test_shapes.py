import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import check, integers, normal


def test_creation(device):
    x = normal(3, 4, dtype=torch.float16)
    expected = {
        "tl.arange(0, 768)": torch.arange(768).int(),
        "tl.arange(-3, 4)": torch.arange(-3, 4).int(),
        "tl.zeros([2, 5], dtype=tl.bfloat16)": torch.zeros(2, 5).bfloat16(),
        "tl.zeros_like(x)": torch.zeros_like(x),
        "tl.full((7,), -2, tl.int8)": torch.full((7,), -2, dtype=torch.int8),
        "tl.full((), 2.5, tl.float64)": torch.tensor(2.5).double(),
        "tl.full([2, 2], tl.num_programs(0), tl.float32)": torch.ones(2, 2),
    }
    check(device, {"x": x}, expected)


def test_programs_know_their_place(device):
    @tt.jit
    def kernel(out):
        x, y, z = tl.program_id(0), tl.program_id(axis=1), tl.program_id(2)
        place = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
        tl.store(out + place, 1000 * tl.num_programs(2) + 100 * z + 10 * y + x)

    out = torch.zeros(24, dtype=torch.int32, device=device)
    kernel[(4, 3, 2)](out)
    assert out.tolist() == [2000 + 100 * z + 10 * y + x for z in range(2) for y in range(3) for x in range(4)]


def test_indexing_and_broadcasting(device):
    x, row = normal(3, 8), normal(8, seed=1)
    expected = {
        "x[:, None, :]": x[:, None, :],
        "x[None]": x[None],
        "x[..., None]": x[..., None],
        "x[:, None]": x[:, None],
        "tl.sum(tl.arange(0, 4))[None, None]": torch.tensor([[6]]).int(),
        "tl.expand_dims(x, -1)": x[..., None],
        "x.expand_dims([0, 2])": x[None, :, None],
        "tl.broadcast_to(row, (3, 8))": row.expand(3, 8),
        "x[:, None].broadcast_to(3, 2, 8)": x[:, None].expand(3, 2, 8),
        "tl.broadcast(x, row)[1]": row.expand(3, 8),
    }
    check(device, {"x": x, "row": row}, expected)


@pytest.mark.parametrize(("a", "b", "c"), [(4, 8, 16), (3, 5, 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_rearranging(device, a, b, c, dtype):
    x, y = integers(-100, 100, a, b, c, dtype=dtype), integers(-100, 100, a, b, c, dtype=dtype, seed=1)
    pairs = x.reshape(a, b, c // 2, 2)
    expected = {
        f"tl.reshape(x, ({a * b}, {c}))": x.reshape(a * b, c),
        f"x.reshape({c}, {a * b}).T": x.reshape(c, a * b).T,
        f"tl.view(x, shape=[{b}, {a * c}])": x.reshape(b, a * c),
        "tl.ravel(x)": x.flatten(),
        "tl.trans(x)": x.mT,
        "tl.trans(x, 1, 0, 2)": x.permute(1, 0, 2),
        "tl.permute(x, (2, 0, 1))": x.permute(2, 0, 1),
        "tl.join(x, y)": torch.stack([x, y], -1),
        f"tl.split(x.reshape({a}, {b}, {c // 2}, 2))[0]": pairs[..., 0],
        f"x.reshape({a}, {b}, {c // 2}, 2).split()[1]": pairs[..., 1],
        "tl.interleave(x, y)": torch.stack([x, y], -1).flatten(-2),
        "tl.flip(x)": x.flip(2),
        "x.flip(0)": x.flip(0),
        "tl.cat(x, y, dim=1)": torch.cat([x, y], 1),
    }
    check(device, {"x": x, "y": y}, expected)


def test_scalars_join_and_split(device):
    x, y = normal(), normal(seed=1)
    expected = {
        "tl.join(x, y)": torch.stack([x, y]),
        "tl.interleave(x, y)": torch.stack([x, y]),
        "tl.split(tl.join(x, y))[1]": y,
        "x.reshape(1, 1).reshape(())": x,
    }
    check(device, {"x": x, "y": y}, expected)


def test_gather_and_cat(device):
    x, short, long = normal(6, 40), normal(5, seed=1), normal(32, seed=2)
    across, down = integers(0, 40, 6, 7), integers(0, 6, 9, 40, dtype=torch.int64)
    expected = {
        "tl.gather(x, across, 1)": x.gather(1, across.long()),
        "x.gather(down, axis=0)": x.gather(0, down),
        "tl.cat(short, long, can_reorder=True)": torch.cat([short, long]),
    }
    check(device, {"x": x, "short": short, "long": long, "across": across, "down": down}, expected)


def test_item_gives_the_scalar_in_a_tile_of_one_element(device):
    @tt.jit
    def total(x):
        tl.store(x, tl.sum(tl.load(x + tl.arange(0, 4)), 0, keep_dims=True).item())

    x = torch.ones(4, device=device)
    total[(1,)](x)
    assert x.tolist() == [4, 1, 1, 1]
