"""The instructions by which one thread has the copy engine move a box of a descriptor's array."""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32, I64
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.layouts.boxes import row_dim
from torch_tiles.codegen.nvptx.layouts.tensor_maps import TENSOR_MAP_BYTES, TensorMap
from torch_tiles.ir import Op
from torch_tiles.ir.descriptors import Descriptor, offsets_of

_FAR_OUTSIDE = 1 << 30
_OWN_SPACE_VERSION = 86  # of PTX. Before it a copy's target is named as the cluster's, which some GPUs do slowly


def made_map(context: Context, op: Op) -> ll.Value:
    """The address of a map that `maps.py` makes."""
    number = list(context.kernel.made_maps).index((Descriptor.of(op), op.attributes["box"]))
    return context.builder.add(
        context.builder.load(context.variable("leased maps", I64(0))), I64(number * TENSOR_MAP_BYTES)
    )


class Copier:
    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.op, builder, scalar = context, op, context.builder, context.registers.scalar
        array, self.corner = op.attributes["array"], [scalar(each) for each in offsets_of(op)]
        self.map = context.tensor_maps[TensorMap(array, op.attributes["box"])] if array else made_map(context, op)
        # A map has at least one element along each dimension, so for an empty array the box goes where that is not.
        sizes = (builder.icmp_signed(">", scalar(size), I32(0)) for size in Descriptor.of(op).sizes)
        self.corner[0] = context.arithmetic.choose(context.arithmetic.all_of(*sizes), self.corner[0], I32(_FAR_OUTSIDE))

    def _coordinates(self, row: ll.Value, column: ll.Value) -> list[ll.Value]:
        steps = {row_dim(self.op.attributes["block"]): row, len(self.corner) - 1: column}
        return [self.context.builder.add(at, steps.get(dim, I32(0))) for dim, at in enumerate(self.corner)][::-1]

    def _place(self, first: int) -> str:
        """The text for the map and its coordinates, which are the operands from `first` on."""
        return f"[${first}, {{{', '.join(f'${first + 1 + dim}' for dim in range(len(self.corner)))}}}]"

    def load(
        self, target: ll.Value, row: ll.Value, column: ll.Value, mbarrier: ll.Value, blocks: ll.Value | None = None
    ) -> None:
        """With `blocks`, a mask of the cluster's, the box goes to the same place in each."""
        is_own = blocks is None and self.context.arch.ptx_version >= _OWN_SPACE_VERSION
        name = f"cp.async.bulk.tensor.{len(self.corner)}d.shared::{'cta' if is_own else 'cluster'}.global"
        name += ".mbarrier::complete_tx::bytes" + ("" if blocks is None else ".multicast::cluster")
        text = f"{name} [$0], {self._place(2)}, [$1]{'' if blocks is None else f', {blocks.constant}'};"
        ptx.assembly(
            self.context.builder, text, [], [target, mbarrier, self.map, *self._coordinates(row, column)], pure=False
        )

    def store(self, source: ll.Value, row: ll.Value, column: ll.Value, when: ll.Value) -> None:
        kind, rank = self.op.attributes.get("kind"), len(self.corner)
        name = (
            f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.{kind}"
            if kind
            else f"cp.async.bulk.tensor.{rank}d.global.shared::cta"
        )
        operands = [source, self.map, *self._coordinates(row, column)]
        ptx.guarded(self.context.builder, f"{name}.bulk_group {self._place(1)}, [$0];", operands, when)
