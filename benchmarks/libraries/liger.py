"""Liger's ops, each with what PyTorch computes for it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.group_norm import LigerGroupNormFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor

from benchmarks.libraries.cases import Case
from benchmarks.workloads import Inputs

GROUPS = 4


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
        LigerRMSNormFunction.apply,
        _rows(1, 1, 1e-6),
        lambda x, w, eps: F.rms_norm(x, w.shape, w, eps),
        small=(5, 200),
        large=(16384, 4096),
    ),
    "layer_norm": Case(
        LigerLayerNormFunction.apply,
        _rows(1, 2, 1e-5),
        lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps),
        small=(5, 200),
        large=(16384, 4096),
    ),
    "group_norm": Case(
        LigerGroupNormFunction.apply,
        _group_norm_inputs,
        lambda x, w, b, channels, groups, eps: F.group_norm(x, groups, w, b, eps),
        small=(2, 8, 50),
        large=(512, 32, 2048),
    ),
    "swiglu": Case(LigerSiLUMulFunction.apply, _rows(2), lambda a, b: F.silu(a) * b, (5, 200), (4096, 14336)),
    "geglu": Case(
        LigerGELUMulFunction.apply,
        _rows(2),
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        small=(5, 200),
        large=(4096, 14336),
    ),
    "rope": Case(LigerRopeFunction.apply, _rope_inputs, _rope, (2, 3, 12, 40), (8, 2048, 32, 128)),
    "softmax": Case(LigerSoftmaxFunction.apply, _rows(1), lambda x: x.softmax(-1), (5, 200), (16384, 4096)),
    "cross_entropy": Case(
        LigerCrossEntropyFunction.apply, _cross_entropy_inputs, F.cross_entropy, (5, 1000), (2048, 128256)
    ),
    "embedding": Case(
        LigerEmbeddingFunction.apply,
        _embedding_inputs,
        lambda table, indices: F.embedding(indices, table),
        small=(50, 24),
        large=(16384, 2048),
    ),
}
