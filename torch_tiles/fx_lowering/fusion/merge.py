"""Whether two groups can be one kernel."""

from torch_tiles.fx_lowering.fusion.group import Group
from torch_tiles.fx_lowering.fusion.unify import unify
from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.expr import Access
from torch_tiles.fx_lowering.loops.index import Axis, flattened
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.plans.footprint import Footprint, bytes_moved
from torch_tiles.fx_lowering.plans.planner import why_slow
from torch_tiles.runtime import Target

_MOST_EXPRESSIONS = 1200
_MOST_BUFFERS = 64
_ALIGNMENTS_TRIED = 3


class Refusal(Exception):
    """The message is what `explain` shows."""


def merge(first: Group, second: Group, target: Target, hinted: SizeValues) -> Group:
    members = [*first.members, *second.members]
    if len({member.nest.device for member in members}) > 1:
        raise Refusal("they run on different devices")
    too_long = sum(len(member.nest.exprs) for member in members) > _MOST_EXPRESSIONS
    if too_long or len(first.accesses | second.accesses) > _MOST_BUFFERS:
        raise Refusal("the kernel would be too large")
    pairs = [(a, b) for buffer, own in first.accesses.items() for a in own for b in second.accesses.get(buffer, ())]
    pairs.sort(key=lambda pair: -min(bytes_moved(access, hinted) for access in pair))
    refusals = []
    for pair in pairs[:_ALIGNMENTS_TRIED]:
        try:
            a, b = _aligned(first, second, pair, hinted)
            _check_dependencies(a, b)
            merged = Group(sorted([*a.members, *b.members], key=lambda member: member.number))
            _check_schedule(merged, [a, b], target, hinted)
            return merged
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0] if refusals else Refusal("they share no data")


def _aligned(first: Group, second: Group, pair: tuple[Access, Access], hinted: SizeValues) -> tuple[Group, Group]:
    mapping = unify(pair[0].index, pair[1].index, hinted)
    if mapping is None:
        raise Refusal(f"they touch different elements of {pair[0].buffer.name}")
    rest = [[axis for axis in group.axes if axis not in mapping] for group in (first, second)]
    if all(rest):
        others = unify(flattened(rest[0]), flattened(rest[1]), hinted)
        if others is None:
            raise Refusal("their loops have different shapes")
        mapping |= others
    return first.rewritten(mapping), second.rewritten(mapping)


def _check_dependencies(first: Group, second: Group) -> None:
    """What one writes, the other may touch only at the same element in the same iteration."""
    for writer, other in ((first, second), (second, first)):
        written = set(memories(writer.written))
        for buffer, accesses in other.accesses.items():
            if written.isdisjoint(memories([buffer])):
                continue
            scattered = any(m.scatters and any(s.buffer is buffer for s in m.stores) for m in writer.members)
            if buffer not in writer.written or scattered or len({*accesses, *writer.accesses[buffer]}) > 1:
                raise Refusal(f"one needs elements of {buffer.name} that the other writes in another iteration")


def _footprint(group: Group, hinted: SizeValues) -> Footprint:
    folded = list({frozenset(m.folded): m.folded for m in group.members if m.folded}.values())
    reducing = {member.number for member in group.members if member.folded and not member.scans}
    passing = group.written if len(group.members) > 1 else ()
    loads = [access for member in group.members for access in member.loads]
    internal = {access.buffer for access in loads if access.buffer in passing}
    return Footprint(
        group.axes,
        loads=[access for access in dict.fromkeys(loads) if access.buffer not in internal],
        stores=[access for member in group.members for access in member.stores if access.buffer not in internal],
        folded=folded,
        revisits=any(len(member.axes) == len(group.axes) for member in group.downstream_of(reducing)),
        scans=any(member.scans for member in group.members),
        reduces=bool(reducing),
        sizes=hinted,
        sorts=any(member.nest.sorts for member in group.members),
    )


def _check_schedule(group: Group, halves: list[Group], target: Target, hinted: SizeValues) -> None:
    everything = frozenset(group.axes)
    folded = {frozenset(member.folded) for member in group.members if member.folded}
    results = {everything - axes for axes in folded}
    if len(folded) > 2 or (len(folded) == 2 and frozenset.intersection(*folded)):
        raise Refusal("they reduce over different axes")
    for member in group.members:
        if frozenset(member.axes) != everything and (member.folded or frozenset(member.axes) not in results):
            raise Refusal("their loops have different shapes")
    if len({member.folded for member in group.members if member.keeps_order}) > 1:
        raise Refusal("they walk a row in different orders")
    footprint = _footprint(group, hinted)
    if len(folded) == 2:
        _check_rows_and_columns(group, footprint.row_axes)
    reason = why_slow(footprint, target)
    if reason and not any(why_slow(_footprint(half, hinted), target) == reason for half in halves):
        raise Refusal(reason)


def _check_rows_and_columns(group: Group, row: tuple[Axis, ...]) -> None:
    """Column sums are finished by a second kernel, so nothing in the first can use them."""
    along_row = frozenset(row)
    down = next(member.folded for member in group.members if member.folded and set(member.folded) != along_row)
    late = {m.number for m in group.members if down[0] in m.folded or down[0] not in m.axes}
    if any(m.folded or m.number not in late for m in group.downstream_of(late)):
        raise Refusal("a column's total is known only after the kernel ends")
    if any(member.keeps_order for member in group.members):
        raise Refusal("they reduce over different axes")
    if any(type(axis.size) is not int for axis in row):
        # A launch with rows too long for the chip runs the two halves apart, so they must be independent.
        row_sums = {member.number for member in group.members if set(member.folded) == along_row}
        in_place = any(not buffer.owned for buffer in group.written)
        if in_place or any(member.number in late for member in group.downstream_of(row_sums)):
            raise Refusal("a row of unknown length may not fit on the chip")
