"""Decides which values to compute twice, and which early, so that a thread holds few registers.

    x = load(src).to(float32)           128 elements: 64 registers as loaded, 128 when widened
    centred = x - mean(x)[:, None]
    store(dst, centred * rsqrt(mean(centred * centred))[:, None])

Across each reduction only the loaded words stay. `x` and `centred` are then computed again, for an instruction each.
"""

from __future__ import annotations

from torch_tiles.codegen.nvptx.layouts.registers import Layout
from torch_tiles.ir import OPS, Op, Value
from torch_tiles.ir.types import float32

_CHEAP_OPCODES = ("add", "sub", "mul", "fma", "neg")
_MOST_INSTRUCTIONS = 4  # to compute one element again
_FEWEST_ELEMENTS = 64  # with fewer widened elements a thread, registers do not limit the warps that run
_MOST_SOURCES = 6


class Rematerializer:
    def __init__(self, layouts: dict[Value, Layout]) -> None:
        self._layouts = layouts
        self._costs: dict[Value, int] = {}
        self._sources: dict[Value, frozenset[Value]] = {}

    def note(self, op: Op) -> bool:
        """Note an op that is computed on demand. True if it must not wait, since that would keep many tiles alive."""
        if not op.results[0].shape or op.opcode not in OPS or not OPS[op.opcode].elementwise:
            return False
        tiles = [value for value in op.operands if not value.producer or value.producer.opcode != "broadcast"]
        if _widens_a_load(op):
            self._costs[op.result] = 1
        elif op.opcode in _CHEAP_OPCODES and tiles and all(value in self._costs for value in tiles):
            cost = 1 + sum(self._costs[value] for value in set(tiles))
            if cost <= _MOST_INSTRUCTIONS:
                self._costs[op.result] = cost
        sources = frozenset().union(*(self._sources.get(value, {value}) for value in tiles))
        if len(sources) > _MOST_SOURCES and op.result.dtype.is_floating() and not op.result.element.is_ptr():
            return True
        self._sources[op.result] = sources
        return False

    def worth_forgetting(self, held: list[Value]) -> list[Value]:
        """Those of the values now in registers that should be computed again after a reduction."""
        cheap = [value for value in held if value in self._costs]
        widened = sum(self._layouts[value].register_count for value in cheap if self._costs[value] == 1)
        return cheap if widened >= _FEWEST_ELEMENTS else []


def _widens_a_load(op: Op) -> bool:
    if op.opcode != "cast" or op.result.dtype != float32:
        return False
    source = op.operands[0]
    is_half = source.dtype.is_floating() and source.dtype.bits == 16
    return is_half and source.producer is not None and source.producer.opcode == "load"
