"""Runs a nest's launches in turn. Packages share this with `Schedule`, so it needs nothing of the compiler."""

from collections.abc import Callable, Sequence
from typing import Any

MOST_REMEMBERED_SIZES = 4096  # of one nest; a server that sees ever new sizes must not grow for good
Run = Callable[..., None]


def in_sequence(launches: Sequence[tuple[Run, list[int] | None]], allocators: Sequence[Callable[[], Any]]) -> Run:
    """Each launch has the places of its arguments, among those of the result and then what the allocators make."""
    if len(launches) == 1 and launches[0][1] is None and not allocators:
        return launches[0][0]

    def run(*arguments: Any) -> None:
        values = [*arguments, *(allocate() for allocate in allocators)]
        for launch, places in launches:
            launch(*(values if places is None else [values[place] for place in places]))

    return run
