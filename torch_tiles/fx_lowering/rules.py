"""`tt.Rules`: what a user adds to the backend. It changes no table of ours, only the compilations that are given it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from torch import fx

from torch_tiles.runtime import JITFunction
from torch_tiles.torch_internals import op_names
from torch_tiles.torch_internals.ops import schema_of

STAGES = ("traced", "joint", "final")
GraphPass = Callable[[fx.Graph], object]


@dataclass(frozen=True, eq=False)
class Rules:
    """Give it as the option `rules`. A graph that is compiled with rules never comes from the cache of graphs.

    `decompositions` maps an op to a function of PyTorch ops, with the op's arguments.
    `pointwise` maps an op to a `@tt.jit` function of one element of each argument, which fuses with its neighbours.
    `passes` maps a stage ("traced", "joint" or "final") to a function that changes an `fx.Graph`, or to several.
    """

    decompositions: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    pointwise: Mapping[Any, JITFunction] = field(default_factory=dict)
    passes: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        decompositions = {op: rule for key, rule in self.decompositions.items() for op in _ops(key, rule)}
        pointwise = {op: rule for key, rule in self.pointwise.items() for op in _ops(key, rule)}
        for op, function in pointwise.items():
            _check_pointwise(op, function)
            if op in decompositions:
                raise ValueError(f"{op} has both a decomposition and a pointwise function; keep one")
        passes = {stage: _passes(stage, given) for stage, given in self.passes.items()}
        for name, table in (("decompositions", decompositions), ("pointwise", pointwise), ("passes", passes)):
            object.__setattr__(self, name, MappingProxyType(table))

    def __deepcopy__(self, memo: object) -> Rules:
        return self  # copies of a compiled model share it


def _ops(key: Any, rule: Any) -> list[Any]:
    if not (ops := op_names.overloads_named_by(key)):
        raise TypeError(f"a rule is for an op, such as torch.ops.aten.gelu.default or a custom op, not for {key!r}")
    if not callable(rule):
        raise TypeError(f"the rule for {key} must be a function, not {rule!r}")
    if all(map(op_names.is_composite, ops)):
        raise ValueError(
            f"PyTorch takes {key} apart before a backend sees it; write rules for its parts, or a 'traced' pass"
        )
    return ops


def _check_pointwise(op: Any, function: Any) -> None:
    if not isinstance(function, JITFunction):
        raise TypeError(f"the pointwise rule for {op} must be a @tt.jit function, not {function!r}")
    schema = schema_of(op)
    if schema.is_mutable or [str(each.type) for each in schema.returns] != ["Tensor"] or op.is_view:
        raise ValueError(f"a pointwise op returns one new tensor and changes none, unlike {schema}")
    needed = sum(not argument.has_default_value() for argument in schema.arguments)
    if not needed <= len(function.arg_names) <= len(schema.arguments):
        raise ValueError(f"{function.name} takes ({', '.join(function.arg_names)}), which does not fit {schema}")


def _passes(stage: str, given: Any) -> tuple[GraphPass, ...]:
    if stage not in STAGES:
        raise ValueError(f"there is no stage {stage!r}; passes run at {', '.join(map(repr, STAGES))}")
    passes = tuple(given) if isinstance(given, Sequence) else (given,)
    if not all(map(callable, passes)):
        raise TypeError(f"the stage {stage!r} takes a function of an fx.Graph, or a list of them, not {given!r}")
    return passes
