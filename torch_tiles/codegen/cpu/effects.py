"""Atomics and printing, which visit a tile's elements one by one and in order."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.cpu.points import Point, Sweep, axes_of, extents_of
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.codegen.llvm import I32, I64, POINTER
from torch_tiles.codegen.printing import BARE_FORMAT, element_format
from torch_tiles.ir import DType, Op, Value, make_op
from torch_tiles.ir.types import float64

_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def emit_atomic(tiles: Tiles, op: Op, result_is_used: bool) -> None:
    extents = extents_of(op.result)
    buffer = tiles.allocate(op.result) if extents and result_is_used else None

    def visit(point: Point) -> None:
        operands = [tiles.at(operand, point) for operand in op.operands]
        on = operands.pop() if op.opcode == "atomic" and len(operands) == 3 else None
        zero = tiles.arithmetic.constant(0, op.result.dtype)
        old = tiles.loops.choose(on, lambda: _update(tiles, op, *operands), lambda: zero)
        if buffer:
            tiles.write(buffer, point, old)
        if buffer or not extents:
            tiles.held[op.result] = buffer or old

    Sweep(extents).run(tiles.loops, visit)


def _update(tiles: Tiles, op: Op, address: ll.Value, *numbers: ll.Value) -> ll.Value:
    builder, arithmetic, dtype = tiles.builder, tiles.arithmetic, op.result.dtype
    ordering, kind = _ORDERINGS[op.attributes.get("sem") or "acq_rel"], op.attributes.get("kind")
    word = ll.IntType(8 * dtype.itemsize)

    def to_bits(number: ll.Value) -> ll.Value:
        return builder.bitcast(arithmetic.to_memory(number, dtype), word)

    def from_bits(bits: ll.Value) -> ll.Value:
        return arithmetic.from_memory(builder.bitcast(bits, arithmetic.stored_type(dtype)), dtype)

    def swap(expected: ll.Value, new: ll.Value) -> ll.Value:
        on_failure = "acquire" if ordering.startswith("acq") else "monotonic"
        return builder.cmpxchg(address, expected, to_bits(new), ordering, on_failure)

    if op.opcode == "atomic_cas":
        return from_bits(builder.extract_value(swap(to_bits(numbers[0]), numbers[1]), 0))
    assert kind
    if kind == "xchg" or (dtype.is_int() and not dtype.is_bool()):
        unsigned = kind in ("min", "max") and not dtype.is_int_signed()
        return from_bits(builder.atomic_rmw("u" * unsigned + kind, address, to_bits(numbers[0]), ordering))
    retry, done = builder.append_basic_block("retry"), builder.append_basic_block("swapped")
    builder.branch(retry)
    builder.position_at_end(retry)
    seen = builder.load_atomic(address, "monotonic", dtype.itemsize, typ=word)
    old = from_bits(seen)
    new = arithmetic.lower(make_op(kind, [op.result, op.result], op.location), [old, numbers[0]])
    builder.cbranch(builder.extract_value(swap(seen, new), 1), done, retry)
    builder.position_at_end(done)
    return old


def emit_print(tiles: Tiles, op: Op, program: Sequence[ll.Value]) -> None:
    """On the process's standard output."""
    builder, module = tiles.builder, tiles.builder.module
    printf = module.globals.get("printf") or ll.Function(
        module, ll.FunctionType(I32, [POINTER], var_arg=True), "printf"
    )
    prefix = llvm.c_string(module, op.attributes["prefix"])

    def line(form: str, *arguments: ll.Value) -> None:
        builder.call(printf, [llvm.c_string(module, form), *program, *arguments])

    def elements(value: Value, form: str) -> None:
        def visit(point: Point) -> None:
            place = [I32(0)] * len(value.shape)
            for axis, index in zip(axes_of(value), point.coordinates, strict=True):
                place[axis] = builder.trunc(index.value, I32)
            line(form, *place, prefix, _printable(tiles, value, tiles.at(value, point), bool(op.attributes.get("hex"))))

        Sweep(extents_of(value)).run(tiles.loops, visit)

    if not op.operands:
        line(BARE_FORMAT, prefix)
    for position, operand in enumerate(op.operands):
        elements(operand, element_format(op, position))
    llvm.call(builder, "fflush", I32, ll.Constant(POINTER, None))


def _printable(tiles: Tiles, value: Value, number: ll.Value, as_hex: bool) -> ll.Value:
    builder, element = tiles.builder, value.element
    if not isinstance(element, DType):
        return builder.ptrtoint(number, I64)
    if as_hex:
        return builder.zext(builder.bitcast(number, ll.IntType(element.bits)), I64)
    if element.is_floating():
        return tiles.arithmetic.cast(number, element, float64)
    return tiles.arithmetic.resize(number, element, 64)
