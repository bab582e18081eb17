"""The Triton ops of mamba-ssm, each with the library's own reference where it has one."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.libraries.cases import Case
from benchmarks.workloads import Inputs

# The package imports its CUDA extension, which the Triton ops never call and which needs nvcc to build.
if not importlib.util.find_spec("selective_scan_cuda"):
    sys.modules["selective_scan_cuda"] = ModuleType("selective_scan_cuda")

from mamba_ssm.ops.triton import k_activations, layer_norm, layernorm_gated, selective_state_update, ssd_combined
from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined

if not torch.cuda.is_available():  # Mamba-3's backward asserts it
    torch.Tensor.is_cuda = True

_CHUNK = 64


def _scan_inputs(make: Inputs, batch: int, length: int, heads: int, size: int, state: int) -> tuple[Any, ...]:
    x, z = (make.weight(batch, length, heads, size) for _ in range(2))
    b, c = (make.weight(batch, length, 1, state) for _ in range(2))
    steps = F.softplus(make.weight(batch, length, heads) - 4)
    decay, skip = (make.weight(heads, dtype=torch.float32) for _ in range(2))
    return tuple(each.requires_grad_() for each in (x, steps, -decay.exp(), b, c, skip, z))


def _scan(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, steps, decay, b, c, skip, z: op(x, steps, decay, b, c, _CHUNK, D=skip, z=z)


def _mamba3_inputs(make: Inputs, batch: int, length: int, heads: int, size: int, state: int) -> tuple[Tensor, ...]:
    q, k, v = (make.weight(batch, length, *rest) for rest in ((1, state), (1, state), (heads, size)))
    rates, steps, blend = (make.weight(batch, heads, length, dtype=torch.float32) for _ in range(3))
    biases = (make.weight(heads, state, dtype=torch.float32) for _ in range(2))
    angles, steps = make.weight(batch, length, heads, state // 2), F.softplus(steps - 3)
    return tuple(x.requires_grad_() for x in (q, k, v, -rates.exp() * steps, steps, blend, *biases, angles))


def _mamba3(*inputs: Tensor) -> Tensor:
    """The recurrence, which adds each token by the trapezoidal rule."""
    q, k, v, decays, steps, blend, q_bias, k_bias, angles = inputs
    decays, steps, blend = (x.mT[..., None, None] for x in (decays.exp(), steps, blend.sigmoid()))
    turns = torch.exp(1j * (angles.tanh() * torch.pi * steps[..., 0]).cumsum(1))
    q, k = (
        torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)
        for x in (q + q_bias, k + k_bias)
    )
    state, previous, outputs = 0, 0, []
    for t in range(v.shape[1]):
        token = v[:, t, :, :, None] * k[:, t, :, None]
        state = decays[:, t] * (state + (1 - blend[:, t]) * steps[:, t] * previous) + blend[:, t] * steps[:, t] * token
        outputs.append((state * q[:, t, :, None]).sum(-1))
        previous = token
    return torch.stack(outputs, 1)


def _update_inputs(make: Inputs, batch: int, heads: int, size: int, state: int) -> tuple[Tensor, ...]:
    x, steps, z = (make.weight(batch, heads, size) for _ in range(3))
    b, c = (make.weight(batch, 1, state) for _ in range(2))
    decay = -make.weight(heads, size, state, dtype=torch.float32).exp()
    skip, bias = (make.weight(heads, size) for _ in range(2))
    return make.weight(batch, heads, size, state), x, steps, decay, b, c, skip, z, bias - 4


def _update(op: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda state, *rest: (op(state, *rest, dt_softplus=True), state)


def _norm_inputs(make: Inputs, rows: int, width: int) -> tuple[Tensor, ...]:
    return tuple(make.weight(*shape, grad=True) for shape in ((rows, width), (width,), (width,), (rows, width)))


CASES = {
    "chunk_scan": Case(
        _scan(ssd_combined.mamba_chunk_scan_combined),
        _scan_inputs,
        _scan(ssd_combined.ssd_chunk_scan_combined_ref),
        small=(1, 128, 2, 32, 16),
        medium=(2, 512, 4, 64, 128),
        large=(2, 4096, 32, 64, 128),
    ),
    "mamba3": Case(
        mamba3_siso_combined,
        _mamba3_inputs,
        _mamba3,
        small=(1, 100, 2, 32, 32),
        medium=(2, 200, 2, 64, 128),
        large=(2, 4096, 32, 64, 128),
        has_assembly=True,
    ),
    "state_update": Case(
        _update(selective_state_update.selective_state_update),
        _update_inputs,
        _update(selective_state_update.selective_state_update_ref),
        small=(2, 2, 24, 16),
        large=(64, 32, 64, 128),
    ),
    "layer_norm": Case(layer_norm.layer_norm_fn, _norm_inputs, layer_norm.layer_norm_ref, (5, 200), (16384, 4096)),
    "gated_rms_norm": Case(
        layernorm_gated.rmsnorm_fn,
        _norm_inputs,
        partial(layernorm_gated.rms_norm_ref, upcast=False),
        small=(5, 200),
        large=(16384, 4096),
    ),
    "swiglu": Case(
        k_activations.swiglu,
        lambda make, *shape: (make.weight(*shape, grad=True),),
        lambda pairs: F.silu(pairs.chunk(2, -1)[0]) * pairs.chunk(2, -1)[1],
        small=(5, 200),
        large=(8192, 8192),
    ),
}
