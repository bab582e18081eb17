"""The ops of flash-linear-attention, each with the library's own reference. A shape is (batch, length, heads, size)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.attn import parallel_attn
from fla.ops.attn.naive import naive_parallel_attn
from fla.ops.common import chunk_o
from fla.ops.delta_rule import chunk_delta_rule
from fla.ops.delta_rule.naive import delta_rule_recurrence
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
from fla.ops.generalized_delta_rule.dplr.naive import dplr_recurrence
from fla.ops.gla import chunk_gla
from fla.ops.gla.naive import naive_recurrent_gla
from fla.ops.kda import chunk_kda
from fla.ops.kda.naive import naive_recurrent_kda
from fla.ops.rwkv7 import chunk_rwkv7
from fla.ops.simple_gla import chunk_simple_gla
from fla.ops.simple_gla.naive import naive_recurrent_simple_gla
from torch import Tensor

from benchmarks.libraries.cases import Case
from benchmarks.workloads import Inputs

# The library refuses one kernel under older Tritons on Hopper. Its result is checked here like any other.
chunk_o.TRITON_ABOVE_3_7_1 = True

# The recurrences are stable only for keys of length 1, decays below 1 and write strengths between 0 and 1.
_KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    "any": lambda x: x,
    "unit": lambda x: F.normalize(x, dim=-1),
    "decays": lambda x: F.logsigmoid(x.float()) / 16,
    "decay": lambda x: F.logsigmoid(x[..., 0].float()) / 16,
    "strength": lambda x: x[..., 0].sigmoid(),
}
_CONVOLUTION_WIDTH = 4


def _tokens(*kinds: str, grad: bool = True) -> Callable[..., tuple[Tensor, ...]]:
    return lambda make, *shape: tuple(_KINDS[kind](make.weight(*shape)).requires_grad_(grad) for kind in kinds)


def _output(op: Callable[..., Any]) -> Callable[..., Tensor]:
    """Without the final state."""
    return lambda *inputs: op(*inputs)[0]


def _heads_first(op: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *inputs: op(*(x.transpose(1, 2) for x in inputs))[0].transpose(1, 2)


def _gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    return naive_recurrent_gated_delta_rule(q, k, v, beta, g)[0]


def _rwkv7_inputs(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    r, w, k, v, erased = _tokens("any", "decays", "any", "any", "unit", grad=False)(make, *shape)
    return tuple(x.requires_grad_() for x in (r, w, k, v, -erased, erased * make.weight(*shape).sigmoid()))


def _rwkv7(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _heads_first(dplr_recurrence)(r * r.shape[-1] ** 0.5, k, v, a.float(), b, w)


def _convolution_inputs(make: Inputs, batch: int, length: int, heads: int, size: int) -> tuple[Tensor, ...]:
    shapes = (batch, length, heads * size), (heads * size, _CONVOLUTION_WIDTH), (heads * size,)
    return tuple(make.weight(*shape, grad=True) for shape in shapes)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    padded = F.pad(x.mT, (_CONVOLUTION_WIDTH - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(bias))).mT


# The short lengths end inside a chunk. With as many heads, the check on a GPU runs the kernels that were timed.
_case = partial(Case, small=(1, 70, 1, 32), medium=(2, 150, 16, 128), large=(2, 4096, 16, 128))
CASES = {
    "gated_delta_rule": _case(
        _output(chunk_gated_delta_rule), _tokens("unit", "unit", "any", "decay", "strength"), _gated_delta_rule
    ),
    "delta_rule": _case(
        _output(chunk_delta_rule), _tokens("unit", "unit", "any", "strength"), _heads_first(delta_rule_recurrence)
    ),
    "kda": _case(
        _output(chunk_kda), _tokens("unit", "unit", "any", "decays", "strength"), _output(naive_recurrent_kda)
    ),
    "gla": _case(_output(chunk_gla), _tokens("any", "any", "any", "decays"), _output(naive_recurrent_gla)),
    "simple_gla": _case(
        _output(chunk_simple_gla), _tokens("any", "any", "any", "decay"), _output(naive_recurrent_simple_gla)
    ),
    "rwkv7": _case(_output(chunk_rwkv7), _rwkv7_inputs, _rwkv7),
    "recurrent_gated_delta_rule": _case(
        lambda q, k, v, g, beta: fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta)[0],
        _tokens("unit", "unit", "any", "decay", "strength", grad=False),  # it has no backward
        _gated_delta_rule,
    ),
    "attention": _case(parallel_attn, _tokens("any", "any", "any"), _output(naive_parallel_attn)),
    "causal_conv1d": _case(_output(partial(causal_conv1d, activation="silu")), _convolution_inputs, _convolution),
}
