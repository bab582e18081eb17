"""Gives one launch to small, independent nests that do the same to different tensors, as an optimizer's do.

Products that read the same inputs, such as those for queries, keys and values, share a launch too.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from fractions import Fraction
from functools import cache

import sympy
import torch

from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.dependencies import predecessors
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, Rewriter, load, postorder
from torch_tiles.fx_lowering.loops.index import Axis, Index, flattened
from torch_tiles.fx_lowering.loops.program import Buffer, HorizontalFusion, Nest, Program, Store

_MOST_ARGUMENTS = 256  # half of what a launch can pass
_MOST_NEW_BYTES = 64 << 20  # results that may come to life early, or inputs that may die late
_LARGEST_MEMBER = 1 << 23  # elements; next to more, a launch costs nothing
_MOST_PRODUCTS = 4  # each has code of its own

_ELEMENT = Axis(sympy.Symbol("elements", integer=True, positive=True))


@cache
def _stand_in(place: int, dtype: torch.dtype, device: torch.device) -> Buffer:
    return Buffer(f"tensor{place}", dtype, device, (), ())


def _template(nest: Nest) -> Nest | None:
    """The nest with stand-ins for its size, tensors and scalars, if it walks all its tensors straight through."""
    if nest.given or nest.folds or any(type(axis.size) is not int for axis in nest.axes):
        return None
    steps = nest.stores[0].index.terms
    if any(type(steps.get(axis)) is not int for axis in nest.axes):
        return None
    straight = flattened(sorted(nest.axes, key=lambda axis: -steps[axis]))
    if any(store.index != straight or store.mask is not TRUE or store.combine for store in nest.stores):
        return None
    if any(
        e.index is not None and (e.op not in ("load", "index") or e.index not in (straight, Index()))
        for e in nest.exprs
    ):
        return None
    tensors = {buffer: _stand_in(place, buffer.dtype, nest.device) for place, buffer in enumerate(nest.buffers)}
    element = Index.of(_ELEMENT)

    def general(expr: Expr) -> Expr:
        if expr.op == "load":
            return load(tensors[expr.detail.buffer], element if expr.index == straight else Index(), *expr.operands)
        if expr.op == "scalar":
            return Expr("scalar", expr.dtype, (), sympy.Symbol(f"scalar{nest.scalars.index(expr)}"))
        return Expr("index", expr.dtype, (), element) if expr.op == "index" else expr

    rewrite = Rewriter(visit=general)
    stores = tuple(Store(tensors[store.buffer], element, rewrite(store.value), (_ELEMENT,)) for store in nest.stores)
    return Nest(nest.device, (_ELEMENT,), stores, nest.origins)


def _inputs_of(nest: Contraction) -> Hashable:
    """Equal for contractions that read the same inputs, and weights of one type."""
    if nest.is_by_column or any(type(axis.size) is not int for axis in nest.axes):
        return None  # wide tiles need to share the depth among programs, which a shared launch cannot
    inputs = postorder(term.operands[0] for term in nest.terms)
    weights = tuple(load.dtype for load in nest.weight_loads[:1])
    return frozenset(expr.detail.buffer for expr in inputs if expr.op == "load"), nest.dtype, weights


def _numel(nest: Nest) -> int:
    return math.prod(axis.size for axis in nest.axes)


def _new_bytes(nest: Nest) -> int:
    owned = (store for store in nest.stores if store.buffer.owned)
    return sum(math.prod(axis.size for axis in store.axes) * store.buffer.dtype.itemsize for store in owned)


def fuse_horizontally(program: Program) -> None:
    steps, before = program.steps, predecessors(program.steps)
    after: list[list[int]] = [[] for _ in steps]
    alike: dict[Hashable, list[int]] = defaultdict(list)
    templates: dict[Hashable, Nest] = {}
    for number, step in enumerate(steps):
        for earlier in before[number]:
            after[earlier].append(number)
        if isinstance(step, Contraction) and (key := _inputs_of(step)):
            alike[key].append(number)
            templates.setdefault(key, step)
        elif isinstance(step, Nest) and (template := _template(step)) and _numel(step) <= _LARGEST_MEMBER:
            alike[template.stores].append(number)
            templates.setdefault(template.stores, template)

    places = [Fraction(number) for number in range(len(steps))]
    absorbed: set[int] = set()
    for kind, waiting in alike.items():
        template = templates[kind]
        most = _MOST_ARGUMENTS // (len(template.buffers) + len(template.scalars))
        most = _MOST_PRODUCTS if isinstance(template, Contraction) else most
        while waiting:
            # Members gather at a place after all that they need and before all that needs them.
            members: dict[int, Nest] = {}
            low, high, room = Fraction(-1), Fraction(len(steps)), _MOST_NEW_BYTES
            for number in waiting[:most]:
                nest = steps[number]
                assert isinstance(nest, Nest)
                start = max([low, *(places[other] for other in before[number])])
                end, room = min([high, *(places[other] for other in after[number])]), room - _new_bytes(nest)
                if members and (start >= end or room < 0 or not before[number].isdisjoint(members)):
                    break
                members[number], low, high = nest, start, end
            first, waiting = waiting[0], waiting[len(members) :]
            if len(members) > 1:
                place = places[first] if low < places[first] else low + min(Fraction(1), high - low) / 2
                for number in members:
                    places[number] = place
                absorbed.update(list(members)[1:])
                nests = tuple(members.values())
                stores = tuple(store for nest in nests for store in nest.stores)
                origins = tuple(dict.fromkeys(origin for nest in nests for origin in nest.origins))
                origins = origins if isinstance(template, Contraction) else template.origins
                steps[first] = Nest(template.device, (), stores, origins, HorizontalFusion(template, nests))
    program.steps = [steps[n] for n in sorted(range(len(steps)), key=places.__getitem__) if n not in absorbed]
