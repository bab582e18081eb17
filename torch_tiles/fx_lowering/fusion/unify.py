"""Finds one set of axes that two loops can share, by splitting axes until their indices read the same.

writer:  x[768 * a + b]                 a < 512, b < 768
reader:  x[98304 * c + 768 * d + e]     c < 4, d < 128, e < 768
result:  a = 128 * p + q, c = p, d = q, b = e = r
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch_tiles.fx_lowering.loops.index import Axis, Index, Quotient, flattened
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_size, exact_quotient

AxisMap = dict[Axis, Index]


def unify(first: Index, second: Index, hinted: SizeValues) -> AxisMap | None:
    """A substitution for the axes of both indices that makes them equal."""
    if not (first.is_affine() and second.is_affine()) or first.constant != second.constant:
        return None
    sides = [
        sorted(
            ((stride, atom.size, atom) for atom, stride in index.terms.items() if isinstance(atom, Axis)),
            key=lambda digit: -hinted(digit[0]),
        )
        for index in (first, second)
    ]
    parts: dict[Axis, list[Axis]] = defaultdict(list)
    while all(sides):
        (stride, size, _), (other_stride, other_size, _) = (side[-1] for side in sides)
        shared = size if exact_quotient(other_size, size) is not None else other_size
        if stride != other_stride or exact_quotient(size, shared) is None:
            return None
        fresh = Axis(shared)
        for side in sides:
            _, whole, axis = side.pop()
            parts[axis].insert(0, fresh)
            if whole != shared:
                side.append((as_size(stride * shared), exact_quotient(whole, shared), axis))
    return None if any(sides) else {axis: flattened(pieces) for axis, pieces in parts.items()}


def split_at_reshapes(axes: Sequence[Axis], indices: Iterable[Index]) -> AxisMap:
    """Fresh axes for a loop, cut wherever an index divides one, which makes the index affine."""
    cuts: dict[Axis, list[Axis]] = {axis: [Axis(axis.size)] for axis in axes}
    for atom in (atom for index in indices for atom in index.atoms()):
        if not isinstance(atom, Quotient) or (axis := atom.numerator.as_atom()) not in cuts:
            continue
        pieces, remaining = cuts[axis], atom.divisor
        for place in reversed(range(len(pieces))):
            if (beyond := exact_quotient(remaining, pieces[place].size)) is not None:
                remaining = beyond
                continue
            if remaining != 1 and (outer := exact_quotient(pieces[place].size, remaining)) is not None:
                pieces[place : place + 1] = [Axis(outer), Axis(remaining)]
            break
    return {axis: flattened(pieces) for axis, pieces in cuts.items()}
