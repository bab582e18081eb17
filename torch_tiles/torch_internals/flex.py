"""The higher-order ops behind `flex_attention`, and what their arguments mean in each version of PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo._trace_wrapped_higher_order_op  # registers the scatter
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward

FORWARD, BACKWARD = flex_attention, flex_attention_backward
SCATTER = torch.ops.flex_lib.zeros_and_scatter.default  # (shape, indices, value): the gradient of a captured tensor
_ONE_BLOCK = 1 << 30  # the block size that stands for no mask


class BlockMask(NamedTuple):
    """Each side's lists are the counts and indices of the partial blocks, then of the full ones. Any may be None."""

    key_lists: Sequence[Any]
    query_lists: Sequence[Any]
    query_block: Any
    key_block: Any
    mask_mod: Any

    @staticmethod
    def of(flat: Sequence[Any]) -> "BlockMask":
        return BlockMask(flat[2:6], flat[6:10], *flat[-3:])

    @property
    def is_absent(self) -> bool:
        return self.query_block == self.key_block == _ONE_BLOCK


def has_natural_statistics(kernel_options: Mapping[str, Any]) -> bool:
    """Whether the caller takes the op's logarithms to be in base e, and not in base 2."""
    from torch.nn.attention.flex_attention import flex_attention as public

    converts_always = not any(
        "stats_are_log2" in getattr(each, "co_varnames", ()) for each in public.__code__.co_consts
    )
    return kernel_options.get("BACKEND") == "FLASH" and not converts_always
