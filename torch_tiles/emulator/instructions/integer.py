"""Integer arithmetic, logic, bit fields and moves."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.kernel import TYPES, UNSIGNED, Array, Instruction
from torch_tiles.emulator.table import Form, Function, Step, effect, expect_operands, plain, pure

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

INTEGERS, SIGNED, BITS = "{s,u}{16,32,64}", "s{16,32,64}", "b{16,32,64}"


def unsigned(value: Array) -> Array:
    return value.view(UNSIGNED[value.itemsize])


def _wide(value: Array) -> Array:
    return value.astype(f"{value.dtype.kind}{value.itemsize * 2}")


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_wide(a) * _wide(b) >> 8 * a.itemsize).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = ((unsigned(x) >> 32, unsigned(x) & 0xFFFFFFFF) for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)
    return high.view(a.dtype) - (a < 0) * b - (b < 0) * a


def _product24(a: Array, b: Array) -> Array:
    return _wide(a << 8 >> 8) * _wide(b << 8 >> 8)


def _saturate(wide: Array) -> Array:
    return np.clip(wide, -(2**31), 2**31 - 1).astype(np.int32)


def _count(shift: Array, value: Array) -> Array:
    """NumPy, like PTX, shifts all bits out for a count past the width, once the count fits the value's type."""
    return np.minimum(shift, 64).astype(value.dtype)


def _population(value: Array) -> Array:
    return np.unpackbits(value.view(np.uint8)).reshape(value.size, -1).sum(axis=1, dtype=np.uint32)


def _bit_length(value: Array) -> Array:
    high = value.astype(np.uint64) >> 32
    return np.where(high, np.frexp(high)[1] + 32, np.frexp(value)[1]).astype(np.uint32)


def _reverse(value: Array) -> Array:
    return np.packbits(np.unpackbits(value.byteswap().view(np.uint8)), bitorder="little").view(value.dtype)


def _field_bound(bound: Array, value: Array) -> Array:
    """The ISA takes the low byte of a field's start and length. The hardware does so only for 32 bits."""
    return bound & 0xFF if value.itemsize == 4 else bound


def _ones(count: Array, like: Array) -> Array:
    return (1 << _count(count, like)) - 1


plain(f"add.{INTEGERS}", "T = T T", np.add)
plain(f"sub.{INTEGERS}", "T = T T", np.subtract)
plain("add.sat.s32", "T = T T", lambda a, b: _saturate(_wide(a) + b))
plain("sub.sat.s32", "T = T T", lambda a, b: _saturate(_wide(a) - b))
plain(f"mul.lo.{INTEGERS}", "T = T T", np.multiply)
plain(f"mul.hi.{INTEGERS}", "T = T T", _high_product)
plain("mul.wide.{s,u}{16,32}", "W = T T", lambda a, b: _wide(a) * _wide(b))
plain(f"mad.lo.{INTEGERS}", "T = T T T", lambda a, b, c: a * b + c)
plain(f"mad.hi.{INTEGERS}", "T = T T T", lambda a, b, c: _high_product(a, b) + c)
plain("mad.wide.{s,u}{16,32}", "W = T T W", lambda a, b, c: _wide(a) * _wide(b) + c)
plain("mul24.lo.{s,u}32", "T = T T", lambda a, b: _product24(a, b).astype(a.dtype))
plain("mul24.hi.{s,u}32", "T = T T", lambda a, b: (_product24(a, b) >> 16).astype(a.dtype))
plain("mad24.lo.{s,u}32", "T = T T T", lambda a, b, c: _product24(a, b).astype(a.dtype) + c)
plain(f"sad.{INTEGERS}", "T = T T T", lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c)
plain(f"abs.{SIGNED}", "T = T", np.abs)
plain(f"neg.{SIGNED}", "T = T", np.negative)
plain(f"min.{INTEGERS}", "T = T T", np.minimum)
plain(f"max.{INTEGERS}", "T = T T", np.maximum)
plain("min.relu.s32", "T = T T", lambda a, b: np.maximum(np.minimum(a, b), 0))
plain("max.relu.s32", "T = T T", lambda a, b: np.maximum(np.maximum(a, b), 0))
plain(f"and.{BITS} and.pred", "T = T T", np.bitwise_and)
plain(f"or.{BITS} or.pred", "T = T T", np.bitwise_or)
plain(f"xor.{BITS} xor.pred", "T = T T", np.bitwise_xor)
plain(f"not.{BITS} not.pred", "T = T", np.invert)
plain(f"cnot.{BITS}", "T = T", lambda a: (a == 0).astype(a.dtype))
plain(f"shl.{BITS}", "T = T u32", lambda a, shift: a << _count(shift, a))
plain(f"shr.{BITS} shr.{INTEGERS}", "T = T u32", lambda a, shift: a >> _count(shift, a))
plain("popc.b{32,64}", "u32 = T", _population)
plain("clz.b{32,64}", "u32 = T", lambda a: 8 * a.itemsize - _bit_length(a))
plain("brev.b{32,64}", "T = T", _reverse)


