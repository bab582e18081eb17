"""Tensor maps: the 128 bytes that tell the copy engine (TMA) of an array, and of the box that one copy moves.

Where a descriptor's fields follow from the kernel's arguments alone, the launcher works them out and passes the map as
one more parameter. That holds for a host-side descriptor, and for most that a kernel makes:

    make_tensor_descriptor(x, [B * M, K], [K, 1], [128, 64])        address   ("argument", 0)
                                                                    sizes     ("argument", 3), ("mul", ..., ...)
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from torch_tiles.ir import DType, Function, Shape, Value, constant_of
from torch_tiles.ir.descriptors import Descriptor

TENSOR_MAP_BYTES = 128
MAX_TENSOR_MAPS = 28  # of a kernel: more would not fit its 4 KiB of parameters
SWIZZLE_BYTES = (0, 32, 64, 128)  # in the order of their codes
MAX_BOX = 256  # elements along a dimension

# A number, ("argument", position), or (opcode, formula, formula).
Formula: TypeAlias = int | tuple[Any, ...]
_OPERATORS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: abs(a) // b * (1 if a >= 0 else -1),
}


class HostArray(NamedTuple):
    """Dimensions count from the fastest, as in PTX. Strides count bytes, and leave out the first."""

    address: Formula
    sizes: tuple[Formula, ...]
    strides: tuple[Formula, ...]


class BoxFormat(NamedTuple):
    dtype: DType
    shape: Shape  # from the fastest dimension
    swizzle_bytes: int  # 0 for none
    pads_with_nan: bool
    is_bitwise: bool = False  # updates with and, or and xor, which take no signed type of 64 bits
    is_only_multiplied: bool = False  # by `wgmma`, which would cut fp32 down to TF32 where the engine can round it

    @property
    def element(self) -> str:
        """The type's name in PTX. To a plain copy, only the width matters."""
        dtype = self.dtype
        if self.is_only_multiplied and dtype.is_fp32():
            return "tf32"
        if dtype.is_standard_floating():
            return dtype.name.replace("fp", "f")
        return (
            f"{'s' if dtype.is_int_signed() and dtype.bits >= 32 and not self.is_bitwise else 'u'}{8 * dtype.itemsize}"
        )


class TensorMap(NamedTuple):
    array: HostArray
    box: BoxFormat


def host_array(function: Function, descriptor: Descriptor) -> HostArray | None:
    """None if the host cannot know some field."""
    fields = [_formula(function, field) for field in descriptor.fields]
    base, *numbers = [field for field in fields if field is not None] or [0]
    if None in fields:
        return None
    rank, itemsize = len(descriptor.sizes), descriptor.base.dtype.itemsize
    return HostArray(base, tuple(numbers[:rank][::-1]), tuple(("mul", n, itemsize) for n in numbers[rank:][::-1]))


def evaluate(formula: Formula, arguments: Sequence[Any]) -> int:
    if isinstance(formula, int):
        return formula
    if formula[0] == "argument":
        return int(arguments[formula[1]])
    return _OPERATORS[formula[0]](evaluate(formula[1], arguments), evaluate(formula[2], arguments))


def _formula(function: Function, value: Value) -> Formula | None:
    op = value.producer
    if not value.element.is_ptr() and (not value.dtype.is_int() or value.dtype.bits < 32):
        return None
    if op is None:
        arguments = function.body.arguments
        return ("argument", arguments.index(value)) if value in arguments else None
    if op.opcode == "constant":
        return op.attributes["value"]
    if op.opcode in ("cast", "hint", "bitcast"):
        return _formula(function, op.operands[0])
    # Only a constant divisor is sure not to be zero, which would end the host's process.
    if op.opcode not in (*_OPERATORS, "offset") or (op.opcode == "div" and (constant_of(op.operands[1]) or 0) <= 0):
        return None
    left, right = (_formula(function, operand) for operand in op.operands)
    if left is None or right is None:
        return None
    return ("add", left, ("mul", right, value.dtype.itemsize)) if op.opcode == "offset" else (op.opcode, left, right)
