"""Nests that will be one kernel. Merging looks only at their accesses; expressions are rewritten once, at the end."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from torch_tiles.fx_lowering.fusion.unify import AxisMap, split_at_reshapes
from torch_tiles.fx_lowering.loops.expr import TRUE, Access, Expr, Rewriter
from torch_tiles.fx_lowering.loops.folds import FOLDS
from torch_tiles.fx_lowering.loops.index import Axis
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Store


@dataclass(frozen=True)
class Member:
    """A nest, seen through the group's axes."""

    number: int  # its place in the program
    nest: Nest
    mapping: AxisMap
    axes: tuple[Axis, ...]
    folded: tuple[Axis, ...]
    loads: tuple[Access, ...]
    stores: tuple[Access, ...]

    def rewritten(self, rewrite: Rewriter) -> Member:
        def moved(accesses: tuple[Access, ...]) -> tuple[Access, ...]:
            return tuple(Access(access.buffer, rewrite.index(access.index)) for access in accesses)

        mapping = {axis: rewrite.index(image) for axis, image in self.mapping.items()}
        axes, folded = rewrite.axes(self.axes), rewrite.axes(self.folded)
        return replace(
            self, mapping=mapping, axes=axes, folded=folded, loads=moved(self.loads), stores=moved(self.stores)
        )

    @property
    def scans(self) -> bool:
        return any(fold.op == "scan" for fold in self.nest.folds)

    @property
    def keeps_order(self) -> bool:
        return self.scans or any(FOLDS[fold.detail.kind].ordered for fold in self.nest.folds)

    @property
    def scatters(self) -> bool:
        """Whether its stores may miss, or hit twice, the places that their indices name."""
        return any(
            store.combine
            or store.mask is not TRUE
            or not store.index.is_affine()
            or store.index.axes != set(store.axes)
            for store in self.nest.stores
        )


@dataclass(eq=False)
class Group:
    members: list[Member]  # in program order

    @staticmethod
    def of(number: int, nest: Nest) -> Group:
        stores = tuple(Access(store.buffer, store.index) for store in nest.stores)
        mapping = split_at_reshapes(nest.axes, (access.index for access in (*nest.loads, *stores)))
        folded = nest.folds[0].detail.axes if nest.folds else ()
        member = Member(number, nest, {}, nest.axes, folded, tuple(nest.loads), stores)
        return Group([replace(member.rewritten(Rewriter(mapping)), mapping=mapping)])

    def rewritten(self, mapping: AxisMap) -> Group:
        rewrite = Rewriter(mapping)
        return Group([member.rewritten(rewrite) for member in self.members])

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return max((member.axes for member in self.members), key=len)

    @cached_property
    def accesses(self) -> dict[Buffer, list[Access]]:
        found: dict[Buffer, dict[Access, None]] = {}
        for access in (access for member in self.members for access in (*member.stores, *member.loads)):
            found.setdefault(access.buffer, {})[access] = None
        return {buffer: list(accesses) for buffer, accesses in found.items()}

    @cached_property
    def written(self) -> set[Buffer]:
        return {access.buffer for member in self.members for access in member.stores}

    def downstream_of(self, sources: Container[int]) -> Iterator[Member]:
        """The members that use, directly or not, what the members with these numbers compute."""
        tainted: set[Buffer] = set()
        for member in self.members:
            if uses := any(access.buffer in tainted for access in member.loads):
                yield member
            if uses or member.number in sources:
                tainted.update(access.buffer for access in member.stores)

    def as_nest(self, needed: Container[Buffer]) -> Nest:
        """One nest, in which a load of what an earlier member stored is that value, and only `needed` is stored."""
        stores: dict[Access, Store] = {}

        def forwarded(expr: Expr) -> Expr:
            return stores[expr.detail].value if expr.op == "load" and expr.detail in stores else expr

        for member in self.members:
            rewrite = Rewriter(member.mapping, forwarded)
            finished = [store.rewritten(rewrite) for store in member.nest.stores]
            stores.update({Access(store.buffer, store.index): store for store in finished})
        origins = dict.fromkeys(origin for member in self.members for origin in member.nest.origins)
        kept = tuple(store for store in stores.values() if store.buffer in needed)
        return Nest(self.members[0].nest.device, self.axes, kept, tuple(origins))
