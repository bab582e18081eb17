"""What one thread knows of its place: its digits, its elements' coordinates, and its neighbours in the warp."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.llvm import I1, I32, I64
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.arithmetic import GpuArithmetic
from torch_tiles.codegen.nvptx.emit.packing import from_bits, itemsize, to_bits
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape, Layout
from torch_tiles.devices import GRID_LIMITS, WARP_SIZE

Weights = tuple[tuple[int, int], ...]


class Thread:
    def __init__(self, arithmetic: GpuArithmetic, cta: BlockShape, entry: ll.Block, threads: int) -> None:
        self.arithmetic, self.builder, self.cta = arithmetic, arithmetic.builder, cta
        self.threads = threads  # in the block, which has more than the program's if its warps have roles
        self.entry = entry  # stays open, so that what is computed once there is seen everywhere
        self._special: dict[str, ll.Value] = {}
        self._sums: dict[Weights, ll.Value] = {(): I32(0)}
        self._uniform: dict[ll.Value, ll.Value] = {}
        self._warp: ll.Value | None = None

    def special(self, name: str, limit: int) -> ll.Value:
        """A special register, such as tid.x, whose value is below `limit`."""
        if name not in self._special:
            with self.builder.goto_block(self.entry):
                value = llvm.call(self.builder, f"llvm.nvvm.read.ptx.sreg.{name}", I32)
            value.set_metadata("range", self.builder.module.add_metadata([I32(0), llvm.constant(I32, limit)]))
            self._special[name] = self.arithmetic.bound(value, 0, limit - 1)
        return self._special[name]

    def program_id(self, axis: int) -> ll.Value:
        return self._in_programs("ctaid", axis, GRID_LIMITS[axis])

    def num_programs(self, axis: int) -> ll.Value:
        return self._in_programs("nctaid", axis, GRID_LIMITS[axis] + 1)

    def _in_programs(self, name: str, axis: int, limit: int) -> ll.Value:
        """Reading %clusterid instead would cost a division by a number that the assembler takes for unknown."""
        blocks = self.special(f"{name}.{'xyz'[axis]}", limit)
        return blocks if axis or self.cta.num_ctas == 1 else self.arithmetic.index("div", blocks, self.cta.num_ctas)

    def zero_after(self, value: ll.Value) -> ll.Value:
        """A zero that the assembler cannot know for one, so what uses it stays behind `value`."""
        builder = self.builder
        (size,) = ptx.assembly(builder, "mov.u32 $0, %dynamic_smem_size;", [I32], [], pure=True)
        return builder.and_(builder.ashr(size, I32(31)), builder.trunc(to_bits(builder, value, I64), I32))

    def weighted(self, weights: Iterable[tuple[int, int]]) -> ll.Value:
        """The sum of this thread's digits, given as (position, weight)."""
        key = tuple(sorted(pair for pair in weights if pair[1]))
        if key not in self._sums:
            with self.builder.goto_block(self.entry):
                self._sums[key] = self._sum(key)
        return self._sums[key]

    def uniform(self, weights: Iterable[tuple[int, int]]) -> ll.Value:
        """The same for digits of the warps, in a way that shows the assembler that all lanes agree."""
        total = self.weighted(weights)
        if ptx.known(total) is None and total not in self._uniform:
            with self.builder.goto_block(self.entry):
                self._uniform[total] = self.shuffle("idx", total, 0)
        return self._uniform.get(total, total)

    def warp(self) -> ll.Value:
        """Its number in the block."""
        if self._warp is None:
            with self.builder.goto_block(self.entry):
                self._warp = self.shuffle(
                    "idx", self.builder.udiv(self.special("tid.x", self.threads), I32(WARP_SIZE)), 0
                )
        return self._warp

    def role(self) -> ll.Value:
        """The number of its consumer, or one that is past them all."""
        return self.builder.udiv(self.warp(), I32(self.cta.num_warps))

    def elected(self, among: ll.Value = ptx.TRUE) -> ll.Value:
        """True in one thread of each warp that meets the condition: always the same, as the assembler can tell."""
        (chosen,) = ptx.assembly(self.builder, "elect.sync _|$0, -1;", [I1], [], pure=False)
        return self.arithmetic.all_of(among, chosen)

    def _sum(self, weights: Weights) -> ll.Value:
        cta, builder = self.cta, self.builder
        fields: list[list[int]] = []  # neighbouring digits that read as one number: first, last, size and weight
        for position, weight in weights:
            follows = fields and fields[-1][1] == position - 1 and position != cta.blocks.start
            if follows and fields[-1][2] * fields[-1][3] == weight:
                fields[-1][1:3] = position, fields[-1][2] * cta.radices[position]
            else:
                fields.append([position, position, cta.radices[position], weight])
        total = I32(0)
        for first, _, size, weight in fields:
            in_cluster = first in cta.blocks
            count = cta.num_ctas if in_cluster else self.threads
            value = self.special("cluster.ctarank" if in_cluster else "tid.x", count)
            if cta.weight(first) > 1:
                value = builder.udiv(value, I32(cta.weight(first)))
            if cta.weight(first) * size < count:
                value = builder.urem(value, I32(size))
            value = self.arithmetic.index("mul", self.arithmetic.bound(value, 0, size - 1), weight)
            total = self.arithmetic.index("add", value, total)
        return total

    def number(self, positions: Sequence[int], unit: int = 1) -> ll.Value:
        """Some of the digits read as one number, least significant first, times `unit`."""
        return self.weighted((p, unit * self.cta.count(positions[:i])) for i, p in enumerate(positions))

    def is_first(self, positions: Sequence[int]) -> ll.Value:
        return self.arithmetic.index("eq", self.number(positions), 0) if positions else ptx.TRUE

    def coordinate(self, layout: Layout, dim: int, offset: int = 0) -> ll.Value:
        origin = self.weighted((p, digit.stride) for p, digit in enumerate(layout.threads) if digit.dim == dim)
        return self.arithmetic.index("add", origin, offset)

    def inside(self, layout: Layout, dim: int, offset: int) -> ll.Value:
        """Whether the element at a register's offset is not padding along a dimension."""
        return self.arithmetic.index("lt", self.coordinate(layout, dim), layout.shape[dim] - offset)

    def holds(self, layout: Layout, register: int) -> ll.Value:
        """Whether a register is not padding."""
        offsets = enumerate(layout.offsets[register])
        return self.arithmetic.all_of(*(self.inside(layout, dim, at) for dim, at in offsets if layout.has_padding(dim)))

    def shuffle(self, mode: str, value: ll.Value, lane: ll.Value | int) -> ll.Value:
        """Another lane's value: with `idx` that of the lane, and with `bfly` that of this lane xor the number."""
        builder, lane = self.builder, I32(lane) if isinstance(lane, int) else lane

        def moved(word: ll.Value) -> ll.Value:
            text = f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;"
            return ptx.assembly(builder, text, [I32], [word, lane], pure=False)[0]

        if itemsize(value.type) < 8:
            return from_bits(builder, moved(to_bits(builder, value, I32)), value.type)
        bits = to_bits(builder, value)
        halves = (builder.trunc(half, I32) for half in (bits, builder.lshr(bits, I64(32))))
        low, high = (builder.zext(moved(half), I64) for half in halves)
        return from_bits(builder, builder.or_(low, builder.shl(high, I64(32))), value.type)

    def peer(self, positions: Sequence[int], number: ll.Value) -> ll.Value:
        """The lane (or block) that is this one but for some digits, which read as `number` there."""
        cta, index = self.cta, self.arithmetic.index
        group = cta.lanes if positions[0] in cta.lanes else cta.blocks
        peer = self.weighted((position, cta.weight(position)) for position in group if position not in positions)
        if list(positions) == list(range(positions[0], positions[0] + len(positions))):
            return index("add", index("mul", number, cta.weight(positions[0])), peer)
        for i, position in enumerate(positions):
            digit = index("rem", index("div", number, cta.count(positions[:i])), cta.radices[position])
            peer = index("add", index("mul", digit, cta.weight(position)), peer)
        return peer
