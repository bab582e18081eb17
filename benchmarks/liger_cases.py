"""Liger's ops, each with what PyTorch computes for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.liger_loader import Liger
from benchmarks.workloads import Inputs

Shape = tuple[int, ...]
GROUPS = 4
# Bounds on a result's relative L2 error: a few roundings, since Liger keeps some steps in the input's type.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2 * torch.finfo(torch.bfloat16).eps}


@dataclass(frozen=True)
class Case:
    module: str
    function: str
    inputs: Callable[..., tuple[Any, ...]]  # (Inputs, *shape) to the arguments of both functions
    reference: Callable[..., Any]
    small: Shape  # for checks, on every target
    large: Shape  # for timing on a GPU

    def liger_function(self, liger: Liger) -> Callable[..., Any]:
        return getattr(liger.ops(self.module), self.function).apply


def _rows(tensors: int, vectors: int = 0, *constants: float) -> Callable[..., tuple[Any, ...]]:
    def inputs(make: Inputs, *shape: int) -> tuple[Any, ...]:
        rows = [make.weight(*shape, grad=True) for _ in range(tensors)]
        return (*rows, *(make.weight(shape[1], grad=True) for _ in range(vectors)), *constants)

    return inputs


def _group_norm_inputs(make: Inputs, *shape: int) -> tuple[Any, ...]:
    return (*_rows(1, 2)(make, *shape), shape[1], GROUPS, 1e-5)


def _rope_inputs(make: Inputs, batch: int, length: int, heads: int, size: int) -> tuple[Tensor, ...]:
    q, k = (make.weight(batch, length, count, size).transpose(1, 2).requires_grad_() for count in (heads, heads // 4))
    angles = make.weight(1, length, size // 2).repeat(1, 1, 2)
    return q, k, angles.cos(), angles.sin()


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    half = q.shape[-1] // 2
    return [x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin for x in (q, k)]


def _cross_entropy_inputs(make: Inputs, rows: int, classes: int) -> tuple[Any, ...]:
    target = torch.randint(classes, (rows,), device=make.device)
    target[1] = -100
    return make.weight(rows, classes, grad=True), target, None


def _embedding_inputs(make: Inputs, tokens: int, size: int) -> tuple[Tensor, ...]:
    return make.weight(tokens, size, grad=True), torch.randint(tokens, (tokens,), device=make.device)


CASES = {
    "rms_norm": Case(
        "rms_norm",
        "LigerRMSNormFunction",
        _rows(1, 1, 1e-6),
        lambda x, w, eps: F.rms_norm(x, w.shape, w, eps),
        small=(5, 200),
        large=(16384, 4096),
    ),
    "layer_norm": Case(
        "layer_norm",
        "LigerLayerNormFunction",
        _rows(1, 2, 1e-5),
        lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps),
        small=(5, 200),
        large=(16384, 4096),
    ),
    "group_norm": Case(
        "group_norm",
        "LigerGroupNormFunction",
        _group_norm_inputs,
        lambda x, w, b, channels, groups, eps: F.group_norm(x, groups, w, b, eps),
        small=(2, 8, 50),
        large=(512, 32, 2048),
    ),
    "swiglu": Case("swiglu", "LigerSiLUMulFunction", _rows(2), lambda a, b: F.silu(a) * b, (5, 200), (4096, 14336)),
    "geglu": Case(
        "geglu",
        "LigerGELUMulFunction",
        _rows(2),
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        small=(5, 200),
        large=(4096, 14336),
    ),
    "rope": Case("rope", "LigerRopeFunction", _rope_inputs, _rope, (2, 3, 12, 40), (8, 2048, 32, 128)),
    "softmax": Case("softmax", "LigerSoftmaxFunction", _rows(1), lambda x: x.softmax(-1), (5, 200), (16384, 4096)),
    "cross_entropy": Case(
        "cross_entropy", "LigerCrossEntropyFunction", _cross_entropy_inputs, F.cross_entropy, (5, 1000), (2048, 128256)
    ),
    "embedding": Case(
        "experimental.embedding",
        "LigerEmbeddingFunction",
        _embedding_inputs,
        lambda table, indices: F.embedding(indices, table),
        small=(50, 24),
        large=(16384, 2048),
    ),
}


def step(fn: Callable[..., Any], inputs: list[Any], seeds: list[Tensor]) -> list[Tensor]:
    """The outputs, then the gradients."""
    outputs = [x for x in tree_leaves(fn(*inputs)) if x is not None]
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs, leaves, seeds))]


def copies(values: Any, dtype: torch.dtype | None = None) -> list[Any]:
    """Liger overwrites its inputs and its incoming gradients."""
    return [
        x.detach().to(dtype or x.dtype, copy=True).requires_grad_(x.requires_grad)
        if isinstance(x, Tensor) and x.is_floating_point()
        else x
        for x in values
    ]


def make_inputs(case: Case, shape: Shape, device: str, dtype: torch.dtype) -> tuple[list[Any], list[Tensor]]:
    """The arguments, and a gradient for each output."""
    torch.manual_seed(0)
    make = Inputs(device)
    make.dtype = dtype
    inputs = list(case.inputs(make, *shape))
    return inputs, [torch.randn_like(x) for x in tree_leaves(case.reference(*inputs))]


def worst_error(case: Case, liger: Liger, inputs: list[Any], seeds: list[Tensor]) -> float:
    """The largest relative L2 distance of an output or gradient from PyTorch's in float64."""
    exact = step(case.reference, copies(inputs, torch.float64), copies(seeds, torch.float64))
    results = step(case.liger_function(liger), copies(inputs), copies(seeds))
    return torch.stack([(a.double() - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)]).max().item()
