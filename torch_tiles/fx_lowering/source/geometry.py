"""Writes a kernel's coordinates, masks and index arithmetic."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch

from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.loops.index import Axis, Gathered, Index, Quotient, flattened
from torch_tiles.fx_lowering.loops.sizes import Size, as_size, exact_quotient, product
from torch_tiles.fx_lowering.plans.plan import Dim, Plan, Walk
from torch_tiles.fx_lowering.plans.planned_nest import PlannedNest
from torch_tiles.fx_lowering.source.body import AND, ATOM, COMPARISON, PRODUCT, SUM, UNARY, Body, Code, infix


class Geometry:
    def __init__(
        self,
        plan: Plan,
        planned: PlannedNest,
        program: Code,
        body: Body,
        value_of: Callable[[Expr], Code],
        sizes: dict[Size, str] | None = None,
        places: Mapping[str, int] | None = None,
    ) -> None:
        """`places` says by name where each dimension lies in a tile, if some that never meet share a place."""
        self.plan, self.part, self.head, self.body, self.value_of = plan, planned.part, planned.head, body, value_of
        self.looped = plan.looped
        self.iteration = Axis(1)  # marks a value that changes with each iteration but is the same in all lanes
        self.tiled = [dim for dim in plan.dims if dim.block > 1]  # the others are scalars
        self.dtype = torch.int64 if plan.wide else torch.int32
        self.places = {dim: places[dim.name] if places else place for place, dim in enumerate(self.tiled)}
        self.rank = max(self.places.values(), default=-1) + 1
        self.sizes = {} if sizes is None else sizes  # the kernel's size parameters
        self._blocks = self._program_blocks(program)
        self._starts: dict[Dim, Code | None] = {}
        for dim in plan.dims:
            if dim.walk is not Walk.LOOP:
                start = self._blocks.get(dim)
                self._define_coordinate(dim, start and _times(start, dim.block))

    def size(self, size: Size) -> Code:
        size = as_size(size)
        if type(size) is int:
            return Code(str(size), UNARY if size < 0 else ATOM)
        return Code(self.sizes.setdefault(size, f"n{len(self.sizes)}"))

    def dim_of(self, axis: Axis) -> Dim:
        return next(dim for dim in self.plan.dims if axis in dim.axes)

    def dims(self, axes: Iterable[Axis]) -> list[Dim]:
        """The dimensions along which a value over these axes has more than one element."""
        found = {self.dim_of(axis) for axis in axes if axis not in (self.part, self.head, self.iteration)}
        if any(dim.alignment for dim in found):
            return self.tiled  # where a row starts depends on the row
        return [dim for dim in self.tiled if dim in found]

    def shape(self, axes: Iterable[Axis]) -> list[int]:
        blocks = {self.places[dim]: dim.block for dim in self.dims(axes)}
        return [blocks.get(place, 1) for place in range(self.rank)] if blocks else []

    def varies(self, axes: Iterable[Axis]) -> bool:
        return self.looped is not None and any(axis in self.looped.axes or axis is self.iteration for axis in axes)

    def is_ragged(self, dim: Dim) -> bool:
        return dim.block > 1 and (dim.alignment is not None or type(dim.size) is not int or dim.size % dim.block != 0)

    def mask(self, axes: Iterable[Axis]) -> Code | None:
        """Which lanes of a value over these axes lie inside the loops."""
        dims = tuple(dim for dim in self.dims(axes) if self.is_ragged(dim))
        return self._mask_of(dims) if dims else None

    def own_mask(self, dim: Dim) -> Code | None:
        return self._mask_of((dim,)) if self.is_ragged(dim) else None

    def _mask_of(self, dims: tuple[Dim, ...]) -> Code:
        if (known := self.body.known.get(dims)) is not None:
            return known
        *rest, last = dims
        if rest:
            stem, code = "inside", infix(self._mask_of(tuple(rest)), "&", self._mask_of((last,)), AND)
        else:
            coordinate, size = self.body.known[last], self.size(last.size)
            size = Code(f"tl.maximum({size}, {last.least})") if last.least else size
            stem, code = f"{last.name}_inside", infix(coordinate, "<", size, COMPARISON)
            if last.alignment:
                code = infix(Code(f"{coordinate} >= 0", COMPARISON), "&", code, AND)
        varies = self.looped in dims
        return self.body.remember(dims, self.body.assign(stem, code, varies), varies)

    def enter_first_block(self) -> None:
        """Until `leave_first_block`, values are those of the loop's first iteration, written before the loop."""
        assert self.looped is not None
        self._define_coordinate(self.looped, None)

    def leave_first_block(self) -> None:
        self.body.forget_varying()

    @contextmanager
    def loop(self, skipped: int = 0) -> Iterator[None]:
        dim = self.looped
        assert dim is not None
        first, end, step = Code(str(skipped * dim.block)), self.size(dim.size + dim.slack), dim.block
        if dim.parts > 1 and dim.in_runs:
            first, end = self._own_run(dim)
        elif dim.parts > 1:
            first, step = _times(self._blocks[dim], dim.block), dim.block * dim.parts
        counter = Code(self.body.fresh("start"))
        with self.body.loop(f"for {counter} in range({first}, {end}, {step}):"):
            self._define_coordinate(dim, self._widened(counter))
            yield

    def _own_run(self, dim: Dim) -> tuple[Code, Code]:
        """Where this part's blocks start and end. Those left over by an even share go to the first parts."""
        part, blocks = self._blocks[dim], self._block_count(dim)
        share = self.body.assign("share", f"{blocks} // {dim.parts}")
        spare = self.body.assign("spare", f"{blocks} % {dim.parts}")
        first = self.body.assign("first", f"({part} * {share} + tl.minimum({part}, {spare})) * {dim.block}")
        return first, Code(f"{first} + ({share} + ({part} < {spare})) * {dim.block}", SUM)

    def _block_count(self, dim: Dim) -> Code:
        if type(dim.size) is int:
            return Code(str(-(-(dim.size + dim.slack) // dim.block)))
        return self.body.assign(f"{dim.name}_blocks", f"tl.cdiv({self.size(dim.size + dim.slack)}, {dim.block})")

    def _widened(self, code: Code) -> Code:
        return Code(f"{code.within(ATOM)}.to(tl.int64)") if self.plan.wide else code

    def _program_blocks(self, program: Code) -> dict[Dim, Code]:
        """Which block of each dimension this program has. The contiguous dimension changes fastest."""
        shared = [
            dim for dim in self.plan.dims if dim.parts > 1 or (dim.walk is Walk.SPREAD and not _is_one_block(dim))
        ]
        rest, blocks = self._widened(program), {}
        if len(shared) > 1:
            rest = self.body.assign("program", rest)
        for dim in reversed(shared[1:]):
            count = Code(str(dim.parts)) if dim.walk is Walk.LOOP else self._block_count(dim)
            blocks[dim], rest = infix(rest, "%", count, PRODUCT), infix(rest, "//", count, PRODUCT)
        blocks.update(dict.fromkeys(shared[:1], rest))
        if self.looped in blocks:
            blocks[self.looped] = self.body.assign("part", blocks[self.looped])
        return blocks

    def _define_coordinate(self, dim: Dim, start: Code | None) -> None:
        code = start or Code("tl.zeros([], tl.int32)")
        if dim.block > 1:
            subscript = ", ".join(":" if place == self.places[dim] else "None" for place in range(self.rank))
            lanes = Code(f"tl.arange(0, {dim.block})" + (f"[{subscript}]" if self.rank > 1 else ""))
            code = infix(start, "+", lanes, SUM) if start else self._widened(lanes)
        if dim.alignment:
            if "head" not in self.body.known:
                if self.looped is self.plan.dims[0] and self.looped is not dim:
                    # The planner gives each program rows that all have the same head, so the first will do.
                    self.body.remember(self.looped, self._blocks.get(self.looped, Code("0")))
                # Not `%`, which truncates: a padded row starts before its buffer.
                head = infix(self.index(dim.alignment.row_start), "&", Code(str(dim.slack)), AND)
                self.body.remember("head", self.body.assign("head", head))
            code = infix(code, "-", self.body.known["head"], SUM)
        varies = dim is self.looped
        coordinate = self.body.remember(dim, self.body.assign(dim.name, code, varies), varies)
        self._starts[dim] = start if dim.block > 1 else coordinate

    def start_of(self, dim: Dim) -> Code:
        return self._starts[dim] or Code("tl.zeros([], tl.int32)")

    def block_of(self, dim: Dim) -> Code:
        return self._blocks[dim]

    def stretch_ahead(self) -> tuple[Code, Code]:
        """Where a tile of whole rows will start `plan.ahead` rows on, and how much of it is then inside the loops."""
        *batch, rows, columns = self.plan.dims
        row = infix(self._starts[rows] or Code("0"), "+", Code(str(self.plan.ahead)), SUM)
        for dim in batch:
            row = infix(infix(self.body.known[dim], "*", self.size(rows.size), PRODUCT), "+", row, SUM)
        start = self.body.assign("ahead", infix(row, "*", self.size(columns.size), PRODUCT), varies=True)
        total = self.size(product(dim.size for dim in self.plan.dims))
        count = f"tl.minimum({self.size(rows.block * columns.size)}, {total} - {start})"
        return start, self.body.assign("count", count, varies=True)

    def _digit(self, dim: Dim, first: int, last: int) -> Code:
        """The position within the axes from `first` to `last` of a flattened dimension."""
        code, key = self.body.known[dim], (dim, first, last)
        if (first, last) == (0, len(dim.axes) - 1):
            return code
        if key not in self.body.known:
            if last < len(dim.axes) - 1:
                code = infix(code, "//", self.size(product(axis.size for axis in dim.axes[last + 1 :])), PRODUCT)
            if first > 0:
                code = infix(code, "%", self.size(product(axis.size for axis in dim.axes[first : last + 1])), PRODUCT)
            varies = dim is self.looped
            self.body.remember(key, self.body.assign(f"{dim.name}{first}", code, varies), varies)
        return self.body.known[key]

    def _terms(self, index: Index) -> Iterator[tuple[Code, Size]]:
        if self.part is not None and self.looped is not None and self.part in index.terms:
            yield self._blocks[self.looped], index.terms[self.part]
        for atom, coefficient in index.terms.items():
            if isinstance(atom, Quotient):
                yield infix(self.index(atom.numerator), "//", self.size(atom.divisor), PRODUCT), coefficient
            elif isinstance(atom, Gathered):
                value = self.value_of(atom.value)
                yield value if self.plan.wide else Code(f"{value.within(ATOM)}.to(tl.int32)"), coefficient
        if self.head is not None and self.head in index.terms:
            yield self.body.known["head"], index.terms[self.head]
        for dim in self.plan.dims:
            steps, first = [index.terms.get(axis, 0) for axis in dim.axes], 0
            for last, step in enumerate(steps):
                if last + 1 < len(steps) and step == as_size(steps[last + 1] * dim.axes[last + 1].size):
                    continue
                if step != 0:
                    yield self._digit(dim, first, last), step
                first = last + 1

    def index(self, index: Index) -> Code:
        total = None
        for code, factor in [*self._terms(index), *([(None, index.constant)] if index.constant != 0 else [])]:
            subtract = total is not None and type(factor) is int and factor < 0
            amount = self.size(-factor if subtract else factor)
            term = amount if code is None else code if amount.text == "1" else infix(code, "*", amount, PRODUCT)
            total = term if total is None else infix(total, "-" if subtract else "+", term, SUM)
        return total or Code("0")

    def is_nonnegative(self, index: Index) -> Code:
        falling = Index([(atom, -c) for atom, c in index.terms.items() if type(c) is int and c < 0])
        rising = index + falling
        if not index.terms:
            return Code(f"{self.size(index.constant)} >= 0", COMPARISON)
        if not falling.terms:
            return infix(self.index(rising - rising.constant), ">=", self.size(-rising.constant), COMPARISON)
        return infix(self.index(falling), "<", self.index(rising + 1), COMPARISON)

    def address(self, pointer: str, index: Index) -> Code:
        if index == Index():
            return Code(pointer)
        if index not in self.body.known:
            code, varies = self.index(index), self.varies(index.axes)
            last = self.plan.dims[-1] if self.plan.dims else None
            if last and last.alignment and self._starts_on_vector(index, last):
                divisors = [1] * (len(self.tiled) - 1) + [last.alignment.vector]
                code = Code(f"tl.multiple_of({code}, {divisors if len(divisors) > 1 else divisors[0]})")
            named = code if code.text.isidentifier() or not index.terms else self.body.assign("offset", code, varies)
            self.body.remember(index, named, varies)
        return infix(Code(pointer), "+", self.body.known[index], SUM)

    def _starts_on_vector(self, index: Index, dim: Dim) -> bool:
        assert dim.alignment is not None
        is_copy = self.head is not None and self.head in index.terms
        gap = index - flattened(dim.axes) - (Index.of(self.head) if self.head and is_copy else dim.alignment.row_start)
        steps = (*gap.terms.values(), gap.constant)
        return gap.axes.isdisjoint(dim.axes) and all(exact_quotient(s, dim.alignment.vector) is not None for s in steps)


def _times(code: Code, factor: int) -> Code:
    return code if factor == 1 else infix(code, "*", Code(str(factor)), PRODUCT)


def _is_one_block(dim: Dim) -> bool:
    return type(dim.size) is int and dim.size + dim.slack <= dim.block
