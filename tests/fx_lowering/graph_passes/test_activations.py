import math

import pytest
import torch

import torch_tiles as tt
from tests.fx_lowering.harness import check

SLOPE = math.sqrt(2 / math.pi)


def gate(x):
    return torch.tanh(SLOPE * (x + 0.044715 * torch.pow(x, 3.0)))


def gelu_in_two_modes(x):
    with torch.no_grad():
        t = gate(x)
    return 0.5 * x * (1 + t)


def gelu_of_what_changes(x):
    y = x * 1.5
    half = 0.5 * y
    y.add_(1)
    return half * (1 + gate(y))


SPELLINGS = {
    "new": lambda x: 0.5 * x * (1.0 + gate(x)),
    "fast": lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
    "after_a_bias": lambda x: (y := x + x[0]) * (((y**3 * 0.044715 + y) * SLOPE).tanh() / 2 + 0.5),
    "erf": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
}
OTHERS = {
    "another_constant": lambda x: 0.5 * x * (1.0 + torch.tanh(SLOPE * (x + 0.0447 * x**3))),
    "another_input": lambda x: 0.5 * x.flip(0) * (1.0 + gate(x)),
    "no_factor": lambda x: 0.5 * (1.0 + gate(x)),
    "shared_gate": lambda x: (x * (phi := 0.5 + 0.5 * gate(x)), phi),
    "two_modes": gelu_in_two_modes,
    "changed": gelu_of_what_changes,
}


def has_gelu(function, x, **keywords):
    return any("gelu" in kernel.name for kernel in tt.explain(function, x, **keywords).kernels)


@pytest.mark.parametrize("name", [*SPELLINGS, *OTHERS])
def test_only_a_gelu_becomes_the_op(name):
    function, x = (SPELLINGS | OTHERS)[name], (3 * torch.randn(5, 70)).requires_grad_()
    check(function, x)
    assert has_gelu(function, x) == (name in SPELLINGS)


@pytest.mark.parametrize(("dtype", "options"), [(torch.float64, {}), (torch.bfloat16, {"round_every_op": True})])
def test_the_spelling_stays_where_its_own_rounding_shows(dtype, options):
    assert not has_gelu(SPELLINGS["fast"], torch.randn(9, dtype=dtype), options=options)


def test_under_autocast_the_result_keeps_its_type(gpu):
    def function(x):
        with torch.autocast(gpu, torch.bfloat16):
            return SPELLINGS["new"](x)

    x = torch.randn(5, 70, device=gpu, dtype=torch.bfloat16)
    torch.testing.assert_close(torch.compile(function, backend="tiles")(x), SPELLINGS["new"](x.float()))
    assert has_gelu(function, x)
