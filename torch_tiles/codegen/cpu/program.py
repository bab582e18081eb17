"""One program of the grid as an LLVM function: walks the kernel's ops, and emits its control flow.

    void program(scratch, fault, id_x, id_y, id_z, grid_x, grid_y, grid_z, *parameters)

Most ops on tiles emit nothing here: `Tiles` computes them inside the loops that `Schedule` makes for their users.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.analysis.facts import analyze
from torch_tiles.codegen.cpu.dot import emit_dot
from torch_tiles.codegen.cpu.effects import emit_atomic, emit_print
from torch_tiles.codegen.cpu.folds import emit_scan
from torch_tiles.codegen.cpu.host import Host
from torch_tiles.codegen.cpu.libdevice import LibdeviceArithmetic, refuse_gpu_only
from torch_tiles.codegen.cpu.loops import Loops
from torch_tiles.codegen.cpu.points import Point, Sweep, extents_of, only_relabels
from torch_tiles.codegen.cpu.recipes import Recipes
from torch_tiles.codegen.cpu.schedule import Schedule
from torch_tiles.codegen.cpu.scratch import Scratch, ScratchBuffer
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.codegen.cpu.vectors import choose_sweep
from torch_tiles.codegen.llvm import I32, POINTER, constant
from torch_tiles.ir import Block, Function, Op, Value

# A longer chain of ops is cut by a trip through scratch memory, since `Tiles` follows it by recursion.
_LONGEST_RECIPE = 64

# Where a loop or a branch leaves a value: scratch memory, or a variable for a scalar.
Place: TypeAlias = ScratchBuffer | ll.Value


class ProgramEmitter:
    def __init__(self, module: ll.Module, kernel: Function, host: Host) -> None:
        self.function = _declare(module, kernel)
        self.loops = Loops(self.function)
        self.builder = self.loops.builder
        base, self._fault, *rest = self.function.args
        self._ids, self._grid = rest[:3], rest[3:6]
        arithmetic = LibdeviceArithmetic(self.builder, host)
        self.recipes = Recipes(kernel)
        self.tiles = Tiles(self.loops, arithmetic, Scratch(self.loops, base), analyze(kernel), self.recipes.addressing)
        for value, argument in zip(kernel.body.arguments, rest[6:], strict=True):
            self.tiles.held[value] = arithmetic.from_argument(argument, value.element)
        self.schedule = Schedule(self.tiles, self.recipes)
        self.asserts = [op for op in kernel.body.walk() if op.opcode == "assert"]  # fault n is asserts[n - 1]
        self._chain_lengths: dict[Value, int] = {}
        for op in kernel.body.walk():
            refuse_gpu_only(op)
        self._emit_ops(kernel.body.ops)
        self.schedule.flush()
        self.loops.finish()
        self.scratch_bytes = self.tiles.scratch.lay_out()

    def _emit_ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if op.opcode in ("program_id", "num_programs"):
                self.tiles.held[op.result] = (self._ids if op.opcode == "program_id" else self._grid)[
                    op.attributes["axis"]
                ]
            elif op.opcode in ("load", "store"):
                self._access(op)
            elif op.opcode in ("for", "while", "if"):
                self._control_flow(op)
            elif op.opcode == "reduce" and not only_relabels(op):
                if not all(value in self.tiles.held for value in _captured(op)):
                    self.schedule.flush()
                self.schedule.reduce(op)
            elif op.opcode in ("atomic", "atomic_cas", "assert", "print", "barrier", "dot") or (
                op.opcode == "scan" and not only_relabels(op)
            ):
                self._in_order(op)
            elif op.opcode not in ("assume", "prefetch", "gdc_wait", "gdc_launch_dependents"):
                self._pure(op)

    def _pure(self, op: Op) -> None:
        schedule = self.schedule
        reorders = op.opcode == "reshape" or (op.opcode == "permute" and self.recipes.is_data(op))
        if op.opcode == "gather" or (reorders and not only_relabels(op)):
            schedule.keep(op.operands[0])
        elif op.opcode == "broadcast" and not only_relabels(op):
            schedule.keep_if_costly(op.operands[0])
        lengths = (self._chain_lengths.get(value, 0) for value in op.operands if value not in self.tiles.held)
        length = 1 + max(lengths, default=0)
        for result in op.results:
            self._chain_lengths[result] = length
            if not extents_of(result):
                schedule.compute_scalar(result)
            if length > _LONGEST_RECIPE:
                schedule.keep(result)
                schedule.flush()

    def _access(self, op: Op) -> None:
        schedule, regions, pointer = self.schedule, self.recipes.regions(op), op.operands[0]
        if op.attributes.get("volatile"):
            self._in_order(op)
        elif not extents_of(pointer):
            ready = all(operand in self.tiles.held for operand in op.operands)
            if not ready or schedule.touches(regions, writing=op.opcode == "store"):
                schedule.flush()
            if op.opcode == "store":
                self.tiles.accesses.store(op, Point())
            else:
                schedule.compute_scalar(op.result)
        elif op.opcode == "store":
            schedule.store(op)
        else:
            self._pure(op)
            if regions & self.recipes.written:  # only memory that never changes can be read later, or twice
                schedule.keep(op.result)

    def _in_order(self, op: Op) -> None:
        """An op with loops of its own, after everything before it."""
        tiles = self.tiles
        for operand in op.operands:
            if op.opcode == "dot" or len(self.recipes.users[operand]) > 1:
                self.schedule.keep_if_costly(operand)
        self.schedule.flush()
        extents = extents_of(op.operands[0]) if op.operands else ()
        match op.opcode:
            case "atomic" | "atomic_cas":
                emit_atomic(tiles, op, bool(self.recipes.users[op.result]))
            case "print":
                emit_print(tiles, op, self._ids)
            case "dot":
                emit_dot(tiles, op)
            case "scan":
                emit_scan(tiles, self._sweep_for(op), op)
            case "assert":
                self._sweep_for(op).run(self.loops, lambda point: self._check(op, point))
            case "load" if extents:
                buffer = tiles.allocate(op.result)
                tiles.fill(buffer, op.result, Sweep(extents))
                tiles.held[op.result] = buffer
            case "load":
                self.schedule.compute_scalar(op.result)
        tiles.scratch.tick()

    def _sweep_for(self, op: Op) -> Sweep:
        recipe = self.schedule.trace(*op.operands)
        return choose_sweep(self.tiles, self.recipes, recipe, extents_of(op.operands[0]), [op])

    def _check(self, op: Op, point: Point) -> None:
        holds = self.tiles.accesses.all_true(self.tiles.at(op.operands[0], point))
        with self.builder.if_then(self.builder.not_(holds), likely=False):
            self.builder.atomic_rmw("xchg", self._fault, I32(self.asserts.index(op) + 1), "monotonic")
            self.builder.ret_void()

    # Control flow. Each value that crosses a region's edge has one place, which is updated where it stands.

    def _control_flow(self, op: Op) -> None:
        if op.opcode != "if":
            for value in _captured(op):
                self.schedule.keep_if_costly(value)
        self.schedule.flush()
        tiles = self.tiles
        places = [
            tiles.allocate(result)
            if extents_of(result)
            else self.loops.variable(tiles.arithmetic.type_of(result.element))
            for result in op.results
        ]
        if op.opcode == "if":
            with self.builder.if_else(tiles.scalar(op.operands[0])) as sides:
                for side, region in zip(sides, op.regions, strict=True):
                    with side:
                        self._region(region, places)
        else:
            self._assign(op, op.operands[len(op.operands) - len(places) :], places, [])
            with tiles.scratch.repeating():
                (self._for if op.opcode == "for" else self._while)(op, places)
        self._bind(op.results, places)

    def _bind(self, values: Sequence[Value], places: Sequence[Place]) -> None:
        for value, place in zip(values, places, strict=True):
            self.tiles.held[value] = place if isinstance(place, ScratchBuffer) else self.loops.read(place)

    def _assign(self, op: Op, values: Sequence[Value], places: Sequence[Place], replaced: Sequence[Value]) -> None:
        moves = [(v, place) for v, place in zip(values, places, strict=True) if self.tiles.held.get(v) is not place]
        copies = [(value, place) for value, place in moves if isinstance(place, ScratchBuffer)]
        overwritten = [old for old in replaced if any(self.tiles.held[old] is place for _, place in copies)]
        self.schedule.copy(op, [value for value, _ in copies], [place for _, place in copies], overwritten)
        self.schedule.flush()
        for value, place in moves:
            if not isinstance(place, ScratchBuffer):
                self.builder.store(self.tiles.scalar(value), place)

    def _region(self, block: Block, places: Sequence[Place], carried: Sequence[Value] = ()) -> None:
        before = dict(self.tiles.held)
        if carried:
            self._bind(carried, places)
        self._emit_ops(block.ops[:-1])
        self._assign(block.ops[-1], block.yielded, places, carried)
        self.tiles.held = before

    def _for(self, op: Op, places: Sequence[Place]) -> None:
        builder, arithmetic, (body,), dtype = self.builder, self.tiles.arithmetic, op.regions, op.operands[0].dtype
        start, stop, step = (self.tiles.scalar(bound) for bound in op.operands[:3])
        zero = constant(step.type, 0)
        upward = arithmetic.integer_op("gt", [step, zero], dtype)
        low, high = builder.select(upward, start, stop), builder.select(upward, stop, start)
        runs = builder.and_(arithmetic.integer_op("lt", [low, high], dtype), builder.icmp_unsigned("!=", step, zero))
        # The distance left is unsigned, so a counter that would wrap past the end stops as Python's does.
        distance, stride = builder.sub(high, low), builder.select(upward, step, builder.neg(step))
        before, again, done = builder.block, builder.append_basic_block("for"), builder.append_basic_block("end_for")
        builder.cbranch(runs, again, done)
        builder.position_at_end(again)
        counter, left = builder.phi(step.type), builder.phi(step.type)
        self.tiles.held[body.arguments[0]] = counter
        self._region(body, places, body.arguments[1:])
        for phi, first, following in (
            (counter, start, builder.add(counter, step)),
            (left, distance, builder.sub(left, stride)),
        ):
            phi.add_incoming(first, before)
            phi.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_unsigned(">", left, stride), again, done)
        builder.position_at_end(done)

    def _while(self, op: Op, places: Sequence[Place]) -> None:
        builder, (test, body) = self.builder, op.regions
        again, inside, done = (builder.append_basic_block(name) for name in ("while", "do", "end_while"))
        builder.branch(again)
        builder.position_at_end(again)
        if self.asserts:  # the program that this one waits for may have stopped
            fault = builder.load_atomic(self._fault, "monotonic", 4, typ=I32)
            with builder.if_then(builder.icmp_unsigned("!=", fault, I32(0)), likely=False):
                builder.ret_void()
        self._bind(test.arguments, places)
        self._emit_ops(test.ops[:-1])
        self.schedule.flush()
        builder.cbranch(self.tiles.scalar(test.yielded[0]), inside, done)
        builder.position_at_end(inside)
        self._region(body, places, body.arguments)
        builder.branch(again)
        builder.position_at_end(done)


def _declare(module: ll.Module, kernel: Function) -> ll.Function:
    parameters = [LibdeviceArithmetic.argument_type(parameter.type) for parameter in kernel.parameters]
    signature = ll.FunctionType(llvm.VOID, [POINTER, POINTER, *[I32] * 6, *parameters])
    function = ll.Function(module, signature, f"{llvm.symbol_name(kernel.name)}.program")
    function.linkage = "internal"
    function.attributes.add("nounwind")
    function.args[0].add_attribute("noalias")
    return function


def _captured(op: Op) -> list[Value]:
    """The values from outside that the op's regions use."""
    inner = [nested for region in op.regions for nested in region.walk()]
    regions = [region for holder in (op, *inner) for region in holder.regions]
    defined = {*(v for nested in inner for v in nested.results), *(v for region in regions for v in region.arguments)}
    return list(dict.fromkeys(value for nested in inner for value in nested.operands if value not in defined))
