"""Decides which accesses through descriptors the copy engine (TMA) makes, and whether a producer warp starts them.

The engine works apart from the threads, and nothing orders its accesses with theirs. So it reads only tensors that the
kernel never writes, and writes only tensors that the kernel touches in no other way. Every other access becomes a plain
one with a mask. A kernel gets a producer if a loop asks for one or feeds the tensor cores, and scalar arithmetic alone
tells which blocks that loop will load.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch_tiles.codegen.analysis.facts import analyze
from torch_tiles.codegen.descriptors import expand_descriptors
from torch_tiles.codegen.nvptx.layouts.boxes import as_matrix, box_format, box_rows, boxed_buffer
from torch_tiles.codegen.nvptx.layouts.mma import runs_on_tensor_cores
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape
from torch_tiles.codegen.nvptx.layouts.tensor_maps import MAX_TENSOR_MAPS, TensorMap, host_array
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR, Roles
from torch_tiles.codegen.nvptx.passes.rewriting import blocks_of, replace_uses, within
from torch_tiles.codegen.nvptx.passes.slicing import Dependences
from torch_tiles.devices import MAX_THREADS, WARPGROUP_SIZE
from torch_tiles.errors import ResourceError
from torch_tiles.ir import OPS, Effect, Op, TileType, Value, effect_of, make_op
from torch_tiles.ir.descriptors import ACCESSES, ALIGNMENT, Descriptor
from torch_tiles.ir.ops import CONTROL_FLOW
from torch_tiles.ir.passes import remove_dead_code
from torch_tiles.ir.provenance import alias_groups, forges_pointers, written_groups

# Of shared memory. Outside the loops of dots the engine saves little, and more than this would cost occupancy.
_MOST_PLAIN_BYTES = 96 * 1024
_MOST_SUMS = 208  # in a consumer's thread, which has 240 registers


def choose_bulk_copies(kernel: KernelIR) -> None:
    if not any(op.opcode in (*ACCESSES, "check_descriptor") or _asks(op) for op in kernel.body.walk()):
        return
    chosen = _Chooser(kernel).choose() if kernel.arch.has_bulk_copies and kernel.max_slots else set()
    # The launcher checks the fields of the maps that it makes.
    checked = {Descriptor.of(op) for op in chosen if op.attributes["array"]}
    leaves_any = any(op.opcode in ACCESSES and Descriptor.of(op) not in checked for op in kernel.body.walk())
    for block in blocks_of(kernel.body):
        block.ops = [
            op
            for op in block.ops
            if op.opcode != "check_descriptor" or (leaves_any and Descriptor.of(op) not in checked)
        ]
    _reshape_to_matrices(kernel, chosen)
    expand_descriptors(kernel.function, chosen.__contains__)
    remove_dead_code(kernel.function)


def plan_boxes(kernel: KernelIR) -> None:
    """Once each access has its buffer: the rows of its boxes, and the tensor map that moves those."""
    ops = list(kernel.body.walk())
    multiplied = {
        factor.buffer for op in ops if op.opcode == "wgmma" for factor in map(op.attributes.get, "ab") if factor
    }
    multiplied -= {op.attributes["buffer"] for op in ops if op.opcode == "read_shared"}
    for op in (op for op in ops if "array" in op.attributes):
        block, buffer = op.attributes["block"], op.attributes["buffer"]
        is_multicast = buffer in kernel.rings and buffer in kernel.rings[buffer].multicast
        rows = op.attributes["rows"] = box_rows(block, buffer, kernel.cluster if is_multicast else 1)
        assert rows is not None
        box = box_format(block, buffer, rows, op.attributes.get("padding") == "nan")
        is_bitwise = op.attributes.get("kind") in ("and", "or", "xor")
        box = op.attributes["box"] = box._replace(is_bitwise=is_bitwise, is_only_multiplied=buffer in multiplied)
        if (array := op.attributes["array"]) and TensorMap(array, box) not in kernel.tensor_maps:
            kernel.tensor_maps.append(TensorMap(array, box))
        elif not array:
            kernel.made_maps.setdefault((Descriptor.of(op), box), set()).add(buffer)
        if len(kernel.tensor_maps) > MAX_TENSOR_MAPS:
            message = f"the kernel uses more than the limit of {MAX_TENSOR_MAPS} different tensor descriptors"
            raise ResourceError(
                message, op.location, "give arrays that are alike one descriptor with another dimension"
            )


def _asks(op: Op) -> bool:
    return bool(op.attributes.get("warp_specialize"))


def _tile_bytes(op: Op) -> int:
    rows, columns = as_matrix(op.attributes["block"])
    return rows * columns * op.operands[0].dtype.itemsize


class _Chooser:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel, self.ops, self.dependences = kernel, list(kernel.body.walk()), Dependences(kernel.body)
        self.groups, self.written = alias_groups(kernel.function), written_groups(kernel.function)
        self.forges_pointers = forges_pointers(kernel.function)
        self.uses, self.facts = kernel.body.use_counts(), analyze(kernel.function)

    def choose(self) -> set[Op]:
        accesses = [op for op in self.ops if op.opcode in ACCESSES]
        for op in accesses:
            op.attributes["array"] = host_array(self.kernel.function, Descriptor.of(op))
        obstacles = {op: next(self._obstacles(op), None) for op in accesses if op.opcode == "descriptor_load"}
        ahead = [op for op, obstacle in obstacles.items() if obstacle is None]
        for loop in filter(_asks, self.ops):
            self._explain(loop, [obstacle for op, obstacle in obstacles.items() if loop in self.dependences.around(op)])
        if any(_asks(loop) or self._multiplies(loop) for op in ahead for loop in self._loops_around(op)):
            self.kernel.roles = Roles()
            self._add_consumer()
            loads = ahead
        else:
            loads = [op for op in obstacles if self._can_load_in_line(op)]
        chosen = {op for op in loads if self._feeds_loop_of_dots(op)} if self.kernel.roles else set()
        room = _MOST_PLAIN_BYTES
        for op in (op for op in accesses if op not in chosen and (op in loads or self._can_store(op))):
            # Accumulators go out piece by piece, and a ring that a loop asks for has the size that it asks for.
            is_free = any(map(_asks, self._loops_around(op))) or (op not in loads and self._has_dots())
            if is_free or (room := room - _tile_bytes(op)) >= 0:
                chosen.add(op)
        return chosen

    def _add_consumer(self) -> None:
        """As in Triton, one warpgroup that asks for roles becomes two, where a loop's sums are too many for it."""
        blocks = (region for loop in filter(_asks, self.ops) for region in blocks_of(loop.regions[0]))
        sums = [sum(op.result.type.numel for op in block.ops if op.opcode == "dot") for block in blocks]
        if self.kernel.cta.block_threads == WARPGROUP_SIZE and max(sums, default=0) > _MOST_SUMS * WARPGROUP_SIZE:
            self.kernel.cta = BlockShape(2 * self.kernel.cta.num_warps)

    def _loops_around(self, op: Op) -> list[Op]:
        return [outer for outer in self.dependences.around(op) if outer.opcode in ("for", "while")]

    def _multiplies(self, loop: Op) -> bool:
        return any(op.opcode == "dot" and runs_on_tensor_cores(op, self.kernel.arch) for op in within(loop))

    def _has_dots(self) -> bool:
        return any(map(self._multiplies, self.kernel.body.ops))

    def _feeds_loop_of_dots(self, load: Op) -> bool:
        return any(map(self._multiplies, self._loops_around(load)))

    def _misfit(self, op: Op) -> str | None:
        block, dtype = op.attributes["block"], op.operands[0].dtype
        if self.kernel.cta.num_ctas > 1:
            return "the program's tiles cannot be shared out among the blocks of its cluster"
        if dtype.is_bool() or box_rows(block, boxed_buffer("", as_matrix(block), dtype)) is None:
            return f"the copy engine cannot move blocks of {dtype}{list(block)}"
        return None

    def _is_written(self, load: Op) -> bool:
        """A pointer made from a number may point anywhere. Then, as in Triton, only a write above the load counts."""
        writes = (op for op in self.ops[: self.ops.index(load)] if OPS[op.opcode].effect & Effect.WRITE)
        if self.forges_pointers:
            return any(writes)
        return not self.groups[load.operands[0]].isdisjoint(self.written)

    def _obstacles(self, load: Op) -> Iterator[str]:
        """Why a producer cannot start the load ahead of the rest of the kernel."""
        if misfit := self._misfit(load):
            yield misfit
        if self._is_written(load):
            yield "the kernel may write the tensor that it loads"
        if not load.attributes["array"] and not self.kernel.arch.has_wgmma:  # that takes code for one GPU alone
            yield f"on {self.kernel.arch}, a descriptor must be made from the kernel's arguments alone"
        if self.kernel.cta.block_threads + WARPGROUP_SIZE > MAX_THREADS:
            yield f"num_warps={self.kernel.cta.num_warps} leaves no room for a producer"
        for op in filter(self._may_wait_for_others, self.ops):
            yield f"the {op.opcode}{_line(op)} may wait for another program to write what it loads"
        leading = self.dependences.slice([load]).ops - {load}
        for op in (op for op in self.ops if op in leading and op.opcode not in CONTROL_FLOW):
            if any(value.shape for value in (*op.operands, *op.results)):
                yield f"which block it loads depends on a tile, from the {op.opcode}{_line(op)}"
            elif effect_of(op) & ~Effect.READ or (op.opcode == "load" and self._is_written(op)):
                yield f"which block it loads depends on the {op.opcode}{_line(op)}, which cannot run ahead"

    def _may_wait_for_others(self, op: Op) -> bool:
        if op.opcode in ("atomic", "atomic_cas"):
            return self.uses[op.result] > 0 and any(loop.opcode == "while" for loop in self._loops_around(op))
        return bool(op.attributes.get("volatile")) or not op.attributes.get("pure", True)

    def _can_load_in_line(self, load: Op) -> bool:
        """In a loop of dots, plain loads do better: they are pipelined."""
        is_plain = self._misfit(load) or self._is_written(load) or self._feeds_loop_of_dots(load)
        return bool(load.attributes["array"]) and not is_plain

    def _can_store(self, store: Op) -> bool:
        """Making a map on the GPU would take longer than a plain store."""
        if store.opcode == "descriptor_load":
            return False
        for op in self.ops:
            # What signals to other programs would have to wait for the engine.
            if (
                op.opcode == "barrier"
                or op.attributes.get("sem", "relaxed") != "relaxed"
                or self._may_wait_for_others(op)
            ):
                return False
            touches = OPS[op.opcode].effect & (Effect.READ | Effect.WRITE)
            if touches and self.groups[op.operands[0]] & self.groups[store.operands[0]]:
                alike = op.opcode == store.opcode and op.attributes.get("kind") == store.attributes.get("kind")
                if not alike or self._misfit(op) or not op.attributes["array"] or not self._has_whole_pieces(op):
                    return False
        return True

    def _has_whole_pieces(self, store: Op) -> bool:
        """The engine writes 16 bytes at a time, also where a row ends before them."""
        (_, sizes, strides), width = store.attributes["array"], Descriptor.of(store).sizes[-1]
        itemsize = store.operands[0].dtype.itemsize
        return ("mul", sizes[0], itemsize) in strides or self.facts[width].divisor * itemsize % ALIGNMENT == 0

    def _explain(self, loop: Op, obstacles: list[str | None]) -> None:
        if None not in obstacles:
            reason = obstacles[0] if obstacles else "it loads nothing through a tensor descriptor"
            self.kernel.notes.append(f"the loop{_line(loop)} is not warp-specialised: {reason}")


