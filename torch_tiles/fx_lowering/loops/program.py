"""A lowered graph: buffers, and the loop nests and PyTorch calls that fill them, in order."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import sympy
import torch

from torch_tiles.fx_lowering.loops.expr import TRUE, Access, Expr, Rewriter, position, postorder
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, SizeValues
from torch_tiles.runtime import Target
from torch_tiles.torch_internals.ops import tree_leaves

_BLAND_OPS = ("to_copy", "convert_element_type", "clone", "copy", "scalar_tensor", "full", "lift_fresh_copy")


@dataclass(eq=False, repr=False)
class Buffer:
    """A tensor that exists at run time. Indices count elements from its first."""

    name: str
    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape
    owned: bool = True  # allocated by the module, rather than given to it or returned by PyTorch
    aligned: bool = True  # known to start on 16 bytes
    plain: bool = True  # dense memory of a type and device that kernels can read
    aliases: tuple[Buffer, ...] = ()  # earlier buffers whose memory it may share

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def of(buffer: Buffer) -> View:
        return View(buffer, buffer.shape, buffer.strides)

    def __repr__(self) -> str:
        return f"{self.buffer}.as_strided({self.shape}, {self.strides}, {self.offset})"


@dataclass(frozen=True)
class Origin:
    """Where an op came from, for kernel names, comments and errors."""

    node: str
    op: str
    source_line: str


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Index
    value: Expr
    axes: tuple[Axis, ...]  # it happens once for each point of these
    mask: Expr = TRUE
    combine: str | None = None  # the atomic operation, for a scatter that accumulates

    def rewritten(self, rewrite: Rewriter) -> Store:
        index, axes = rewrite.index(self.index), rewrite.axes(self.axes)
        return replace(self, index=index, value=rewrite(self.value), axes=axes, mask=rewrite(self.mask))

    def roots(self) -> tuple[Expr, ...]:
        return self.value, self.mask, position(self.index, torch.int64)


class GivenKernels(ABC):
    """Kernels that are written by hand, such as attention's, around expressions that the graph supplies.

    Subclasses are frozen dataclasses, so that those of a model's layers can be compared and saved.
    """

    @abstractmethod
    def roots(self) -> list[Expr]:
        """The expressions. Their loads and scalars become the kernels' arguments."""

    @abstractmethod
    def reads(self) -> list[View]:
        """Besides what the expressions load."""

    @abstractmethod
    def writes(self) -> list[View]: ...

    @abstractmethod
    def products(self, sizes: SizeValues) -> tuple[int, torch.dtype]:
        """The operations that its products need at the least, and the type that they multiply."""

    @abstractmethod
    def launches(self, nest: Nest, target: Target, sizes: SizeValues) -> list[Any]:
        """A `Launch` for each kernel, in order."""


@dataclass(eq=False)
class Nest:
    """Stores under one set of loops. Every load sees memory as it was before the nest."""

    device: torch.device
    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    origins: tuple[Origin, ...] = ()
    horizontal: HorizontalFusion | None = None  # if set, the stores are those of its members, each under its own axes
    given: GivenKernels | None = None  # if set, these do the work in place of stores, and nothing fuses with them
    overlaps: bool = False  # its kernels may start before the one before has ended, and then wait for it
    settled: tuple[Buffer, ...] = ()  # what they may read before that wait, since no running kernel writes it
    offsets: dict[sympy.Symbol, int] = field(default_factory=dict)  # constants that its kernel takes as arguments

    @cached_property
    def exprs(self) -> list[Expr]:
        roots = self.given.roots() if self.given else (root for store in self.stores for root in store.roots())
        return list(postorder(roots))

    @cached_property
    def loads(self) -> list[Access]:
        return list(dict.fromkeys(expr.detail for expr in self.exprs if expr.op == "load"))

    @cached_property
    def guarded(self) -> frozenset[Access]:
        """The loads that only happen under a mask, as for padding, and so may index outside their buffers."""
        always = {expr.detail for expr in self.exprs if expr.op == "load" and expr.operands[0] is TRUE}
        return frozenset(self.loads) - always

    @cached_property
    def folds(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op in ("reduce", "scan")]

    @property
    def sorts(self) -> bool:
        return any(fold.detail.kind == "sort" for fold in self.folds)

    @cached_property
    def scalars(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "scalar"]

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.reads(), *self.writes()]))

    def reads(self) -> list[Buffer]:
        return [each.buffer for each in (*self.loads, *(self.given.reads() if self.given else ()))]

    def writes(self) -> list[Buffer]:
        return [each.buffer for each in (self.given.writes() if self.given else self.stores)]

    @property
    def name(self) -> str:
        """After the ops that it fuses."""
        ops = list(dict.fromkeys(origin.op for origin in self.origins))
        telling = [op for op in ops if op not in _BLAND_OPS] or ops or ["copy"]
        return "fused_" + re.sub(r"\W", "_", "_".join(telling[:4]), flags=re.ASCII)

    def rewritten(self, visit: Callable[[Expr], Expr]) -> Self:
        rewrite = Rewriter(visit=visit)
        return replace(self, stores=tuple(store.rewritten(rewrite) for store in self.stores))


