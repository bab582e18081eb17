"""Tensor maps that the producer makes, for descriptors whose fields the host cannot know.

The engine reads a map from global memory. So the kernel's module has a pool of them, and each block leases a part with
a lock for as long as it runs. The kernel then needs no memory from its launcher, and may run on any number of streams.
A map is drafted in shared memory, and made again only when its fields change.
"""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I8, I32, I64
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.asynchronous.boxes import made_map
from torch_tiles.codegen.nvptx.emit.asynchronous.rings import wait_until_filled
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import to_bits
from torch_tiles.codegen.nvptx.emit.ptx import TRUE, Address
from torch_tiles.codegen.nvptx.layouts.tensor_maps import SWIZZLE_BYTES, TENSOR_MAP_BYTES
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.ir import Op
from torch_tiles.ir.descriptors import Descriptor

_LEASES = 1024  # about as many blocks as a GPU holds at once. Any more wait for one to end
_LOCK_BYTES = 4
_GLOBAL_SPACE = 1
# The numbers that `tensormap.replace` takes, by position.
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32.ftz", "f64", "bf16", "tf32")
_FIND_LEASE = f"""{{ .reg .pred taken; .reg .b32 was; .reg .b64 lock; mov.u32 $0, $1;
    again: add.u32 $0, $0, 1; and.b32 $0, $0, {_LEASES - 1}; mad.wide.u32 lock, $0, {_LOCK_BYTES}, $2;
    atom.acquire.gpu.global.exch.b32 was, [lock], 1; setp.ne.u32 taken, was, 0; @taken bra again; }}"""


def _pool(context: Context, name: str, each: int) -> ll.Value:
    type_ = ll.ArrayType(I8, _LEASES * each)
    pool = ll.GlobalVariable(context.builder.module, type_, name, _GLOBAL_SPACE)
    pool.initializer, pool.align, pool.linkage = ll.Constant(type_, None), TENSOR_MAP_BYTES, "internal"
    return context.builder.ptrtoint(pool, I64)


def emit_lease_maps(context: Context, op: Op) -> None:
    builder, thread, size = context.builder, context.thread, len(context.kernel.made_maps) * TENSOR_MAP_BYTES
    locks, block = _pool(context, "tensor$locks", _LOCK_BYTES), I32(0)
    for axis in (2, 1, 0):  # blocks that run together then seldom try the same lock first
        block = builder.add(builder.mul(block, thread.num_programs(axis)), thread.program_id(axis))
    lease = builder.zext(
        *ptx.assembly(builder, _FIND_LEASE, [I32], [block, locks], pure=False, constraints="=&r,r,l"), I64
    )
    builder.store(builder.add(locks, builder.mul(lease, I64(_LOCK_BYTES))), context.variable("lock", I64(0)))
    maps = builder.add(_pool(context, "tensor$maps", size), builder.mul(lease, I64(size)))
    builder.store(maps, context.variable("leased maps", I64(0)))


def emit_return_maps(context: Context, op: Op) -> None:
    for buffer in (
        buffer for buffer in context.kernel.rings if any(buffer in each for each in context.kernel.made_maps.values())
    ):
        wait_until_filled(context, buffer)
    lock = context.builder.load(context.variable("lock", I64(0)))
    ptx.assembly(context.builder, "st.release.gpu.global.b32 [$0], 0;", [], [lock], pure=False)


def emit_update_map(context: Context, op: Op) -> None:
    builder, key = context.builder, (Descriptor.of(op), op.attributes["box"])
    fields = [to_bits(builder, context.registers.scalar(field)) for field in key[0].fields]
    before = [context.variable((key, at), field.type(-1)) for at, field in enumerate(fields)]  # no base is that
    changes = [builder.icmp_unsigned("!=", field, builder.load(old)) for field, old in zip(fields, before, strict=True)]
    with builder.if_then(context.arithmetic.any_of(*changes), likely=False):
        for field, old in zip(fields, before, strict=True):
            builder.store(field, old)
        draft = _draft(context, op, fields)
        for buffer in (buffer for buffer in context.kernel.rings if buffer in context.kernel.made_maps[key]):
            wait_until_filled(context, buffer)  # until then the engine may read the old map
        target = made_map(context, op)
        for at in range(0, TENSOR_MAP_BYTES, VECTOR_BYTES):
            words = ptx.load(builder, "ld.shared", Address(draft, at), VECTOR_BYTES, [I32(0)] * 4, TRUE)
            ptx.store(builder, "st.global", Address(target, at), VECTOR_BYTES, words, TRUE)
        ptx.effect(builder, "fence.proxy.tensormap::generic.release.gpu;")
        text = f"fence.proxy.tensormap::generic.acquire.gpu [$0], {TENSOR_MAP_BYTES};"
        ptx.assembly(builder, text, [], [target], pure=False)


def _draft(context: Context, op: Op, fields: list[ll.Value]) -> ll.Value:
    builder, box = context.builder, op.attributes["box"]
    draft, rank = context.shared.base(context.shared.common(I32(context.kernel.draft_map))), len(box.shape)

    def replace(name: str, value: ll.Value | int, dim: int | None = None) -> None:
        operands = [] if isinstance(value, int) else [value]
        bits, place = operands[0].type.width if operands else 32, "" if dim is None else f"{dim}, "
        text = f"tensormap.replace.tile.{name}.shared::cta.b1024.b{bits} [$0], {place}{'$1' if operands else value};"
        ptx.assembly(builder, text, [], [draft, *operands], pure=False)

    for at in range(0, TENSOR_MAP_BYTES, VECTOR_BYTES):
        ptx.store(builder, "st.shared", Address(draft, at), VECTOR_BYTES, [I32(0)] * 4, TRUE)
    # An array with no elements may have no address, and the engine needs one that exists.
    is_null = builder.icmp_unsigned("==", fields[0], I64(0))
    replace("global_address", builder.select(is_null, made_map(context, op), fields[0]))
    replace("rank", rank - 1)
    for dim, size in enumerate(reversed(fields[1 : 1 + rank])):
        replace("box_dim", box.shape[dim], dim)
        replace("global_dim", builder.select(builder.icmp_signed(">", size, I32(0)), size, I32(1)), dim)
        replace("element_stride", 1, dim)
    for dim, stride in enumerate(reversed(fields[1 + rank :])):
        replace("global_stride", builder.mul(stride, I64(box.dtype.itemsize)), dim)
    replace("elemtype", _ELEMENTS.index(box.element))
    replace("interleave_layout", 0)
    replace("swizzle_mode", SWIZZLE_BYTES.index(box.swizzle_bytes))
    replace("fill_mode", int(box.pads_with_nan))
    return draft
