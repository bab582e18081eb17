import pytest
import torch

from tests.fx_lowering.cases import calls, memory, numerics  # noqa: F401  (importing them registers their cases)
from tests.fx_lowering.cases.registry import CASES
from tests.fx_lowering.harness import assert_same, compiled, observe


def outcomes(make, device, wrap):
    torch.manual_seed(0)
    function, arguments = make(device)
    function, seen = wrap(function), []
    for args in arguments:
        try:
            seen.append(observe(function, args))
        except (RuntimeError, IndexError) as error:
            seen.append(error)
    return seen


@pytest.mark.parametrize("name", CASES)
def test_case_behaves_as_in_eager(name, device):
    wanted = outcomes(CASES[name], device, lambda function: function)
    # Compared only after the last call, which must not have overwritten an earlier result.
    for got, want in zip(outcomes(CASES[name], device, compiled), wanted, strict=True):
        if isinstance(want, Exception):
            assert isinstance(got, Exception), f"returned, but eager raised {want!r}"
        elif isinstance(got, Exception):
            raise got
        else:
            assert_same(got, want)
