"""A launch of the user's own Triton kernel. It writes its arguments in place where nothing needs their old values."""

from __future__ import annotations

from typing import Any

from torch_tiles.fx_lowering.lowering.calls import call_pytorch, can_call_in_place
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.values import Lazy
from torch_tiles.torch_internals.triton_kernels import TritonLaunch, copy_with_strides


def launch_triton_kernel(cx: Context, traced: dict[str, Any]) -> dict[str, Lazy]:
    arguments = traced["kwargs"]
    sources = {name: arguments[name] for name in traced["tensors_to_clone"]}
    for source in sources.values():
        cx.take_over(source)
    changed = {name: _writable(cx, source, cx.result[name]) for name, source in sources.items()}
    args = (traced["grid"], traced["tma_descriptor_metadata"], {**arguments, **changed})
    call_pytorch(cx, TritonLaunch(traced), args, {}, None, None, changed=list(changed.values()))
    return changed


def _writable(cx: Context, source: Lazy, meta: Any) -> Lazy:
    if can_call_in_place(cx, [source]):
        return cx.writable(source, meta)
    return call_pytorch(cx, copy_with_strides, (source,), {}, meta, "a kernel cannot copy such a tensor", changed=[])
