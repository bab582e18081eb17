import numpy
import pytest
import torch

from tests.language.harness import check, evaluate, random_bits

# From the known-answer tests of Random123: counter, key, result.
PHILOX_4X32_10 = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def philox(counter, key, rounds=10):
    for _ in range(rounds):
        low, high = divmod(counter[0] * 0xD2511F53, 2**32), divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = [high[0] ^ counter[1] ^ key[0], high[1], low[0] ^ counter[3] ^ key[1], low[1]]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def words(seed, offsets, rounds=10):
    rows = [philox([offset % 2**32, offset >> 32, 0, 0], [seed % 2**32, seed >> 32], rounds) for offset in offsets]
    return torch.tensor(rows, dtype=torch.uint32).T.contiguous()


def uniform(bits):
    signed = bits.view(torch.int32)
    return torch.where(signed < 0, -signed - 1, signed).float() * (2.0**-31 - 2.0**-55)


def test_published_vectors(device):
    assert all(philox(counter, key) == result for counter, key, result in PHILOX_4X32_10)
    columns = torch.tensor([counter + key + result for counter, key, result in PHILOX_4X32_10], dtype=torch.uint32).T
    inputs = dict(zip(["c0", "c1", "c2", "c3", "k0", "k1"], columns, strict=False))
    expected = {f"tl.philox_impl(c0, c1, c2, c3, k0, k1)[{i}]": columns[6 + i] for i in range(4)}
    expected["tl.philox(k1.to(tl.uint64) << 32 | k0, c0, c1, c2, c3)[3]"] = columns[9]
    check(device, inputs, expected)


def test_wide_counters_agree_with_numpy(device):
    # NumPy's generator is Philox 4x64, and counts up before it draws.
    result = numpy.random.Philox(counter=[4, 6, 7, 8], key=[99, 0]).random_raw(4)
    expected = {f"tl.philox(99, c0, 6, 7, 8)[{i}]": torch.from_numpy(result)[i] for i in range(4)}
    check(device, {"c0": torch.tensor(5)}, expected)


@pytest.mark.parametrize(("seed", "start"), [(42, 0), (2**40 + 3, 2**33)])
def test_seeds_and_offsets_give_philox_bits(device, seed, start):
    offsets = torch.arange(start, start + 40, dtype=torch.int64 if start else torch.int32)
    bits = words(seed, offsets.tolist())
    expected = {
        f"tl.randint({seed}, i)": bits[0],
        f"tl.randint({seed}, i, n_rounds=7)": words(seed, offsets.tolist(), 7)[0],
        f"tl.rand({seed}, i)": uniform(bits[0]),
        **{f"tl.randint4x({seed}, i)[{n}]": bits[n] for n in range(4)},
        **{f"tl.rand4x({seed}, i)[{n}]": uniform(bits[n]) for n in range(4)},
    }
    check(device, {"i": offsets}, expected)


def test_normals_are_the_box_muller_transform(device):
    u = uniform(words(7, range(64))).double()
    radius, angle = (-2 * u[0::2].log()).sqrt(), 2 * torch.pi * u[1::2]
    normals = torch.stack([radius * angle.cos(), radius * angle.sin()], 1).flatten(0, 1).float()
    expected = {
        "tl.randn(7, i)": normals[0],
        "tl.pair_uniform_to_normal(0.0, 0.0)[0]": (-2 * torch.tensor(1e-7).log()).sqrt(),
        **{f"tl.randn4x(7, i)[{n}]": normals[n] for n in range(4)},
    }
    check(device, {"i": torch.arange(64).int()}, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_uniform_values_stay_below_one(device, dtype):
    x, info = random_bits(16, dtype), torch.iinfo(dtype)
    x[:4] = torch.tensor([0, -1, info.max, info.min])
    outputs = dict.fromkeys(["tl.uint_to_uniform_float(x)", "tl.uint32_to_uniform_float(x)"], x.float())
    for values in evaluate(device, {"x": x}, outputs).values():
        assert values.min() == 0 and values.max() < 1
        torch.testing.assert_close(values, (x.double().abs() / info.max).float())
