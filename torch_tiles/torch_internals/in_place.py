"""Keeps a tensor's strides and place when it is changed in place.

Functionalization turns `y.tril_()` into `y = y.tril()`, which is contiguous even if `y` was not. Dynamo has by then
traced the rest of the program with the old strides, so a later `view` would fail, and `as_strided` or a kernel that is
given `y.stride()` would read the wrong elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch._prims_common import is_contiguous_or_false, is_non_overlapping_and_dense_or_false
from torch._subclasses.functional_tensor import FunctionalTensor, PythonFunctionalizeAPI
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten


def keep_strides(pytorchs: Any, mode: Any, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    given = dict(enumerate(args)) | (kwargs or {})
    places = [place for place in _written(op) if _is_strided(given.get(place))]
    if not places or all(map(is_contiguous_or_false, filter(_is_strided, given.values()))):
        return pytorchs(mode, op, types, args, kwargs)
    # A view with gaps is taken afresh from its base, which keeps its strides.
    changed = {place: given[place] for place in places if is_non_overlapping_and_dense_or_false(given[place])}
    api: Any = PythonFunctionalizeAPI(mode)
    before = {place: api.unwrap_tensors(tensor) for place, tensor in changed.items()}
    # Stand-ins take the change first, since passing it on to a view's base may already need the strides.
    given |= {place: FunctionalTensor(torch._to_functional_tensor(old), mode) for place, old in before.items()}
    args, kwargs = tuple(given[i] for i in range(len(args))), {key: given[key] for key in kwargs or {}}
    result = pytorchs(mode, op, types, args, kwargs)
    for place, tensor in changed.items():
        if (after := api.unwrap_tensors(given[place])) is not before[place]:
            api.replace(tensor, _laid_out_like(after, before[place]))
            api.commit_update(tensor)
            api.sync(tensor)
    originals = {id(given[place]): tensor for place, tensor in changed.items()}
    if isinstance(result, tuple):
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)


@cache
def _written(op: Any) -> list[int | str]:
    """The positions or keywords of the arguments whose elements the op changes."""
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return []
    arguments = enumerate(op._schema.arguments)
    return [a.name if a.kwarg_only else i for i, a in arguments if a.alias_info and a.alias_info.is_write]


def _is_strided(value: Any) -> bool:
    return isinstance(value, FunctionalTensor) and value.layout == torch.strided


def _laid_out_like(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    if not statically_known_true(sym_eq(new.shape, old.shape)):  # an `out=` that was resized
        return new
    steps = zip(old.shape, old.stride(), new.stride(), strict=True)
    if all(statically_known_true(size == 1) or statically_known_true(was == now) for size, was, now in steps):
        return new
    return aten.copy.default(torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device=old.device), new)


def place_written_views(pytorchs: Any, names: Any, types: Any, kwargs: dict[str, Any], bases: Any) -> None:
    """Records where in its base each tensor lies that a custom op writes. PyTorch counts from the storage's start."""
    pytorchs(names, types, kwargs, bases)
    now: Any = PythonFunctionalizeAPI().unwrap_tensors
    views = {f"_{name}": kwargs[name] for name in names}
    views |= {f"{name}_{i}": x for name, xs in views.items() if isinstance(xs, list | tuple) for i, x in enumerate(xs)}
    for prefix, view in views.items():
        if f"{prefix}_slice_dim" not in kwargs and f"{prefix}_storage_offset" not in kwargs:
            continue
        # After an earlier update, the graph's tensors may start elsewhere than those that the program holds.
        base = get_base(view)
        if all(statically_known_true(each.storage_offset() == 0) for each in (base, now(base))):
            continue
        for part in ("dim", "start", "end"):
            kwargs.pop(f"{prefix}_slice_{part}", None)
        layout = {"size": view.size(), "stride": view.stride(), "storage_offset": now(view).storage_offset()}
        kwargs |= {f"{prefix}_{part}": value for part, value in layout.items()}