@dataclass(frozen=True)
class HorizontalFusion:
    """Independent nests in one kernel: contractions, or nests that differ only in size, tensors and scalars."""

    template: Nest  # its buffers and scalars stand, in order, for each member's
    members: tuple[Nest, ...]


@dataclass(eq=False)
class Call:
    """An op that PyTorch runs. Its arguments hold Views and sympy expressions in place of tensors and sizes."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # shaped like what the op returns, with a Buffer, a sympy expression or None for each leaf
    origin: Origin
    reason: str | None = None  # why no kernel does this; None for library calls and for arithmetic on the host
    mutated: tuple[Buffer, ...] = ()
    ordered: bool = False  # has an effect, such as drawing random numbers, that keeps its place among others
    barrier: bool = False  # nothing moves across it: it yields a size, or may touch anything
    is_library: bool = False

    @property
    def op_name(self) -> str:
        return str(self.target) if hasattr(self.target, "overloadpacket") else self.origin.op

    @property
    def origins(self) -> tuple[Origin, ...]:
        return (self.origin,)

    @cached_property
    def bodies(self) -> list[Program]:
        """What a higher-order op runs."""
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Program)]

    def reads(self) -> list[Buffer]:
        return list(buffers_in((self.args, self.kwargs)))

    def writes(self) -> list[Buffer]:
        return [*self.mutated, *buffers_in(self.result)]


Step = Nest | Call
# Gives the place of the fastest among some lists of steps, or None if they cannot be timed.
Stopwatch = Callable[[list[list[Step]], "Program"], int | None]


class _Unsaved(dict[Any, Any]):
    def __reduce__(self) -> Any:
        return _Unsaved, ()


@dataclass(eq=False, repr=False)
class Program:
    inputs: list[Any] = field(default_factory=list)  # a Buffer, a sympy expression or an Opaque for each argument
    constants: dict[Buffer, torch.Tensor] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: Any = ()
    hints: dict[sympy.Symbol, int] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)  # why kernels that share data stayed apart
    products: dict[str, str] = field(default_factory=dict)  # by its result, who computes each product and why
    keeps_library_products: bool = False
    rounds_every_op: bool = False
    fastest_steps: Stopwatch | None = None  # if passes may time their choices
    handed_over: list[Buffer] = field(default_factory=list)  # inputs that nothing else keeps alive
    donated: list[Buffer] = field(default_factory=list)  # those of them that a kernel may overwrite
    reused: dict[Buffer, Buffer] = field(default_factory=dict)  # for a new buffer, the one whose memory it takes
    peak_bytes: int = 0  # at most, for the sizes that were traced
    # By name, each FX node and where its value lies, for `tt.check`. A program from the cache has none.
    nodes: dict[str, tuple[torch.fx.Node, View | None]] = field(default_factory=_Unsaved)
    _targets: dict[torch.device, Target] = field(default_factory=dict)

    def target(self, device: torch.device) -> Target:
        """Looked up once, so that every pass sees the same one even if emulation starts or ends meanwhile."""
        return self._targets.setdefault(device, Target.for_device(device))

    def with_bodies(self) -> list[Program]:
        """The program, and every body inside it."""
        calls = (step for step in self.steps if isinstance(step, Call))
        return [self, *(inner for call in calls for body in call.bodies for inner in body.with_bodies())]

    def all_steps(self) -> list[Step]:
        return [step for program in self.with_bodies() for step in program.steps]

    def hinted(self) -> SizeValues:
        return SizeValues(self.hints)


@dataclass(eq=False)
class Opaque:
    """A run-time object that is neither a tensor nor a number, which only passes between calls."""

    name: str


def buffers_in(tree: Any) -> Iterator[Buffer]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, View | Buffer):
            yield leaf.buffer if isinstance(leaf, View) else leaf
