"""Unrolls a loop over the equal pieces of a `cat`, so that no element computes the pieces it does not belong to.

for c < 128:  out[c] = where(c < 64, f(x[c + 64]), g(x[c - 64]))
for c < 64:   out[c] = f(x[c + 64]);  out[c + 64] = g(x[c])
"""

import math
from dataclasses import replace

from torch_tiles.devices import SECTOR_BYTES
from torch_tiles.fx_lowering.loops.expr import Rewriter
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Nest, Store
from torch_tiles.runtime import Target

_MOST_PIECES = 4
_LEAST_PIECE = 16  # elements; shorter pieces would cut wide accesses apart, unless they are cut already


def with_pieces_unrolled(nest: Nest, target: Target) -> Nest:
    folded = {axis for fold in nest.folds for axis in fold.detail.axes}
    for axis in nest.axes:
        if axis in folded or type(axis.size) is not int or not all(axis in store.axes for store in nest.stores):
            continue
        tests = [expr.detail for expr in nest.exprs if expr.op == "nonnegative" and expr.axes == {axis}]
        if not tests or any(test.terms.get(axis) not in (1, -1) or type(test.constant) is not int for test in tests):
            continue
        length = math.gcd(axis.size, *(test.constant + (test.terms[axis] < 0) for test in tests))
        if axis.size > _MOST_PIECES * length or 1 < length < _LEAST_PIECE:
            continue
        if not (target.is_gpu and any(_cuts_sectors(store, axis, length) for store in nest.stores)):
            return _unrolled(nest, axis, length)
    return nest


def _cuts_sectors(store: Store, axis: Axis, length: int) -> bool:
    """Whether each piece's store would write parts of many sectors. The compiler joins those of a pair again."""
    step = store.index.terms.get(axis, 0)
    if type(step) is not int or (step, axis.size) == (1, 2):
        return False
    piece = abs(step) * length * store.buffer.dtype.itemsize
    return piece < 4 * SECTOR_BYTES and piece % SECTOR_BYTES != 0


def _unrolled(nest: Nest, axis: Axis, length: int) -> Nest:
    within = Index.of(Axis(length)) if length > 1 else Index()
    rewrites = [Rewriter({axis: within + start}) for start in range(0, axis.size, length)]
    stores = tuple(store.rewritten(rewrite) for rewrite in rewrites for store in nest.stores)
    return replace(nest, axes=rewrites[0].axes(nest.axes), stores=stores)
