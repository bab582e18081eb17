"""How the kernel language spells the loop IR's scalar ops."""

import math
from collections.abc import Sequence

import torch

from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.source.body import AND, ATOM, COMPARISON, OR, PRODUCT, SHIFT, SUM, UNARY, XOR, Code, infix

_INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "divide": ("/", PRODUCT),
    "quotient": ("//", PRODUCT),
    "rem": ("%", PRODUCT),
    "and": ("&", AND),
    "or": ("|", OR),
    "xor": ("^", XOR),
    "shl": ("<<", SHIFT),
    "shr": (">>", SHIFT),
    "lt": ("<", COMPARISON),
    "le": ("<=", COMPARISON),
    "gt": (">", COMPARISON),
    "ge": (">=", COMPARISON),
    "eq": ("==", COMPARISON),
    "ne": ("!=", COMPARISON),
}
_DTYPE_NAMES = {torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}


def dtype_name(dtype: torch.dtype) -> str:
    return "tl." + _DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def literal(number: bool | int | float) -> Code:
    if isinstance(number, float) and not math.isfinite(number):
        return Code(f'float("{number}")')
    return Code(repr(number), UNARY if repr(number).startswith("-") else ATOM)


def filled(expr: Expr, shape: Sequence[int] = ()) -> Code:
    """A constant that carries its type, which a bare literal takes from the other operand."""
    return Code(f"tl.full({list(shape)}, {literal(expr.detail)}, {dtype_name(expr.dtype)})")


def spell(expr: Expr, codes: list[Code]) -> Code:
    """`codes` are the operands, with constants as bare literals."""
    op, peers = expr.op, range(expr.op == "where", len(codes))
    exact_division = op == "divide" and expr.dtype == torch.float32
    strict = op == "call" and expr.detail != "tl.fma"
    constants = [place for place in peers if expr.operands[place].op == "constant"]
    for place in constants if strict else constants[: len(constants) == len(peers)]:
        codes[place] = filled(expr.operands[place])
    arguments = ", ".join(map(str, codes))
    if op in _INFIX and not exact_division:
        symbol, looseness = _INFIX[op]
        return infix(codes[0], symbol, codes[1], looseness)
    match op:
        case "neg" | "not":
            return Code(f"{'-' if op == 'neg' else '~'}{codes[0].within(ATOM)}", UNARY)
        case "cast" | "bitcast":
            return Code(f"{codes[0].within(ATOM)}.to({dtype_name(expr.dtype)}{', bitcast=True' * (op == 'bitcast')})")
        case "max" | "min":
            nan = ", tl.PropagateNan.ALL" * expr.dtype.is_floating_point
            return Code(f"tl.{op}imum({arguments}{nan})")
        case "call":
            return Code(f"{expr.detail}({arguments})")
    return Code(f"tl.{'div_rn' if exact_division else op}({arguments})")
