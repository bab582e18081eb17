"""The lines of a kernel being written, with at most one loop open."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

ATOM, UNARY, PRODUCT, SUM, SHIFT, AND, XOR, OR, COMPARISON = range(9)


class Code(NamedTuple):
    """A Python expression, and how loosely its outermost operator binds."""

    text: str
    looseness: int = ATOM

    def within(self, looseness: int) -> str:
        return self.text if self.looseness <= looseness else f"({self.text})"

    def __str__(self) -> str:
        return self.text


def infix(left: Code, symbol: str, right: Code, looseness: int) -> Code:
    limit = looseness - 1 if looseness == COMPARISON else looseness
    return Code(f"{left.within(limit)} {symbol} {right.within(looseness - 1)}", looseness)


class Body:
    """A line that does not vary with the open loop goes before it, and its name outlives the loop."""

    def __init__(self, lines: list[str] | None = None, names: Counter[str] | None = None) -> None:
        """Bodies that share `lines` and `names` write parts of one kernel."""
        self.lines = [] if lines is None else lines
        self.known: dict[Hashable, Code] = {}
        self._loop_lines: list[str] | None = None
        self._loop_keys: list[Hashable] = []
        self.names = Counter[str]() if names is None else names

    def fresh(self, stem: str) -> str:
        self.names[stem] += 1
        return stem if self.names[stem] == 1 else f"{stem}_{self.names[stem]}"

    def add(self, line: str, varies: bool = False) -> None:
        (self._loop_lines if varies and self._loop_lines is not None else self.lines).append(line)

    def assign(self, stem: str, code: Code | str, varies: bool = False) -> Code:
        name = self.fresh(stem)
        self.add(f"{name} = {code}", varies)
        return Code(name)

    def remember(self, key: Hashable, code: Code, varies: bool = False) -> Code:
        self.known[key] = code
        if varies:
            self._loop_keys.append(key)
        return code

    @contextmanager
    def loop(self, header: str) -> Iterator[None]:
        self._loop_lines = []
        yield
        self.lines += [header, *(f"    {line}" for line in self._loop_lines)]
        self._loop_lines = None
        self.forget_varying()

    def forget_varying(self) -> None:
        while self._loop_keys:
            self.known.pop(self._loop_keys.pop(), None)
