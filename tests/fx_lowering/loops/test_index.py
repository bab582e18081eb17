import itertools
import math

import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_tiles.fx_lowering.loops.index import Axis, Index, Quotient, flattened, strided, unflattened
from torch_tiles.fx_lowering.loops.sizes import contiguous_strides


def evaluate(index, point):
    """As a kernel does, with division that truncates."""
    total = index.constant
    for atom, coefficient in index.terms.items():
        is_quotient = isinstance(atom, Quotient)
        total += coefficient * (
            math.trunc(evaluate(atom.numerator, point) / atom.divisor) if is_quotient else point[atom]
        )
    return total


STEPS = st.lists(st.tuples(st.sampled_from(["//", "%", "*", "+", "flip", "axis"]), st.integers(1, 12)), max_size=7)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.integers(2, 8), min_size=1, max_size=3), STEPS)
def test_simplified_indices_keep_their_values_and_bounds(sizes, steps):
    axes = [Axis(size) for size in sizes]
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*map(range, sizes))]
    index = flattened(axes)
    values = [evaluate(index, point) for point in points]
    for op, n in steps:
        axis, top = axes[n % len(axes)], max(values)
        apply = {
            "//": lambda x, a, n=n: x // n,
            "%": lambda x, a, n=n: x % n,
            "*": lambda x, a, n=n: x * n,
            "+": lambda x, a, n=n: x + n,
            "flip": lambda x, a, top=top: x * -1 + top,
            "axis": lambda x, a, n=n: x + a * n,
        }[op]
        index = apply(index, Index.of(axis))
        values = [apply(value, point[axis]) for value, point in zip(values, points, strict=True)]
    assert [evaluate(index, point) for point in points] == values
    assert index.highest() >= max(values)


def test_a_reshape_of_contiguous_memory_cancels():
    flat = flattened([Axis(4), Axis(6)])
    assert strided(unflattened(flat, (6, 4)), (4, 1)) == flat


def test_a_symbolic_reshape_needs_no_division():
    batch, length = sympy.symbols("batch length", integer=True, positive=True)
    b, s, h, d = axes = [Axis(batch), Axis(length), Axis(12), Axis(64)]
    shape = (batch * length, 768)
    rows, columns = unflattened(flattened(axes), shape)
    assert (rows, columns) == (flattened([b, s]), flattened([h, d]))
    assert strided([rows, columns], contiguous_strides(shape)) == flattened(axes)
