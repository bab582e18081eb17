"""Attention with hooks: the bodies of the kernels that the backend makes for every spelling of attention.

A generated kernel describes its tensors with the records of `parts`, and passes them to one of these with its own
`@tt.jit` functions of the scores. Scores are made a tile at a time and never stored.
"""

from torch_tiles.kernels.flex.backward import add_parts, backward_keys, backward_queries
from torch_tiles.kernels.flex.forward import forward, forward_split, merge_splits, prefetch_split
from torch_tiles.kernels.flex.parts import BlockList, Blocks, Heads, Hooks, Statistics, Tiling

__all__ = [
    "BlockList",
    "Blocks",
    "Heads",
    "Hooks",
    "Statistics",
    "Tiling",
    "add_parts",
    "backward_keys",
    "backward_queries",
    "forward",
    "forward_split",
    "merge_splits",
    "prefetch_split",
]
