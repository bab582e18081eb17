"""Merges loop nests into kernels."""

from torch_tiles.fx_lowering.fusion.greedy import fuse

__all__ = ["fuse"]
