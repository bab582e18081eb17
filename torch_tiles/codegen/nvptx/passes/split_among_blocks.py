"""With num_ctas=2, gives each block of the cluster one half of a program that multiplies blocks of descriptors.

    a = descriptor_load(A, row, k)         [256, 64]           a = descriptor_load(A, row + half * 128, k)    [128, 64]
    b = descriptor_load(B, k, column)      [64, 256]    ->     b = descriptor_load(B, k, column)              multicast
    total = dot(a, b, total)                                   total = dot(a, b, total)
    descriptor_store(C, row, column, total)                    descriptor_store(C, row + half * 128, column, total)

Each store is cut across its longer side, and the cut is followed back through all that leads to it. Both blocks need
what is left whole, so each loads half of that for both. From here on the passes see a program of one block. If the cut
meets an op that it cannot pass, such as a sum across it, the kernel stays as it is.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from torch_tiles.codegen.nvptx.layouts.registers import BlockShape
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import blocks_of, copy_block, copy_op
from torch_tiles.codegen.nvptx.passes.slicing import REPEATABLE, Dependences
from torch_tiles.ir import OPS, Block, Effect, Op, Shape, TileType, Value, make_op
from torch_tiles.ir.ops import CONTROL_FLOW
from torch_tiles.ir.provenance import alias_groups, written_groups
from torch_tiles.ir.types import int32

_STORES = ("store", "descriptor_store", "descriptor_reduce")


class _Uncuttable(Exception):
    def __init__(self, op: Op) -> None:
        super().__init__(f"the {op.opcode}" + (f" on line {op.location.line}" if op.location else ""))


def split_among_blocks(kernel: KernelIR) -> None:
    if kernel.cta.num_ctas != 2 or not kernel.arch.has_wgmma:
        return
    if not {"dot", "descriptor_load"} <= {op.opcode for op in kernel.body.walk()}:
        return
    function = replace(kernel.function, body=copy_block(kernel.body, {}))
    groups, written = alias_groups(function), written_groups(function)
    try:
        for op in function.body.walk():
            effect = OPS[op.opcode].effect
            if effect == Effect.READ:  # one block could read what the other writes
                is_safe = groups[op.operands[0]].isdisjoint(written) and not op.attributes.get("volatile")
            else:
                is_safe = op.opcode in (*_STORES, *REPEATABLE, "yield") or (
                    not effect and op.attributes.get("pure", True)
                )
            if not is_safe:
                raise _Uncuttable(op)
        _Cutter(function.body).run()
    except _Uncuttable as culprit:
        kernel.notes.append(f"both blocks of a cluster compute each whole dot, since {culprit} cannot be cut in two")
        return
    kernel.function, kernel.cta, kernel.cluster = function, BlockShape(kernel.cta.num_warps), 2


def _halved(shape: Shape, dim: int) -> Shape:
    return (*shape[:dim], shape[dim] // 2, *shape[dim + 1 :])


class _Cutter:
    def __init__(self, body: Block) -> None:
        self.body, self.owners = body, Dependences(body).owners
        self.blocks = {op: block for block in blocks_of(body) for op in block.ops}
        self.halves: dict[tuple[Value, int], Value] = {}

    def run(self) -> None:
        ops, first = list(self.body.walk()), self.body.ops[0]
        self.two = self._add(first, "constant", value=2, dtype=int32)
        self.half = self._add(first, "rem", self._add(first, "program_id", axis=0), self.two)
        for op in ops:
            if op.opcode in ("program_id", "num_programs") and op.attributes["axis"] == 0:
                op.opcode, op.operands, op.attributes = "div", [self._add(op, op.opcode, axis=0), self.two], {}
        stores = [op for op in ops if op.opcode in _STORES]
        tiles = [op.operands[0 if op.opcode == "store" else -1] for op in stores]
        long_dims = [[dim for dim, size in enumerate(tile.shape) if size > 1] for tile in tiles]
        is_wide = all(len(d) == 2 and t.shape[d[0]] < t.shape[d[1]] for t, d in zip(tiles, long_dims, strict=True))
        for op, dims in zip(stores, long_dims, strict=True):
            if not dims:
                raise _Uncuttable(op)
            op.operands, op.attributes = self._cut_operands(op, dims[is_wide])
        for op in ops:
            if op.opcode == "descriptor_load":
                op.attributes["is_common"] = True
        # What was cut is still there whole, also among the values that loops carry.
        effects = [op for op in ops if OPS[op.opcode].effect & ~Effect.READ and op.opcode != "yield"]
        self.body.ops = Dependences(self.body).slice(effects).copy(self.body.ops, None, {})

    def _add(self, before: Op, opcode: str, *operands: Value, **attributes: Any) -> Value:
        block = self.blocks[before]
        block.ops.insert(block.ops.index(before), op := make_op(opcode, operands, before.location, **attributes))
        return op.result

    def _start(self, op: Op, size: int) -> Value:
        """Of this block's half."""
        return self._add(op, "mul", self.half, self._add(op, "constant", value=size // 2, dtype=int32))

    def _cut_operands(self, op: Op, dim: int) -> tuple[list[Value], dict[str, Any]]:
        operands, attributes = (
            [self._cut(each, dim) if each.shape else each for each in op.operands],
            dict(op.attributes),
        )
        if block := attributes.get("block"):
            at = 2 * len(block) + dim
            operands[at] = self._add(op, "add", operands[at], self._start(op, block[dim]))
            attributes["block"] = _halved(block, dim)
        return operands, attributes

    def _cut(self, value: Value, dim: int) -> Value:
        """This block's half of the tile."""
        if (value, dim) not in self.halves:
            op = self.owners[value]
            if value.shape[dim] % 2:
                raise _Uncuttable(op)
            if op.opcode in CONTROL_FLOW:
                self._cut_carried(op, value, dim)
            elif op.opcode in ("reduce", "split"):
                whole = dim + (dim >= op.attributes.get("axis", len(value.shape)))
                copy = make_op(
                    op.opcode,
                    [self._cut(each, whole) for each in op.operands],
                    op.location,
                    copy_op(op, {}).regions,
                    **op.attributes,
                )
                self.blocks[op].ops.insert(self.blocks[op].ops.index(op), copy)
                self.halves.update({(old, dim): new for old, new in zip(op.results, copy.results, strict=True)})
            else:
                self.halves[value, dim] = self._cut_result(op, dim)
        return self.halves[value, dim]

    def _cut_result(self, op: Op, dim: int) -> Value:
        if len(op.results) > 1 or op.opcode == "inline_asm":
            raise _Uncuttable(op)
        if OPS[op.opcode].elementwise or op.opcode in ("load", "descriptor_load"):
            operands, attributes = self._cut_operands(op, dim)
            return self._add(op, op.opcode, *operands, **attributes)
        before, after = op.operands[0].shape if op.operands else (), op.result.shape
        halved = _halved(after, dim)
        match op.opcode:
            case "arange":
                start = self._add(op, "broadcast", self._start(op, after[0]), shape=halved)
                return self._add(
                    op, "add", start, self._add(op, "arange", start=op.attributes["start"], size=halved[0])
                )
            case "broadcast":
                source = self._cut(op.operands[0], dim) if before and before[dim] > 1 else op.operands[0]
                return self._add(op, "broadcast", source, shape=halved)
            case "permute":
                return self._add(op, "permute", self._cut(op.operands[0], op.attributes["order"][dim]), **op.attributes)
            case "expand_dims":
                source = self._cut(op.operands[0], dim - (dim > op.attributes["axis"]))
                return self._add(op, "expand_dims", source, **op.attributes)
            case "reshape":
                for source_dim, size in enumerate(before):
                    if size > 1 and math.prod(before[:source_dim]) == math.prod(after[:dim]):
                        return self._add(op, "reshape", self._cut(op.operands[0], source_dim), shape=halved)
            case "join" if dim < len(before):
                return self._add(op, "join", *(self._cut(each, dim) for each in op.operands))
            case "dot" if len(after) == 2:
                operands = [each if at == 1 - dim else self._cut(each, dim) for at, each in enumerate(op.operands)]
                return self._add(op, "dot", *operands, **op.attributes)
        raise _Uncuttable(op)

    def _cut_carried(self, op: Op, value: Value, dim: int) -> None:
        """The loop or the branch passes the half along beside the whole."""
        if op.opcode == "while":
            raise _Uncuttable(op)
        lists = [op.results] if op.opcode == "if" else [op.results, op.regions[0].arguments[1:]]
        at = next(values.index(value) for values in lists if value in values)
        halved = TileType(value.element, _halved(value.shape, dim))
        op.results.append(self.halves.setdefault((op.results[at], dim), Value(halved, op)))
        sources = [(region.yielded, at) for region in op.regions]
        if op.opcode == "for":
            arguments = op.regions[0].arguments
            arguments.append(self.halves.setdefault((arguments[1 + at], dim), Value(halved)))
            sources.append((op.operands, 3 + at))
        places = [len(values) for values, _ in sources]
        for values, source in sources:  # places first, since cutting may add further values to this very loop
            values.append(values[source])
        for (values, _), place in zip(sources, places, strict=True):
            values[place] = self._cut(values[place], dim)
