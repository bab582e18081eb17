"""Takes over the calls of `scaled_dot_product_attention` that our kernels run faster than PyTorch's.

With a few queries against a cache, PyTorch's give each head a tile that is nearly all padding, and leave most of a GPU
idle. With a mask they visit every block of scores, and with dropout they spend half their time on Philox.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_tiles.fx_lowering.attention import sdpa_ops
from torch_tiles.fx_lowering.attention.block_lists import listed_blocks
from torch_tiles.fx_lowering.attention.hooks import Axes, make_hooks
from torch_tiles.fx_lowering.attention.passes import Backward
from torch_tiles.fx_lowering.attention.problem import Heads, Problem, Statistics
from torch_tiles.fx_lowering.attention.steps import add_backward, add_forward, heads_of, make_problem
from torch_tiles.fx_lowering.attention.tiling import FEW_QUERIES
from torch_tiles.fx_lowering.graph_passes.attention import TENSOR_ARGUMENTS, attention_arguments, attention_calls
from torch_tiles.fx_lowering.graph_passes.constants import example
from torch_tiles.fx_lowering.graph_passes.editing import HALF_TYPES, plans_for_gpu
from torch_tiles.fx_lowering.loops.expr import TRUE, nonnegative, where
from torch_tiles.fx_lowering.loops.index import Index
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_shape
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import KERNEL_RULES
from torch_tiles.fx_lowering.lowering.values import Lazy
from torch_tiles.fx_lowering.ops.randomness import hashed_word
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.kernels.common import MAX_HEAD_SIZE
from torch_tiles.runtime import Target
from torch_tiles.torch_internals import compilation, hosting

# The multiply-adds, and the keys for one program to walk, that take our kernel less than the 25 us that the host
# takes to call cuDNN.
_MOST_SMALL_WORK, _MOST_SMALL_KEYS = 1 << 30, 512


def take_over_attention(graph: fx.Graph, settings: Settings) -> None:
    """On Dynamo's graph. Later, PyTorch has chosen among its kernels, and may have spelt the call out in fp32."""
    calls = attention_calls(graph)
    if not calls or any("sdpa_kernel" in node.name for node in graph.nodes):
        return
    written = compilation.written_memories(graph)
    for call in calls:
        given, out = attention_arguments(call), example(call)
        # PyTorch's unfused form would allow a change in place of what our backward pass reads.
        memories = {compilation.memory_identity(example(node)) for node in (call, *call.all_input_nodes)} - {None}
        if out is None or (out.requires_grad and not written.isdisjoint(memories)):
            continue
        if _is_supported(given, out, settings) and _is_faster(given, out) and _has_usual_heads(given):
            q, strides = example(given["query"]), list(map(SizeValues({}), as_shape(out.stride())))
            scale = 1 / math.sqrt(int(q.shape[3])) if given.get("scale") is None else given["scale"]
            options = given.get("dropout_p", 0.0), bool(given.get("is_causal")), scale
            order = sorted(range(4), key=lambda dim: -strides[dim])
            call.target, call.kwargs = sdpa_ops.SDPA, {}
            call.args = (*map(given.get, TENSOR_ARGUMENTS), *options, order, out.dtype)


def _is_supported(given: dict[str, Any], out: Any, settings: Settings) -> bool:
    q, k, v, mask = (example(given.get(name)) for name in TENSOR_ARGUMENTS)
    if not all(compilation.memory_identity(x) is not None for x in (q, k, v, out, q if mask is None else mask)):
        return False
    if hosting.is_in_dual_level() or any(
        isinstance(given.get(n), fx.Node) for n in ("dropout_p", "is_causal", "scale")
    ):
        return False
    if (dropout := given.get("dropout_p")) and (settings.eager_random or not 0 < dropout < 1):
        return False
    if not plans_for_gpu(q) or any(x.dim() != 4 for x in (q, k, v)) or out.dtype not in (*HALF_TYPES, torch.float32):
        return False
    queries, keys, values = (as_shape(x.shape) for x in (q, k, v))
    if 0 in (*queries, *keys, *values) or keys[:2] != values[:2]:
        return False
    if out.requires_grad:  # keys that a batch shares, and masks, would need their gradients added up
        return keys[0] == queries[0] and not (mask is not None and mask.requires_grad)
    return keys[0] in (1, queries[0])


