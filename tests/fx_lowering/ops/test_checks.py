"""What eager refuses, a compiled function refuses."""

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.harness import check_lowered, compiled

BAD_NUMBERS = {
    "randint past int8": lambda x: torch.randint(300, (6,), dtype=torch.int8, device=x.device),
    "randint below uint8": lambda x: torch.randint_like(x, -1, 9, dtype=torch.uint8),
    "randint past bool": lambda x: torch.randint(3, (6,), dtype=torch.bool, device=x.device),
    "uniform backwards": lambda x: x.clone().uniform_(2, 1),
    "uniform past fp16": lambda x: x.half().uniform_(0, 1e6),
    "bernoulli": lambda x: x.clone().bernoulli_(1.5),
    "normal": lambda x: torch.normal(x, -1.0),
    "normal in place": lambda x: x.clone().normal_(0, -1),
    "exponential": lambda x: x.clone().exponential_(-1),
    "cauchy": lambda x: x.clone().cauchy_(0, 0),
    "geometric": lambda x: x.clone().geometric_(1.0),
    "log normal": lambda x: x.clone().log_normal_(0, 0),
    "rrelu": lambda x: F.rrelu(x, 0.5, 0.1, training=True),
}
BAD_ELEMENTS = {
    "bernoulli's p": lambda x: torch.bernoulli(x * 3),
    "std": lambda x: torch.normal(x, -x),
    "input": lambda x: F.binary_cross_entropy(x * 3, x),
    "target": lambda x: F.binary_cross_entropy(x, x - 1),
}


@pytest.mark.parametrize("name", BAD_NUMBERS)
def test_bad_numbers(name, device):
    for function in (BAD_NUMBERS[name], compiled(BAD_NUMBERS[name])):
        with pytest.raises(RuntimeError) as raised:
            function(torch.full((6,), 0.5, device=device))
        assert "internal error" not in str(raised.value)


@pytest.mark.parametrize("target", ["cpu", "emulator"])  # on a GPU the assertion ends the process's context
@pytest.mark.parametrize("name", BAD_ELEMENTS)
def test_bad_elements(name, device):
    x = torch.tensor([0.25, 0.0, 0.5])
    with pytest.raises(RuntimeError):
        BAD_ELEMENTS[name](x)
    with pytest.raises(tt.KernelFault, match=f"all elements of {name}"):
        compiled(BAD_ELEMENTS[name])(x)


def test_the_ends_of_each_range_are_accepted(device):
    def function(x):
        drawn = (
            torch.bernoulli(x),
            torch.normal(x, x * 0),
            torch.randint(127, 128, (2,), dtype=torch.int8, device=device),
        )
        return *drawn, x.clone().uniform_(1, 1), F.binary_cross_entropy(x, x.flip(0))

    check_lowered(function, torch.tensor([0.0, 1.0], device=device))
