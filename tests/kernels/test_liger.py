"""Kernels that were written for Triton run with only their imports changed."""

import pytest

from benchmarks.liger_cases import CASES, TOLERANCES, make_inputs, worst_error
from benchmarks.liger_loader import INSTALL_COMMAND, Liger, liger_folder

pytestmark = pytest.mark.skipif(not liger_folder(), reason=f"needs `{INSTALL_COMMAND}`, which scripts/setup runs")


@pytest.fixture(scope="module")
def liger():
    return Liger("torch_tiles")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_pytorchs(liger, name, dtype, device):
    case = CASES[name]
    assert worst_error(case, liger, *make_inputs(case, case.small, device, dtype)) <= TOLERANCES[dtype]
