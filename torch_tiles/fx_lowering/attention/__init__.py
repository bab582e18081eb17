"""Attention in any spelling, as the fused kernels of `kernels/flex`. Importing this registers its lowerings.

| Spelling | Found and lowered by |
|---|---|
| `flex_attention` | `flex` |
| A product, pointwise ops, a softmax and a product | `matching`, then `spelt` |
| `scaled_dot_product_attention`, where ours is faster | `sdpa` |

Each gives expressions to `hooks` and tensors to `steps`. For a launch, `tiling` plans kernels and `source` writes them.
"""

from torch_tiles.fx_lowering.attention import flex, sdpa, spelt  # noqa: F401
