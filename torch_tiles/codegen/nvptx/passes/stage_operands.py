"""Puts the operands of dots into shared memory, and picks the dots that run as `wgmma`.

    q = load(q_ptr)                        copy(Q, q_ptr)                 once, asynchronously
    for ...:                               for ...:
        k = load(k_ptr)                        copy(K[ahead], k_ptr)      see pipeline.py
        v = load(v_ptr) * 2           ->       copy(V[ahead], v_ptr);  write_shared(W, read_shared(V[slot]) * 2)
        p = exp(dot(q, trans(k)))              p = exp(wgmma(Q, K[slot]))
        total = dot(p, v, total)               total = wgmma(p, W, total)        p stays in registers

Transposing a buffer only changes which of its dimensions the dot sums over. Where `wgmma` cannot be used, a dot
stays as it is and gets its pipelined operands through `read_shared`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from torch_tiles.codegen.analysis.facts import Facts, analyze
from torch_tiles.codegen.nvptx.layouts.blocked import VECTOR_BYTES
from torch_tiles.codegen.nvptx.layouts.mma import WGMMA_ROWS, is_zero, runs_on_tensor_cores, suits_wgmma, wgmma_columns
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape, power_of_two_in
from torch_tiles.codegen.nvptx.layouts.shared import Factor, SharedBuffer
from torch_tiles.codegen.nvptx.passes.pipeline import Copy, Pipeline, Slice, drop_unused_carried
from torch_tiles.codegen.nvptx.passes.place_waits import place_waits
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, copy_block, within
from torch_tiles.ir import OPS, Block, Effect, Function, Op, Value, effect_of, make_op
from torch_tiles.ir.passes.dead_code import remove_dead_code
from torch_tiles.ir.provenance import alias_groups, written_groups
from torch_tiles.ir.types import int1, int32

_NARROWEST_COPY_BYTES = 4
_VIEWS = ("broadcast", "expand_dims", "permute", "reshape", "join", "split")


class _Reader(NamedTuple):
    """One operand of a `wgmma`, seen from the tile that it is or is the transpose of."""

    dot: Op
    position: int
    k: int
    span: int  # what one instruction reads of the other dimension

    def accepts(self, fast: int) -> bool:
        """The hardware transposes only 16-bit types."""
        return fast == self.k or self.dot.operands[self.position].dtype.bits == 16


def stage_dots(function: Function, cta: BlockShape, arch: int) -> tuple[Function, Facts]:
    """A copy of the function with its dots prepared, and the facts of its values."""
    if cta.num_ctas > 1 or not any(op.opcode == "dot" for op in function.body.walk()):
        return function, analyze(function)
    function = replace(function, body=copy_block(function.body, {}))
    if function.options.enable_fp_fusion:
        _accumulate_in_dots(function, arch)
    facts = analyze(function)
    _Stager(function, facts, cta, arch).run()
    place_waits(function.body, facts)
    return function, facts


def _accumulate_in_dots(function: Function, arch: int) -> None:
    """`total + dot(a, b)` becomes `dot(a, b, total)`. Not for fp8, where that is how to ask for exact sums."""
    uses = function.body.use_counts()
    for block in blocks_of(function.body):
        for op in list(block.ops):
            for side in {"add": (0, 1), "fma": (2,)}.get(op.opcode, ()):
                dot = op.operands[side].producer
                if dot is None or dot.opcode != "dot" or dot not in block.ops or uses[dot.result] > 1:
                    continue
                if (
                    not is_zero(dot.operands[2])
                    or dot.operands[0].dtype.is_fp8()
                    or not runs_on_tensor_cores(dot, arch)
                ):
                    continue
                total = op.operands[1 - side]
                if op.opcode == "fma":
                    block.ops.insert(block.ops.index(op), product := make_op("mul", op.operands[:2], op.location))
                    total = product.result
                op.opcode, op.operands, op.attributes = "dot", [*dot.operands[:2], total], dot.attributes
                block.ops.remove(dot)
                break


def _sources(block: Block, values: list[Value]) -> list[Op]:
    """The ops of a block whose results reach these values through arithmetic, views and reductions."""
    reached, found = set(values), []
    for op in reversed(block.ops):
        if not reached.isdisjoint(op.results):
            if OPS[op.opcode].elementwise or op.opcode in (*_VIEWS, "reduce"):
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
    def __init__(self, function: Function, facts: Facts, cta: BlockShape, arch: int) -> None:
        self.function, self.facts, self.cta, self.arch = function, facts, cta, arch
        self.groups, self.written = alias_groups(function), written_groups(function)
        self.readers: dict[Value, list[_Reader]] = defaultdict(list)
        self.factors: dict[Op, dict[int, tuple[Factor, Value]]] = {}  # by operand, with the slot
        self.contiguous: dict[Value, int] = {}  # for loads, the dimension

    def run(self) -> None:
        body, pipelines = self.function.body, []
        blocks = list(blocks_of(body))
        for block in blocks:
            for op in block.ops:
                if op.opcode == "dot" and suits_wgmma(op, self.cta, self.arch):
                    self._note_readers(block, op)
                elif op.opcode == "load" and (dim := self._contiguous_dim(op)) is not None:
                    self.contiguous[op.result] = dim
        for block in blocks:
            for op in block.ops:
                if op.opcode == "for" and (pipeline := self._pipeline(op)):
                    pipelines.append((block, pipeline))
        for block in blocks:
            self._copy_loads(block)
            self._write_the_rest(block)
        for dot, factors in self.factors.items():
            dot.opcode, dot.attributes = "wgmma", {}
            for position, (factor, slot) in factors.items():
                dot.attributes["ab"[position]], dot.operands[position] = factor, slot
        for block, pipeline in pipelines:
            at = block.ops.index(pipeline.loop)
            block.ops[at:at] = pipeline.apply()
        for _, pipeline in reversed(pipelines):
            remove_dead_code(self.function)
            drop_unused_carried(pipeline.loop, set(body.use_counts()))
        remove_dead_code(self.function)

    def _note_readers(self, block: Block, dot: Op) -> None:
        self.factors[dot] = {}
        for position, span in enumerate((WGMMA_ROWS, wgmma_columns(self.cta, dot.result.shape))):
            source, k = dot.operands[position], 1 - position
            if position == 0 and _follows(self.factors, block, source):
                continue
            while (view := source.producer) is not None and view.opcode == "permute":
                source, k = view.operands[0], view.attributes["order"][k]
            self.readers[source].append(_Reader(dot, position, k, span))

    def _contiguous_dim(self, load: Op) -> int | None:
        fact, shape = self.facts[load.operands[0]], load.result.shape
        dims = [dim for dim, size in enumerate(shape) if size > 1 and fact.contiguity(dim) > 1]
        return dims[-1] if dims else None

    def _buffer(self, value: Value, fast: int, slots: int = 1) -> SharedBuffer:
        spans = [reader.span for reader in self.readers[value] if reader.accepts(fast) and reader.k != fast]
        return SharedBuffer.of(value.shape, value.dtype, fast, spans, slots)

    def _serve(self, value: Value, buffer: SharedBuffer, slot: Value) -> None:
        """Give the buffer to the value's readers that can use it."""
        for reader in self.readers[value]:
            if reader.accepts(buffer.fast):
                self.factors[reader.dot][reader.position] = Factor(buffer, reader.k), slot
        self.readers[value] = [reader for reader in self.readers[value] if not reader.accepts(buffer.fast)]

    def _as_copy(self, load: Op, slots: int) -> Copy | None:
        """A copy moves 4 to 16 aligned bytes, all on or all off, and fills in only zeros."""
        (pointer, *masking), value = load.operands, load.result
        dim, itemsize = self.contiguous.get(value), value.dtype.itemsize
        if dim is None or len(value.shape) > 2 or value.dtype == int1 or value.shape[dim] * itemsize % VECTOR_BYTES:
            return None
        if load.attributes.get("volatile") or load.attributes.get("cache_modifier") not in (None, "", ".ca", ".cg"):
            return None
        run = min(self.facts[pointer].aligned_run(dim), VECTOR_BYTES // itemsize, power_of_two_in(value.shape[dim]))
        if masking:
            run = min(run, self.facts[masking[0]].constancy(dim)) if is_zero(masking[1]) else 0
        if run * itemsize < _NARROWEST_COPY_BYTES:
            return None
        return Copy(load.operands[:2], self._buffer(value, dim, slots), run, load)

    def _read_from(self, copy: Copy, slot: Value) -> None:
        """The load's other users, if it has any, read the buffer."""
        load = copy.load
        load.opcode, load.operands, load.attributes = "read_shared", [slot], {"buffer": copy.buffer}
        self._serve(load.result, copy.buffer, slot)

    def _may_be_written(self, load: Op) -> bool:
        return not self.groups[load.operands[0]].isdisjoint(self.written)

    def _pipeline(self, loop: Op) -> Pipeline | None:
        (body,), stages = loop.regions, loop.attributes.get("num_stages")
        stages = self.function.options.num_stages if stages is None else stages
        if stages < 2 or any(op.opcode in ("for", "while") for op in body.walk()):
            return None
        dots = [op for op in body.walk() if op.opcode == "dot" and runs_on_tensor_cores(op, self.arch)]
        only_reads, copies = not effect_of(loop) & ~Effect.READ, []
        for load in _sources(body, [operand for dot in dots for operand in dot.operands[:2]]):
            if load.opcode == "load" and (copy := self._as_copy(load, stages)):
                leading = Slice.of(body, copy.operands)
                reads = [load, *(op for op in leading.ops if op.opcode == "load")]
                if leading.can_run_early and (only_reads or not any(map(self._may_be_written, reads))):
                    copies.append(copy)
        if not copies:
            return None
        pipeline = Pipeline(loop, copies, self.facts)
        for copy in copies:
            self._read_from(copy, pipeline.slot)
        return pipeline

    def _copy_loads(self, block: Block) -> None:
        for load in [op for op in block.ops if op.opcode == "load"]:
            copy = self._as_copy(load, 1)
            if copy and any(reader.accepts(copy.buffer.fast) for reader in self.readers[load.result]):
                writer = Writer(self.facts, load.location)
                writer.op("allocate", buffer=copy.buffer)
                copy.write(writer, slot := writer.constant(0, int32), writer.constant(1, int1), {})
                writer.op("commit_copies")
                at = block.ops.index(load)
                block.ops[at:at] = writer.ops
                self._read_from(copy, slot)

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
                writer.op("write_shared", slot := writer.constant(0, int32), value, buffer=buffer)
                block.ops[at:at] = writer.ops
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
