"""The lowerings of ATen ops. Importing a module registers its lowerings."""

from torch_tiles.fx_lowering.ops import (  # noqa: F401
    assembling,
    bags,
    checks,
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
    sorting,
    special,
    unfolding,
    user_functions,
    views,
)
