"""The tile IR: types, op table, builder, printer, verifier and passes."""

from torch_tiles.ir.builder import Builder, make_op
from torch_tiles.ir.nodes import Block, Function, Op, Options, Parameter, Value, constant_of
from torch_tiles.ir.ops import OPS, Effect, effect_of
from torch_tiles.ir.printer import print_function
from torch_tiles.ir.types import DType, ElementType, PointerType, Shape, TileType
from torch_tiles.ir.verifier import verify

__all__ = [
    "OPS",
    "Block",
    "Builder",
    "DType",
    "Effect",
    "ElementType",
    "Function",
    "Op",
    "Options",
    "Parameter",
    "PointerType",
    "Shape",
    "TileType",
    "Value",
    "constant_of",
    "effect_of",
    "make_op",
    "print_function",
    "verify",
]
