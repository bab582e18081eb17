"""Loops and branches. Their conditions are scalars, so all threads of a program go the same way."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.nvptx.emit.asynchronous.roles import pass_turn
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.dots.wgmma import wait_for
from torch_tiles.codegen.nvptx.emit.packing import pack, unpack
from torch_tiles.codegen.nvptx.emit.ptx import known
from torch_tiles.codegen.nvptx.passes.specialize_warps import PRODUCTS
from torch_tiles.ir import Op, Value

Tiles = list[list[ll.Value]]  # the registers of several values


def _per_word(context: Context, value: Value) -> int:
    return math.gcd(context.layouts[value].register_count, max(1, 4 // value.element.itemsize))


def _read(context: Context, values: Sequence[Value], packed: Container[Value] = ()) -> Tiles:
    """Narrow elements of the `packed` values stay in the words that they were loaded in."""
    tiles = []
    for value in values:
        if value in packed and (each := _per_word(context, value)) > 1:
            registers = context.registers.all(value)
            tiles.append([pack(context.builder, registers[at : at + each])[0] for at in range(0, len(registers), each)])
        else:
            tiles.append(context.registers.scalars(value))
    return tiles


def _bind(context: Context, values: Sequence[Value], tiles: Tiles) -> None:
    for value, tile in zip(values, tiles, strict=True):
        count = context.layouts[value].register_count
        is_packed = len(tile) < count
        context.registers.define(
            value, unpack(context.builder, tile, context.type_of(value), count) if is_packed else tile
        )


def _phis(builder: ll.IRBuilder, *paths: tuple[Tiles, ll.Block]) -> Tiles:
    phis = [[builder.phi(register.type) for register in tile] for tile in paths[0][0]]
    for path in paths:
        _arrive(phis, *path)
    return phis


def _arrive(phis: Tiles, tiles: Tiles, block: ll.Block) -> None:
    for targets, registers in zip(phis, tiles, strict=True):
        for phi, register in zip(targets, registers, strict=True):
            phi.add_incoming(register, block)


def emit_if(context: Context, op: Op) -> None:
    builder, condition = context.builder, context.registers.scalar(op.operands[0])
    before, starts, paths = builder.block, [], []
    for region, name in zip(op.regions, ("then", "else"), strict=True):
        starts.append(builder.append_basic_block(name))
        builder.position_at_end(starts[-1])
        with context.registers.region(before):
            context.emit_block(region)
            paths.append((_read(context, region.yielded), builder.block))
    after = builder.append_basic_block("joined")
    for _, end in paths:
        builder.position_at_end(end)
        builder.branch(after)
    builder.position_at_end(before)
    builder.cbranch(condition, *starts)
    builder.position_at_end(after)
    _bind(context, op.results, _phis(builder, *paths))


def emit_while(context: Context, op: Op) -> None:
    builder, registers, (test, body) = context.builder, context.registers, op.regions
    initial = _read(context, op.operands)
    before, head = builder.block, builder.append_basic_block("while")
    builder.position_at_end(head)
    carried = _phis(builder, (initial, before))
    with registers.region(before):
        _bind(context, test.arguments, carried)
        context.emit_block(test)
        condition = registers.scalar(test.yielded[0])
    tested, start = builder.block, builder.append_basic_block("do")
    builder.position_at_end(start)
    with registers.region(before):
        _bind(context, body.arguments, carried)
        context.emit_block(body)
        following = _read(context, body.yielded)
    _arrive(carried, following, builder.block)
    builder.branch(head)
    after = builder.append_basic_block("done")
    builder.position_at_end(tested)
    builder.cbranch(condition, start, after)
    builder.position_at_end(before)
    builder.branch(head)
    builder.position_at_end(after)
    _bind(context, op.results, carried)


def emit_for(context: Context, op: Op) -> None:
    builder, arithmetic, registers, (body,) = context.builder, context.arithmetic, context.registers, op.regions
    loaded = {values[place] for place in op.attributes.get("loaded", ()) for values in (op.operands[3:], body.yielded)}
    if context.kernel.rings:  # these are operands of the next iteration's dots
        loaded.update(
            value
            for value in (*op.operands, *body.yielded)
            if value.shape and value.element.itemsize < 4 and value.dtype.is_floating()
        )
    (start,), (stop,), (step,), *initial = _read(context, op.operands, loaded)
    dtype = op.operands[0].dtype

    def compare(opcode: str, a: ll.Value, b: ll.Value) -> ll.Value:
        return arithmetic.integer_op(opcode, [a, b], dtype)

    nought = arithmetic.constant(0, dtype)
    rises, falls = compare("gt", step, nought), compare("lt", step, nought)
    upwards = arithmetic.all_of(rises, compare("lt", start, stop))
    enters = arithmetic.any_of(upwards, arithmetic.all_of(falls, compare("gt", start, stop)))
    before, head = builder.block, builder.append_basic_block("for")
    builder.position_at_end(head)
    (counter,), *carried = phis = _phis(builder, ([[start], *initial], before))
    if dtype.is_int_signed() and known(rises):
        least = arithmetic.interval(start)[0]
        arithmetic.bound(counter, least, max(least, arithmetic.interval(stop)[1] - 1))
    with registers.region(before):
        _bind(context, body.arguments, [[counter], *carried])
        context.emit_block(body)
        following = _read(context, body.yielded, loaded)
    context.lines.point_at(op.location)
    end, after = builder.block, builder.append_basic_block("done")
    advanced = arithmetic.integer_op("add", [counter, step], dtype)
    _arrive(phis, [[advanced], *following], end)
    largest = arithmetic.interval(counter)[1] + arithmetic.interval(step)[1]
    if dtype.is_int_signed() and known(rises) and largest <= dtype.get_int_max_value():
        continues = builder.icmp_signed("<", advanced, stop)
    else:  # the next counter may wrap, but the distance left cannot
        distance = arithmetic.choose(rises, builder.sub(stop, counter), builder.sub(counter, stop))
        continues = builder.icmp_unsigned(">", distance, arithmetic.choose(rises, step, builder.neg(step)))
    places, passes_turn = op.attributes.get("running", []), op.attributes.get("passes_turn")
    if places or passes_turn:
        # Before the paths join, where moving a register of a running dot would make the assembler serialise them.
        builder.cbranch(continues, head, end := builder.append_basic_block("drain"))
        builder.position_at_end(end)
        if passes_turn:  # the other consumer's first dots queue up behind these last ones
            pass_turn(context, PRODUCTS)
        for place, tile in zip(places, wait_for(builder, [following[place] for place in places], 0), strict=True):
            following[place] = tile
        builder.branch(after)
    else:
        builder.cbranch(continues, head, after)
    builder.position_at_end(before)
    if passes_turn:
        pass_turn(context, PRODUCTS, arithmetic.negate(enters))
    builder.cbranch(enters, head, after)
    builder.position_at_end(after)
    _bind(context, op.results, _phis(builder, (initial, before), (following, end)))
