"""The ops that stand for a `scaled_dot_product_attention` which our kernels compute. `sdpa` places and lowers them."""

from typing import Any

import torch
from torch import Tensor

_OPTIONS = "Tensor? mask, Tensor? seed, float dropout, bool causal, float scale"
_library = torch.library.Library("torch_tiles", "FRAGMENT")
_library.define(
    "sdpa(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, float scale, int[] order,"
    " ScalarType dtype) -> Tensor"
)
_library.define(f"sdpa_forward(Tensor q, Tensor k, Tensor v, {_OPTIONS}, int[] order) -> (Tensor, Tensor)")
_library.define(
    f"sdpa_backward(Tensor dout, Tensor out, Tensor statistics, Tensor q, Tensor k, Tensor v, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor)"
)
_ops = torch.ops.torch_tiles
SDPA, FORWARD, BACKWARD = _ops.sdpa.default, _ops.sdpa_forward.default, _ops.sdpa_backward.default


def _with_seed(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, *options: Any) -> Tensor:
    """`order` lists the result's dimensions from the outermost. The operands take its `dtype`, as under autocast."""
    causal, scale, order, dtype = options
    seed = _ops.seed(q.device) if dropout else None
    mask = mask.to(dtype) if mask is not None and mask.is_floating_point() and q.dtype != dtype else mask
    return FORWARD(q.to(dtype), k.to(dtype), v.to(dtype), mask, seed, dropout, causal, scale, order)[0]


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """The second has room for the two statistics that the kernels hand to the backward pass."""
    out = torch.empty_permuted((*q.shape[:3], v.shape[3]), options[-1], dtype=q.dtype, device=q.device)
    return out, q.new_empty((2, *q.shape[:3]), dtype=torch.float32)


def _empty_gradients(dout: Tensor, out: Tensor, statistics: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    """Each lies as its operand does, but for the features, which the kernels store side by side."""
    orders = ([*(dim for dim in x.dim_order() if dim != 3), 3] for x in inputs[:3])
    return tuple(
        torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
        for x, order in zip(inputs, orders, strict=False)
    )


def _by_pytorch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, *options: Any) -> Tensor:
    """For `tt.check`, whose graphs leave dropout to PyTorch."""
    assert seed is None, "PyTorch cannot draw what the kernels would"
    _, causal, scale = options
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=True)


def _forward_by_pytorch(*inputs: Any) -> tuple[Tensor, Tensor]:
    out, statistics = _empty_results(*inputs)
    return out.copy_(_by_pytorch(*inputs[:-1])), statistics.zero_()


def _backward_by_pytorch(dout: Tensor, out: Tensor, statistics: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    gradients = torch.func.vjp(lambda *qkv: _by_pytorch(*qkv, *inputs[3:]), *inputs[:3])[1](dout)
    return tuple(map(Tensor.copy_, _empty_gradients(dout, out, statistics, *inputs), gradients))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:8]


def _differentiate(ctx: Any, dout: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return *BACKWARD(dout, *ctx.saved_tensors, *ctx.options), *[None] * 6


_library.impl("sdpa", _with_seed, "CompositeImplicitAutograd")
_library.impl("sdpa_forward", _forward_by_pytorch, "CompositeExplicitAutograd")
_library.impl("sdpa_backward", _backward_by_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake(FORWARD, _empty_results, lib=_library)
torch.library.register_fake(BACKWARD, _empty_gradients, lib=_library)
torch.library.register_autograd(FORWARD, _differentiate, setup_context=_save, lib=_library)
