"""The name by which a generated kernel calls a user's pointwise function."""

from __future__ import annotations

import hashlib
import json
from functools import cache
from typing import Any

import torch

import torch_tiles.language as tl
from torch_tiles.runtime import JITFunction, dtype_of, portable

# What generated kernels may call, besides what they import. A name holds a digest, so it never changes its meaning.
USER_FUNCTIONS: dict[str, JITFunction] = {}


class UserFunction(str):
    """The detail of a `call` expression. Its pickle brings the function along."""

    _made_from: tuple[str, torch.dtype]

    @staticmethod
    @cache
    def of(encoded: str, dtype: torch.dtype) -> UserFunction:
        """`encoded` is the function as the JSON of `portable.encode`."""
        function = portable.decode(json.loads(encoded))
        name = UserFunction(f"{function.name}_{hashlib.sha256(f'{encoded}{dtype}'.encode()).hexdigest()[:8]}")
        name._made_from = encoded, dtype
        operands = [f"x{place}" for place in range(len(function.arg_names))]
        # The kernel counts on the result's type and shape, whatever the function does with its operands.
        lines = [
            f"def {name}({', '.join(operands)}):",
            f"result = tl.cast(function({', '.join(operands)}), dtype)",
            *(f"result, _ = tl.broadcast(result, {operand})" for operand in operands),
            "return result",
        ]
        namespace = portable.run_source("\n    ".join(lines), name)
        namespace |= {"tl": tl, "function": function, "dtype": dtype_of(dtype)}
        USER_FUNCTIONS[name] = JITFunction(namespace[name])
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction.of, self._made_from
