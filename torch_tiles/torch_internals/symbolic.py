"""Symbolic sizes in graphs that we build rather than trace."""

import itertools
from collections.abc import Container
from typing import Any

import sympy
import torch


def fake_mode_with_size(hint: int, taken: Container[Any]) -> tuple[Any, torch.SymInt]:
    """A mode apart from the tracer's, so that what its ops assume of the size adds no guard to the user's function.

    The size's symbol is none of those in `taken`.
    """
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes = ShapeEnv()
    symbols = (shapes.create_symbol(hint, ConstantSource(f"size{n}"), DimDynamic.DYNAMIC) for n in itertools.count())
    symbol = next(each for each in symbols if each not in taken)
    size: Any = shapes.create_symintnode(symbol, hint=hint)
    return FakeTensorMode(shape_env=shapes), size


def guard_equal(fake: Any, first: Any, second: Any) -> bool:
    """Whether two sympy sizes are equal as `fake` was traced. The function is compiled again if that changes."""
    return bool(fake.fake_mode.shape_env.evaluate_expr(sympy.Eq(first, second)))
