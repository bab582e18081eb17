"""Loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_tiles.ir.types import int1
from torch_tiles.language.block_pointer import BlockPointer
from torch_tiles.language.context import ArgumentError, check_choice
from torch_tiles.language.conversion import broadcast_all, broadcasts_to, convert, stretch, to_tensor
from torch_tiles.language.tile import Operand, Static, emit, emit_all, method, tensor

_LOAD_CACHE_MODIFIERS = ("", None, ".ca", ".cg", ".cs", ".cv")
_STORE_CACHE_MODIFIERS = ("", None, ".wb", ".cg", ".cs", ".wt")
_EVICTION_POLICIES = ("", None, "evict_first", "evict_last", "evict_normal")


def _pointers(pointer: Operand, mask: Operand = None, boundary_check: Static = ()) -> tuple[tensor, tensor | None]:
    if isinstance(pointer, BlockPointer):
        if mask is not None:
            raise ArgumentError("mask", "a block pointer takes no mask", "list dimensions in boundary_check")
        return pointer.expand(boundary_check)
    if not isinstance(pointer, tensor) or not pointer.dtype.is_ptr():
        hint = "guard this with `if ... is not None`" if pointer is None else "add offsets to a tensor argument"
        raise ArgumentError("pointer", f"expected pointers, not {pointer!r}", hint)
    if boundary_check not in ((), None):
        raise ArgumentError("boundary_check", "only a block pointer takes boundary_check", "pass a mask")
    if mask is not None and (mask := to_tensor(mask)).dtype != int1:
        raise ArgumentError("mask", f"mask must hold booleans, not {mask.dtype}", "compare it, as in mask != 0")
    return pointer, mask


def _fit(parameter: str, tile: tensor, pointer: tensor) -> tensor:
    if not broadcasts_to(tile.shape, pointer.shape):
        shapes = f"{list(tile.shape)}, which does not broadcast to the pointers' {list(pointer.shape)}"
        hint = "give the pointers that shape too, as in dst + rows[:, None] * stride + cols[None, :]"
        raise ArgumentError(parameter, f"{parameter} has shape {shapes}", hint)
    return stretch(tile, pointer.shape)


def _element(parameter: str, value: Operand, pointer: tensor) -> tensor:
    """A value in the type that the pointers point at."""
    dtype = pointer.dtype.element_ty
    if isinstance(value, tensor) and value.dtype.is_ptr() and not (dtype.is_int() and dtype.bits == 64):
        raise ArgumentError(parameter, f"{parameter} holds pointers, not {dtype}", "read them with tl.load first")
    return convert(value, dtype)


def _written(parameter: str, pointer: tensor, value: Operand, mask: tensor | None) -> list[tensor]:
    """The operands of an op that writes."""
    masks = [] if mask is None else [_fit("mask", mask, pointer)]
    return [pointer, _fit(parameter, _element(parameter, value, pointer), pointer), *masks]


def _cache_attributes(cache_modifier: Static, eviction_policy: Static, modifiers: tuple[Any, ...]) -> dict[str, Any]:
    check_choice("cache_modifier", cache_modifier, modifiers)
    check_choice("eviction_policy", eviction_policy, _EVICTION_POLICIES)
    policy = None if eviction_policy == "evict_normal" else eviction_policy
    return {name: value for name, value in (("cache_modifier", cache_modifier), ("eviction_policy", policy)) if value}


def load(
    pointer: Operand,
    mask: Operand = None,
    other: Operand = None,
    boundary_check: Static = (),
    padding_option: Static = "",
    cache_modifier: Static = "",
    eviction_policy: Static = "",
    volatile: Static = False,
) -> tensor:
    """Read through each pointer. Where the mask is off nothing is read, and the result is `other` or zero."""
    check_choice("padding_option", padding_option, ("", None, "zero", "nan"))
    attributes = _cache_attributes(cache_modifier, eviction_policy, _LOAD_CACHE_MODIFIERS)
    if volatile:
        attributes["volatile"] = True
    if padding_option and not isinstance(pointer, BlockPointer):
        raise ArgumentError("padding_option", "only a block pointer takes padding_option", "pass mask and other")
    pointer, mask = _pointers(pointer, mask, boundary_check)
    if padding_option == "nan":
        if not pointer.dtype.element_ty.is_floating():
            raise ArgumentError("padding_option", f"{pointer.dtype.element_ty} has no NaN", 'pad with "zero"')
        other = float("nan")
    if mask is None:
        return emit("load", pointer, **attributes)
    pointer, mask = broadcast_all(pointer, mask)
    other = _fit("other", _element("other", 0 if other is None else other, pointer), pointer)
    return emit("load", pointer, mask, other, **attributes)


@method
def store(
    pointer: Operand,
    value: Operand,
    mask: Operand = None,
    boundary_check: Static = (),
    cache_modifier: Static = "",
    eviction_policy: Static = "",
) -> None:
    """Write `value`, cast to the pointers' type, wherever the mask is on."""
    attributes = _cache_attributes(cache_modifier, eviction_policy, _STORE_CACHE_MODIFIERS)
    pointer, mask = _pointers(pointer, mask, boundary_check)
    emit_all("store", *_written("value", pointer, value, mask), **attributes)


def _ordering(sem: Static, scope: Static) -> dict[str, str]:
    check_choice("sem", sem, (None, "acquire", "release", "acq_rel", "relaxed"))
    check_choice("scope", scope, (None, "cta", "gpu", "sys"))
    return {"sem": sem or "acq_rel", "scope": scope or "gpu"}


def _check_atomic_type(name: str, pointer: tensor, accepted: str) -> None:
    if pointer.dtype.element_ty.name not in accepted.split(", "):
        message = f"{name} is not defined on {pointer.dtype.element_ty}"
        raise ArgumentError("pointer", message, f"use a tensor of {accepted}")


def _atomic(kind: str, accepted: str) -> Callable[..., tensor]:
    def update(
        pointer: Operand, val: Operand, mask: Operand = None, sem: Static = None, scope: Static = None
    ) -> tensor:
        """Update each element indivisibly, and give its old value (zero where the mask is off)."""
        pointer, mask = _pointers(pointer, mask)
        _check_atomic_type(update.__name__, pointer, accepted)
        return emit("atomic", *_written("val", pointer, val, mask), kind=kind, **_ordering(sem, scope))

    update.__name__ = update.__qualname__ = f"atomic_{kind}"
    return method(update)


_INTEGERS = "int32, uint32, int64, uint64"
_WORDS = f"{_INTEGERS}, fp32, fp64"

atomic_add = _atomic("add", f"{_WORDS}, fp16, bf16")
atomic_min = _atomic("min", _WORDS)
atomic_max = _atomic("max", _WORDS)
atomic_xchg = _atomic("xchg", _WORDS)
atomic_and = _atomic("and", _INTEGERS)
atomic_or = _atomic("or", _INTEGERS)
atomic_xor = _atomic("xor", _INTEGERS)


@method
def atomic_cas(pointer: Operand, cmp: Operand, val: Operand, sem: Static = None, scope: Static = None) -> tensor:
    """Write `val` where memory holds the bits of `cmp`, and give the old value."""
    pointer, _ = _pointers(pointer)
    _check_atomic_type("atomic_cas", pointer, f"{_WORDS}, int16, uint16, fp16, bf16")
    _, expected = _written("cmp", pointer, cmp, None)
    _, value = _written("val", pointer, val, None)
    return emit("atomic_cas", pointer, expected, value, **_ordering(sem, scope))
