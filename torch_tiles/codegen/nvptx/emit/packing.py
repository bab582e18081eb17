"""Values as the bits of 32-bit words, which is how memory accesses, shuffles and tensor cores take them.

An element that came in a word stays a `Part` of it until something computes with it, so a tile that is only
loaded and stored is never taken apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import BF16, F16, F32, I1, I8, I16, I32
from torch_tiles.codegen.nvptx.emit.ptx import known, word_types


class Part(NamedTuple):
    word: ll.Value
    place: int  # counted in elements, from the low end
    type: ll.Type


Register: TypeAlias = ll.Value | Part


def itemsize(type_: ll.Type) -> int:
    if isinstance(type_, ll.IntType):
        return max(1, type_.width // 8)
    return 2 if type_ in (F16, BF16) else 4 if type_ == F32 else 8


def identity(register: Register) -> tuple[int, int]:
    """Equal for registers that are one value. llvmlite's own comparison goes through text."""
    return (id(register.word), register.place) if isinstance(register, Part) else (id(register), -1)


def zero(type_: ll.Type) -> ll.Value:
    return ll.Constant(type_, 0 if isinstance(type_, ll.IntType) else None)


def to_bits(builder: ll.IRBuilder, value: ll.Value, bits: ll.IntType | None = None) -> ll.Value:
    """The value as an integer of its own size in memory, or of a larger one."""
    own = ll.IntType(8 * itemsize(value.type))
    bits = bits or own
    if isinstance(value, ll.Constant) and (value.constant is None or str(value.constant) in ("0", "0.0")):
        return bits(0)
    if isinstance(value.type, ll.PointerType):
        return builder.ptrtoint(value, bits)
    return builder.zext(value if value.type == I1 else builder.bitcast(value, own), bits)


def from_bits(builder: ll.IRBuilder, bits: ll.Value, type_: ll.Type) -> ll.Value:
    """The value in the low bits."""
    if isinstance(type_, ll.PointerType):
        return builder.inttoptr(bits, type_)
    bits = builder.trunc(bits, ll.IntType(8 * itemsize(type_)))
    return builder.icmp_unsigned("!=", bits, I8(0)) if type_ == I1 else builder.bitcast(bits, type_)


def scalar(builder: ll.IRBuilder, register: Register) -> ll.Value:
    if not isinstance(register, Part):
        return register
    word, place, type_ = register
    if itemsize(type_) == 2 and word.type == I32:
        return builder.extract_element(builder.bitcast(word, ll.VectorType(type_, 2)), I32(place))
    return from_bits(builder, builder.lshr(word, word.type(8 * place)) if place else word, type_)


def pack(builder: ll.IRBuilder, registers: Sequence[Register]) -> list[ll.Value]:
    """A power of two of elements, as the words of `word_types`."""
    size = itemsize(registers[0].type)
    words = word_types(size * len(registers), size)
    each = len(registers) // len(words)
    return [_pack_word(builder, registers[i * each : (i + 1) * each], word) for i, word in enumerate(words)]


def _pack_word(builder: ll.IRBuilder, registers: Sequence[Register], word: ll.IntType) -> ll.Value:
    first = registers[0]
    if len(registers) == 1:
        return to_bits(builder, scalar(builder, first), word)
    in_place = isinstance(first, Part) and all(identity(r) == (id(first.word), i) for i, r in enumerate(registers))
    if in_place:
        return builder.trunc(first.word, word)
    if len(registers) == 4:
        pieces = [_pack_word(builder, registers[:2], I16), _pack_word(builder, registers[2:], I16)]
    else:
        pieces = [to_bits(builder, scalar(builder, register)) for register in registers]
    if all(known(piece) == 0 for piece in pieces):
        return word(0)
    if word == I16:
        return builder.or_(builder.zext(pieces[0], I16), builder.shl(builder.zext(pieces[1], I16), I16(8)))
    pair = ll.Constant(ll.VectorType(I16, 2), ll.Undefined)
    for place, piece in enumerate(pieces):
        pair = builder.insert_element(pair, piece, I32(place))
    return builder.bitcast(pair, word)


def unpack(builder: ll.IRBuilder, words: Sequence[ll.Value], type_: ll.Type, count: int) -> list[Register]:
    each = count // len(words)
    if each == 1:
        return [from_bits(builder, word, type_) for word in words]
    return [Part(word, place, type_) for word in words for place in range(each)]
