"""Makes a kernel's tensor maps from its arguments at each launch: natively for a GPU, in Python for the emulator.

An array with no elements gets a map of one, which the kernel takes care not to touch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I8, I32, I64, POINTER
from torch_tiles.codegen.nvptx.layouts.tensor_maps import SWIZZLE_BYTES, TENSOR_MAP_BYTES, Formula, TensorMap, evaluate
from torch_tiles.ir.descriptors import ALIGNMENT
from torch_tiles.runtime import cuda_driver
from torch_tiles.runtime.descriptors import check_array
from torch_tiles.runtime.launch.builtin import Builtin

# The driver's numbers for each, by position.
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32.ftz", "tf32")
_PROMOTE_TO_128_BYTES = 2  # what L2 fetches at a miss: a row of the widest panel


def checked_fields(tensor_map: TensorMap, arguments: Sequence[Any]) -> tuple[int, list[int], list[int]]:
    """The address, the sizes and the strides, from a launch's addresses and numbers. Raises if they break a rule."""
    address = evaluate(tensor_map.array.address, arguments)
    sizes, strides = ([evaluate(each, arguments) for each in part] for part in tensor_map.array[1:])
    check_array(address, sizes[::-1], strides[::-1])
    return address, sizes, strides


def emulated_map(tensor_map: TensorMap, arguments: Sequence[Any]) -> bytes:
    from torch_tiles import emulator

    (address, sizes, strides), box = checked_fields(tensor_map, arguments), tensor_map.box
    sizes = [max(size, 1) for size in sizes]
    return emulator.encode_tensor_map(
        address, box.element, sizes, strides, box.shape, box.swizzle_bytes, box.pads_with_nan
    )


@functools.cache
def encoder_address(tensor_maps: tuple[TensorMap, ...], pointers: tuple[int, ...]) -> int:
    """Of a function that takes room for the maps and a packet's arguments, and gives the driver's status.

    `pointers` are the positions of the tensors. The engine needs an address that exists even if it reads nothing
    there, so a tensor that has none borrows another's.
    """
    if not tensor_maps:
        return 0
    b = Builtin()

    def value(formula: Formula) -> ll.Value:
        if isinstance(formula, int):
            return I64(formula)
        if formula[0] == "argument":
            return b.load(b.item(b.arguments, formula[1], I64), typ=I64, align=1)
        return getattr(b, formula[0].replace("div", "sdiv"))(value(formula[1]), value(formula[2]))

    def array(type_: ll.Type, items: Sequence[ll.Value]) -> ll.Value:
        memory = b.stack(type_, I32(len(items) + 1))
        for place, item in enumerate(items):
            b.store(item, b.item(memory, place, type_))
        return memory

    def unless_zero(number: ll.Value, otherwise: ll.Value) -> ll.Value:
        return b.select(b.icmp_unsigned("==", number, I64(0)), otherwise, number)

    borrowed = functools.reduce(unless_zero, (value(("argument", position)) for position in pointers))
    borrowed = b.and_(borrowed, I64(-ALIGNMENT))
    for place, ((address, sizes, strides), box) in enumerate(tensor_maps):
        target, rank = b.item(b.function.args[0], place * TENSOR_MAP_BYTES, I8), len(sizes)
        status = b.c(
            "cuTensorMapEncodeTiled", I32, target, I32(_ELEMENTS.index(box.element)), I32(rank),
            b.inttoptr(unless_zero(value(address), borrowed), POINTER),
            array(I64, [unless_zero(value(size), I64(1)) for size in sizes]), array(I64, list(map(value, strides))),
            array(I32, list(map(I32, box.shape))), array(I32, [I32(1)] * rank), I32(0),
            I32(SWIZZLE_BYTES.index(box.swizzle_bytes)), I32(_PROMOTE_TO_128_BYTES), I32(int(box.pads_with_nan)),
        )  # fmt: skip
        b.leave_if(b.icmp_unsigned("!=", status, I32(0)), functools.partial(b.inttoptr, status, POINTER))
    b.ret(POINTER(None))
    return b.compile(cuda_driver.entry_point)
