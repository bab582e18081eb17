"""Single PTX instructions as LLVM inline assembly, which LLVM neither rewrites nor can fail to select."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import F32, F64, I1, I16, I32, I64, POINTER, VOID

GLOBAL_POINTER = ll.PointerType(addrspace=1)
TRUE, FALSE = I1(1), I1(0)
_LETTERS = {str(t): letter for t, letter in zip((I1, I16, I32, I64, GLOBAL_POINTER, F32, F64), "bhrllfd", strict=True)}
_LETTERS[str(POINTER)] = "l"
_PURE = ("nounwind", "willreturn", "memory(none)")
_ORDERED = ("nounwind", "convergent")


class Address(NamedTuple):
    base: ll.Value
    offset: int = 0  # in bytes


def known(value: ll.Value) -> int | None:
    """The number, if the value is an integer constant."""
    return value.constant if isinstance(value, ll.Constant) and isinstance(value.constant, int) else None


def assembly(
    builder: ll.IRBuilder,
    text: str,
    results: Sequence[ll.Type],
    operands: Sequence[ll.Value],
    *,
    pure: bool,
    constraints: str | None = None,
) -> list[ll.Value]:
    """In the text, $0 and up name the results and then the operands."""
    if constraints is None:
        letters = [f"={_LETTERS[str(result)]}" for result in results] + [_LETTERS[str(o.type)] for o in operands]
        constraints = ",".join(letters)
    returned = ll.LiteralStructType(results) if len(results) > 1 else results[0] if results else VOID
    callee = ll.InlineAsm(ll.FunctionType(returned, [o.type for o in operands]), text, constraints, not pure)
    call = builder.call(callee, operands)
    add_attributes(call, *(_PURE if pure else _ORDERED))
    return [call] if len(results) == 1 else [builder.extract_value(call, i) for i in range(len(results))]


def add_attributes(target: ll.Function | ll.CallInstr, *attributes: str) -> None:
    """llvmlite's own `add` refuses the attributes it does not know."""
    set.update(target.attributes, attributes)


def compute(builder: ll.IRBuilder, name: str, result: ll.Type, *operands: ll.Value) -> ll.Value:
    """An instruction with one result and no effect."""
    names = ", ".join(f"${index}" for index in range(len(operands) + 1))
    return assembly(builder, f"{name} {names};", [result], operands, pure=True)[0]


def effect(builder: ll.IRBuilder, text: str) -> None:
    """An instruction with no operands and no results."""
    assembly(builder, text, [], [], pure=False)


def braces(first: int, count: int) -> str:
    names = ", ".join(f"${index}" for index in range(first, first + count))
    return names if count == 1 else f"{{{names}}}"


def word_types(size: int, itemsize: int) -> list[ll.Type]:
    """The registers that an access of `size` bytes fills. A single byte takes a 16-bit one."""
    return [I16] if size < 4 else [I64] * (size // 8) if itemsize == 8 else [I32] * (size // 4)


def _suffix(size: int, count: int) -> str:
    return ".u8" if size == 1 else f"{f'.v{count}' if count > 1 else ''}.b{8 * size // count}"


def guarded(
    builder: ll.IRBuilder, text: str, operands: Sequence[ll.Value], when: ll.Value, otherwise: Sequence[ll.Value] = ()
) -> list[ll.Value]:
    """An instruction with an effect, under a predicate. Its results keep `otherwise` where that is false."""
    results = [value.type for value in otherwise]
    if known(when) is not None:
        return assembly(builder, text, results, operands, pure=False) if known(when) else list(otherwise)
    letters = [f"={_LETTERS[str(result)]}" for result in results] + [_LETTERS[str(o.type)] for o in (*operands, when)]
    constraints = ",".join([*letters, *map(str, range(len(results)))])
    text = f"@${len(letters) - 1} {text}"
    return assembly(builder, text, results, [*operands, when, *otherwise], pure=False, constraints=constraints)


def load(
    builder: ll.IRBuilder, name: str, address: Address, size: int, otherwise: Sequence[ll.Value], when: ll.Value
) -> list[ll.Value]:
    count = len(otherwise)
    text = f"{name}{_suffix(size, count)} {braces(0, count)}, [${count}+{address.offset}];"
    return guarded(builder, text, [address.base], when, otherwise)


def store(
    builder: ll.IRBuilder, name: str, address: Address, size: int, words: Sequence[ll.Value], when: ll.Value
) -> None:
    text = f"{name}{_suffix(size, len(words))} [$0+{address.offset}], {braces(1, len(words))};"
    guarded(builder, text, [address.base, *words], when)
