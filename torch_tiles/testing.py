"""Tools for measuring kernels."""

from torch_tiles.runtime.bench import do_bench

__all__ = ["do_bench"]
