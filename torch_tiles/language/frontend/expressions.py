"""Evaluates a function's expressions: constants as Python does, tiles by appending ops."""

from __future__ import annotations

import ast
import difflib
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from types import ModuleType
from typing import Any, ClassVar

from torch_tiles.errors import CompilationError, Location
from torch_tiles.ir import Block
from torch_tiles.ir.types import int1
from torch_tiles.language.arithmetic import logical_and, logical_or, where
from torch_tiles.language.context import ArgumentError, KernelBuilder
from torch_tiles.language.conversion import cast, convert, to_tensor
from torch_tiles.language.directives import range as runtime_range
from torch_tiles.language.frontend.branches import RESULT, RETURNED, Branch, Side
from torch_tiles.language.frontend.dependencies import UNDEFINED, Dependencies
from torch_tiles.language.frontend.variables import Scope, Unavailable, leaves_of
from torch_tiles.language.function import DSLFunction
from torch_tiles.language.missing import explain_missing
from torch_tiles.language.shapes import reshape
from torch_tiles.language.tile import tensor

MAX_UNROLLED_ITERATIONS = 4096

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: lambda value: ~convert(value, int1) if isinstance(value, tensor) else not value,
}

_HOST_TENSOR_ATTRIBUTES = ("stride", "size", "dim", "ndim", "device", "data_ptr")
_PASS_SIZES = "a tensor argument is only a pointer: pass its sizes and strides as arguments of their own"
_USE_HELPER = "move it to a @tt.jit function outside the kernel"
_UNSUPPORTED: dict[type, tuple[str, str]] = {
    ast.Break: ("`break`", "use a `while` loop whose condition includes a flag"),
    ast.Continue: ("`continue`", "put the rest of the loop's body under an `if`"),
    ast.Lambda: ("`lambda`", _USE_HELPER),
    ast.FunctionDef: ("a nested function", _USE_HELPER),
    ast.Raise: ("`raise`", "use tl.static_assert or tl.device_assert"),
    ast.Import: ("`import`", "import it at the top of the file"),
    ast.ImportFrom: ("`import`", "import it at the top of the file"),
    ast.NamedExpr: ("`:=`", "assign on a line of its own"),
}


def _suggestion(name: str, known: Iterable[str], otherwise: str) -> str:
    close = difflib.get_close_matches(name, [other for other in known if not other.startswith(("_", "<"))], n=1)
    return f"did you mean {close[0]}?" if close else otherwise


