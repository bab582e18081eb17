"""From an ATen graph to the loop IR. Importing a module of ops registers its lowerings."""

from torch_tiles.fx_lowering.lowering import (
    assembling,
    bags,
    creation,
    indexing,
    norms,
    pointwise,
    polynomials,
    pooling,
    randomness,
    reductions,
    resampling,
    scans,
    scattering,
    special,
    unfolding,
    views,
)
from torch_tiles.fx_lowering.lowering.graph import lower_graph

__all__ = [
    "assembling",
    "bags",
    "creation",
    "indexing",
    "lower_graph",
    "norms",
    "pointwise",
    "polynomials",
    "pooling",
    "randomness",
    "reductions",
    "resampling",
    "scans",
    "scattering",
    "special",
    "unfolding",
    "views",
]
