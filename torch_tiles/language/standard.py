"""Small functions written in the language itself."""

from __future__ import annotations

from typing import Any

from torch_tiles.language import core, reductions
from torch_tiles.language.arithmetic import minimum
from torch_tiles.language.elementary import exp, fdiv
from torch_tiles.language.function import DSLFunction
from torch_tiles.language.tile import Operand, Static, method, tensor


@method
@DSLFunction
def sigmoid(x: Operand) -> tensor:
    return 1 / (1 + exp(-x))


@method
@DSLFunction
def softmax(x: Operand, dim: Static = None, keep_dims: Static = False, ieee_rounding: Static = False) -> tensor:
    """The softmax along `dim`, by default the first dimension."""
    weights = exp(x - reductions.max(x, dim or 0, keep_dims=True))
    return fdiv(weights, reductions.sum(weights, dim or 0, keep_dims=True), ieee_rounding)


@DSLFunction
def swizzle2d(i: Operand, j: Operand, size_i: Operand, size_j: Operand, size_g: Operand) -> tuple[tensor, tensor]:
    """Renumber a row-major grid so that it is walked column by column within each group of `size_g` rows."""
    position = i * size_j + j
    first_row = position // (size_g * size_j) * size_g
    rows = minimum(size_i - first_row, size_g)
    within = position % (size_g * size_j)
    return first_row + within % rows, within // rows


def __getattr__(name: str) -> Any:
    """Triton writes more of the language in itself, and ported kernels import that from here."""
    return getattr(core, name)


def _log2(power: int) -> int:
    """Private in Triton too, but sorting networks that were copied from it import it."""
    return max(power, 1).bit_length() - 1
