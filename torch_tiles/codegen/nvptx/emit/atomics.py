"""Atomics. The first replica does each one, and hands the old value to the others if anything uses it.

An instruction that releases waits for all of its thread's earlier accesses, so a thread with several pays only once:

    fence.acq_rel.gpu                                   if the op releases
    atom.relaxed.gpu.global.add.noftz.v4.bf16x2 ...     for every vector; `red` if the old values serve nothing
    fence.acq_rel.gpu                                   if the op acquires, and the program accesses memory again
"""

from __future__ import annotations

import math

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I16
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.convert import define_in_replicas
from torch_tiles.codegen.nvptx.emit.memory import Footprint
from torch_tiles.codegen.nvptx.emit.packing import Register, from_bits, pack, scalar, to_bits, unpack
from torch_tiles.codegen.nvptx.emit.ptx import Address, known
from torch_tiles.codegen.nvptx.layouts.blocked import widest_access
from torch_tiles.errors import CompilationError
from torch_tiles.ir import Op, make_op
from torch_tiles.ir.types import bfloat16, float16


def emit_atomic(context: Context, op: Op) -> None:
    pointer, *values = op.operands
    mask = values.pop() if op.opcode == "atomic" and len(values) == 2 else None
    footprint = Footprint(context, pointer, mask, widest_access(op, context.arch))
    atomic, arithmetic, registers = _Atomic(context, op, footprint), context.arithmetic, context.registers
    first = context.thread.is_first(footprint.layout.positions(None))

    def single(register: int, when: ll.Value) -> ll.Value:
        operands = [registers.scalar(value, register) for value in values]
        return atomic.emit(footprint.address(register), operands, arithmetic.all_of(when, footprint.is_on(register)))

    def several(vector: list[int]) -> list[Register]:
        whole, partial = (arithmetic.all_of(first, part) for part in footprint.coverage(vector))
        addends = [registers.get(values[0], register) for register in vector]
        old = atomic.add_vector(footprint.address(vector[0]), addends, whole)
        if known(partial) == 0:
            return old
        pairs = zip(vector, old, strict=True)
        return [context.builder.select(partial, single(r, partial), scalar(context.builder, o)) for r, o in pairs]

    atomic.fence(atomic.releases)
    old: dict[int, Register] = {}
    for vector in footprint.vectors:
        old.update(zip(vector, several(vector) if len(vector) > 1 else [single(vector[0], first)], strict=True))
    atomic.fence(atomic.acquires)
    define_in_replicas(context, op, old)


emit_atomic_cas = emit_atomic


