"""The lowerings of ATen ops. Importing a module registers its lowerings."""

from torch_tiles.fx_lowering.ops import (  # noqa: F401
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
    scattering,
    special,
    unfolding,
    user_functions,
    views,
)