class Evaluator:
    """One inlined call of one function."""

    def __init__(self, function: DSLFunction, scope: Scope, kernel: KernelBuilder, dependencies: Dependencies) -> None:
        self.function, self.scope, self.kernel, self.dependencies = function, scope, kernel, dependencies
        self.caller = kernel.location
        self.file = function.fn.__code__.co_filename
        self.outer_names: dict[str, Any] = {}

    def locate(self, node: Any) -> Location:
        text = self.function.lines[node.lineno - 1]
        start, end = node.col_offset, node.end_col_offset if node.end_lineno == node.lineno else len(text.encode())
        if not text.isascii():  # the parser counts bytes
            start, end = (len(text.encode()[:offset].decode()) for offset in (start, end))
        return Location(self.file, node.lineno, self.function.name, start, end, self.caller)

    def error(self, node: ast.AST, message: str, hint: str) -> CompilationError:
        return CompilationError(message, self.locate(node), hint)

    def unsupported(self, node: ast.AST) -> CompilationError:
        fallback = (f"this syntax ({type(node).__name__})", "do this on the host and pass the result as an argument")
        what, hint = _UNSUPPORTED.get(type(node), fallback)
        return self.error(node, f"{what} is not supported in a kernel", hint)

    def evaluate(self, node: ast.expr) -> Any:
        if (handler := self._EXPRESSIONS.get(type(node))) is None:
            raise self.unsupported(node)
        return handler(self, node)

    def condition(self, node: ast.expr, statement: str) -> Any:
        """A Python bool, or a scalar int1."""
        value = self.evaluate(node)
        self.kernel.location = self.locate(node)
        if not isinstance(value, tensor):
            return bool(value)
        if value.numel > 1:
            hint = "choose elementwise with tl.where, or reduce it first, as in tl.max(condition) > 0"
            raise self.error(node, f"`{statement}` needs a scalar condition, not a tile of {value}", hint)
        return convert(reshape(value, ()), int1)

    def unrolled(self, node: ast.expr, items: Any) -> Sequence[Any]:
        if not isinstance(items, range | tuple):
            raise self.error(node, f"cannot loop over {items!r}", "loop over range, tl.static_range or a tuple")
        if items[MAX_UNROLLED_ITERATIONS:]:
            message = f"this loop unrolls to more than the limit of {MAX_UNROLLED_ITERATIONS} iterations"
            raise self.error(node, message, "use range, which is not unrolled")
        return items

    def bind(self, target: ast.expr, value: Any, keep_constant: bool = False) -> None:
        """Assign. A number becomes a run-time scalar, so that loops and branches can change it."""
        if isinstance(target, ast.Name):
            self.scope[target.id] = to_tensor(value) if isinstance(value, int | float) and not keep_constant else value
        elif isinstance(target, ast.Tuple | ast.List):
            if not isinstance(value, tuple) or len(value) != len(target.elts):
                found = f"{len(value)} values" if isinstance(value, tuple) else repr(value)
                raise self.error(
                    target, f"cannot unpack {found} into {len(target.elts)} names", "give each value a name"
                )
            for element, item in zip(target.elts, value, strict=True):
                self.bind(element, item, keep_constant)
        else:
            hint = "tiles and tuples never change: write memory with tl.store, or make a new tile with tl.where"
            raise self.error(target, "only names can be assigned to", hint)

    def _name(self, node: ast.Name) -> Any:
        value = self.scope.get(node.id, UNDEFINED)
        if value is UNDEFINED and (value := self.outer_names.get(node.id, UNDEFINED)) is UNDEFINED:
            self.kernel.location = self.locate(node)
            value = self.outer_names[node.id] = self.dependencies.read_name(self.function.fn, node.id)
            if value is UNDEFINED:
                known = [*self.scope, *self.function.fn.__globals__]
                hint = _suggestion(node.id, known, "assign it on this path first, or pass it as an argument")
                raise self.error(node, f"{node.id} is not defined", hint)
        if type(value) is Unavailable:
            raise value.error(node.id, self.locate(node))
        return value

    def _attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        self.kernel.location = self.locate(node)
        try:
            return self.dependencies.read_attribute(owner, node.attr)
        except AttributeError:
            return self._absent_attribute(node, owner)

    def _absent_attribute(self, node: ast.Attribute, owner: Any) -> Any:
        if isinstance(owner, ModuleType | tensor):
            module = owner.__name__ if isinstance(owner, ModuleType) else "torch_tiles.language"
            if missing := explain_missing(module, node.attr):
                raise self.error(node, *missing)
            if isinstance(owner, tensor) and owner.dtype.is_ptr() and node.attr in _HOST_TENSOR_ATTRIBUTES:
                raise self.error(node, f"{owner!r} has no attribute {node.attr!r}", _PASS_SIZES)
        elif node.attr == "value":  # of a constexpr, which is unwrapped already
            return owner
        elif isinstance(owner, int | float):
            if node.attr in ("to", "cast"):
                return lambda *args, **kwargs: cast(owner, *args, **kwargs)
            if hasattr(scalar := to_tensor(owner), node.attr):
                return getattr(scalar, node.attr)
        subject = owner.__name__ if isinstance(owner, ModuleType) else repr(owner)
        hint = _suggestion(node.attr, dir(owner), "docs/language.md lists the names of the language")
        raise self.error(node, f"{subject} has no attribute {node.attr!r}", hint)

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.unrolled(node, self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return items

    def _call(self, node: ast.Call) -> Any:
        return self.apply(self.evaluate(node.func), node)

    def apply(self, callee: Any, node: ast.Call) -> Any:
        args, kwargs = self._items(node.args), {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise self.error(keyword, "`**` arguments are not supported in a kernel", "name each argument")
            kwargs[keyword.arg] = self.evaluate(keyword.value)
        self.kernel.location = self.locate(node)
        try:
            return self.kernel.call(callee, args, kwargs)
        except ArgumentError as error:
            raise self.error(_argument_node(node, callee, error.parameter), error.message, error.hint or "") from None

    def _binary(self, node: ast.BinOp) -> Any:
        chain = [node]  # a long sum nests to the left, too deep to recurse
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            right = self.evaluate(link.right)
            self.kernel.location = self.locate(link)
            value = OPERATORS[type(link.op)](value, right)
        return value

    def _unary(self, node: ast.UnaryOp) -> Any:
        operand = self.evaluate(node.operand)
        self.kernel.location = self.locate(node)
        return OPERATORS[type(node.op)](operand)

    def _compare(self, node: ast.Compare) -> Any:
        def links() -> Iterable[Any]:
            left = self.evaluate(node.left)
            for comparison, operand in zip(node.ops, node.comparators, strict=True):
                right = self.evaluate(operand)
                self.kernel.location = self.locate(node)
                yield OPERATORS[type(comparison)](left, right)
                left = right

        return self._connect(node, links(), is_and=True)

    def _boolean(self, node: ast.BoolOp) -> Any:
        return self._connect(node, map(self.evaluate, node.values), isinstance(node.op, ast.And))

    def _connect(self, node: ast.expr, operands: Iterable[Any], is_and: bool) -> Any:
        """`and` or `or`. A constant that decides the result ends the evaluation."""
        kept = []
        for value in operands:
            if isinstance(value, tensor) or bool(value) != is_and:
                kept.append(value)
                if not isinstance(value, tensor):
                    break
        else:
            kept += [] if isinstance(value, tensor) else [value]
        self.kernel.location = self.locate(node)
        return reduce(lambda rest, first: _connected(first, rest, is_and), reversed(kept))

    def _ternary(self, node: ast.IfExp) -> Any:
        condition = self.condition(node.test, "if")
        if not isinstance(condition, tensor):
            return self.evaluate(node.body if condition else node.orelse)
        sides = []
        for branch in (node.body, node.orelse):
            with self.kernel.inside(Block()) as block:
                sides.append(Side(block, {RETURNED: True, RESULT: self.evaluate(branch)}))
        location = self.locate(node)
        return Branch(condition, (sides[0], sides[1]), {}, location, lambda name: location).join()[RESULT]

    def _subscript(self, node: ast.Subscript) -> Any:
        owner, index = self.evaluate(node.value), self.evaluate(node.slice)
        self.kernel.location = self.locate(node)
        asks_for_size = isinstance(node.value, ast.Attribute) and node.value.attr == "shape" and type(index) is int
        if asks_for_size and owner == ():
            raise self.error(node, "a scalar or a single pointer has no dimensions", _PASS_SIZES)
        return self.dependencies.adopt(owner[index])

    def _slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.evaluate(part) for part in (node.lower, node.upper, node.step)))

    def _dictionary(self, node: ast.Dict) -> dict[Any, Any]:
        pairs = zip(node.keys, node.values, strict=True)
        table = {self.evaluate(key): self.evaluate(value) for key, value in pairs if key is not None}
        if None in node.keys or any(isinstance(leaf, tensor) for leaf in leaves_of(tuple(table.values()))):
            raise self.error(node, "a dictionary can only list compile-time values", "keep tiles in a tuple")
        return table

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        def expand(clauses: Sequence[ast.comprehension]) -> Iterable[Any]:
            if not clauses:
                yield self.evaluate(node.elt)
                return
            items = self.evaluate(clauses[0].iter)
            if isinstance(items, runtime_range):
                items = range(*items.bounds)
            for item in self.unrolled(clauses[0].iter, items):
                self.kernel.count_step()
                self.bind(clauses[0].target, item, keep_constant=True)
                if all(self.evaluate(test) for test in clauses[0].ifs):
                    yield from expand(clauses[1:])

        outer, self.scope = self.scope, dict(self.scope)
        values, self.scope = tuple(expand(node.generators)), outer
        return values

    def _format(self, node: ast.FormattedValue) -> str:
        value = self.evaluate(node.value)
        if node.conversion >= 0:
            value = {"s": str, "r": repr, "a": ascii}[chr(node.conversion)](value)
        specification = self.evaluate(node.format_spec) if node.format_spec else ""
        return format(value, specification)

    _EXPRESSIONS: ClassVar[dict[type, Callable[..., Any]]] = {
        ast.Constant: lambda self, node: node.value,
        ast.Name: _name,
        ast.Attribute: _attribute,
        ast.Call: _call,
        ast.BinOp: _binary,
        ast.UnaryOp: _unary,
        ast.Compare: _compare,
        ast.BoolOp: _boolean,
        ast.IfExp: _ternary,
        ast.Subscript: _subscript,
        ast.Slice: _slice,
        ast.Tuple: lambda self, node: tuple(self._items(node.elts)),
        ast.List: lambda self, node: tuple(self._items(node.elts)),
        ast.Dict: _dictionary,
        ast.ListComp: _comprehension,
        ast.GeneratorExp: _comprehension,
        ast.JoinedStr: lambda self, node: "".join(map(self.evaluate, node.values)),
        ast.FormattedValue: _format,
    }


def _connected(first: tensor, rest: Any, is_and: bool) -> Any:
    """One of the operands, as in Python. Two tiles give booleans, as in Triton."""
    is_settled = not isinstance(rest, tensor) and first.dtype == int1 and rest in (0, 1)
    if is_settled or not isinstance(rest, tensor | int | float):
        return rest if bool(rest) != is_and else first
    if isinstance(rest, tensor) and (
        first.shape or rest.shape or (rest.dtype == int1 and (is_and or first.dtype == int1))
    ):
        return logical_and(first, rest) if is_and else logical_or(first, rest)
    return where(first, rest, first) if is_and else where(first, first, rest)


def _argument_node(call: ast.Call, callee: Any, parameter: str) -> ast.AST:
    """The argument that a call passes for a parameter, or the whole call if it cannot be told."""
    for keyword in call.keywords:
        if keyword.arg == parameter:
            return keyword
    if inspect.isbuiltin(callee) or callee is range or any(isinstance(node, ast.Starred) for node in call.args):
        return call
    return dict(zip(inspect.signature(callee).parameters, call.args, strict=False)).get(parameter, call)
