"""Which ATen ops have a lowering, and how one is called."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from torch_tiles.torch_internals.ops import OpOverload, overloads_of, schema_of

aten, prims = torch.ops.aten, torch.ops.prims
Rule = Callable[..., Any]
AnyRule = TypeVar("AnyRule", bound=Rule)

# A rule takes (context, *arguments) and returns an expression over the result's axes, a Lazy, or a list of them.
LOWERINGS: dict[Any, Rule] = {}
# A rule takes (context, source, *arguments) and returns the source's coordinates, or a list of them for a split.
VIEWS: dict[Any, Rule] = {}
# A rule takes (context, *arguments), adds steps with given kernels, and returns what the op does, as Lazy values.
KERNEL_RULES: dict[Any, Rule] = {}
# Ops whose whole job is done best by cuBLAS, cuDNN or their like.
_LIBRARY_NAMES = (
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "addmv", "mv", "dot", "vdot"),
    *("_int_mm", "_scaled_mm", "_grouped_mm", "convolution", "convolution_backward"),
)
# Ops that give their first argument with some elements changed, and so may work in place.
UPDATES: dict[Any, Rule] = {}
SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


class Unsupported(Exception):
    """Raised by a rule for arguments that it leaves to PyTorch. The message is the reason that `explain` shows."""


def _register(table: dict[Any, Rule], ops: tuple[Any, ...]) -> Callable[[AnyRule], AnyRule]:
    def decorate(rule: AnyRule) -> AnyRule:
        table.update({overload: rule for op in ops for overload in overloads_of(op)})
        return rule

    return decorate


def lowers(*ops: Any) -> Callable[[AnyRule], AnyRule]:
    return _register(LOWERINGS, ops)


def updates(*ops: Any) -> Callable[[AnyRule], AnyRule]:
    return lambda rule: _register(UPDATES, ops)(lowers(*ops)(rule))


def views(*ops: Any) -> Callable[[AnyRule], AnyRule]:
    return _register(VIEWS, ops)


def is_view(target: Any) -> bool:
    return target in VIEWS or (isinstance(target, OpOverload) and target.is_view)


def is_library_call(target: Any) -> bool:
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    name = target.overloadpacket.__name__
    return name in _LIBRARY_NAMES or "attention" in name


@cache
def _takes_keyword(rule: Rule, name: str) -> bool:
    parameters = inspect.signature(rule).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def apply_rule(rule: Rule, context: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pass every positional argument of the schema, defaults filled in, and the keywords that the rule names."""
    positional, keywords = list(args), {}
    for argument in schema_of(op).arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(value)
        elif _takes_keyword(rule, argument.name):
            keywords[argument.name] = value
    return rule(context, *positional, **keywords)
