"""A library's op beside its reference, and how far apart their results are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import Inputs

Shape = tuple[int, ...]
# Bounds on a result's relative L2 error: a few roundings, since the libraries keep some steps in the input's type.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2 * torch.finfo(torch.bfloat16).eps}


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    inputs: Callable[..., tuple[Any, ...]]  # (Inputs, *shape) to the arguments of both functions
    reference: Callable[..., Any]
    small: Shape  # for checks, on every target
    large: Shape  # for timing on a GPU
    medium: Shape | None = None  # for the check on a GPU, where the reference cannot hold `large`
    has_assembly: bool = False  # which is PTX, so that the CPU target cannot run it


def step(fn: Callable[..., Any], inputs: list[Any]) -> list[Tensor]:
    """The outputs, then the gradients. The incoming gradients are the same numbers for every function and type."""
    outputs = [x for x in tree_leaves(fn(*inputs)) if x is not None]
    if leaves := [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]:
        torch.manual_seed(1)
        seeds = [torch.randn(x.shape, device=x.device).bfloat16().to(x.dtype) for x in outputs]
        outputs += torch.autograd.grad(outputs, leaves, seeds)
    return [x.detach() for x in outputs]


def copies(values: Any, dtype: torch.dtype | None = None) -> list[Any]:
    """Some ops overwrite their inputs."""
    return [
        x.detach().to(dtype or x.dtype, copy=True).requires_grad_(x.requires_grad)
        if isinstance(x, Tensor) and x.is_floating_point()
        else x
        for x in values
    ]


def make_inputs(case: Case, shape: Shape, device: str, dtype: torch.dtype) -> list[Any]:
    torch.manual_seed(0)
    make = Inputs(device)
    make.dtype = dtype
    return list(case.inputs(make, *shape))


def errors(case: Case, inputs: list[Any]) -> list[float]:
    """The relative L2 distance of each output and gradient from the reference's, on float64 inputs."""
    exact, results = step(case.reference, copies(inputs, torch.float64)), step(case.function, copies(inputs))
    return [((a.double() - b).norm() / b.norm()).item() for a, b in zip(results, exact, strict=True)]
