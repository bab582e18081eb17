"""Turns constant offsets into arguments where many nests differ in nothing else, so that they share a kernel.

    out[i] = a[i];  out[96 + i] = b[i];  out[192 + i] = c[i] ...    ->    out[offset0 + i] = x[i]

The pieces of a long `cat` or `split` are such nests.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import sympy

from torch_tiles.fx_lowering.loops.expr import Expr, Rewriter, load
from torch_tiles.fx_lowering.loops.index import Index
from torch_tiles.fx_lowering.loops.program import Nest, Program

_FEWEST_ALIKE = 4  # a constant folds into an address for free, so a few nests keep their own kernels


def share_offsets(program: Program) -> None:
    alike: dict[Hashable, dict[int, Nest]] = defaultdict(dict)
    for number, nest in enumerate(program.steps):
        is_plain = isinstance(nest, Nest) and nest.stores and not nest.folds and not nest.horizontal
        if is_plain and isinstance(nest, Nest) and all(type(offset) is int for offset in _offsets(nest)):
            sizes = tuple(axis.size for axis in nest.axes)
            alike[nest.name, sizes, len(nest.loads), len(nest.stores)][number] = nest
    for nests in alike.values():
        if len(set(map(_offsets, nests.values()))) < _FEWEST_ALIKE:
            continue
        # For each access, its offset in every nest. Those that vary together get one symbol.
        columns = list(zip(*map(_offsets, nests.values()), strict=True))
        varying = dict.fromkeys(column for column in columns if len(set(column)) > 1)
        symbols = {column: sympy.Symbol(f"offset{n}", integer=True) for n, column in enumerate(varying)}
        for number, nest in nests.items():
            program.steps[number] = _with_symbols(nest, [symbols.get(column) for column in columns])


def _offsets(nest: Nest) -> tuple[int, ...]:
    return (*(access.index.constant for access in nest.loads), *(store.index.constant for store in nest.stores))


def _with_symbols(nest: Nest, symbols: list[sympy.Symbol | None]) -> Nest:
    def moved(index: Index, symbol: sympy.Symbol | None) -> Index:
        return index if symbol is None else Index(index.terms.items(), symbol)

    # An access that gathers is rebuilt along with the loads in its index, so it is known here by buffer and offset.
    of_loads = {(a.buffer, a.index.constant): symbol for a, symbol in zip(nest.loads, symbols, strict=False)}

    def visit(expr: Expr) -> Expr:
        if expr.op != "load":
            return expr
        buffer, index = expr.detail.buffer, expr.detail.index
        return load(buffer, moved(index, of_loads.get((buffer, index.constant))), *expr.operands)

    rewrite = Rewriter(visit=visit)
    stores = zip((store.rewritten(rewrite) for store in nest.stores), symbols[len(nest.loads) :], strict=True)
    offsets = {symbol: offset for symbol, offset in zip(symbols, _offsets(nest), strict=True) if symbol is not None}
    return replace(
        nest, stores=tuple(replace(s, index=moved(s.index, symbol)) for s, symbol in stores), offsets=offsets
    )