@pure("{add,min,max}.{s,u}16x2", "T = T T")
def _packed(form: Form) -> Function:
    operation = {"add": np.add, "min": np.minimum, "max": np.maximum}[form.opcode]
    half = TYPES[form.types[0][:3]]
    return lambda a, b: operation(a.view(half).reshape(-1, 2), b.view(half).reshape(-1, 2)).view(np.uint32).ravel()


@effect(f"{{div,rem}}.{INTEGERS}")
def _divide(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 1, 2)

    def step(batch: Batch) -> None:
        a, b = (batch.read(slot, TYPES[form.types[0]]) for slot in instruction.inputs)
        magnitude = (unsigned(np.abs(a)) // unsigned(np.abs(b))).view(a.dtype)
        quotient = np.where((a < 0) != (b < 0), -magnitude, magnitude)
        batch.write(instruction.outputs[0], quotient if form.opcode == "div" else a - quotient * b)
        if not b.all() and (by_zero := batch.mask & (b == 0)).any():
            batch.poison.divided_by_zero(instruction, by_zero)

    return step


def _with_carry(form: Form) -> Function:
    def run(a: Array, b: Array, *rest: Array) -> Array | tuple[Array, Array]:
        if form.opcode.startswith("mad"):
            a, b = _high_product(a, b) if "hi" in form else a * b, rest[0]
        a, b, carry = unsigned(a), unsigned(b), rest[-1] if form.opcode.endswith("c") else np.False_
        if form.opcode.startswith("sub"):
            result, overflow = a - b - carry, (a < b) | (a == b) & carry
        else:
            result = a + b + carry
            overflow = (result < a) | (result == a) & carry
        return (result, overflow) if "cc" in form else result

    return run


pure("{add,sub}.cc.{s,u}{32,64}", "T pred = T T")(_with_carry)
pure("{addc,subc}.cc.{s,u}{32,64}", "T pred = T T pred")(_with_carry)
pure("{addc,subc}.{s,u}{32,64}", "T = T T pred")(_with_carry)
pure("mad.{lo,hi}.cc.{s,u}{32,64}", "T pred = T T T")(_with_carry)
pure("madc.{lo,hi}.cc.{s,u}{32,64}", "T pred = T T T pred")(_with_carry)
pure("madc.{lo,hi}.{s,u}{32,64}", "T = T T T pred")(_with_carry)


@pure("dp4a.{s,u}32.{s,u}32", "b32 = b32 b32 s32")
def _dot_of_bytes(form: Form) -> Function:
    def run(a: Array, b: Array, c: Array) -> Array:
        x, y = (each.view(TYPES[f"{name[0]}8"]).reshape(-1, 4) for each, name in zip((a, b), form.types, strict=True))
        return (x.astype(np.int32) * y).sum(axis=1, dtype=np.int32) + c

    return run


@pure("bfind{,.shiftamt}.{s,u}{32,64}", "u32 = T")
def _find_bit(form: Form) -> Function:
    def run(a: Array) -> Array:
        length = _bit_length(unsigned(np.where(a < 0, ~a, a)))
        return np.where(length == 0, length - 1, 8 * a.itemsize - length if "shiftamt" in form else length - 1)

    return run


@pure("bfe.{s,u}{32,64}", "T = T u32 u32")
def _extract_field(form: Form) -> Function:
    def run(a: Array, start: Array, length: Array) -> Array:
        field, length = a >> _count(_field_bound(start, a), a), _field_bound(length, a)
        spare = _count(8 * a.itemsize - np.minimum(length, 8 * a.itemsize), a)
        return field << spare >> spare

    return run


@pure("bfi.b{32,64}", "T = T T u32 u32")
def _insert_field(form: Form) -> Function:
    def run(field: Array, base: Array, start: Array, length: Array) -> Array:
        shift = _count(_field_bound(start, base), base)
        mask = _ones(_field_bound(length, base), base) << shift
        return base & ~mask | field << shift & mask

    return run


@pure("szext.{wrap,clamp}.{s,u}32", "T = T u32")
def _extend(form: Form) -> Function:
    def run(a: Array, length: Array) -> Array:
        spare = _count(32 - (length & 31 if "wrap" in form else np.minimum(length, 32)), a)
        return a << spare >> spare

    return run


@pure("shf.{l,r}.{wrap,clamp}.b32", "T = T T u32")
def _funnel_shift(form: Form) -> Function:
    def run(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if "wrap" in form else np.minimum(count, 32)
        return ((_wide(high) << 32 | low) >> (32 - count if "l" in form else count)).astype(np.uint32)

    return run


@pure("prmt.b32", "T = T T T")
def _permute(form: Form) -> Function:
    def run(a: Array, b: Array, selectors: Array) -> Array:
        source, result = _wide(b) << 32 | a, np.zeros(1, np.uint32)
        for position in range(4):
            selector = selectors >> 4 * position
            byte = (source >> (selector & 7) * 8).astype(np.uint32) & 0xFF
            if (replicates_sign := selector & 8).any():
                byte = np.where(replicates_sign, (byte >> 7) * 0xFF, byte)
            result = result | byte << 8 * position
        return result

    return run


@pure("lop3.b32", "T = T T T u8")
def _truth_table(form: Form) -> Function:
    def run(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros(1, np.uint32)
        for row in range(8):
            if table[0] >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return run


@effect(f"mov.{BITS} mov.{INTEGERS} mov.{{f32,f64,pred}}")
def _move(form: Form, instruction: Instruction) -> Step:
    """Copy a register, or pack or unpack a vector of them."""
    outputs, inputs, whole = instruction.outputs, instruction.inputs, TYPES[form.types[0]]
    if len(outputs) == len(inputs) == 1:
        return lambda batch: batch.write(outputs[0], batch.read(inputs[0], whole))
    expect_operands(instruction, *((len(outputs), 1) if len(outputs) in (2, 4) else (1, 2, 4)))
    part = UNSIGNED[whole.itemsize // max(len(outputs), len(inputs))]

    def unpack(batch: Batch) -> None:
        value = batch.read(inputs[0], whole)
        for index, slot in enumerate(outputs):
            batch.write(slot, (value >> 8 * part.itemsize * index).astype(part))

    def pack(batch: Batch) -> None:
        value = batch.read(inputs[0], part).astype(whole)
        for index, slot in enumerate(inputs[1:], 1):
            value = value | batch.read(slot, part).astype(whole) << 8 * part.itemsize * index
        batch.write(outputs[0], value)

    return pack if len(outputs) == 1 else unpack
