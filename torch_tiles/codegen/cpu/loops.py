"""Loops and branches that compute each value in the outermost loop where it is known.

While a loop's body is written, the block before the loop stays open. In

    for row:                    depth 1
        for column:             depth 2
            x[row, column] * scale[row]

`scale[row]` is first asked for at depth 2, but `once(key, 1, ...)` appends it to the block before the column loop,
and the memo of depth 1 remembers it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.llvm import I1, I64

T = TypeVar("T")


@dataclass(frozen=True, eq=False, slots=True)
class Index:
    """A 64-bit coordinate, and the depth of the loop that changes it."""

    value: ll.Value
    depth: int = 0


@dataclass(slots=True)
class _Scope:
    memo: dict[Hashable, Any] = field(default_factory=dict)
    open_block: ll.Block | None = None


class Loops:
    def __init__(self, function: ll.Function) -> None:
        self.entry = ll.IRBuilder(function.append_basic_block("entry"))
        self._first_block = function.append_basic_block("start")
        self.builder = ll.IRBuilder(self._first_block)
        self._scopes = [_Scope()]

    def finish(self) -> None:
        self.entry.branch(self._first_block)
        self.builder.ret_void()

    def variable(self, type_: ll.Type) -> ll.Value:
        """A stack slot, which LLVM turns into a register unless its address is used."""
        slot = self.entry.alloca(type_)
        slot.type = llvm.POINTER
        return slot

    def read(self, variable: ll.Value) -> ll.Value:
        return self.builder.load(variable, typ=variable.allocated_type)

    def index(self, value: ll.Value | int) -> Index:
        return Index(I64(value) if isinstance(value, int) else value, len(self._scopes) - 1)

    def forget(self) -> None:
        """Call between loop nests: memory may change there."""
        self._scopes[0].memo.clear()

    def once(self, key: Hashable, depth: int, compute: Callable[[], T]) -> T:
        """What `compute` gives, emitted at most once and in the loop of that depth."""
        memo = self._scopes[depth].memo
        if key not in memo:
            with self._hoisted(depth):
                memo[key] = compute()
        return memo[key]

    @contextmanager
    def _hoisted(self, depth: int) -> Iterator[None]:
        scope, inner, here = self._scopes[depth], self._scopes[depth + 1 :], self.builder.block
        if not inner:
            yield
            return
        del self._scopes[depth + 1 :]
        self.builder.position_at_end(scope.open_block)
        yield
        scope.open_block = self.builder.block
        self._scopes += inner
        self.builder.position_at_end(here)

    @contextmanager
    def _repeat(self, start: ll.Value, advance: Callable[[ll.Value], tuple[ll.Value, ll.Value]]) -> Iterator[ll.Value]:
        """A loop that runs at least once. `advance` gives the next state, and whether to go on."""
        builder, outer = self.builder, self._scopes[-1]
        outer.open_block, body = builder.block, builder.append_basic_block("loop")
        builder.position_at_end(body)
        state = builder.phi(start.type)
        self._scopes.append(_Scope())
        yield state
        self._scopes.pop()
        following, goes_on = advance(state)
        state.add_incoming(following, builder.block)
        state.add_incoming(start, outer.open_block)
        done = builder.append_basic_block("done")
        builder.cbranch(goes_on, body, done)
        builder.position_at_end(outer.open_block)
        builder.branch(body)
        builder.position_at_end(done)

    @contextmanager
    def count(self, start: ll.Value | int, stop: ll.Value | int, step: int = 1) -> Iterator[Index]:
        """Count over a range that is not empty."""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
            yield self.index(start)
            return
        first, end = self.index(start).value, self.index(stop).value

        def advance(counter: ll.Value) -> tuple[ll.Value, ll.Value]:
            following = self.builder.add(counter, I64(step), flags=["nsw"])
            return following, self.builder.icmp_signed("<" if step > 0 else ">", following, end)

        with self._repeat(first, advance) as counter:
            yield self.index(counter)

    def for_set_bits(self, bits: ll.Value, body: Callable[[ll.Value], object]) -> None:
        """Run `body` on the position of each set bit of an i64, from the lowest."""
        builder = self.builder

        def advance(left: ll.Value) -> tuple[ll.Value, ll.Value]:
            rest = builder.and_(left, builder.sub(left, I64(1)))
            return rest, builder.icmp_unsigned("!=", rest, I64(0))

        def visit() -> None:
            with self._repeat(bits, advance) as left:
                body(llvm.intrinsic(builder, "cttz", left, I1(1)))

        self.choose(builder.icmp_unsigned("!=", bits, I64(0)), visit, lambda: None)

    def choose(
        self,
        condition: ll.Value | None,
        then: Callable[[], ll.Value | None],
        otherwise: Callable[[], ll.Value | None],
        likely: bool = False,
    ) -> ll.Value | None:
        """Branch, and give what the side that ran gives. No condition counts as true."""
        if condition is None:
            return then()
        builder, scope = self.builder, self._scopes[-1]
        *sides, joined = (builder.append_basic_block(name) for name in ("then", "else", "joined"))
        branch = builder.cbranch(condition, *sides)
        if likely:
            branch.set_weights([99, 1])
        memo, outcomes = scope.memo, []
        for block, emit in zip(sides, (then, otherwise), strict=True):
            scope.memo = dict(memo)
            builder.position_at_end(block)
            outcomes.append((emit(), builder.block))
            builder.branch(joined)
        scope.memo = memo
        builder.position_at_end(joined)
        if (first := outcomes[0][0]) is None:
            return None
        result = builder.phi(first.type)
        for outcome in outcomes:
            result.add_incoming(*outcome)
        return result
