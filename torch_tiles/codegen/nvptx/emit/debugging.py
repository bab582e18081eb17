"""Device asserts and prints, through the driver's `__assertfail` and `vprintf`."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.llvm import I32, I64, POINTER, VOID
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import to_bits
from torch_tiles.codegen.nvptx.emit.ptx import guarded, known
from torch_tiles.codegen.printing import BARE_FORMAT, element_format
from torch_tiles.errors import Location
from torch_tiles.ir import DType, ElementType, Op
from torch_tiles.ir.types import float64

_GLOBAL_SPACE = 1
_NOWHERE = Location("", 0, "")


def _text(context: Context, text: str) -> ll.Value:
    variable = llvm.c_string(context.builder.module, text, _GLOBAL_SPACE)
    return context.builder.addrspacecast(variable, POINTER)


def emit_assert(context: Context, op: Op) -> None:
    builder, arithmetic, (condition,) = context.builder, context.arithmetic, op.operands
    layout, where = context.layouts[condition], op.location or _NOWHERE
    failures = (
        arithmetic.all_of(context.thread.holds(layout, register), arithmetic.negate(value))
        for register, value in enumerate(context.registers.scalars(condition))
    )
    fails = arithmetic.all_of(arithmetic.any_of(*failures), context.thread.is_first(layout.positions(None)))
    if known(fails) == 0:
        return
    if op.attributes.get("may_trap") and context.kernel.uses_wgmma:  # any call makes the assembler serialise dots
        guarded(builder, f"trap; // {op.attributes['message']}", [], fails)
        return
    with builder.if_then(fails, likely=False):
        message, file, function = (_text(context, t) for t in (op.attributes["message"], where.file, where.function))
        llvm.call(builder, "__assertfail", VOID, message, file, I32(where.line), function, I64(1))


def emit_print(context: Context, op: Op) -> None:
    builder, thread = context.builder, context.thread
    program, prefix = [thread.program_id(axis) for axis in range(3)], _text(context, op.attributes["prefix"])
    forms: dict[str, tuple[ll.Value, ll.Value]] = {}

    def line(when: ll.Value, form: str, arguments: Sequence[ll.Value]) -> None:
        arguments = [*program, *arguments]
        fields = ll.LiteralStructType([argument.type for argument in arguments])
        if form not in forms:
            with builder.goto_block(thread.entry):
                record = builder.alloca(fields)
            record.type = POINTER  # vprintf is declared once, for records of every type
            forms[form] = _text(context, form), record
        text, record = forms[form]
        with builder.if_then(when):
            for index, argument in enumerate(arguments):
                builder.store(argument, builder.gep(record, [I32(0), I32(index)], source_etype=fields))
            llvm.call(builder, "vprintf", I32, text, record)

    if not op.operands:
        line(thread.is_first(range(len(context.cta.radices))), BARE_FORMAT, [prefix])
    for position, operand in enumerate(op.operands):
        layout, form = context.layouts[operand], element_format(op, position)
        for register, value in enumerate(context.registers.scalars(operand)):
            number = _printable(context, operand.element, value, bool(op.attributes.get("hex")))
            place = [thread.coordinate(layout, dim, offset) for dim, offset in enumerate(layout.offsets[register])]
            when = context.arithmetic.all_of(thread.holds(layout, register), thread.is_first(layout.positions(None)))
            line(when, form, [*place, prefix, number])


def _printable(context: Context, element: ElementType, value: ll.Value, as_hex: bool) -> ll.Value:
    if as_hex or not isinstance(element, DType):
        return to_bits(context.builder, value, I64)
    if element.is_floating():
        return context.arithmetic.cast(value, element, float64)
    return context.arithmetic.resize(value, element, 64)
