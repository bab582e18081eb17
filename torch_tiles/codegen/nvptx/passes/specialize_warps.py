"""Splits a kernel into roles: a producer that only fills the rings, and consumers that do everything else.

    for tile in ...:                    if role is the producer's:              else:
        for k in ...:                       give up registers                       take them
            fill_slot(tile, k)     ->       for tile in ...:                        for tile in ...:
            slot = take_slot()                  for k in ...:                           for k in ...:
            total = wgmma(slot)                     fill_slot(tile, k)                      slot = take_slot()
        store(total)                                                                        ...

The producer is one thread, with a copy of the loops and of the scalar arithmetic that lead to the loads. The consumers
are the program's `num_warps` warps, which share each tile.

If those are one warpgroup, and the outer loop asks for it, there are two of them that take its iterations in turn
(ping-pong). One multiplies while the other runs its epilogue. Each only counts the slots of the other's iterations.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR, Roles
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, buffers_of, within
from torch_tiles.codegen.nvptx.passes.slicing import REPEATABLE, Dependences, Slice
from torch_tiles.devices import MAX_REGISTERS, MULTIPROCESSOR_REGISTERS, WARPGROUP_SIZE
from torch_tiles.ir import Block, Effect, Op, Value, effect_of, make_op
from torch_tiles.ir.ops import CONTROL_FLOW
from torch_tiles.ir.passes import remove_dead_code
from torch_tiles.ir.types import int32

PRODUCTS, EPILOGUE = 0, 1  # the parts of an iteration, which only one consumer is in at a time
_FILLING = ("update_map", "claim_slot", "fill_slot")
_PRODUCER_REGISTERS = 40  # enough to divide by run-time values, as in finding a tile's place
_MAPPING_REGISTERS = 72  # and to keep the fields of the tensor maps that it makes
_FEWEST_REGISTERS = 24  # that setmaxnreg allows
_MOST_EASY_ACCUMULATORS = 128  # of a thread. With more, the consumers get every register that can be spared


def specialize_warps(kernel: KernelIR) -> None:
    if not kernel.rings:
        kernel.roles = None
        return
    body, head = kernel.body, Writer(kernel.facts, kernel.body.ops[0].location)
    head.op("start_rings")
    if kernel.roles is None:
        _fill_in_line(kernel)
        head.insert(body, 0)
        return
    fills = [op for op in body.walk() if op.opcode in _FILLING]
    leads = [op for op in body.walk() if op.opcode == "gdc_wait"]
    filling = Dependences(body).slice([*fills, *leads]).copy(body.ops, kernel.facts, {})
    for block in blocks_of(body):
        block.ops = [op for op in block.ops if op.opcode not in _FILLING]
    remove_dead_code(kernel.function)
    role, loop = head.value("warp_role"), _loop_to_alternate(kernel)
    if loop:
        _alternate(kernel, loop, role)
    makes_maps = any(op.opcode == "update_map" for op in fills)
    kernel.roles = roles = _share_registers(kernel, Roles(consumers=2 if loop else 1), makes_maps)

    producer, consumer = Writer(kernel.facts, head.location), Writer(kernel.facts, head.location)
    if roles.launch_registers:
        producer.op("set_registers", count=roles.producer_registers)
        consumer.op("set_registers", count=roles.consumer_registers)
    drained = [ring.buffers[0] for ring in dict.fromkeys(kernel.rings.values()) if ring.multicast]
    filling += [make_op("drain_ring", [], head.location, buffer=buffer) for buffer in drained]
    if makes_maps:
        filling = [make_op("lease_maps", [], head.location), *filling, make_op("return_maps", [], head.location)]
    _branch(producer, producer.value("elect", warp=roles.consumers * kernel.cta.num_warps), filling)
    is_producer = head.value("ge", role, head.constant(roles.consumers, int32))
    _branch(head, is_producer, producer.ops, [*consumer.ops, *body.ops])
    body.ops = head.ops


def _branch(writer: Writer, condition: Value, then: list[Op], otherwise: list[Op] | None = None) -> None:
    regions = [Block([], [*ops, make_op("yield", [], writer.location)]) for ops in (then, otherwise or [])]
    writer.ops.append(make_op("if", [condition], writer.location, regions))


def _fill_in_line(kernel: KernelIR) -> None:
    """With no producer, one of the program's own threads starts each copy."""
    for block in list(blocks_of(kernel.body)):
        runs, block.ops = itertools.groupby(block.ops, lambda op: op.opcode in _FILLING), []
        for fills, run in runs:
            ops = list(run)
            if fills:
                writer = Writer(kernel.facts, ops[0].location)
                _branch(writer, writer.value("elect", warp=0), ops)
                ops = writer.ops
            block.ops += ops


