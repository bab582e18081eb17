"""`scaled_dot_product_attention` of a few queries against a cache, or so small that calling a library costs more.

PyTorch's kernels give each head a tile of queries, which is then nearly all padding, and leave most of a GPU idle.
Ours share out the keys, read each shared head once, and skip the part of the cache that the mask hides.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_tiles.fx_lowering.attention.hooks import Axes, make_hooks
from torch_tiles.fx_lowering.attention.problem import Heads, Statistics
from torch_tiles.fx_lowering.attention.steps import add_forward, heads_of, make_problem
from torch_tiles.fx_lowering.attention.tiling import FEW_QUERIES, MAX_HEAD_SIZE
from torch_tiles.fx_lowering.graph_passes.attention import TENSOR_ARGUMENTS, attention_arguments, attention_calls
from torch_tiles.fx_lowering.graph_passes.constants import example
from torch_tiles.fx_lowering.graph_passes.editing import HALF_TYPES, plans_for_gpu
from torch_tiles.fx_lowering.loops.expr import TRUE, nonnegative
from torch_tiles.fx_lowering.loops.index import Index
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_shape
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import KERNEL_RULES
from torch_tiles.fx_lowering.lowering.values import Lazy
from torch_tiles.torch_internals import compilation, hosting

# The multiply-adds, and the keys for one program to walk, that take our kernel less than the 25 us that the host
# takes to call cuDNN.
_MOST_SMALL_WORK, _MOST_SMALL_KEYS = 1 << 30, 512


def _laid_out(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, order: list[int]
) -> Tensor:
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)


def _in_pytorch(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, order: list[int]
) -> Tensor:
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=True)
    return _laid_out(q, k, v, mask, causal, scale, order).copy_(result)


_library = torch.library.Library("torch_tiles", "FRAGMENT")
_library.define(
    "attend_to_cache(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale, int[] order) -> Tensor"
)
_library.impl("attend_to_cache", _in_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake("torch_tiles::attend_to_cache", _laid_out, lib=_library)
_OP = torch.ops.torch_tiles.attend_to_cache.default


def take_over_decoding(graph: fx.Graph) -> None:
    """On Dynamo's graph. Later, PyTorch has chosen among its kernels, and may have spelt the call out in fp32."""
    for call in attention_calls(graph):
        given = attention_arguments(call)
        if _suits_us(call, given) and not any("sdpa_kernel" in node.name for node in graph.nodes):
            q, strides = example(given["query"]), list(map(SizeValues({}), as_shape(example(call).stride())))
            scale = 1 / math.sqrt(int(q.shape[3])) if given.get("scale") is None else given["scale"]
            order = sorted(range(4), key=lambda dim: -strides[dim])
            tensors = (given.get(name) for name in TENSOR_ARGUMENTS)
            call.target, call.args, call.kwargs = _OP, (*tensors, bool(given.get("is_causal")), scale, order), {}


def _suits_us(call: fx.Node, given: dict[str, Any]) -> bool:
    q, k, v, mask, out = (example(node) for node in (*(given.get(name) for name in TENSOR_ARGUMENTS), call))
    if not all(compilation.memory_identity(x) is not None for x in (q, k, v, out, q if mask is None else mask)):
        return False
    numbers = [given.get(name) for name in ("dropout_p", "is_causal", "scale")]
    if out.requires_grad or hosting.is_in_dual_level() or numbers[0] or any(isinstance(n, fx.Node) for n in numbers):
        return False
    if not plans_for_gpu(q) or any(x.dim() != 4 or x.dtype != out.dtype for x in (q, k, v)):
        return False
    (batch, heads, queries, size), keys, values = (as_shape(x.shape) for x in (q, k, v))
    if type(queries) is not int or 0 in (batch, heads, queries, *keys, *values):
        return False
    if out.dtype not in (*HALF_TYPES, torch.float32) or keys[:2] != values[:2] or keys[0] not in (1, batch):
        return False
    work = batch * heads * queries * keys[2] * (size + values[3])
    is_small = type(work) is int and work <= _MOST_SMALL_WORK and keys[2] <= _MOST_SMALL_KEYS
    if queries > FEW_QUERIES and not (is_small and out.dtype in HALF_TYPES):
        return False
    # A kernel is made for these, so symbolic ones become guards.
    heads, shared_heads, size, value_size = map(int, (q.shape[1], k.shape[1], q.shape[3], v.shape[3]))
    return heads % shared_heads == 0 and max(size, value_size) <= MAX_HEAD_SIZE


def _lower(
    cx: Context, q: Lazy, k: Lazy, v: Lazy, mask: Lazy | None, causal: bool, scale: float, order: Sequence[int]
) -> Lazy:
    axes = Axes.of(*q.shape[:3], k.shape[2])
    score, (*_, query, key) = axes.variable("product") * scale, axes.coordinates
    visible = nonnegative(query - key) if causal else TRUE
    if mask is not None:
        index = zip(axes.coordinates[4 - mask.rank :], mask.shape, strict=True)
        element = cx.cheap(mask).at([Index() if size == 1 else each for each, size in index])
        if mask.dtype != torch.bool:
            score, element = score + element.to(torch.float32), element.ne(-math.inf)
        visible &= element
    out = cx.empty(cx.result)
    problem = make_problem(axes, (heads_of(cx, x, axes) for x in (q, k, v)), make_hooks(axes, q.dtype, score, visible))
    add_forward(cx, problem, None, Heads(cx.stored(out)), Statistics())
    return out


KERNEL_RULES[_OP] = _lower
