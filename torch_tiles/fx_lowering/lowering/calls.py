"""Ops that PyTorch runs: they become calls between the kernels."""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from torch_tiles.fx_lowering.loops.program import Buffer, Call, Opaque, View
from torch_tiles.fx_lowering.loops.sizes import as_shape, as_size
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import is_library_call
from torch_tiles.fx_lowering.lowering.values import NUMBERS, Lazy, number, symbols_in, why_not_plain
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.ops import tree_leaves, tree_map


def for_host(cx: Context, tree: Any) -> Any:
    return tree_map(lambda leaf: cx.stored(leaf) if isinstance(leaf, Lazy) else leaf, tree)


def call_pytorch(
    cx: Context,
    target: Callable[..., Any],
    args: Any,
    kwargs: Any,
    meta: Any,
    reason: str | None,
    changed: list[Lazy] | None = None,
) -> Any:
    """`meta` is what the op returned while tracing. The result is the same, with lowering's values in it.

    A function of ours has no schema. It names the arguments that it changes, and returns only new tensors.
    """
    host_args, host_kwargs = for_host(cx, (tuple(args), dict(kwargs)))
    if changed is None:
        written, aliased = op_info.written_and_aliased(target, host_args, host_kwargs)
    else:
        written, aliased = for_host(cx, changed), []
    mutated = tuple(view.buffer for view in tree_leaves(written) if isinstance(view, View))
    for buffer in mutated:
        cx.before_write(buffer)
    sources = [view.buffer for view in tree_leaves(aliased) if isinstance(view, View)]
    aliases = tuple(dict.fromkeys(memory for buffer in sources for memory in (buffer, *buffer.aliases)))
    is_library = is_library_call(op_info.wrapped_op(target, args))

    def returned(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):  # a library's results come straight from the allocator
            return cx.buffer_like(leaf, "result", owned=False, aligned=is_library and not aliases, aliases=aliases)
        if isinstance(leaf, NUMBERS):
            return number(leaf)
        return None if leaf is None else Opaque(cx.name("result"))

    def value(leaf: Any, result: Any) -> Any:
        return cx.in_memory(leaf, View.of(result)) if isinstance(result, Buffer) else result

    result = tree_map(returned, meta)
    new_symbols: set[sympy.Symbol] = symbols_in(meta) - cx.known_symbols
    cx.known_symbols |= new_symbols
    on_host = not any(isinstance(leaf, View | Buffer) for leaf in tree_leaves((host_args, host_kwargs, result)))
    expected = is_library or on_host or target is torch.ops.torch_tiles.launch.default
    call = Call(target, host_args, host_kwargs, result, cx.origins[-1], None if expected else reason)
    call.mutated, call.is_library = mutated, is_library
    call.ordered = op_info.has_side_effect(target if changed is None else cx.node.target)
    # A kernel must not run ahead of a check on its sizes, nor write what a collective is still reading.
    call.barrier = bool(new_symbols) or (call.ordered and on_host) or op_info.is_collective(target)
    cx.program.steps.append(call)
    return tree_map(value, meta, result)


def call_in_place(cx: Context, op: Any, kwargs: dict[str, Any], bases: list[Lazy | None]) -> list[Any]:
    """A custom op that writes its arguments, which tracing wrapped as a function of `bases`, the tensors they view."""
    first = len(cx.result) - len(bases)
    for base in filter(None, bases):
        cx.take_over(base)
    changed = [base and cx.writable(base, meta) for base, meta in zip(bases, cx.result[first:], strict=True)]

    def part(place: int, take: Callable[[torch.Tensor], torch.Tensor]) -> View:
        base, whole = bases[place], changed[place]
        assert base is not None and whole is not None
        meta, view = take(base.meta), cx.stored(whole)
        offset = as_size(view.offset + as_size(meta.storage_offset()) - as_size(base.meta.storage_offset()))
        return View(view.buffer, as_shape(meta.shape), as_shape(meta.stride()), offset)

    arguments = op_info.unwrapped_arguments(cx.node, kwargs, part)
    returns = cx.result[:first] if first > 1 else cx.result[0]
    results = call_pytorch(cx, op, (), arguments, returns, "it is a custom op")
    return [*(results if first > 1 else [results]), *changed]


def can_call_in_place(cx: Context, bases: list[Lazy | None]) -> bool:
    """Views of a base are taken by strides, which a copy with gaps or overlaps would not keep."""
    metas = [base.meta for base in bases if base]
    return not any(why_not_plain(meta) or 0 in as_shape(meta.stride()) for meta in metas)
