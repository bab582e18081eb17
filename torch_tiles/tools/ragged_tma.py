"""One descriptor for many runs of a tensor's rows, whose accesses stop at the end of each run.

A descriptor's bounds are fixed, so each access moves the run instead. The rows' dimension is declared `_ROWS` long, and
a run is addressed as its last rows. Two leading dimensions then bring the address back, modulo 2^64:

    index    _ROWS                     first + count    _ROWS - count + row
    stride   2^64 / _ROWS - stride     stride           stride                   in all, (first + row) * stride
"""

from collections.abc import Sequence
from typing import Any

import torch

import torch_tiles.language as tl
from torch_tiles.ir.descriptors import MAX_RANK
from torch_tiles.runtime.descriptors import DescriptorError, TensorDescriptor
from torch_tiles.runtime.jit import jit

_ROWS = 1 << 30  # a power of two that leaves an int32 room for a row past the end
_ADDED_DIMS = 2


def create_ragged_descriptor(T: torch.Tensor, block_shape: Sequence[int], ragged_dim: int = 0) -> TensorDescriptor:
    """For `load_ragged`, `store_ragged` and `atomic_add_ragged`, with runs along `ragged_dim`."""
    rank, shape = len(T.shape), list(T.shape)
    if not 2 <= rank <= MAX_RANK - _ADDED_DIMS or len(block_shape) != rank:
        raise DescriptorError(f"a ragged tensor and its block need 2 or 3 dimensions, not {shape} and {block_shape}")
    if not -rank <= ragged_dim < rank or ragged_dim % rank == rank - 1 or shape[ragged_dim] > _ROWS:
        raise DescriptorError(
            f"ragged_dim={ragged_dim} must come before the last of {shape}, and be at most {_ROWS} long"
        )
    shape[ragged_dim], stride = _ROWS, T.stride(ragged_dim)
    strides = [2**64 // _ROWS - stride, stride, *T.stride()]
    return TensorDescriptor(T, [_ROWS + 1, _ROWS + 1, *shape], strides, [1, 1, *block_shape])


@jit
def to_ragged_indices(batch_offset: Any, batch_size: Any, row: Any) -> Any:
    """Along the two added dimensions and the ragged one, for a row of the run of `batch_size` from `batch_offset`."""
    return _ROWS, batch_offset + batch_size, _ROWS - batch_size + row


@jit
def _offsets(batch_offset: Any, batch_size: Any, coords: Any, dim: tl.constexpr) -> Any:
    wrap, end, row = to_ragged_indices(batch_offset, batch_size, coords[dim])
    return wrap, end, *coords[:dim], row, *coords[dim:][1:]


@jit
def load_ragged(TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, ragged_dim: tl.constexpr = 0) -> Any:
    """The block at `coords` within the run, with zeros past its end."""
    block = TMA.load(_offsets(batch_offset, batch_size, coords, ragged_dim))
    return block.reshape(block.shape[_ADDED_DIMS:])


@jit
def store_ragged(
    TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, data: Any, ragged_dim: tl.constexpr = 0
) -> None:
    TMA.store(_offsets(batch_offset, batch_size, coords, ragged_dim), data.reshape(TMA.block_shape))


@jit
def atomic_add_ragged(
    TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, data: Any, ragged_dim: tl.constexpr = 0
) -> None:
    TMA.atomic_add(_offsets(batch_offset, batch_size, coords, ragged_dim), data.reshape(TMA.block_shape))
