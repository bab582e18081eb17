"""The roles of a specialised kernel's warps: who is who, their registers, and the turns of two consumers."""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.shared import FIRST_TURN_BARRIER
from torch_tiles.codegen.nvptx.passes.specialize_warps import EPILOGUE, PRODUCTS
from torch_tiles.ir import Op


def emit_warp_role(context: Context, op: Op) -> None:
    context.registers.define(op.result, [context.thread.role()])


def emit_elect(context: Context, op: Op) -> None:
    context.registers.define(
        op.result,
        [context.thread.elected(context.arithmetic.index("eq", context.thread.warp(), op.attributes["warp"]))],
    )


def emit_set_registers(context: Context, op: Op) -> None:
    roles, count = context.kernel.roles, op.attributes["count"]
    assert roles is not None
    ptx.effect(
        context.builder, f"setmaxnreg.{'inc' if count > roles.launch_registers else 'dec'}.sync.aligned.u32 {count};"
    )


def _turn(context: Context, verb: str, part: int, consumer: ll.Value, when: ll.Value = ptx.TRUE) -> None:
    """A consumer waits at a barrier of its own for each part, at which the other arrives."""
    name = context.builder.add(consumer, I32(FIRST_TURN_BARRIER + 2 * part))
    ptx.guarded(context.builder, f"bar.{verb} $0, {2 * context.cta.block_threads};", [name], when)


def emit_start_turns(context: Context, op: Op) -> None:
    for part in (PRODUCTS, EPILOGUE):
        _turn(context, "arrive", part, I32(0), context.arithmetic.index("eq", context.thread.role(), 1))


def emit_wait_turn(context: Context, op: Op) -> None:
    _turn(context, "sync", op.attributes["part"], context.thread.role())


def emit_pass_turn(context: Context, op: Op) -> None:
    pass_turn(context, op.attributes["part"])


def pass_turn(context: Context, part: int, when: ll.Value = ptx.TRUE) -> None:
    _turn(context, "arrive", part, context.builder.xor(context.thread.role(), I32(1)), when)
