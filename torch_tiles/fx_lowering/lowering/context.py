"""What a lowering rule works with: the op's result, and ways to put values in memory."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import reduce as fold_left
from typing import Any

import sympy
import torch
from torch import fx

from torch_tiles.fx_lowering.loops import folds
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, binary, postorder, where
from torch_tiles.fx_lowering.loops.index import Axis, Index, axes_of, coordinates, strided
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Origin, Program, Store, View
from torch_tiles.fx_lowering.loops.sizes import Shape, as_shape, as_size, contiguous_strides, product
from torch_tiles.fx_lowering.lowering.demand import Demand, cost
from torch_tiles.fx_lowering.lowering.registry import aten
from torch_tiles.fx_lowering.lowering.values import Lazy, converted, count, loaded, reindexed, steps, why_not_plain
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.runtime import Target

_UNROLLED_TERMS = 8  # a shorter reduction is written out, and then fuses like any pointwise op
_UNROLLED_COST = 96
_UNROLLED_WINDOW = 32  # a window's terms are far apart in memory, so a tile gains nothing from holding them
_CHEAP_COST = 4
_SEED_SPACING = 2  # keeps each seed on 16 bytes, since one misaligned input slows a whole kernel


class Context:
    node: fx.Node
    result: Any  # the fake tensors that the current op returns
    device: torch.device
    origins: tuple[Origin, ...]  # the current op, after those folded into its arguments
    spent: list[Lazy]  # the current op's operands whose memory it may take over

    def __init__(self, program: Program, demands: dict[fx.Node, Demand], settings: Settings) -> None:
        self.program, self.demands, self.settings = program, demands, settings
        self.known_symbols: set[sympy.Symbol] = set()
        self.ranked_rows: set[tuple[Shape, int]] = set()  # the shape and dimension of each `topk` so far
        self.derived: dict[Hashable, Any] = {}  # what a rule made for one layer, for the next, until memory changes
        self._seeds: dict[torch.device, Iterator[View]] = {}
        self.numbers = itertools.count()  # for names, which the host code of a graph and its bodies share
        self._readers: dict[Buffer, list[Lazy]] = defaultdict(list)

    @property
    def shape(self) -> Shape:
        return as_shape(self.result.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.result.dtype

    @property
    def target(self) -> Target:
        return self.program.target(self.device)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self.numbers)}"

    def buffer_like(self, meta: torch.Tensor, stem: str = "buffer", **traits: Any) -> Buffer:
        shape, dense = as_shape(meta.shape), meta.layout == torch.strided and not meta.is_nested
        strides = as_shape(meta.stride()) if dense else contiguous_strides(shape)
        if traits.get("owned", True) and any(n != 1 and step == 0 for n, step in zip(shape, strides, strict=True)):
            strides = contiguous_strides(shape)  # every element needs a place of its own
        plain = why_not_plain(meta) is None
        return Buffer(self.name(stem), meta.dtype, meta.device, shape, strides, plain=plain, **traits)

    def in_memory(self, meta: torch.Tensor, view: View) -> Lazy:
        return Lazy(meta, loaded(view), view)

    def empty(self, meta: torch.Tensor) -> Lazy:
        return self.in_memory(meta, View.of(self.buffer_like(meta)))

    def deferred(self, meta: torch.Tensor, expr: Expr, base: Lazy | None = None) -> Lazy:
        value = Lazy(meta, expr, base=base, origins=self.origins)
        for buffer in {part.detail.buffer for part in postorder([expr]) if part.op == "load"}:
            for memory in (buffer, *buffer.aliases):
                self._readers[memory].append(value)
        return value

    def view_by_strides(self, base: Lazy, meta: torch.Tensor) -> View | None:
        """Where a view of `base` lies, if `base` is in memory just as eager would have it."""
        if base.view is None or not _lies_as_in_eager(base):
            return None
        offset = as_size(base.view.offset + as_size(meta.storage_offset()) - as_size(base.meta.storage_offset()))
        return View(base.view.buffer, as_shape(meta.shape), as_shape(meta.stride()), offset)

    def stored(self, value: Lazy) -> View:
        """Put a value in memory with eager's strides. Later users see it as it was stored."""
        chain = [value]
        while chain[-1].view is None and chain[-1].base is not None:
            chain.append(chain[-1].base)
        for link in reversed(chain):
            if link.view is None:
                view = self.view_by_strides(link.base, link.meta) if link.base else None
                if view is None:
                    view = View.of(self.buffer_like(link.meta))
                    self.write(view, link.expr, link.origins)
                link.view, link.expr, link.origins = view, loaded(view), ()
        assert value.view is not None
        return value.view

    def write(self, view: View, expr: Expr, origins: tuple[Origin, ...] | None = None) -> None:
        self.scatter(view, coordinates(view.shape), expr, view.shape, origins=origins)

    def scatter(
        self,
        view: View,
        index: Sequence[Index],
        expr: Expr,
        shape: Shape,
        mask: Expr = TRUE,
        combine: str | None = None,
        origins: tuple[Origin, ...] | None = None,
    ) -> None:
        """For each point of `shape`, put `expr` at `index` of the view."""
        if 0 not in shape:
            address, axes = strided(index, view.strides or [1] * len(index), view.offset), _loop_axes(shape)
            store = Store(view.buffer, address, converted(expr, view.buffer.dtype), axes, mask, combine)
            self.program.steps.append(Nest(view.buffer.device, axes, (store,), origins or self.origins))

    def before_write(self, buffer: Buffer) -> None:
        """Compute what still reads a buffer that is about to change. Results that nothing needs are dropped later."""
        self.derived.clear()
        for memory in (buffer, *buffer.aliases):
            for reader in self._readers.pop(memory, []):
                self.stored(reader)

    def may_overwrite(self, source: Lazy) -> bool:
        return source in self.spent and _lies_as_in_eager(source)

    def take_over(self, source: Lazy) -> None:
        """If the current op will change `source` in place, first compute everything that reads it."""
        if self.may_overwrite(source):
            self.before_write(self.stored(source).buffer)

    def writable(self, source: Lazy, meta: torch.Tensor | None = None) -> Lazy:
        """The current op's result in memory, holding `source`, to be changed in places. Call `take_over` first."""
        meta = self.result if meta is None else meta
        if self.may_overwrite(source):
            return self.in_memory(meta, self.stored(source))
        result = self.empty(meta)
        self.write(self.stored(result), source.expr)
        return result

    def cheap(self, value: Lazy) -> Lazy:
        """The same value, fit to be read many times for each of its elements."""
        if cost(list(postorder([value.expr]))) > _CHEAP_COST:
            self.stored(value)
        return value

    def next_seed(self) -> Lazy:
        """One call to PyTorch's generator draws a seed for every node like the current one.

        Each seed is a tensor of its own, so that kernels which differ only in their seeds are one.
        """
        if self.device not in self._seeds:
            count = len(self.node.graph.find_nodes(op="call_function", target=self.node.target))
            total, origin = _SEED_SPACING * count, self.origins[-1]
            drawn = Buffer(self.name("seeds"), torch.int64, self.device, (total,), (1,), owned=False)
            seeds = [Buffer(self.name("seed"), torch.int64, self.device, (), (), owned=False) for _ in range(count)]
            args, options = (2**63 - 1, [total]), {"dtype": torch.int64, "device": self.device}
            self.program.steps += [
                Call(aten.randint.default, args, options, drawn, origin, ordered=True),
                Call(aten.unbind.int, (View(drawn, (count,), (_SEED_SPACING,)),), {}, seeds, origin),
            ]
            self._seeds[self.device] = map(View.of, seeds)
        return self.in_memory(self.result, next(self._seeds[self.device]))

    def stash(self, expr: Expr, shape: Shape) -> Expr:
        """The same value, computed once for each point of `shape` and not again for each use."""
        view = self.temporary(expr.dtype, shape)
        self.write(view, expr)
        return loaded(view)

    def scratch_like(self, meta: torch.Tensor, dtype: torch.dtype) -> View:
        return View.of(replace(self.buffer_like(meta), dtype=dtype))

    def temporary(self, dtype: torch.dtype, shape: Shape) -> View:
        return View.of(Buffer(self.name("buffer"), dtype, self.device, shape, contiguous_strides(shape)))

    def reduce(self, kind: str, value: Expr, shape: Shape, dims: Sequence[int], window: bool = False) -> Expr:
        """A plain reduction, whose result keeps `dims` with size one."""
        if value.dtype.itemsize < 4:
            return self.reduce(kind, value.to(torch.int32), shape, dims, window).to(value.dtype)
        axes = _loop_axes(shape, dims)
        if kind == "sum" and (picked := _sum_of_one_hot(value, axes)) is not None:
            return picked
        terms = product(axis.size for axis in axes)
        short = type(terms) is int and 0 < terms <= (_UNROLLED_WINDOW if window else _UNROLLED_TERMS)
        joins_sort = len(dims) == 1 and (shape, dims[0]) in self.ranked_rows  # which only a loop can
        if short and not joins_sort and (window or terms * cost(list(postorder([value]))) <= _UNROLLED_COST):
            choices = [[Index((), i) for i in range(shape[d])] if d in dims else [c] for d, c in _numbered(shape)]
            parts = [reindexed(value, shape, index) for index in itertools.product(*choices)]
            return fold_left(lambda a, b: binary(folds.PLAIN_OPS[kind], a, b), parts)
        return self.fold(kind, (value,), shape, dims)[0]

    def fold(self, kind: str, operands: folds.State, shape: Shape, dims: Sequence[int]) -> folds.State:
        """The state of any fold, which keeps `dims` with size one."""
        axes = _loop_axes(shape, dims)
        if 0 in shape:
            return folds.FOLDS[kind].initial(operands)
        if not axes:
            return folds.FOLDS[kind].direct(operands, ())
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        state = folds.reduce(kind, operands, axes)
        places = [self.temporary(part.dtype, kept) for part in state]
        stores = tuple(
            Store(place.buffer, strided(coordinates(kept), place.strides), part, _loop_axes(kept))
            for place, part in zip(places, state, strict=True)
        )
        self.program.steps.append(Nest(self.device, _loop_axes(shape), stores, self.origins))
        return tuple(map(loaded, places))


def _lies_as_in_eager(value: Lazy) -> bool:
    eager = steps(value.shape, as_shape(value.meta.stride()))
    return value.view is not None and steps(value.shape, value.view.strides) == eager


def _numbered(shape: Shape) -> list[tuple[int, Index]]:
    return list(enumerate(coordinates(shape)))


def _loop_axes(shape: Shape, dims: Sequence[int] | None = None) -> tuple[Axis, ...]:
    return tuple(a for dim, a in enumerate(axes_of(shape)) if a.size != 1 and (dims is None or dim in dims))


def _sum_of_one_hot(value: Expr, axes: tuple[Axis, ...]) -> Expr | None:
    """The sum over i of `where(i == target, amount, 0)` needs no loop."""
    if value.op != "where" or len(axes) != 1 or value.operands[0].op != "eq":
        return None
    (test, amount, other), (axis,) = value.operands, axes
    counter, target = test.operands
    is_counter = counter.op == "index" and counter.detail == Index.of(axis)
    if not is_counter or axis in target.axes | amount.axes or other.op != "constant" or other.detail != 0:
        return None
    inside = (target >= 0) & (target < count(axis.size, target.dtype))
    return where(inside, amount, other)
