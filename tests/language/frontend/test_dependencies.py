import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import define, translate

MODULE = """
import collections, functools, types

SCALE = tl.constexpr(2)
SHIFTS = [[1]]
UNUSED = 0
EXTRA = collections.UserDict(more=0)
STEP = FLOOR = 0
settings = types.ModuleType("settings")
settings.bias = 10

class Limits:
    @property
    def top(self):
        return float(self.text)

limits = Limits()
limits.text = "1000"

@tt.constexpr_function
def steps(count):
    return sum(step() for _ in range(count))

@tl.constexpr
def step():
    return STEP

floor = functools.partial(lambda: FLOOR)

@tt.jit
def helper(x):
    return x * SCALE

@tt.jit
def other(x):
    return x * 100

@tt.jit
def kernel(p):
    rest = EXTRA['more'] + tl.sum(tl.full([steps(2) + step() + 1], 1, tl.int32)) - 1 + floor()
    tl.store(p, min(helper(3) + SHIFTS[0][0] + settings.bias + rest, limits.top))
"""


@pytest.mark.parametrize(
    ("change", "result"),
    [
        ("SCALE = tl.constexpr(5)", 26),
        ("helper = other", 311),
        ("helper.fn.__code__ = other.fn.__code__", 311),
        ("helper.fn = other.fn", 311),
        ("SHIFTS[0][0] = 4", 20),
        ("settings.bias = 20", 27),
        ("limits.text = '5'", 5),
        ("min = max", 1000),
        ("EXTRA['more'] = 1", 18),
        ("STEP = 2", 23),
        ("FLOOR = 3", 20),
    ],
)
def test_a_change_outside_the_kernel_never_runs_stale_code(change, result):
    module, out = define(MODULE), torch.zeros(1)
    built = translate(module["kernel"], p=tl.pi32_t)
    module["kernel"][(1,)](out)
    module["UNUSED"] = 1
    assert out.item() == 17 and not built.dependencies.is_stale()
    exec(change, module)
    module["kernel"][(1,)](out)
    assert out.item() == result and built.dependencies.is_stale()


@pytest.mark.parametrize("change", ["del SCALE", "del settings.bias"])
def test_a_deleted_name_makes_a_kernel_stale(change):
    module = define(MODULE)
    built = translate(module["kernel"], p=tl.pi32_t)
    exec(change, module)
    assert built.dependencies.is_stale()


def test_closure_variables_are_watched():
    value, out = 1, torch.zeros(1)

    @tt.jit
    def kernel(p):
        tl.store(p, value)

    kernel[(1,)](out)
    assert out.item() == 1
    value = 2
    kernel[(1,)](out)
    assert out.item() == 2
