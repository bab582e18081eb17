"""Ops that Dynamo puts in graphs, but that exist only once it has imported them."""

from torch._inductor import inductor_prims

FUSED_MULTIPLY_ADD = inductor_prims.fma  # of `addcmul_`, `addcdiv_` and `add_` with a factor
