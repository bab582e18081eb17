"""Writes a nest's values and stores, each once. A subclass opens the loops and writes the reductions."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, postorder
from torch_tiles.fx_lowering.loops.index import Axis
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Store
from torch_tiles.fx_lowering.loops.sizes import Size
from torch_tiles.fx_lowering.source.body import AND, ATOM, Body, Code, infix
from torch_tiles.fx_lowering.source.geometry import Geometry
from torch_tiles.fx_lowering.source.spelling import dtype_name, filled, literal, spell

_LONGEST_INLINE = 48  # characters; longer code gets a line and a name
_MOST_COMMENTS = 6
_STEMS = {"mul": "product", "add": "added", "sub": "difference", "div": "ratio", "divide": "ratio", "where": "chosen"}


@dataclass(frozen=True)
class KernelSource:
    """The parameters are the sizes, then the buffers, then the scalars."""

    name: str
    comments: tuple[str, ...]
    lines: tuple[str, ...]
    sizes: dict[str, Size]
    buffers: dict[str, Buffer]
    scalars: dict[str, Expr]
    helpers: str = ""  # the source of what the kernel calls

    def text(self, commented: bool = True) -> str:
        header = f"def {self.name}({', '.join([*self.sizes, *self.buffers, *self.scalars])}):"
        comments = [f"# {comment}" for comment in self.comments if commented]
        return self.helpers + "\n    ".join([f"@tt.jit\n{header}", *comments, *self.lines]) + "\n"


def _pointer_names(nest: Nest) -> dict[Buffer, str]:
    read, written, counts = set(nest.reads()), set(nest.writes()), Counter[str]()
    names = {}
    for buffer in nest.buffers:
        stem = "in" * (buffer in read) + "out" * (buffer in written)
        names[buffer] = f"{stem}{counts[stem]}"
        counts[stem] += 1
    return names


class ValueWriter(ABC):
    geometry: Geometry

    def __init__(self, nest: Nest) -> None:
        self.nest, self.body, self.pointers = nest, Body(), _pointer_names(nest)
        self.scalars = {expr: f"scalar{number}" for number, expr in enumerate(nest.scalars)}
        self.helpers = ""
        self.uses = Counter(child for expr in nest.exprs for child in expr.children)
        self.uses.update(root for store in nest.stores for root in (store.value, store.mask))

    @abstractmethod
    def fold(self, expr: Expr) -> tuple[Code, str]:
        """The code of a reduction or a scan, and the stem of its name."""

    def source(self) -> KernelSource:
        sources = dict.fromkeys(origin.source_line for origin in self.nest.origins if origin.source_line)
        # The user's text stays inside its comment, whatever characters it holds.
        comments = ("".join(c if c.isprintable() else " " for c in line)[:114] for line in sources)
        return KernelSource(
            self.nest.name,
            tuple(comments)[:_MOST_COMMENTS],
            tuple(self.body.lines),
            {name: size for size, name in self.geometry.sizes.items()},
            {name: buffer for buffer, name in self.pointers.items()},
            {name: expr for expr, name in self.scalars.items()},
            self.helpers,
        )

    def stores(self, stores: list[Store]) -> None:
        # A buffer that the kernel also reads changes last.
        in_place = [store for store in stores if store.buffer in self.nest.reads()]
        for batch in (*([store] for store in stores if store not in in_place), in_place):
            for store, line in [(store, self._store(store)) for store in batch]:
                self.body.add(line, self.geometry.varies(store.axes))

    def _store(self, store: Store) -> str:
        geometry, value = self.geometry, self.typed(store.value)
        address = geometry.address(self.pointers[store.buffer], store.index)
        if geometry.shape(store.index.axes) != geometry.shape(store.axes):
            address = Code(f"{address} + tl.zeros({geometry.shape(store.axes)}, tl.int32)")
        mask = self._mask(store.axes, store.mask)
        if store.combine:
            return f'tl.atomic_{store.combine}({address}, {value}{mask}, sem="relaxed")'
        return f"tl.store({address}, {value}{mask})"

    def _mask(self, axes: Iterable[Axis], condition: Expr = TRUE) -> str:
        mask = self.geometry.mask(axes)
        if condition is not TRUE:
            mask = infix(mask, "&", self.typed(condition), AND) if mask else self.typed(condition)
        return f", mask={mask}" if mask else ""

    def typed(self, expr: Expr) -> Code:
        return filled(expr) if expr.op == "constant" else self.value(expr)

    def value(self, root: Expr) -> Code:
        for expr in postorder([root], self.body.known):
            varies = self.geometry.varies(expr.axes)
            code, stem = self._code(expr)
            is_leaf = code.text.isidentifier() or expr.op == "constant"
            is_simple = stem is None and self.uses[expr] == 1 and len(code.text) <= _LONGEST_INLINE
            if not is_leaf and not is_simple:
                code = self.body.assign(stem or _stem(expr), code, varies)
            self.body.remember(expr, code, varies)
        return self.body.known[root]

    def _code(self, expr: Expr) -> tuple[Code, str | None]:
        """The expression's code, and the stem of its name if it must have a line of its own."""
        geometry, codes = self.geometry, [self.body.known[operand] for operand in expr.operands]
        match expr.op:
            case "constant":
                return literal(expr.detail), None
            case "variable":
                return Code(expr.detail.name), None
            case "scalar":
                return Code(self.scalars[expr]), None
            case "index":
                code = geometry.index(expr.detail)
                if expr.dtype != geometry.dtype:
                    code = Code(f"{code.within(ATOM)}.to({dtype_name(expr.dtype)})")
                return code, None
            case "nonnegative":
                return geometry.is_nonnegative(expr.detail), None
            case "load":
                pointer = self.pointers[expr.detail.buffer]
                address, mask = geometry.address(pointer, expr.detail.index), self._mask(expr.axes, *expr.operands)
                return Code(f"tl.load({address}{mask})"), pointer.replace("in", "x", 1)
            case "checked":
                value, condition = expr.operands
                line = f"tl.device_assert({self.typed(condition)}, {expr.detail!r}{self._mask(condition.axes)})"
                self.body.add(line, geometry.varies(condition.axes))
                return self.typed(value), None
            case "reduce" | "scan":
                return self.fold(expr)
        return spell(expr, codes), None


def _stem(expr: Expr) -> str:
    if expr.op == "call":
        return expr.detail.rpartition(".")[2]
    if expr.dtype == torch.bool:
        return "holds"
    return _STEMS.get(expr.op, f"{expr.op}_of" if expr.op in ("max", "min", "abs", "and", "or", "not") else expr.op)
