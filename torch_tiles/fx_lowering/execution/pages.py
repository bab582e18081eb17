"""Asks Linux for huge pages under a large CPU buffer. Faulting in small ones costs more than filling them."""

import ctypes
import mmap

import torch

from torch_tiles.torch_internals import hosting

HUGE_PAGE_BYTES = 2 << 20
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def empty_on_huge_pages(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Only pages that lie wholly inside the tensor are asked for. A system without them ignores the advice."""
    tensor = hosting.EMPTY_STRIDED["cpu"](shape, strides, dtype)
    skipped = -tensor.data_ptr() % HUGE_PAGE_BYTES
    pages = max(0, tensor.nbytes - skipped) // HUGE_PAGE_BYTES
    _madvise(tensor.data_ptr() + skipped, pages * HUGE_PAGE_BYTES, mmap.MADV_HUGEPAGE)
    return tensor
