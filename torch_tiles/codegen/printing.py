"""The lines of `device_print`, as formats of `printf`: `pid (3, 0, 0) idx ( 1,  7) x: 0.500000`, as Triton's are."""

from __future__ import annotations

from torch_tiles.ir import DType, Op

# Its arguments are the program's three ids and the prefix.
BARE_FORMAT = "pid (%d, %d, %d) %s\n"


def element_format(op: Op, position: int) -> str:
    """Its arguments are the program's three ids, the element's indices, the prefix, and the element in 64 bits."""
    operand = op.operands[position]
    place = ", ".join(f"%{len(str(size - 1))}d" for size in operand.shape)
    gap = "" if op.attributes["prefix"].startswith(":") else " "
    label = f"(operand {position}) " if len(op.operands) > 1 else ""
    if not isinstance(element := operand.element, DType):
        number = "0x%llx"
    elif op.attributes.get("hex"):
        number = f"0x%0{2 * element.itemsize}llx"
    else:
        number = "%f" if element.is_floating() else "%lld" if element.is_int_signed() else "%llu"
    return f"pid (%d, %d, %d) idx ({place}){gap}%s{label}{number}\n"
