"""Which parameters each pointer may come from, and so which a kernel reads and writes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from torch_tiles.ir.nodes import Function, Op, Value
from torch_tiles.ir.ops import OPS, Effect

_MAY_ALIAS = -1


def value_flows(op: Op) -> Iterator[tuple[Value, Value]]:
    """Pairs (source, target) where the target may take the source's value, or is computed from it."""
    if not op.regions:
        return itertools.product(op.operands, op.results)
    if op.opcode == "if":
        sources, targets = [region.yielded for region in op.regions], [op.results]
    elif op.opcode == "for":
        sources, targets = [op.operands[3:], op.regions[0].yielded], [op.regions[0].arguments[1:], op.results]
    elif op.opcode == "while":
        sources = [op.operands, op.regions[1].yielded]
        targets = [*(region.arguments for region in op.regions), op.results]
    else:
        count, combiner = len(op.operands), op.regions[0]
        sources = [op.operands, combiner.yielded]
        targets = [combiner.arguments[:count], combiner.arguments[count:], op.results]
    return (pair for values in sources for receivers in targets for pair in zip(values, receivers, strict=True))


def pointer_origins(function: Function) -> dict[Value, frozenset[int]]:
    """For each pointer, the positions of the parameters it may point into. One made from an integer has them all."""
    pointers = [(i, value) for i, value in enumerate(function.body.arguments) if value.element.is_ptr()]
    pending = [(value, frozenset([i])) for i, value in pointers]
    receivers: dict[Value, list[Value]] = defaultdict(list)
    for op in function.body.walk():
        for source, target in value_flows(op):
            if source.element.is_ptr() and target.element.is_ptr():
                receivers[source].append(target)
        if not op.regions and not any(operand.element.is_ptr() for operand in op.operands):
            pending += [(result, frozenset(i for i, _ in pointers)) for result in op.results if result.element.is_ptr()]
    origins: dict[Value, frozenset[int]] = {}
    while pending:
        value, found = pending.pop()
        if value not in origins or not found <= origins[value]:
            origins[value] = found | origins.get(value, found)
            pending += [(target, origins[value]) for target in receivers[value]]
    return origins


def forges_pointers(function: Function) -> bool:
    """Whether it makes a pointer from a number, which could then point anywhere."""
    return any(
        any(result.element.is_ptr() for result in op.results) and not any(o.element.is_ptr() for o in op.operands)
        for op in function.body.walk()
        if not op.regions
    )


def alias_groups(function: Function) -> dict[Value, frozenset[int]]:
    """Pointers that have no group in common touch no memory in common."""
    groups = [i if parameter.distinct else _MAY_ALIAS for i, parameter in enumerate(function.parameters)]
    origins = pointer_origins(function).items()
    return {pointer: frozenset([groups[i] for i in found] or [_MAY_ALIAS]) for pointer, found in origins}


def written_groups(function: Function) -> frozenset[int]:
    groups = alias_groups(function)
    return frozenset().union(*(groups[pointer] for pointer in _accessed(function, Effect.WRITE)))


def accessed_parameters(function: Function, effect: Effect) -> frozenset[int]:
    """Positions of the parameters that the kernel may read (Effect.READ) or write (Effect.WRITE)."""
    origins = pointer_origins(function)
    return frozenset().union(*(origins[pointer] for pointer in _accessed(function, effect)))


def _accessed(function: Function, effect: Effect) -> list[Value]:
    return [op.operands[0] for op in function.body.walk() if OPS[op.opcode].effect & effect]
