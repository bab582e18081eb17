import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

from torch_tiles.fx_lowering.loops.expr import position
from torch_tiles.fx_lowering.loops.index import coordinates
from torch_tiles.fx_lowering.loops.sizes import as_size, exact_quotient
from torch_tiles.fx_lowering.lowering.values import respelt

n, m = sympy.symbols("n m", integer=True, positive=True)


def test_a_division_that_leaves_nothing_over_is_carried_out():
    assert as_size(FloorDiv(n**2, n, evaluate=False)) == n
    assert as_size(FloorDiv(n + 1, 2)) == FloorDiv(n + 1, 2)


def test_quotients_are_exact_only_when_whole_for_every_size():
    assert exact_quotient(as_size(4 * m * (n + 1)), n + 1) == 4 * m
    assert exact_quotient(2 * n, 4) is None


def test_a_result_may_spell_a_size_differently_from_its_argument():
    halves = as_size(FloorDiv(n, 2) + FloorDiv(n + 1, 2))
    before, after = (position(coordinates((3, size))[1], torch.int64) for size in (n, halves))
    assert respelt(before, (3, halves)) is after
