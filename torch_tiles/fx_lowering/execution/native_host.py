"""Chooses at each call between a program's host in Python and the one in which runs of steps are native calls.

In Python a launch costs twice what the driver takes, so a small batch would leave the GPU idle. But a native run is
made for exact sizes, which is repaid only if they come again. Packages share this file, so it needs no compiler.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_tiles.fx_lowering.execution.native_run import Size
from torch_tiles.fx_lowering.execution.sequence import MOST_REMEMBERED_SIZES, evaluate

# A run holds its memory from start to end. Steps that need more than this keep the GPU busy without our help.
MOST_RUN_BYTES = 32 << 20
_MOST_VALUES = 32  # a size with more, such as the length of a growing cache, has its steps left in Python
Host = Callable[[list[Any]], Any]
Sources = dict[str, tuple[int, int | None]]  # for each symbol, an input: an integer, or a tensor and its dimension


class Grouped(NamedTuple):
    host: Host
    largest: list[Size]  # the bytes of each run's largest buffer


Writer = Callable[[tuple[str, ...]], Grouped | None]  # given the symbols that runs may depend on


class NativeHost:
    """The first call with given sizes runs in Python, which also compiles, tunes and loads the kernels."""

    def __init__(self, in_python: Host, sources: Sources, write: Writer | None, written: dict[Any, Any]) -> None:
        self._in_python, self._sources, self._write, self._written = in_python, sources, write, written
        self._hosts: dict[tuple[Any, ...], Host | None] = {}
        self._values: dict[str, set[int]] = defaultdict(set)

    def __call__(self, inputs: list[Any]) -> Any:
        sources = self._sources
        sizes = [inputs[place] if dim is None else inputs[place].size(dim) for place, dim in sources.values()]
        key = tuple(sizes)
        return (self._hosts.get(key) or self._choose(key, dict(zip(sources, sizes, strict=True))))(inputs)

    def __reduce__(self) -> Any:
        """A copy keeps the host for these symbols, and cannot write others."""
        self._grouped(tuple(self._sources))
        return NativeHost, (self._in_python, self._sources, None, self._written)

    def _choose(self, key: tuple[Any, ...], values: dict[str, int]) -> Host:
        if key in self._hosts:
            grouped = self._grouped(tuple(values))
            fits = grouped and all(evaluate(nbytes, values) <= MOST_RUN_BYTES for nbytes in grouped.largest)
            host = self._hosts[key] = grouped.host if grouped and fits else self._in_python
            return host
        if len(self._hosts) >= MOST_REMEMBERED_SIZES:
            self._hosts.clear()
        self._hosts[key] = None
        for symbol, value in values.items():
            self._values[symbol].add(value)
        self._sources = {name: each for name, each in self._sources.items() if len(self._values[name]) <= _MOST_VALUES}
        return self._in_python

    def _grouped(self, symbols: tuple[str, ...]) -> Grouped | None:
        if symbols not in self._written and self._write:
            self._written[symbols] = self._write(symbols)
        return self._written.get(symbols)