def _share_registers(kernel: KernelIR, roles: Roles, makes_maps: bool) -> Roles:
    """Registers move between whole warpgroups. One consuming warpgroup can have all that it can name without that."""
    threads = roles.consumers * kernel.cta.block_threads
    shapes = [op.result.type.numel for op in kernel.body.walk() if op.opcode == "wgmma"]
    if not shapes or threads == WARPGROUP_SIZE:
        return roles
    launch = MULTIPROCESSOR_REGISTERS // (threads + WARPGROUP_SIZE) // 8 * 8
    launch = min(launch, (kernel.function.options.maxnreg or MAX_REGISTERS) // 8 * 8)
    is_easy = sum(shapes) // kernel.cta.block_threads <= _MOST_EASY_ACCUMULATORS
    kept = min(launch, _FEWEST_REGISTERS if not is_easy else _MAPPING_REGISTERS if makes_maps else _PRODUCER_REGISTERS)
    gained = (launch - kept) * WARPGROUP_SIZE // threads // 8 * 8
    producer = launch - gained * threads // WARPGROUP_SIZE
    return replace(roles, launch_registers=launch, producer_registers=producer, consumer_registers=launch + gained)


def _has(op: Op, opcode: str) -> bool:
    return any(inner.opcode == opcode for inner in within(op))


def _end_of_products(body: Block) -> int:
    return max((at + 1 for at, op in enumerate(body.ops) if _has(op, "wgmma")), default=0)


def _loop_to_alternate(kernel: KernelIR) -> Op | None:
    """The outer loop, if all the kernel's work is in it and no iteration needs a tile of the one before."""
    working = [op for op in kernel.body.ops if effect_of(op) & ~Effect.READ and op.opcode not in REPEATABLE]
    if kernel.cta.block_threads != WARPGROUP_SIZE or len(working) != 1:
        return None
    (loop,) = working
    if loop.opcode != "for" or not loop.attributes.get("warp_specialize"):
        return None
    (body,), end = loop.regions, _end_of_products(loop.regions[0])
    products, epilogue = body.ops[:end], body.ops[end:]
    rings = [{buffer for op in ops for buffer in buffers_of(op)} & kernel.rings.keys() for ops in (products, epilogue)]
    if not products or products[-1].opcode != "for" or rings[0] & rings[1]:
        return None
    if any(_has(op, "reduce") for op in products):  # as in attention: the tensor cores would idle through each turn
        return None
    # The next iteration's products overtake this one's epilogue, and counting slots must do nothing else.
    early = {op for outer in products for op in within(outer)} | _skeleton(body).ops
    for op in (op for op in early if op.opcode not in CONTROL_FLOW):
        if effect_of(op) & Effect.WRITE or (
            op.opcode == "load" and kernel.alias_groups[op.operands[0]] & kernel.written_groups
        ):
            return None
    return None if any(value.shape for value in _skeleton(body).values) else loop


def _skeleton(body: Block) -> Slice:
    return Dependences(body).slice([op for op in body.walk() if op.opcode == "take_slot"], body.yielded)


def _alternate(kernel: KernelIR, loop: Op, role: Value) -> None:
    (body,), facts = loop.regions, kernel.facts
    copies: dict[Value, Value] = {}
    counting = _skeleton(body).copy(body.ops, facts, copies)
    for op in (op for outer in counting for op in within(outer) if op.opcode == "take_slot"):
        op.opcode, op.results = "skip_slot", []
    counting.append(make_op("yield", [copies.get(value, value) for value in body.yielded], loop.location))

    def turn(opcode: str, part: int) -> Op:
        return make_op(opcode, [], loop.location, part=part)

    ops, end = body.ops, _end_of_products(body)
    ops[end - 1].attributes["passes_turn"] = True
    start = next(at for at, op in enumerate(ops) if at == end - 1 or _has(op, "take_slot"))
    ops.insert(len(ops) - 1, turn("pass_turn", EPILOGUE))
    ops.insert(end, turn("wait_turn", EPILOGUE))
    ops.insert(start, turn("wait_turn", PRODUCTS))

    writer, distance = Writer(facts, loop.location), Value(role.type)
    is_mine = writer.value("eq", distance, writer.constant(0, int32))
    writer.ops.append(choice := make_op("if", [is_mine], loop.location, [Block([], ops), Block([], counting)]))
    writer.op("yield", *choice.results, writer.value("xor", distance, writer.constant(1, int32)))
    facts.update({result: facts[carried] for result, carried in zip(choice.results, loop.results, strict=True)})
    body.ops, body.arguments, loop.operands = writer.ops, [*body.arguments, distance], [*loop.operands, role]
    loop.results.append(Value(role.type, loop))
    facts[distance] = facts[loop.results[-1]] = facts[role]
    kernel.body.ops.insert(0, make_op("start_turns", [], loop.location))
