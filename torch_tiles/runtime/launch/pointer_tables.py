"""Kernels that make pointers from numbers, as a grouped matrix product does from a tensor of `data_ptr()` values."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torch_tiles import ir

# A low address, as some builds of Python give, is passed as a 32-bit number.
_ADDRESS_TYPES = (
    ir.types.int32,
    *(t for wide in (ir.types.int64, ir.types.uint64) for t in (wide, ir.PointerType(wide))),
)


def listed_storages(arguments: Iterable[tuple[ir.Parameter, Any]]) -> Iterator[tuple[str, torch.UntypedStorage]]:
    """The storages of live CPU tensors that integers among the arguments point into, each with a name."""
    storages = _live_storages()
    for parameter, value in arguments:
        if parameter.type not in _ADDRESS_TYPES:
            continue
        numbers = _words(value.untyped_storage()) if parameter.type.is_ptr() else np.array([value % 2**64], np.uint64)
        for start, storage in storages.items():
            if (inside := np.flatnonzero(numbers - np.uint64(start) < storage.nbytes())).size:
                yield f"*{parameter.name}[{inside[0]}]" if parameter.type.is_ptr() else f"*{parameter.name}", storage


def _words(storage: torch.UntypedStorage) -> np.ndarray:
    # Tensor.numpy() would mark the storage as one that can never be resized.
    return np.frombuffer(ctypes.string_at(storage.data_ptr(), storage.nbytes() // 8 * 8), np.uint64)


def _live_storages() -> dict[int, torch.UntypedStorage]:
    """Nothing maps an address back to its tensor, so this asks the garbage collector for all of them."""
    found = {}
    for each in gc.get_objects():
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu:
            try:
                found[each.untyped_storage().data_ptr()] = each.untyped_storage()
            except RuntimeError:  # sparse tensors and the like have no storage
                continue
    return found
