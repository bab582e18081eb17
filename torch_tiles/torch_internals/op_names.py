"""PyTorch's ops by their names: in a pickle, and in a user's rules."""

from __future__ import annotations

import importlib
from types import BuiltinFunctionType
from typing import Any

import torch

from torch_tiles.errors import PackageError


def reduction(value: Any) -> tuple[Any, ...] | None:
    """What `Pickler.reducer_override` returns for an op, or for the function that `hosting.fastest_form` gives."""
    if isinstance(value, torch._ops.OpOverload):
        return overload, (value.namespace, *value.__name__.split("."))
    if isinstance(value, torch._ops.HigherOrderOperator):
        return _higher_order, (type(value).__module__, value.name())
    if isinstance(value, BuiltinFunctionType) and (home := value.__module__ or "").startswith("torch._ops."):
        namespace = getattr(torch.ops, home.rpartition(".")[2])
        for packet in (getattr(namespace, name) for name in list(namespace)):  # only those that have been used
            for op in (getattr(packet, name) for name in packet):
                if op._op is value:
                    return getattr, (op, "_op")
    return None


def overload(namespace: str, name: str, overload_name: str) -> Any:
    try:
        return getattr(getattr(getattr(torch.ops, namespace), name), overload_name)
    except AttributeError:
        raise PackageError(f"the op {namespace}::{name} is not registered; import the module that defines it") from None


def _higher_order(module: str, name: str) -> Any:
    importlib.import_module(module)
    return getattr(torch.ops.higher_order, name)


def overloads_named_by(value: Any) -> list[Any]:
    """The overloads that an op, one of its overloads or a `torch.library.custom_op` stands for. Else none."""
    if isinstance(value, torch._ops.OpOverloadPacket):
        ops = [getattr(value, name) for name in value.overloads()]
        return [op for op in ops if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable]
    op = getattr(value, "_opoverload", value)
    return [op] if isinstance(op, torch._ops.OpOverload) else []


def is_composite(op: Any) -> bool:
    """Whether the op is nothing but calls to others."""
    keys = torch._C.DispatchKey
    return op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd) and not op.has_kernel_for_dispatch_key(
        keys.CPU
    )
