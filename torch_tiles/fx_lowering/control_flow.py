"""Runs `cond`, `while_loop`, `scan` and `map` on the host, around their compiled bodies.

Each takes its higher-order op's arguments. A body returns a tuple, and never a view of an argument.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

Body = Callable[..., tuple[Any, ...]]


def call(body: Body, operands: Sequence[Any]) -> tuple[Any, ...]:
    return body(*operands)


def cond(holds: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> tuple[Any, ...]:
    return (if_true if holds else if_false)(*operands)


def while_loop(test: Body, body: Body, first: Sequence[Any], constants: Sequence[Any]) -> Sequence[Any]:
    carried = first
    while test(*carried, *constants)[0]:
        carried = body(*carried, *constants)
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in first] if carried is first else carried


def recorded_while_loop(test: Body, body: Body, first: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
    """The result of every iteration, for the backward pass. A loop that never runs gives what it started with."""
    carried, history = first, []
    while test(*carried, *constants)[0]:
        history.append(carried := body(*carried, *constants))
    return _stacked(history or [first])


def scan(body: Body, first: Sequence[Any], sequences: Sequence[torch.Tensor], constants: Sequence[Any]) -> list[Any]:
    carried, outputs = first, []
    for items in _items(sequences):
        results = body(*carried, *items, *constants)
        carried = results[: len(first)]
        outputs.append(results[len(first) :])
    return [*carried, *_stacked(outputs)]


def map_over(body: Body, sequences: Sequence[torch.Tensor], constants: Sequence[Any]) -> list[Any]:
    return scan(body, (), sequences, constants)


def accumulate(body: Body, sequences: Sequence[torch.Tensor], constants: Sequence[Any]) -> list[Any]:
    """An associative scan, one element after the other."""
    first, *rest = _items(sequences)
    history = [first]
    for items in rest:
        history.append(body(*history[-1], *items, *constants))
    return _stacked(history)


def _items(sequences: Sequence[torch.Tensor]) -> Iterable[tuple[torch.Tensor, ...]]:
    """Bodies are traced on contiguous items, and one copy of a sequence is cheaper than a copy of each."""
    if len(sequences[0]) == 0:
        raise RuntimeError("scan and map need at least one item, but the leading dimension has size 0")
    return zip(*(sequence.contiguous().unbind() for sequence in sequences), strict=True)


def _stacked(rows: Sequence[Sequence[Any]]) -> list[Any]:
    columns = zip(*rows, strict=True)
    return [torch.stack(column) if isinstance(column[0], torch.Tensor) else column[-1] for column in columns]
