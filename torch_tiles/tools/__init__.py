"""Helpers for the host, under the names that Triton gives them."""

from torch_tiles.tools import ragged_tma as ragged_tma
from torch_tiles.tools import tensor_descriptor as tensor_descriptor
