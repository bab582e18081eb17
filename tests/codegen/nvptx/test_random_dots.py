"""Random programs of dots, loads, stores and loops, which the passes reorder. The CPU target is the reference.

The numbers stay small integers, so results are exact. The emulator also reports any race or missing wait.
"""

import random

import pytest
import torch

from tests.language.harness import make_kernel

TILES = 4  # in each tensor
NAMES = ("x", "y", "z")


def tile(tensor, index, transposed=False):
    return f"{tensor} + ({index}) % {TILES} * SIZE * SIZE + {'turned' if transposed else 'at'}"


def statements(chance, count, counters):
    def name():
        return chance.choice(NAMES)

    def index():
        return " + ".join([str(chance.randrange(TILES)), *counters])

    def loaded():
        return f"tl.load({tile(chance.choice(['fixed', 'fixed', 'changing']), index(), chance.random() < 0.3)})"

    def factor():
        held = f"{name()}.to(TYPE)"
        return chance.choice([loaded(), loaded(), f"({loaded()} * 2)", held, f"tl.trans({held})", "kept"])

    lines = []
    for _ in range(count):
        kinds = ["dot", "dot", "accumulate", "add", "scale", "store", "sum", "gather"] + ["for", "if"] * (
            len(counters) < 2
        )
        target = name()
        match chance.choice(kinds + ["for"] * (not counters)):
            case "dot":
                lines.append(f"{target} = tl.clamp(tl.dot({factor()}, {factor()}, None, 'PRECISION'), -3.0, 3.0)")
            case "accumulate":
                lines.append(f"total = tl.dot({factor()}, {factor()}, total, 'PRECISION')")
            case "add":
                lines.append(f"{target} = tl.clamp({name()} + {loaded()}, -3.0, 3.0)")
            case "scale":
                lines.append(
                    f"{target} = {name()} * tl.load(signs + ({index()}) + 2 * i){chance.choice(['[:, None]', ''])}"
                )
            case "store":
                lines.append(f"tl.store({tile('changing', index(), chance.random() < 0.3)}, {name()})")
            case "sum":
                lines.append(f"total += tl.sum({chance.choice([name(), loaded()])}, {chance.randrange(2)})[:, None]")
            case "gather":
                lines.append(f"total += tl.gather(kept, tl.full([1, SIZE], {index()}, tl.int32), 0)")
            case "for":
                counter = f"step{len(counters)}"
                lines.append(f"for {counter} in range({chance.choice(['1', '2', '3', 'count', 'count - 3'])}):")
                lines += [f"    {line}" for line in statements(chance, chance.randint(1, 4), [*counters, counter])]
            case "if":
                lines.append(f"if (count + {index()}) % 2 == 0:")
                lines += [f"    {line}" for line in statements(chance, chance.randint(1, 2), [*counters, "1"])]
    return lines


def check(device, seed):
    chance = random.Random(seed)
    size, num_warps = chance.choice([(16, 1), (16, 4), (32, 2), (64, 4), (64, 4), (64, 8)])
    dtype, name = chance.choice([(torch.float16, "tl.float16"), (torch.float32, "tl.float32")])
    lines = [
        "i = tl.arange(0, SIZE)",
        "at, turned = i[:, None] * SIZE + i, i[:, None] + i * SIZE",
        "kept = tl.load(fixed + at)",
        "x = y = z = total = tl.zeros([SIZE, SIZE], tl.float32)",
        *statements(chance, 6, []),
        "tl.store(out + at, total + x + 2 * y + 4 * z)",
    ]
    precision = chance.choice(["tf32", "tf32x3", "ieee"]) if size < 64 else "tf32"
    lines = [line.replace("PRECISION", precision).replace("SIZE", str(size)).replace("TYPE", name) for line in lines]
    kernel, generator = (
        make_kernel(["fixed", "changing", "signs", "out", "count"], lines),
        torch.Generator().manual_seed(seed),
    )
    fixed, changing = torch.randint(-1, 2, (2, TILES, size, size), generator=generator).to(dtype)
    inputs = (
        fixed,
        changing,
        torch.randint(-1, 2, (2 * size + 16,), generator=generator).float(),
        torch.zeros(size, size),
    )
    expected, found = ([x.clone().to(where) for x in inputs] for where in ("cpu", device))
    kernel.compile(*expected, 3, target="cpu").launcher(torch.device("cpu"))(1, 1, 1, *expected, 3)
    kernel[(1,)](*found, 3, num_warps=num_warps, num_stages=chance.choice([1, 2, 3]))
    assert all(torch.equal(a.cpu(), b) for a, b in zip(found, expected, strict=True)), "\n".join(lines)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_matches_the_cpu(ptx_device, seed):
    check(ptx_device, seed)
