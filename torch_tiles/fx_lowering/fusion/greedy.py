"""Merges groups that share data, those that share the most bytes first, keeping the steps in a valid order."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from torch_tiles.fx_lowering.fusion.group import Group
from torch_tiles.fx_lowering.fusion.merge import Refusal, merge
from torch_tiles.fx_lowering.fusion.prefixes import widen_prefixes
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.dependencies import predecessors
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Program, Step, buffers_in
from torch_tiles.fx_lowering.plans.footprint import bytes_moved

_NEIGHBOURS = 6  # each user of a buffer is tried with this many of the next, which keeps fusion linear
_SEARCH_LIMIT = 256  # steps that a merge may move out of its way
_SIBLING_DISTANCE = 64  # readers of one buffer that are further apart would keep their results alive too long
_SIBLING_SHARE = 8  # and they must share at least this fraction of the smaller one's bytes


@dataclass(eq=False)
class _Node:
    content: Group | Step
    place: int
    before: set[_Node] = field(default_factory=set)
    after: set[_Node] = field(default_factory=set)
    merged_into: _Node | None = None

    @property
    def group(self) -> Group:
        assert isinstance(self.content, Group)
        return self.content

    def current(self) -> _Node:
        node = self
        while node.merged_into:
            node = node.merged_into
        return node


def fuse_nests(program: Program) -> None:
    _Fuser(program, {step for step in program.steps if not isinstance(step, Contraction)}).run()
    if joinable := widen_prefixes(program):
        _Fuser(program, joinable).run()


class _Fuser:
    def __init__(self, program: Program, among: Container[Step]) -> None:
        self.program, self.hinted = program, program.hinted()
        steps = enumerate(program.steps)
        self.nodes = [
            _Node(Group.of(i, step) if isinstance(step, Nest) and step in among and not step.given else step, i)
            for i, step in steps
        ]
        for node, earlier in zip(self.nodes, predecessors(program.steps), strict=True):
            for number in earlier:
                node.before.add(self.nodes[number])
                self.nodes[number].after.add(node)
        self.refused: dict[tuple[_Node, _Node], str] = {}

    def run(self) -> None:
        count = None
        while count != len(self.nodes):
            count = len(self.nodes)
            for pair in self._candidates():
                self._try(*sorted((node.current() for node in pair), key=lambda node: node.place))
            self.nodes = sorted({node.current() for node in self.nodes}, key=lambda node: node.place)
        finished = dict(zip(self.nodes, self._steps(), strict=True))
        self.program.steps = [step for step in finished.values() if isinstance(step, Call) or step.writes()]
        for (first, second), reason in self.refused.items():
            if isinstance(a := finished.get(first), Nest) and isinstance(b := finished.get(second), Nest):
                self.program.refusals.append(f"{a.name} and {b.name}: {reason}")

    def _bytes(self, node: _Node) -> dict[Buffer, int]:
        found = node.group.accesses.items()
        return {buffer: max(bytes_moved(access, self.hinted) for access in accesses) for buffer, accesses in found}

    def _candidates(self) -> list[tuple[_Node, _Node]]:
        moved = {node: self._bytes(node) for node in self.nodes if isinstance(node.content, Group)}
        users: dict[Buffer, list[_Node]] = defaultdict(list)
        for node, buffers in moved.items():
            for buffer in buffers:
                users[buffer].append(node)
        saved: dict[tuple[_Node, _Node], int] = defaultdict(int)
        for buffer, nodes in users.items():
            for place, first in enumerate(nodes):
                for second in nodes[place + 1 : place + 1 + _NEIGHBOURS]:
                    saved[first, second] += min(moved[first][buffer], moved[second][buffer])

        def worthwhile(first: _Node, second: _Node) -> bool:
            smaller = min(sum(moved[node].values()) for node in (first, second))
            near = second.place - first.place <= _SIBLING_DISTANCE
            return first in second.before or (near and saved[first, second] * _SIBLING_SHARE >= smaller)

        pairs = [pair for pair in saved if worthwhile(*pair)]
        return sorted(
            pairs, key=lambda pair: (pair[0] not in pair[1].before, -saved[pair], pair[1].place - pair[0].place)
        )

    def _try(self, first: _Node, second: _Node) -> None:
        if first is second or (first, second) in self.refused:
            return
        try:
            later, earlier = _between(first, second, forward=True), _between(second, first, forward=False)
            target = self.program.target(first.group.members[0].nest.device)
            merged = _Node(merge(first.group, second.group, target, self.hinted), first.place)
        except Refusal as refusal:
            self.refused[first, second] = str(refusal)
            return
        # What the second needs moves up, and what needs the first moves down, into the places they held.
        places = sorted(node.place for node in (*earlier, first, second, *later))
        del places[len(earlier) + 1]
        for node, place in zip([*earlier, merged, *later], places, strict=True):
            node.place = place
        pair = {first, second}
        merged.before, merged.after = (first.before | second.before) - pair, (first.after | second.after) - pair
        for neighbours in itertools.chain((n.after for n in merged.before), (n.before for n in merged.after)):
            neighbours -= pair
            neighbours.add(merged)
        first.merged_into = second.merged_into = merged

    def _steps(self) -> Iterator[Step]:
        readers: dict[Buffer, set[_Node | None]] = defaultdict(set)
        for buffer in buffers_in(self.program.outputs):
            readers[buffer].add(None)
        for node in self.nodes:
            for buffer in node.content.accesses if isinstance(node.content, Group) else node.content.reads():
                readers[buffer].add(node)
        for node in self.nodes:
            if not isinstance(node.content, Group):
                yield node.content
            else:
                yield node.content.as_nest({b for b in node.content.written if not b.owned or readers[b] != {node}})


def _between(start: _Node, end: _Node, forward: bool) -> list[_Node]:
    """The steps placed between two that depend on `start` (or, backward, that it depends on), in order."""
    low, high = sorted((start.place, end.place))
    found: set[_Node] = set()
    stack = [start]
    while stack:
        node = stack.pop()
        for neighbour in node.after if forward else node.before:
            if neighbour is end and node is not start:
                raise Refusal("another step must run between them")
            if low < neighbour.place < high and neighbour not in found:
                found.add(neighbour)
                stack.append(neighbour)
        if len(found) > _SEARCH_LIMIT:
            raise Refusal("they are too far apart")
    return sorted(found, key=lambda node: node.place)