def _is_faster(given: dict[str, Any], out: Tensor) -> bool:
    (batch, heads, queries, size), keys = as_shape(example(given["query"]).shape), as_shape(example(given["key"]).shape)
    if not out.requires_grad and type(queries) is int and queries <= FEW_QUERIES:
        return True
    if out.dtype not in HALF_TYPES:
        return False
    work = batch * heads * queries * keys[2] * (size + as_shape(out.shape)[3])
    if not out.requires_grad and type(work) is int and work <= _MOST_SMALL_WORK and keys[2] <= _MOST_SMALL_KEYS:
        return True
    if not Target.for_device(out.device).architecture.has_wgmma:  # the only GPUs on which the rest was measured
        return False
    if (mask := example(given.get("attn_mask"))) is None or given.get("dropout_p"):
        return bool(given.get("dropout_p"))
    # Both backward kernels would read a number for each score, where a bias for each head lets them skip nothing.
    is_dense_bias = mask.is_floating_point() and mask.dim() > 2 and 1 not in as_shape(mask.shape[-3:])
    return not (out.requires_grad and is_dense_bias)


def _has_usual_heads(given: dict[str, Any]) -> bool:
    """A kernel is made for these sizes, so symbolic ones become guards."""
    q, k, v = (example(given[name]) for name in TENSOR_ARGUMENTS[:3])
    heads, shared_heads, size, value_size = map(int, (q.shape[1], k.shape[1], q.shape[3], v.shape[3]))
    return heads % shared_heads == 0 and max(size, value_size) <= MAX_HEAD_SIZE


def _problem(
    cx: Context, is_backward: bool, q: Lazy, k: Lazy, v: Lazy, mask: Lazy | None, seed: Lazy | None, dropout: float,
    causal: bool, scale: float,
) -> Problem:  # fmt: skip
    axes = Axes.of(*q.shape[:3], k.shape[2])
    score, (*_, query, key) = axes.variable("product") * scale, axes.coordinates
    visible, weight = nonnegative(query - key) if causal else TRUE, None
    if mask is not None:
        index = zip(axes.coordinates[4 - mask.rank :], mask.shape, strict=True)
        element = cx.cheap(mask).at([Index() if size == 1 else each for each, size in index])
        if mask.dtype != torch.bool:
            score, element = score + element.to(torch.float32), element.ne(-math.inf)
        visible &= element
    if seed is not None:
        is_kept = hashed_word(seed.expr, axes.coordinates, axes.shape) >= int(dropout * 2**32) - 2**31
        weight = axes.variable("softmax") * where(is_kept, score.lift(1 / (1 - dropout)), 0)
    gradient = axes.variable("grad") * scale if is_backward else None
    hooks = make_hooks(axes, q.dtype, score, visible, weight, gradient)
    return make_problem(axes, (heads_of(cx, x, axes) for x in (q, k, v)), hooks)


def _forward(cx: Context, *inputs: Any) -> Sequence[Lazy]:
    problem, (out, statistics) = _problem(cx, False, *inputs[:-1]), map(cx.empty, cx.result)
    readers = [user for user in cx.node.users if user.args[1] == 1 and user.users]
    for user in readers:
        user.meta["only_for_kernels"] = True  # PyTorch's op computes none to compare them with
    kept = Statistics.stacked(cx.stored(statistics), problem.axes) if readers else Statistics()
    (blocks,) = listed_blocks(cx, problem, False)
    add_forward(cx, problem, blocks, Heads(cx.stored(out)), kept)
    return out, statistics


def _backward(cx: Context, dout: Lazy, out: Lazy, statistics: Lazy, *inputs: Any) -> Sequence[Lazy]:
    problem, gradients = _problem(cx, True, *inputs), list(map(cx.empty, cx.result))
    axes, shared = problem.axes, problem.axes.head.size // gradients[1].shape[1]
    (dq, dk, dv), (key_blocks, query_blocks) = map(cx.stored, gradients), listed_blocks(cx, problem, False, True)
    step = Backward(
        problem,
        key_blocks,
        query_blocks,
        heads_of(cx, out, axes),
        heads_of(cx, dout, axes),
        Statistics.stacked(cx.stored(statistics), axes),
        None,
        Heads(dq),
        Heads(dk, shared),
        Heads(dv, shared),
    )
    add_backward(cx, step)
    return gradients


KERNEL_RULES.update({sdpa_ops.FORWARD: _forward, sdpa_ops.BACKWARD: _backward})
