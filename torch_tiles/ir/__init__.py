"""The tile IR: types, op table, builder, printer, verifier and passes."""

from torch_tiles.ir.builder import Builder, make_op, verify
from torch_tiles.ir.nodes import Block, Function, Op, Options, Parameter, Value, constant_of
from torch_tiles.ir.ops import OPS, Effect, effect_of
from torch_tiles.ir.printer import print_function
from torch_tiles.ir.types import DType, ElementType, PointerType, Shape, TileType
