"""Puts the operands of dots into shared memory, and picks the dots that run as `wgmma`.

    q = load(q_ptr)                        copy(Q, q_ptr)                 asynchronously
    for ...:                               for ...:
        k = load(k_ptr)                        copy(K, k_ptr)             into a ring, which pipeline.py fills ahead
        v = load(v_ptr) * 2           ->       copy(V, v_ptr);  write_shared(W, read_shared(V) * 2)
        p = exp(dot(q, trans(k)))              p = exp(wgmma(Q, K))
        total = dot(p, v, total)               total = wgmma(p, W, total)         p stays in registers

Transposing a buffer only changes which of its dimensions the dot sums over. Where `wgmma` cannot be used, a dot
stays as it is and gets its pipelined operands through `read_shared`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from torch_tiles.codegen.analysis.facts import Facts
from torch_tiles.codegen.nvptx.layouts.mma import (
    WGMMA_ROWS,
    is_zero,
    runs_on_tensor_cores,
    suits_wgmma,
    wgmma_columns,
    wgmma_layout,
)
from torch_tiles.codegen.nvptx.layouts.registers import power_of_two_in
from torch_tiles.codegen.nvptx.layouts.shared import Factor, SharedBuffer
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.pipeline import Slice
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, within
from torch_tiles.codegen.nvptx.passes.slicing import Dependences
from torch_tiles.codegen.nvptx.passes.stage_bulk_loads import Readers, stage_bulk_loads
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.ir import OPS, Block, Effect, Op, Value, effect_of, make_op
from torch_tiles.ir.nodes import iterations_of
from torch_tiles.ir.ops import VIEWS
from torch_tiles.ir.passes import remove_dead_code
from torch_tiles.ir.types import int1, int32

_NARROWEST_COPY_BYTES = 4  # that cp.async can make


class _Reader(NamedTuple):
    """One operand of a `wgmma`, seen from the tile that it is or is the transpose of."""

    dot: Op
    position: int
    k: int
    span: int  # what one instruction reads of the other dimension

    def accepts(self, fast: int) -> bool:
        """The hardware transposes only 16-bit types."""
        return fast == self.k or self.dot.operands[self.position].dtype.bits == 16


class _Copy(NamedTuple):
    """A load that can go straight to shared memory."""

    load: Op
    buffer: SharedBuffer
    run: int  # elements in one instruction


def stage_operands(kernel: KernelIR) -> None:
    stages = any(op.opcode in ("dot", "descriptor_load") for op in kernel.body.walk())
    if kernel.cta.num_ctas == 1 and kernel.max_slots and stages:
        _Stager(kernel).run()
        remove_dead_code(kernel.function)


def accumulate_in_dots(kernel: KernelIR) -> None:
    """`total + dot(a, b)` becomes `dot(a, b, total)`. Not for fp8, where that is how to ask for exact sums."""
    uses = kernel.body.use_counts()
    for block in blocks_of(kernel.body) if kernel.function.options.enable_fp_fusion else ():
        for op in list(block.ops):
            for side in {"add": (0, 1), "fma": (2,)}.get(op.opcode, ()):
                dot = op.operands[side].producer
                if dot is None or dot.opcode != "dot" or dot not in block.ops or uses[dot.result] > 1:
                    continue
                a, b, start = dot.operands
                if not is_zero(start) or a.dtype.is_fp8() or not runs_on_tensor_cores(dot, kernel.arch):
                    continue
                total = op.operands[1 - side]
                if op.opcode == "fma":
                    block.ops.insert(block.ops.index(op), product := make_op("mul", op.operands[:2], op.location))
                    total = product.result
                op.opcode, op.operands, op.attributes = "dot", [a, b, total], dot.attributes
                block.ops.remove(dot)
                break


def _contiguous_dim(facts: Facts, load: Op) -> int | None:
    fact, shape = facts[load.operands[0]], load.result.shape
    dims = [dim for dim, size in enumerate(shape) if size > 1 and fact.contiguity(dim) > 1]
    return dims[-1] if dims else None


def copy_shape(facts: Facts, load: Op) -> tuple[int, int] | None:
    """The dimension and the length of a copy's runs: 4 to 16 aligned bytes, all on or all off, filled with zeros."""
    (pointer, *masking), value, itemsize = load.operands, load.result, load.result.dtype.itemsize
    dim = 0 if len(value.shape) == 1 else _contiguous_dim(facts, load)  # a strided vector goes element by element
    if dim is None or len(value.shape) > 2 or value.dtype == int1 or value.shape[dim] * itemsize % VECTOR_BYTES:
        return None
    if load.attributes.get("volatile") or load.attributes.get("cache_modifier") not in (None, "", ".ca", ".cg"):
        return None
    run = min(facts[pointer].aligned_run(dim), VECTOR_BYTES // itemsize, power_of_two_in(value.shape[dim]))
    if masking:
        run = min(run, facts[masking[0]].constancy(dim)) if is_zero(masking[1]) else 0
    return (dim, run) if run * itemsize >= _NARROWEST_COPY_BYTES else None


def replace_load(block: Block, load: Op, buffer: SharedBuffer, run: int, writer: Writer, slot: Value) -> None:
    """By the writer's ops and a copy. The load's users, if it has any, read the buffer."""
    writer.op("copy", slot, writer.constant(1, int1), *load.operands[:2], buffer=buffer, run=run)
    if buffer.slots == 1:
        writer.op("commit_copies")
    writer.insert(block, block.ops.index(load))
    load.opcode, load.operands, load.attributes = "read_shared", [slot], {"buffer": buffer}


def _sources(block: Block, values: list[Value]) -> list[Op]:
    """The ops of a block whose results reach these values through arithmetic, views and reductions."""
    reached, found = set(values), []
    for op in reversed(block.ops):
        if not reached.isdisjoint(op.results):
            if OPS[op.opcode].elementwise or op.opcode in VIEWS or op.opcode == "reduce":
                reached.update(op.operands)
            else:
                found.append(op)
    return found[::-1]


def _follows(dots: Container[Op], block: Block, value: Value) -> bool:
    """Whether the value comes element by element from one of the block's `wgmma` dots.

    It is then in fragments already, and made after a wait, when no earlier iteration's dot still reads its registers.
    """
    reached = {value}
    for op in reversed(block.ops):
        if not reached.isdisjoint(op.results):
            if op in dots:
                return True
            if OPS[op.opcode].elementwise:
                reached.update(op.operands)
    return False


class _Stager:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel, self.facts, self.cta, self.arch = kernel, kernel.facts, kernel.cta, kernel.arch
        self.uses = kernel.body.use_counts()
        self.leading: set[Op] = set()  # what gives the addresses and masks of copies into rings: its loads must stay
        self.flows = Dependences(kernel.body)
        self.readers: dict[Value, list[_Reader]] = defaultdict(list)
        self.factors: dict[Op, dict[int, tuple[Factor, Value]]] = {}  # by operand, with the slot
        self.contiguous: dict[Value, int] = {}  # for loads, the dimension

    def run(self) -> None:
        blocks = list(blocks_of(self.kernel.body))
        for block in blocks:
            for op in block.ops:
                if op.opcode == "dot" and suits_wgmma(op, self.cta, self.arch):
                    self._note_readers(block, op)
                elif op.opcode == "load" and (dim := _contiguous_dim(self.facts, op)) is not None:
                    self.contiguous[op.result] = dim
        for tile, buffer, slot in stage_bulk_loads(self.kernel, self._row_major_readers):
            self._serve(tile, buffer, slot)
        for loop in [op for op in self.kernel.body.walk() if op.opcode == "for"]:
            self._copy_into_rings(loop)
        for block in blocks:
            self._copy_loads(block)
            self._write_the_rest(block)
        for dot, factors in self.factors.items():
            dot.opcode, dot.attributes = "wgmma", {}
            for position, (factor, slot) in factors.items():
                dot.attributes["ab"[position]], dot.operands[position] = factor, slot

    def _note_readers(self, block: Block, dot: Op) -> None:
        self.factors[dot] = {}
        for position, span in enumerate((WGMMA_ROWS, wgmma_columns(self.cta, dot.result.shape))):
            source, k = dot.operands[position], 1 - position
            is_fragment = _follows(self.factors, block, source) or self._is_carried_result(source, set())
            if position == 0 and (is_fragment or self._is_better_in_registers(block, dot)):
                continue
            while (view := source.producer) is not None and view.opcode == "permute":
                source, k = view.operands[0], view.attributes["order"][k]
            self.readers[source].append(_Reader(dot, position, k, span))

    def _is_carried_result(self, value: Value, seen: set[Value]) -> bool:
        """Whether a loop hands the value on from a `wgmma` of its last iteration, as a skewed loop does."""
        seen.add(value)
        for source in (source for source in self.flows.sources[value] if source not in seen):
            block = next((block for block in blocks_of(self.kernel.body) if source.producer in block.ops), None)
            if block and source.producer and OPS[source.producer.opcode].elementwise:
                if _follows(
                    [op for op in block.ops if op.opcode == "dot" and suits_wgmma(op, self.cta, self.arch)],
                    block,
                    source,
                ):
                    return True
            elif self._is_carried_result(source, seen):
                return True
        return False

    def _is_better_in_registers(self, block: Block, dot: Op) -> bool:
        """A first operand that is computed for this dot alone need not go back to shared memory.

        Not where warpgroups would each compute all of it, nor where the dot could run on into the next iteration.
        """
        source, total = dot.operands[0], dot.operands[2]
        while source.producer is not None and source.producer.opcode == "permute" and self.uses[source] == 1:
            source = source.producer.operands[0]
        while total.producer is not None and total.producer.opcode == "dot":
            total = total.producer.operands[2]
        op = source.producer
        is_computed = op is not None and op in block.ops and OPS[op.opcode].elementwise and self.uses[source] == 1
        only_accumulates = total in block.arguments and self.uses[total] == 1
        is_repeated = not set(self.cta.warps).isdisjoint(wgmma_layout(self.cta, dot.result.shape).positions(1))
        return is_computed and not only_accumulates and not is_repeated

    def _row_major_readers(self, value: Value) -> Readers:
        return Readers({reader.dot for reader in self.readers[value] if reader.accepts(1)}, self._spans(value, 1))

    def _spans(self, value: Value, fast: int) -> list[int]:
        return [reader.span for reader in self.readers[value] if reader.accepts(fast) and reader.k != fast]

    def _buffer(self, value: Value, fast: int, slots: int = 1) -> SharedBuffer:
        spans = self._spans(value, fast)
        return SharedBuffer.of(self.kernel.buffer_name(), value.shape, value.dtype, fast, spans, slots)

    def _serve(self, value: Value, buffer: SharedBuffer, slot: Value) -> None:
        """Give the buffer to the value's readers that can use it."""
        for reader in self.readers[value]:
            if reader.accepts(buffer.fast):
                self.factors[reader.dot][reader.position] = Factor(buffer, reader.k), slot
        self.readers[value] = [reader for reader in self.readers[value] if not reader.accepts(buffer.fast)]

    def _as_copy(self, load: Op, slots: int) -> _Copy | None:
        shape = copy_shape(self.facts, load)
        return shape and _Copy(load, self._buffer(load.result, shape[0], slots), shape[1])

    def _replace_load(self, block: Block, copy: _Copy, writer: Writer, slot: Value) -> None:
        replace_load(block, *copy, writer, slot)
        self._serve(copy.load.result, copy.buffer, slot)

    def _may_be_written(self, load: Op) -> bool:
        return not self.kernel.alias_groups[load.operands[0]].isdisjoint(self.kernel.written_groups)

    def _repeats_itself(self, load: Op) -> bool:
        """As do the scales of a group. A copy would hide that, and each element would be read and widened anew."""
        fact, is_operand = self.facts[load.operands[0]], bool(self.readers[load.result])
        return not is_operand and any(fact.constancy(dim) > 1 for dim in range(len(load.result.shape)))

    def _copy_into_rings(self, loop: Op) -> None:
        """For the loads that feed dots in an innermost loop, and can be made iterations ahead."""
        (body,), stages = loop.regions, loop.attributes.get("num_stages")
        stages = self.kernel.function.options.num_stages if stages is None else stages
        stages = int(min(stages, self.kernel.max_slots, iterations_of(loop) or stages))
        if stages < 2 or any(op.opcode in ("for", "while", "gdc_wait") for op in body.walk()):
            return
        dots = [op for op in body.walk() if op.opcode == "dot"]
        only_reads, copies = not effect_of(loop) & ~Effect.READ, []
        factors = set(_sources(body, [operand for dot in dots for operand in dot.operands[:2]]))
        for load in [op for op in body.ops if op.opcode == "load" and (op in factors or op.result.dtype.is_floating())]:
            if load.result.shape and not self._repeats_itself(load) and (copy := self._as_copy(load, stages)):
                leading = Slice.of(body, load.operands[:2])
                reads = [load, *(op for op in leading.ops if op.opcode == "load")]
                if leading.can_run_early and (only_reads or not any(map(self._may_be_written, reads))):
                    copies.append((copy, leading))
        # Other loads, such as scales and gates, join the dots' own as far as they add little memory.
        room = sum(copy.buffer.slot_bytes for copy, _ in copies if copy.load in factors) // 2
        for copy, _ in sorted(copies, key=lambda each: each[0].buffer.slot_bytes):
            if copy.load not in factors and (room := room - copy.buffer.slot_bytes) < 0:
                copies = [each for each in copies if each[0] is not copy]
        if not any(len(copy.buffer.shape) > 1 for copy, _ in copies):
            return
        self.leading.update(op for _, leading in copies for op in leading.ops)
        slot = (head := Writer(self.facts, loop.location)).constant(0, int32)
        head.insert(body, 0)
        for copy, _ in copies:
            if copy.load not in self.leading:
                self._replace_load(body, copy, Writer(self.facts, copy.load.location), slot)

    def _copy_loads(self, block: Block) -> None:
        for load in [op for op in block.ops if op.opcode == "load" and op not in self.leading]:
            copy = self._as_copy(load, 1)
            if copy and any(reader.accepts(copy.buffer.fast) for reader in self.readers[load.result]):
                writer = Writer(self.facts, load.location)
                writer.op("allocate", buffer=copy.buffer)
                self._replace_load(block, copy, writer, writer.constant(0, int32))

    def _write_the_rest(self, block: Block) -> None:
        """From registers, as late as can be, yet outside any loop that the value is not made in."""
        for value in [*block.arguments, *(result for op in block.ops for result in op.results)]:
            while readers := self.readers.get(value):
                fast = self._natural_dim(value)
                buffer = self._buffer(value, fast if readers[0].accepts(fast) else readers[0].k)
                dots = {reader.dot for reader in readers}
                at = next(at for at, op in enumerate(block.ops) if not dots.isdisjoint(within(op)))
                writer = Writer(self.facts, readers[0].dot.location)
                writer.op("allocate", buffer=buffer)
                writer.op("write_shared", slot := writer.constant(0, int32), value, buffer=buffer, for_wgmma=True)
                writer.insert(block, at)
                self._serve(value, buffer, slot)

    def _natural_dim(self, value: Value) -> int:
        """Along which a thread is likely to hold neighbours: that of the load that the value comes from."""
        pending, seen = [value], set()
        while pending:
            if (value := pending.pop()) in self.contiguous:
                return self.contiguous[value]
            if value not in seen and value.producer is not None and OPS[value.producer.opcode].elementwise:
                seen.add(value)
                pending += reversed(value.producer.operands)
        return 1
