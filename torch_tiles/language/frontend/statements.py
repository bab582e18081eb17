"""Translates a function's statements, turning its variables and control flow into structured SSA."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch_tiles.errors import Location
from torch_tiles.ir import Block, TileType
from torch_tiles.ir.types import int1, int32
from torch_tiles.language import directives
from torch_tiles.language.block_pointer import BlockPointer
from torch_tiles.language.context import KernelBuilder
from torch_tiles.language.conversion import common_type, convert
from torch_tiles.language.frontend.branches import RESULT, RETURNED, Branch, Side
from torch_tiles.language.frontend.dependencies import Dependencies
from torch_tiles.language.frontend.expressions import OPERATORS, Evaluator
from torch_tiles.language.frontend.loops import COUNTER, Carried
from torch_tiles.language.frontend.variables import Scope, assignments
from torch_tiles.language.function import DSLFunction
from torch_tiles.language.tile import tensor


@dataclass(slots=True)
class _EarlyReturn:
    """An `if` with one side that returned. What follows it is built into the other side, and it is joined last."""

    branch: Branch
    live: Side
    outer: Block


class Translator(Evaluator):
    def __init__(self, function: DSLFunction, scope: Scope, kernel: KernelBuilder, dependencies: Dependencies) -> None:
        super().__init__(function, scope | {RETURNED: False}, kernel, dependencies)
        self.early_returns: list[_EarlyReturn] = []
        self.loop_depth = 0
        self.last_return: ast.Return | None = None

    def run(self) -> Any:
        """Translate the body, and give what it returns."""
        self._block(self.function.definition().body)
        if self.scope[RETURNED] is False:
            self.scope |= {RETURNED: True, RESULT: None}
        self._join_early_returns(0)
        return self.scope[RESULT]

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self.scope[RETURNED] is True:
                return
            self.kernel.count_step()
            if (handler := self._STATEMENTS.get(type(statement))) is None:
                raise self.unsupported(statement)
            handler(self, statement)

    def _assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        if not isinstance(value, tensor):
            self.kernel.location = self.locate(node)
        for target in node.targets:
            self.bind(target, value)

    def _annotated_assign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            value = self.evaluate(node.value)
            self.kernel.location = self.locate(node)
            self.bind(node.target, value, keep_constant="constexpr" in ast.unparse(node.annotation))

    def _augmented_assign(self, node: ast.AugAssign) -> None:
        if not isinstance(node.target, ast.Name):
            self.bind(node.target, None)
        left, right = self.evaluate(node.target), self.evaluate(node.value)
        self.kernel.location = self.locate(node)
        self.bind(node.target, OPERATORS[type(node.op)](left, right))

    def _expression(self, node: ast.Expr) -> None:
        value = self._discarded_call(node.value) if isinstance(node.value, ast.Call) else self.evaluate(node.value)
        if isinstance(value, BlockPointer):
            raise self.error(node, "this block pointer is not used", "none moves in place: write p = p.advance(...)")
        if isinstance(value, tensor):
            self._keep_promises(value)

    def _discarded_call(self, node: ast.Call) -> Any:
        callee = self.evaluate(node.func)
        if isinstance(callee, DSLFunction) and (reason := callee.why_result_matters) is not None:
            raise self.error(node, f"the result of {callee.name} is not being used", reason or "assign it to a name")
        return self.apply(callee, node)

    def _keep_promises(self, promised: tensor) -> None:
        """As in Triton, `tl.multiple_of(x, 16)` alone on a line tells of `x` from there on."""
        subject = promised.handle
        while subject.producer is not None and subject.producer.opcode == "hint":
            subject = subject.producer.operands[0]
            names = [
                name for name, value in self.scope.items() if isinstance(value, tensor) and value.handle is subject
            ]
            self.scope.update(dict.fromkeys(names, promised))

    def _assert(self, node: ast.Assert) -> None:
        holds, message = self.evaluate(node.test), self.evaluate(node.msg) if node.msg else ast.unparse(node.test)
        self.kernel.location = self.locate(node)
        (directives.device_assert if isinstance(holds, tensor) else directives.static_assert)(holds, message)

    def _return(self, node: ast.Return) -> None:
        if self.loop_depth:
            hint = "use a `while` loop whose condition includes a flag, and return after it"
            raise self.error(node, "`return` is not supported inside a run-time loop", hint)
        result = self.evaluate(node.value) if node.value else None
        self.scope |= {RETURNED: True, RESULT: result}
        self.last_return = node

    def _if(self, node: ast.If) -> None:
        condition = self.condition(node.test, "if")
        if not isinstance(condition, tensor):
            self._block(node.body if condition else node.orelse)
            return

        def locate(name: str) -> Location:
            place = self.last_return if name == RESULT else assignments([node]).get(name)
            return self.locate(place or node.test)

        before, location = self.scope, self.locate(node.test)
        sides = self._side(node.body, before), self._side(node.orelse, before)
        self._continue_after(Branch(condition, sides, before, location, locate))
        if isinstance(returned := self.scope[RETURNED], tensor):
            sides = Side(Block(), self.scope | {RETURNED: True}), Side(Block(), self.scope | {RETURNED: False})
            self._continue_after(Branch(returned, sides, self.scope, location, locate))

    def _side(self, statements: Sequence[ast.stmt], before: Scope) -> Side:
        self.scope, depth = dict(before), len(self.early_returns)
        with self.kernel.inside(Block()) as block:
            self._block(statements)
            self._join_early_returns(depth)
        return Side(block, self.scope)

    def _continue_after(self, branch: Branch) -> None:
        live = [side for side in branch.sides if not side.has_returned]
        if len(live) == 1:
            self.kernel.nest()
            self.early_returns.append(_EarlyReturn(branch, live[0], self.kernel.block))
            self.kernel.block, self.scope = live[0].block, live[0].scope
        else:
            self.scope = branch.join()

    def _join_early_returns(self, depth: int) -> None:
        while len(self.early_returns) > depth:
            pending = self.early_returns.pop()
            self.kernel.nesting -= 1
            pending.live.scope, self.kernel.block = self.scope, pending.outer
            self.scope = pending.branch.join()

    def _for(self, node: ast.For) -> None:
        self._refuse_else(node)
        items = self.evaluate(node.iter)
        if isinstance(items, directives.range):
            self._counted_loop(node, items)
            return
        for item in self.unrolled(node.iter, items):
            self.bind(node.target, item, keep_constant=True)
            self._block(node.body)

    def _counted_loop(self, node: ast.For, loop: directives.range) -> None:
        if not isinstance(node.target, ast.Name):
            raise self.error(node.target, "a range gives one value at a time", "use one name for the counter")
        self.kernel.location = self.locate(node.iter)
        dtype = common_type(*loop.bounds)
        if not dtype.is_int() or any(isinstance(bound, tensor) and bound.numel > 1 for bound in loop.bounds):
            message = f"a loop's bounds must be integer scalars, not ({', '.join(map(str, loop.bounds))})"
            raise self.error(node.iter, message, "cast with .to(tl.int32), or reduce a tile with tl.max")
        dtype = int32 if dtype.bits < 32 else dtype
        bounds = [convert(bound, dtype).reshape(()).handle for bound in loop.bounds]
        counter = node.target.id
        carried, body, end = self._loop_body(node, self.scope | {counter: COUNTER}, {counter: TileType(dtype)})
        self.scope = carried.finish("for", bounds, [body], end, **loop.attributes) | {counter: COUNTER}

    def _while(self, node: ast.While) -> None:
        self._refuse_else(node)
        carried, body, end = self._loop_body(node, self.scope, {})
        with self.kernel.region(carried.types) as test:
            self.scope = carried.scope_with(test.arguments)
            self.kernel.op("yield", convert(self.condition(node.test, "while"), int1).handle)
        self.scope = carried.finish("while", [], [test, body], end)

    def _loop_body(
        self, node: ast.For | ast.While, before: Scope, counters: dict[str, TileType]
    ) -> tuple[Carried, Block, Scope]:
        assigned = assignments(node.body)
        location = self.locate(node.iter if isinstance(node, ast.For) else node.test)
        while True:
            carried = Carried(dict(before), assigned, self.locate)
            with self.kernel.region([*counters.values(), *carried.types]) as body:
                self.scope = carried.scope_with(body.arguments[len(counters) :])
                self.scope.update(zip(counters, map(tensor, body.arguments), strict=False))
                self.loop_depth += 1
                self._block(node.body)
                self.loop_depth -= 1
            self.kernel.location = location
            if not carried.promote_changed_constants(self.scope):
                return carried, body, self.scope
            before = carried.before

    def _refuse_else(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            raise self.error(node, "a loop's `else` is not supported in a kernel", "put that code after the loop")

    _STATEMENTS: ClassVar[dict[type, Callable[..., Any]]] = {
        ast.Assign: _assign,
        ast.AnnAssign: _annotated_assign,
        ast.AugAssign: _augmented_assign,
        ast.Expr: _expression,
        ast.Pass: lambda self, node: None,
        ast.Assert: _assert,
        ast.Return: _return,
        ast.If: _if,
        ast.For: _for,
        ast.While: _while,
    }
