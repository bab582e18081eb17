"""A user's inline assembly. Whatever LLVM would end the process over is refused first."""

from __future__ import annotations

import re

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import F32, F64, I1, I16, I32, I64
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import Register, itemsize, pack, scalar, unpack, zero
from torch_tiles.errors import CompilationError
from torch_tiles.ir import Op, Value

_REGISTER_TYPES = {"b": I1, "c": I16, "h": I16, "r": I32, "f": F32, "l": I64, "d": F64}
_REFERENCE = re.compile(r"\$(?:\$|\{:uid\}|(\d{1,9})(?!\d)|\{(\d{1,9})(?::r)?\})")


def _groups(value: Value, count: int) -> list[int]:
    """How many of `count` elements go in each register. Narrow ones share 32 bits."""
    each = max(1, 4 // value.element.itemsize)
    return [min(each, count - first) for first in range(0, count, each)]


def _parse(op: Op) -> tuple[str, list[ll.Type]]:
    """The constraints as LLVM gets them, and the register type of each result and operand."""
    count = op.attributes["pack"]
    slots = [(value, n) for value in (*op.results, *op.operands) for n in _groups(value, count)]
    outputs = sum(len(_groups(value, count)) for value in op.results)
    given = [each for each in op.attributes["constraints"].split(",") if each and not each.startswith("~")]

    def refuse(problem: str, hint: str) -> CompilationError:
        return CompilationError(f"inline assembly: {problem}", op.location, hint)

    if len(given) != len(slots):
        raise refuse(f"{len(given)} constraints for {len(slots)} registers", "give one for each, outputs first")
    types: list[ll.Type] = []
    for position, (constraint, (value, elements)) in enumerate(zip(given, slots, strict=True)):
        found = re.fullmatch(r"=&?([bchrfld])" if position < outputs else r"([bchrfld])|(0|[1-9]\d{0,8})", constraint)
        if found is None or (not found[1] and (int(found[2]) >= outputs or given.count(constraint) > 1)):
            hint = "use b, h, r, l, f or d, with = for an output; an input may name one output by its number"
            raise refuse(f"constraint {constraint!r} cannot stand at position {position}", hint)
        types.append(_REGISTER_TYPES[found[1]] if found[1] else types[int(found[2])])
        bits = 1 if types[-1] == I1 else 8 * itemsize(types[-1])
        if bits < elements * (value.element.bits if bits == 1 else 8 * value.element.itemsize):
            hint = "b holds a predicate, h 16 bits, r and f 32, l and d 64"
            raise refuse(f"constraint {constraint!r} is too narrow for {elements} x {value.element}", hint)
    text = op.attributes["asm"]
    numbers = [int(a or b) for a, b in _REFERENCE.findall(text) if a or b]
    if "$" in _REFERENCE.sub("", text) or any(number >= len(slots) for number in numbers):
        raise refuse("a $ names no operand", f"use $0 to ${len(slots) - 1}, and $$ for a dollar sign")
    if "\0" in text or not text.isascii():
        raise refuse("PTX is ASCII text", "remove the other characters")
    return ",".join(given).replace("c", "h"), types


def emit_inline_asm(context: Context, op: Op) -> None:
    builder, count = context.builder, op.attributes["pack"]
    constraints, types = _parse(op)
    text = re.sub(r'[^ -~]|["\\]', lambda found: f"\\{ord(found[0]):02X}", op.attributes["asm"])
    outputs = [(value, n) for value in op.results for n in _groups(value, count)]
    total = context.layouts[op.results[0]].register_count
    results: dict[Value, list[Register]] = {value: [] for value in op.results}
    for first in range(0, total, count):
        words: list[ll.Value] = []
        for value in op.operands:
            nothing, at = zero(context.type_of(value)), first
            for n in _groups(value, count):
                padded = range(at, at + (1 << (n - 1).bit_length()))
                elements = [context.registers.get(value, r) if r < min(total, at + n) else nothing for r in padded]
                words.append(_to_register(builder, elements, types[len(outputs) + len(words)]))
                at += n
        pure = op.attributes["pure"]
        returned = ptx.assembly(builder, text, types[: len(outputs)], words, pure=pure, constraints=constraints)
        for (value, n), word in zip(outputs, returned, strict=True):
            results[value] += _from_register(builder, word, context.type_of(value), n)
    for value, registers in results.items():
        context.registers.define(value, registers[:total])


def _to_register(builder: ll.IRBuilder, elements: list[Register], type_: ll.Type) -> ll.Value:
    if len(elements) == 1 and elements[0].type == type_:
        return scalar(builder, elements[0])
    (word,) = pack(builder, elements)
    return builder.bitcast(builder.zext(word, ll.IntType(8 * itemsize(type_))), type_)


def _from_register(builder: ll.IRBuilder, word: ll.Value, type_: ll.Type, count: int) -> list[Register]:
    if count == 1 and word.type == type_:
        return [word]
    bits = builder.bitcast(word, ll.IntType(8 * itemsize(word.type)))
    return unpack(builder, [builder.trunc(bits, I32) if count > 1 and bits.type == I64 else bits], type_, count)