class _Atomic:
    def __init__(self, context: Context, op: Op, footprint: Footprint) -> None:
        self.context, self.builder, self.op, self.dtype = context, context.builder, op, op.result.dtype
        self.kind = op.attributes.get("kind", "cas")
        asked, self.scope = op.attributes["sem"], op.attributes["scope"]
        if self.scope == "cta" and context.cta.num_ctas > 1:
            self.scope = "cluster"  # the scope of one program
        self.releases = asked in ("release", "acq_rel")
        self.acquires = asked in ("acquire", "acq_rel")
        self.is_fenced = footprint.layout.register_count > 1
        self.sem = "relaxed" if self.is_fenced else asked
        self.is_read = context.uses[op.result] > 0
        self.type, self.word = context.type_of(op.result), ll.IntType(max(16, self.dtype.bits))

    def fence(self, needed: bool) -> None:
        if needed and self.is_fenced:
            ptx.effect(self.builder, f"fence.acq_rel.{self.scope};")

    def add_vector(self, address: Address, addends: list[Register], when: ll.Value) -> list[Register]:
        """The old values, or zeros where `when` is false."""
        words = pack(self.builder, addends)
        length = f".v{len(words)}" if len(words) > 1 else ""
        name = {float16: f"add.noftz{length}.f16x2", bfloat16: f"add.noftz{length}.bf16x2"}.get(self.dtype)
        zeros = [word.type(0) for word in words]
        old = self._instruction(name or f"add{length}.f32", address, words, when, zeros)
        return unpack(self.builder, old, self.type, len(addends))

    def emit(self, address: Address, values: list[ll.Value], when: ll.Value) -> ll.Value:
        """The old value, or zero where `when` is false."""
        dtype, kind = self.dtype, self.kind
        if name := self._native_name():
            words = [to_bits(self.builder, value) for value in values]
            (old,) = self._instruction(name, address, words, when, [self.word(0)])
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
        if kind == "add" and (dtype == float16 or (dtype == bfloat16 and self.context.arch.has_bf16_arithmetic)):
            return f"add.noftz.{'f16' if dtype == float16 else 'bf16'}"
        if bits < 32 or (kind in ("min", "max") and dtype.is_floating()):
            return None
        if kind == "add":
            return f"add.{'f' if dtype.is_floating() else 'u'}{bits}"
        if kind in ("min", "max"):
            return f"{kind}.{'s' if dtype.is_int_signed() else 'u'}{bits}"
        return f"{'exch' if kind == 'xchg' else kind}.b{bits}"

    def _instruction(
        self, name: str, address: Address, words: list[ll.Value], when: ll.Value, otherwise: list[ll.Value]
    ) -> list[ll.Value]:
        is_swap, count = name.startswith("cas"), len(otherwise)
        # `red` reads nothing as far as the memory model goes, so it cannot acquire.
        reduces = not (is_swap or name.startswith("exch") or self.is_read or self.acquires)
        name, operands = f"{self.sem}.{self.scope}.global.{name}", [address.base, *words]
        if reduces:
            ptx.guarded(self.builder, f"red.{name} [$0+{address.offset}], {ptx.braces(1, count)};", operands, when)
            return otherwise
        sources = "$2, $3" if is_swap else ptx.braces(count + 1, count)
        text = f"atom.{name} {ptx.braces(0, count)}, [${count}+{address.offset}], {sources};"
        return ptx.guarded(self.builder, text, operands, when, otherwise)

    def _float_extremum(self, address: Address, value: ll.Value, when: ll.Value) -> ll.Value:
        """Positive floats are ordered as their bits are, and negative ones the other way round."""
        builder, arithmetic, bits = self.builder, self.context.arithmetic, self.dtype.bits
        neutral = arithmetic.constant(math.inf if self.kind == "min" else -math.inf, self.dtype)
        word = to_bits(builder, builder.select(builder.fcmp_unordered("uno", value, value), neutral, value))
        negative, old = builder.icmp_signed("<", word, self.word(0)), self.word(0)
        opposite = "max" if self.kind == "min" else "min"
        for name, applies in ((f"{self.kind}.s{bits}", builder.not_(negative)), (f"{opposite}.u{bits}", negative)):
            (old,) = self._instruction(name, address, [word], arithmetic.all_of(when, applies), [old])
        return old

    def _retry(self, address: Address, value: ll.Value, when: ll.Value) -> ll.Value:
        """Compare-and-swap on 16 bits, until the guess at the old value was right."""
        builder, step = self.builder, make_op(self.kind, [self.op.result] * 2)
        before, retry, done = builder.block, builder.append_basic_block("retry"), builder.append_basic_block("swapped")
        builder.branch(retry)
        builder.position_at_end(retry)
        guess = builder.phi(I16)
        proposal = to_bits(builder, self.context.arithmetic.lower(step, [from_bits(builder, guess, self.type), value]))
        (seen,) = self._instruction("cas.b16", address, [guess, proposal], when, [guess])
        guess.add_incoming(I16(0), before)
        guess.add_incoming(seen, retry)
        builder.cbranch(builder.icmp_unsigned("==", seen, guess), done, retry)
        builder.position_at_end(done)
        return seen
