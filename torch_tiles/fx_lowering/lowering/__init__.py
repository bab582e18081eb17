"""From an ATen graph to the loop IR. Importing a module of ops registers its lowerings."""

from torch_tiles.fx_lowering.lowering import (
    assembling,
    creation,
    indexing,
    norms,
    pointwise,
    pooling,
    randomness,
    reductions,
    scans,
    scattering,
    special,
    views,
)
from torch_tiles.fx_lowering.lowering.graph import lower_graph

__all__ = [
    "assembling",
    "creation",
    "indexing",
    "lower_graph",
    "norms",
    "pointwise",
    "pooling",
    "randomness",
    "reductions",
    "scans",
    "scattering",
    "special",
    "views",
]
