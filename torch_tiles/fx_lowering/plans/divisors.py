"""Which divisors of its symbolic sizes a kernel is told. Each one that it is told makes another kernel to compile."""

import math
from collections.abc import Iterable

import sympy

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.fx_lowering.loops.program import Nest
from torch_tiles.fx_lowering.loops.sizes import Size
from torch_tiles.fx_lowering.plans.plan import Plan
from torch_tiles.fx_lowering.plans.tiler import Tiler
from torch_tiles.runtime.arguments import divisor_of


def certain_divisor(size: Size, aligned: Iterable[sympy.Symbol] = ()) -> int:
    """What divides a size whatever its symbols are, given that a vector's bytes divide the `aligned` ones."""
    terms = sympy.Add.make_args(sympy.sympify(size).xreplace({symbol: VECTOR_BYTES * symbol for symbol in aligned}))
    return math.gcd(VECTOR_BYTES, *(int(term.as_coeff_Mul()[0]) or 1 for term in terms))


def useful_divisors(parameters: Iterable[Size], nest: Nest, plan: Plan, tiler: Tiler) -> dict[Size, int]:
    footprint = tiler.footprint
    vector = VECTOR_BYTES // min(buffer.dtype.itemsize for buffer in nest.buffers) if tiler.is_gpu else VECTOR_BYTES
    indices = [expr.index for expr in nest.exprs if expr.index is not None]
    in_addresses = {size for index in indices for size in (index.constant, *index.terms.values())}
    contiguous = {footprint.fastest(access) for access in footprint.major}
    row_counts = {dim.size for dim in plan.dims[:-1] if contiguous.isdisjoint(dim.axes)}
    row_counts -= in_addresses | {dim.size for dim in plan.dims[-1:]}

    def useful(size: Size) -> int:
        divisor = min(divisor_of(footprint.sizes(size)), vector)
        # Half a vector helps a GPU's long pass over memory, and little else.
        takes_halves = tiler.is_gpu and not tiler.is_coarse and not nest.offsets
        return 1 if size in row_counts or (divisor < vector and not takes_halves) else divisor

    return {size: useful(size) for size in parameters}
