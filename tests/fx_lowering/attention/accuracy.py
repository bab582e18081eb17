"""Holds fused attention to the error of the unfused computation in the same type, against float64."""

import torch
from torch.utils._pytree import tree_leaves

from tests.fx_lowering.harness import compiled, programs_of
from torch_tiles.fx_lowering.loops.program import Call, Nest


def randn(*shape, device, dtype=torch.bfloat16, grad=True):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)


def results(function, tensors, dtype=None):
    """The outputs, then the gradients. With `dtype`, the floating inputs are first widened to it."""
    inputs = [x.detach().to(dtype if x.is_floating_point() else None).requires_grad_(x.requires_grad) for x in tensors]
    outputs = tree_leaves(function(*inputs))
    roots, leaves = ([x for x in group if x.requires_grad] for group in (outputs, inputs))
    seeds = [torch.arange(x.numel(), device=x.device).cos().bfloat16().view(x.shape).to(x.dtype) for x in roots]
    return [*outputs, *(torch.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else ())]


def assert_accurate(got, unfused, exact):
    for place, (ours, theirs, truth) in enumerate(zip(got, unfused, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        finite = truth.isfinite()
        torch.testing.assert_close(ours[~finite].double(), truth[~finite], equal_nan=True)
        error, allowed = ((x.double() - truth)[finite].norm() for x in (ours, theirs))
        rounding = torch.finfo(ours.dtype).eps * truth[finite].norm()  # a lucky few elements may have none
        assert error <= 2 * max(allowed, rounding / 2), f"result {place}: {error:.3g}, unfused {allowed:.3g}"


def steps_of(programs):
    return [step for program in programs for step in program.steps]


def fused(programs):
    return [step.given for step in steps_of(programs) if isinstance(step, Nest) and step.given]


def check(function, *tensors, reference=None, fuses=True, **keywords):
    """Returns the programs. If it `fuses`, PyTorch must be left no product and no attention.

    The unfused computation is `reference`, or else `function`, in eager.
    """
    with programs_of() as programs:
        got = results(compiled(function, **keywords), tensors)
    reference = reference or function
    assert_accurate(got, results(reference, tensors), results(reference, tensors, torch.float64))
    assert bool(fused(programs)) == fuses
    if fuses:
        calls = [step.op_name for step in steps_of(programs) if isinstance(step, Call)]
        assert not any("mm" in name or "attention" in name for name in calls), calls
    return programs
