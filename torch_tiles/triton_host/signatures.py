"""`triton.compile`: a kernel compiled from Triton's spelling of its argument types, with no tensors at hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tiles.errors import LaunchError
from torch_tiles.ir import Parameter
from torch_tiles.language import str_to_ty
from torch_tiles.runtime import CompiledKernel, JITFunction, Target
from torch_tiles.runtime.options import check_keywords, checked_options
from torch_tiles.runtime.target import GPUTarget, default_target


@dataclass
class ASTSource:
    """`signature` has a type such as "*fp32" or "i32" for each run-time parameter.

    The keys of `constexprs` and `attrs` are names, or positions as in `(2,)`.
    """

    fn: JITFunction
    signature: Mapping[str, str]
    constexprs: Mapping[Any, Any] | None = None
    attrs: Mapping[Any, Sequence[Sequence[Any]]] | None = None

    def arguments(self) -> dict[str, Any]:
        constants, attributes = self._by_name(self.constexprs), self._by_name(self.attrs)
        described = {}
        for name in self.fn.arg_names:
            if name in constants:
                described[name] = constants[name]
            elif (spelling := self.signature.get(name, "constexpr")) != "constexpr":
                divisor = dict(attributes.get(name, ())).get("tt.divisibility", 1)
                described[name] = Parameter(name, str_to_ty(spelling), divisor)
            elif name in self.fn.defaults:
                described[name] = self.fn.defaults[name]
            else:
                raise LaunchError(f"{self.fn.name}: {name!r} needs a type in `signature` or a value in `constexprs`")
        return described

    def _by_name(self, table: Mapping[Any, Any] | None) -> dict[str, Any]:
        names = {(position,): name for position, name in enumerate(self.fn.arg_names)}
        return {names.get(key, key): value for key, value in (table or {}).items()}


def compile(
    src: ASTSource, target: GPUTarget | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    if not isinstance(src, ASTSource):
        raise TypeError(f"compile takes an ASTSource, not {src!r}; Triton's IR files cannot be read")
    if target is None:
        chosen = default_target()
    else:
        chosen = Target.parse(f"sm_{target.arch}" if target.backend == "cuda" else target.backend)
    check_keywords(options or {}, ())
    return src.fn.specialize(src.arguments(), checked_options(options or {}), chosen)
