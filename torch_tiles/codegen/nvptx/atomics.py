"""Atomics. The first replica does each one, and hands the old value to the others if anything uses it."""

from __future__ import annotations

import math

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I16
from torch_tiles.codegen.nvptx import ptx
from torch_tiles.codegen.nvptx.context import Context
from torch_tiles.codegen.nvptx.convert import copy_to_replicas
from torch_tiles.codegen.nvptx.memory import Footprint, order_access
from torch_tiles.codegen.nvptx.packing import from_bits, to_bits
from torch_tiles.codegen.nvptx.ptx import Address
from torch_tiles.errors import CompilationError
from torch_tiles.ir import Op, make_op
from torch_tiles.ir.types import bfloat16, float16

_FIRST_BF16_ADD_ARCH = 90


def emit_atomic(context: Context, op: Op) -> None:
    pointer, *values = op.operands
    mask = values.pop() if op.opcode == "atomic" and len(values) == 2 else None
    footprint, atomic = Footprint(context, pointer, mask, widest=1), _Atomic(context, op)
    keys = footprint.keys(writes=True)
    if not atomic.is_read and atomic.kind not in ("xchg", "cas"):
        keys.add((atomic.kind, 0))  # these commute
    # Acquire and release speak for the whole program, so they are ordered with all its accesses.
    groups = context.alias_groups(pointer) if atomic.sem == "relaxed" else context.written_groups
    order_access(context, groups, keys, writes=True)
    first, old = context.thread.is_first(footprint.layout.positions(None)), []
    for register in range(footprint.layout.register_count):
        when = context.arithmetic.all_of(first, footprint.is_on(register))
        old.append(
            atomic.emit(footprint.address(register), [context.registers.scalar(v, register) for v in values], when)
        )
    context.registers.define(op.result, copy_to_replicas(context, footprint.layout, old) if atomic.is_read else old)


class _Atomic:
    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.builder, self.op, self.dtype = context, context.builder, op, op.result.dtype
        self.kind = op.attributes.get("kind", "cas")
        self.sem, self.scope = op.attributes.get("sem") or "acq_rel", op.attributes.get("scope") or "gpu"
        if self.scope == "cta" and context.team.num_ctas > 1:
            self.scope = "cluster"  # the scope of one program
        self.is_read = context.uses[op.result] > 0
        self.type, self.word = context.type_of(op.result), ll.IntType(max(16, self.dtype.bits))

    def emit(self, address: Address, values: list[ll.Value], when: ll.Value) -> ll.Value:
        """The old value, or zero where `when` is false."""
        dtype, kind = self.dtype, self.kind
        if name := self._native_name():
            words = [to_bits(self.builder, value) for value in values]
            old = self._instruction(name, address, words, when, self.word(0), reduces=kind not in ("xchg", "cas"))
        elif kind in ("min", "max") and dtype.bits >= 32:
            old = self._float_extremum(address, values[0], when)
        elif dtype.bits == 16 and kind != "xchg":
            old = self._retry(address, values[0], when)
        else:
            raise CompilationError(f"a GPU has no atomic {kind} on {dtype}", self.op.location, "use a wider type")
        return from_bits(self.builder, old, self.type)

    def _native_name(self) -> str | None:
        dtype, kind, bits = self.dtype, self.kind, self.dtype.bits
        if kind == "cas":
            return f"cas.b{bits}" if bits >= 16 else None
        if kind == "add" and (dtype == float16 or (dtype == bfloat16 and self.context.arch >= _FIRST_BF16_ADD_ARCH)):
            return f"add.noftz.{'f16' if dtype == float16 else 'bf16'}"
        if bits < 32 or (kind in ("min", "max") and dtype.is_floating()):
            return None
        if kind == "add":
            return f"add.{'f' if dtype.is_floating() else 'u'}{bits}"
        if kind in ("min", "max"):
            return f"{kind}.{'s' if dtype.is_int_signed() else 'u'}{bits}"
        return f"{'exch' if kind == 'xchg' else kind}.b{bits}"

    def _instruction(
        self, name: str, address: Address, words: list[ll.Value], when: ll.Value, otherwise: ll.Value, reduces: bool
    ) -> ll.Value:
        name = f"{self.sem}.{self.scope}.global.{name}"
        if reduces and not self.is_read and self.sem in ("relaxed", "release"):
            ptx.guarded(self.builder, f"red.{name} [$0+{address.offset}], $1;", [address.base, *words], when)
            return otherwise
        operands = ", ".join(f"${index + 2}" for index in range(len(words)))
        text = f"atom.{name} $0, [$1+{address.offset}], {operands};"
        return ptx.guarded(self.builder, text, [address.base, *words], when, [otherwise])[0]

    def _float_extremum(self, address: Address, value: ll.Value, when: ll.Value) -> ll.Value:
        """Positive floats are ordered as their bits are, and negative ones the other way round."""
        builder, arithmetic, bits = self.builder, self.context.arithmetic, self.dtype.bits
        neutral = arithmetic.constant(math.inf if self.kind == "min" else -math.inf, self.dtype)
        word = to_bits(builder, builder.select(builder.fcmp_unordered("uno", value, value), neutral, value))
        negative, old = builder.icmp_signed("<", word, self.word(0)), self.word(0)
        opposite = "max" if self.kind == "min" else "min"
        for name, applies in ((f"{self.kind}.s{bits}", builder.not_(negative)), (f"{opposite}.u{bits}", negative)):
            old = self._instruction(name, address, [word], arithmetic.all_of(when, applies), old, reduces=True)
        return old

    def _retry(self, address: Address, value: ll.Value, when: ll.Value) -> ll.Value:
        """Compare-and-swap on 16 bits, until the guess at the old value was right."""
        builder, step = self.builder, make_op(self.kind, [self.op.result] * 2)
        before, retry, done = builder.block, builder.append_basic_block("retry"), builder.append_basic_block("swapped")
        builder.branch(retry)
        builder.position_at_end(retry)
        guess = builder.phi(I16)
        proposal = to_bits(builder, self.context.arithmetic.lower(step, [from_bits(builder, guess, self.type), value]))
        seen = self._instruction("cas.b16", address, [guess, proposal], when, guess, reduces=False)
        guess.add_incoming(I16(0), before)
        guess.add_incoming(seen, retry)
        builder.cbranch(builder.icmp_unsigned("==", seen, guess), done, retry)
        builder.position_at_end(done)
        return seen
