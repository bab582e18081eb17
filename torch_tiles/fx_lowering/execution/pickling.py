"""Turns a program into bytes and back."""

import io
import pickle
from typing import Any

from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.loops.index import Index
from torch_tiles.fx_lowering.loops.program import Nest, Program
from torch_tiles.torch_internals import op_names
from torch_tiles.torch_internals.compilation import outside_tracing


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Expressions and indices are built again, as they are interned and hashed by the identity of their parts."""
        if type(value) is Expr:
            return Expr, (value.op, value.dtype, value.operands, value.detail)
        if type(value) is Index:
            return Index, (list(value.terms.items()), value.constant)
        return op_names.reduction(value) or NotImplemented


def dumps(*parts: Any) -> bytes:
    # Operands go first, so that a deep expression needs no deep recursion.
    programs = [each for each in parts if isinstance(each, Program)]
    exprs = [step.exprs for each in programs for step in each.all_steps() if isinstance(step, Nest)]
    with io.BytesIO() as file, outside_tracing():  # a constant on a GPU is copied to the host
        _Pickler(file).dump((exprs, *parts))
        return file.getvalue()


def loads(data: bytes) -> tuple[Any, ...]:
    with outside_tracing():
        return pickle.loads(data)[1:]
