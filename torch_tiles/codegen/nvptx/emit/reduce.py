"""Reductions: first over each thread's registers, then by shuffles, then through shared memory.

Summing [4096] on 8 warps of 2 blocks, with 8 elements a thread:

    registers   7 adds, as a tree
    lanes       5 butterfly shuffles, which leave the warp's sum in every lane
    warps       lanes 0 and 1 store that sum to block 0 and block 1, which wait; 16 lanes load one sum each
    lanes       4 more shuffles

Every thread ends with the same bits. A combiner that is one plain op has an identity, which stands in for the
padding. Any other is applied only where its right operand exists, and the first lane's result is sent to the rest.

Where the result's layout shares many totals out among lanes, each shuffle serves two: a lane sends the one that its
partner keeps. That is a reduce-scatter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32, intrinsic
from torch_tiles.codegen.nvptx.emit.cluster import MbarrierExchange
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import itemsize, scalar
from torch_tiles.codegen.nvptx.emit.ptx import TRUE, Address, known
from torch_tiles.codegen.nvptx.layouts.registers import Offsets
from torch_tiles.codegen.nvptx.passes.allocate_shared import Exchange
from torch_tiles.codegen.nvptx.passes.merge_reductions import identities_of
from torch_tiles.ir import Op, Value
from torch_tiles.ir.types import float32, float64

Values = list[ll.Value]  # one for each operand

_FEW_PARTS = 4  # which each thread reads for itself sooner than lanes can share them
_INDEPENDENT_CHAINS = 4  # of multiply-adds in a thread, since each takes four cycles
_LONGEST_CHAIN = 16  # rounding errors grow with it


class _Reduction:
    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.op, self.thread, self.cta = context, op, context.thread, context.cta
        self.axis, self.layout = op.attributes["axis"], context.layouts[op.operands[0]]
        numbers, dtypes = identities_of(op.regions[0]), [result.dtype for result in op.results]
        self.identity = None if numbers is None else list(map(context.arithmetic.constant, numbers, dtypes))
        positions = self.layout.positions(self.axis)
        self.result_layout = context.layouts[op.results[0]]
        self.scattered = [position for position in positions if self.result_layout.threads[position].dim is not None]
        self.lanes = [p for p in positions if p in self.cta.lanes and p not in self.scattered]
        self.beyond = [position for position in positions if position not in self.cta.lanes]

    def run(self) -> list[Values]:
        over_registers = self._over_registers()
        totals = [self._scatter(over_registers, at, self.scattered) for at in self.result_layout.offsets]
        if self.lanes:
            steps = [(position, self.layout.threads[position].stride) for position in self.lanes]
            totals = [self._over_lanes(total, steps, self._exists) for total in totals]
        if not self.beyond:
            return totals
        waiting, exchanges = iter(totals), self.op.attributes["exchanges"]
        return [total for each in exchanges for total in self._over_warps(each, [*islice(waiting, each.members)])]

    def _exists(self, offset: int) -> ll.Value:
        return self.thread.inside(self.layout, self.axis, offset)

    def _combine(self, left: Values, right: Values, right_exists: ll.Value = TRUE) -> Values:
        both = self.context.apply(self.op.regions[0], left, right)
        return [self.context.arithmetic.choose(right_exists, *pair) for pair in zip(both, left, strict=True)]

    def _tree(
        self, offsets: Sequence[int], fetch: Callable[[int], Values], exists: Callable[[int], ll.Value]
    ) -> Values:
        """Padding lies at the end, so a half exists if its first element does."""
        if len(offsets) == 1:
            if self.identity is None:
                return fetch(offsets[0])
            pairs = zip(fetch(offsets[0]), self.identity, strict=True)
            return [self.context.arithmetic.choose(exists(offsets[0]), *pair) for pair in pairs]
        half = 1 << ((len(offsets) - 1).bit_length() - 1)  # the largest power of two below the length
        left, right = self._tree(offsets[:half], fetch, exists), self._tree(offsets[half:], fetch, exists)
        return self._combine(left, right, exists(offsets[half]) if self.identity is None else TRUE)

    def _over_registers(self) -> dict[Offsets, Values]:
        axis, registers = self.axis, self.context.registers
        lines: dict[Offsets, dict[int, int]] = defaultdict(dict)
        for register, at in enumerate(self.layout.offsets):
            if at[axis] < self.layout.shape[axis]:
                lines[at[:axis] + at[axis + 1 :]][at[axis]] = register

        def total(line: dict[int, int]) -> Values:
            if self._sums_products():
                return self._multiply_add(list(line.values()), -(-_INDEPENDENT_CHAINS // len(lines)))
            return self._tree(
                sorted(line), lambda at: [registers.scalar(v, line[at]) for v in self.op.operands], self._exists
            )

        return {at: total(lines[at]) for at in self.layout.without(axis).offsets}

    def _scatter(self, totals: dict[Offsets, Values], at: Offsets, positions: list[int]) -> Values:
        """The total over the lanes that differ in these digits, of the element that this lane keeps."""
        if not positions:
            return totals[at]
        (*rest, position), choose = positions, self.context.arithmetic.choose
        _, dim, stride = self.result_layout.threads[position]
        further = tuple(offset + (stride if place == dim else 0) for place, offset in enumerate(at))
        pairs = list(zip(self._scatter(totals, at, rest), self._scatter(totals, further, rest), strict=True))
        is_first = self.thread.is_first([position])
        theirs = [self.thread.shuffle("bfly", choose(is_first, far, near), 1 << position) for near, far in pairs]
        return self._combine([choose(is_first, near, far) for near, far in pairs], theirs)

    def _sums_products(self) -> bool:
        """Whether each operand is a product that may be contracted with its sum, as `contract_products` does."""
        sums = (value.producer for value in self.op.regions[0].yielded)
        may_contract = self.context.kernel.function.options.enable_fp_fusion and not self.layout.has_padding(self.axis)
        if not (may_contract and self.identity and all(op and op.opcode == "add" for op in sums)):
            return False
        return all(value.dtype in (float32, float64) and self._is_product(value) for value in self.op.operands)

    def _is_product(self, value: Value) -> bool:
        op = value.producer
        if op is None or self.context.uses[value] > 1:
            return False
        return self._is_product(op.operands[0]) if op.opcode == "reshape" else op.opcode == "mul"

    def _factors(self, product: Value, register: int) -> list[ll.Value]:
        places = self.context.registers.inputs(product, register)
        return (
            self._factors(*places[0]) if len(places) == 1 else [self.context.registers.scalar(*each) for each in places]
        )

    def _multiply_add(self, line: list[int], fewest_chains: int) -> Values:
        builder, registers = self.context.builder, self.context.registers
        chains = min(len(line), max(fewest_chains, len(line) // _LONGEST_CHAIN))

        def chain(product: Value, first: int) -> ll.Value:
            total = registers.scalar(product, line[first])
            for register in line[first + chains :: chains]:
                total = intrinsic(builder, "fma", *self._factors(product, register), total)
            return total

        return self._tree(range(chains), lambda first: [chain(v, first) for v in self.op.operands], lambda _: TRUE)

    def _over_lanes(self, total: Values, steps: list[tuple[int, int]], exists: Callable[[int], ll.Value]) -> Values:
        """Each step is a lane digit and how far ahead the partner's first element lies."""
        for position, stride in steps:
            theirs = [self.thread.shuffle("bfly", value, 1 << position) for value in total]
            total = self._combine(total, theirs, exists(stride) if self.identity is None else TRUE)
        if self.identity is not None or not steps:
            return total
        first = self.thread.peer([position for position, _ in steps], I32(0))
        return [self.thread.shuffle("idx", value, first) for value in total]

    def _over_warps(self, exchange: Exchange, totals: list[Values]) -> list[Values]:
        shared, thread, index = self.context.shared, self.thread, self.context.arithmetic.index
        apart, starts, parts = exchange.apart, exchange.offsets, self.cta.count(self.beyond)
        row, types = self.cta.count(apart), [value.type for value in totals[0]]
        mbarrier = MbarrierExchange(self.context, exchange.slots) if exchange.slots else None
        origin = mbarrier.slot if mbarrier else I32(0)

        def addresses(part: ll.Value, block: ll.Value | None = None) -> Callable[[int, int], list[Address]]:
            slot = index("add", index("mul", part, row), thread.number(apart))
            bases = [shared.base(index("add", index("mul", slot, itemsize(t)), origin), block) for t in types]
            return lambda result, further: [
                Address(base, start + (result * parts + further) * row * itemsize(type_))
                for base, start, type_ in zip(bases, starts, types, strict=True)
            ]

        with shared.writing(exchange):
            for block, when in self._destinations():
                place = addresses(thread.number(self.beyond), block)
                for result, total in enumerate(totals):
                    for address, value in zip(place(result, 0), total, strict=True):
                        if mbarrier:
                            mbarrier.send(block, address, value, when)
                        else:
                            shared.write(address, [value], when, exchange.remote_writes)
            if mbarrier:
                mbarrier.wait(sum(exchange.sizes))

        present = sum(origin < self.layout.shape[self.axis] for origin in self._part_origins())
        helpers = self.lanes[: present.bit_length() - 1] if present > _FEW_PARTS else []
        mine, place = thread.number(helpers), addresses(thread.number(helpers))

        def exists(further: int) -> ll.Value:
            return index("lt", mine, present - further)

        def gathered(result: int) -> Values:
            def fetch(further: int) -> Values:
                pairs = zip(place(result, further), types, strict=True)
                return [scalar(thread.builder, *shared.read(address, t, 1, exists(further))) for address, t in pairs]

            total = self._tree(range(0, present, 1 << len(helpers)), fetch, exists)
            return self._over_lanes(total, [(position, 1 << i) for i, position in enumerate(helpers)], lambda _: TRUE)

        return [gathered(result) for result in range(len(totals))]

    def _part_origins(self) -> list[int]:
        origins = [0]
        for size, _, stride in (self.layout.threads[position] for position in self.beyond):
            origins = [origin + step * stride for step in range(size) for origin in origins]
        return origins

    def _destinations(self) -> list[tuple[ll.Value | None, ll.Value]]:
        """The block that this thread stores its warp's part to, and whether it does. Lanes share out the blocks."""
        thread, arithmetic, cta = self.thread, self.context.arithmetic, self.cta
        replicas = [position for position in self.layout.positions(None) if position not in cta.blocks]
        blocks = [position for position in self.beyond if position in cta.blocks]
        if not blocks:
            return [(None, thread.is_first(sorted(replicas + self.lanes)))]
        found: list[tuple[ll.Value | None, ll.Value]] = []
        for first in range(0, cta.count(blocks), cta.count(self.lanes)):
            number = arithmetic.index("add", thread.number(self.lanes), first)
            exists = arithmetic.index("lt", number, cta.count(blocks))
            block = thread.peer(blocks, number if known(exists) else arithmetic.choose(exists, number, I32(0)))
            found.append((block, arithmetic.all_of(thread.is_first(replicas), exists)))
        return found


def emit_reduce(context: Context, op: Op) -> None:
    for result, registers in zip(op.results, zip(*_Reduction(context, op).run(), strict=True), strict=True):
        context.registers.define(result, registers)
    context.registers.make_room(context.registers.scalar(op.results[0]))
