"""Libraries that were written for Triton run unedited, and match their references."""

import importlib.util

import pytest
import torch

from benchmarks.libraries import LIBRARIES, load_cases
from benchmarks.libraries.cases import TOLERANCES, errors, make_inputs

LIGER = ["rms_norm", "layer_norm", "group_norm", "swiglu", "geglu", "rope", "softmax", "cross_entropy", "embedding"]
# `python -m benchmarks.libraries fla` runs the rest, which share most of their kernels with these.
FLA = ["gated_delta_rule", "simple_gla", "recurrent_gated_delta_rule", "attention", "causal_conv1d"]


def check(library, name, device, dtype):
    if not importlib.util.find_spec(LIBRARIES[library].package):
        pytest.skip(f"needs `{LIBRARIES[library].install}`, which scripts/setup runs")
    case = load_cases(library)[name]
    found = errors(case, make_inputs(case, case.small, device, dtype))
    assert all(error <= TOLERANCES[dtype] for error in found), found


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", LIGER)
def test_ligers_values_and_gradients_are_pytorchs(name, dtype, device):
    check("liger", name, device, dtype)


@pytest.mark.parametrize("name", FLA)
def test_flas_values_and_gradients_are_those_of_its_references(name, ptx_device):
    check("fla", name, ptx_device, torch.bfloat16)