def _line(op: Op) -> str:
    return f" on line {op.location.line}" if op.location else ""


def _reshape_to_matrices(kernel: KernelIR, chosen: set[Op]) -> None:
    """The engine's tiles have two dimensions. A reshape of the kernel's own often undoes the one that this adds."""
    for block in blocks_of(kernel.body):
        for op in [op for op in block.ops if op in chosen and len(op.attributes["block"]) != 2]:
            shape, at = as_matrix(op.attributes["block"]), block.ops.index(op)
            if op.results:
                loaded, op.attributes["shape"] = op.result, shape
                op.results = [Value(TileType(loaded.element, shape), op)]
                block.ops.insert(at + 1, view := make_op("reshape", op.results, op.location, shape=loaded.shape))
                replace_uses(block.ops[at + 2 :], {loaded: view.result})
            else:
                block.ops.insert(at, view := make_op("reshape", op.operands[-1:], op.location, shape=shape))
                op.operands[-1], op.attributes["shape"] = view.result, shape
    for op in list(kernel.body.walk()) if chosen else ():
        if op.opcode == "reshape":
            source = op.operands[0]
            while source.producer and source.producer.opcode in ("reshape", "expand_dims"):
                source = source.producer.operands[0]
            if source.shape == op.result.shape:
                replace_uses(kernel.body.ops, {op.result: source})
