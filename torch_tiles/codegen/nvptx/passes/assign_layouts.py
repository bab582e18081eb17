"""Gives every value one layout, by copying the function.

A walk from the last op to the first collects the layouts that each value is wanted in. A value that arises in
none (see `infer_layouts.py`) is then made once for each of them, and any other is made once and converted:

    mask = rows < n                  mask.1 = rows.1 < n;  mask.2 = rows.2 < n
    x = load(src, mask)        ->    x.1 = load(src.1, mask.1)
    store(dst, x, mask)              x.2 = convert(x.1);  store(dst.2, x.2, mask.2)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch_tiles.codegen.nvptx.layouts.boxes import boxed_buffer
from torch_tiles.codegen.nvptx.layouts.registers import Layout
from torch_tiles.codegen.nvptx.passes.infer_layouts import LayoutInference, frequencies
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.ir import OPS, Block, Effect, Op, Value, effect_of
from torch_tiles.ir.ops import CONTROL_FLOW, DOTS, FOLDS
from torch_tiles.ir.provenance import alias_groups

_BARRIER_BYTES = 1024  # what shared memory moves, twice, in the time of a barrier
_LOAD_DISCOUNT = 0.5  # a copy takes a loaded tile to shared memory without passing through registers
_MOST_PRICED = 32  # values behind one op, which keeps the pass linear


class _Placement(NamedTuple):
    operands: Sequence[Layout]
    results: Sequence[Layout]
    opcode: str | None = None  # if not the op's own


def assign_layouts(kernel: KernelIR) -> None:
    placer = _Placer(LayoutInference(kernel), kernel.body)
    placer.place_block(kernel.body, [])
    kernel.function.body = _Copier(kernel, placer).copy_block(kernel.body)


class _Placer:
    def __init__(self, inferred: LayoutInference, body: Block) -> None:
        self.frequency = frequencies(body)
        self.inferred, self.scalar = inferred, inferred.cta.replicated()
        self.wanted: dict[Value, tuple[Layout, ...]] = defaultdict(tuple)
        self.placements: dict[Op, list[_Placement]] = {}
        self.arguments: dict[Value, Layout] = {}

    def place_block(self, block: Block, yielded: Sequence[Layout | None]) -> None:
        for op in reversed(block.ops):
            if op.opcode == "yield":
                self.placements[op] = [_Placement([layout or self.scalar for layout in yielded], [])]
                self._want(op.operands, yielded)
                continue
            self.placements[op] = self._place(op)
            for placement in self.placements[op]:
                self._want(op.operands, placement.operands)

    def _want(self, values: Sequence[Value], layouts: Sequence[Layout | None]) -> None:
        for value, layout in zip(values, layouts, strict=True):
            if layout is not None and layout not in self.wanted[value]:
                self.wanted[value] += (layout,)

    def _place(self, op: Op) -> list[_Placement]:
        inferred = self.inferred
        wanted = list(dict.fromkeys(layout for result in op.results for layout in self.wanted[result]))

        def throughout(layout: Layout) -> _Placement:
            return _Placement([layout] * len(op.operands), [layout] * len(op.results))

        if op.opcode in CONTROL_FLOW:
            return [self._place_control_flow(op)]
        if op.opcode == "assume" or not (wanted or effect_of(op) & ~Effect.READ):
            return []
        if op.opcode in ("store", "atomic", "atomic_cas"):
            offered = [layout for value in (*op.operands[1:], op.operands[0]) for layout in inferred[value]]
            return [throughout(inferred.for_access(op, inferred[op.result] if op.results else offered))]
        if op.opcode in FOLDS:
            self.place_block(op.regions[0], [self.scalar] * len(op.results))
            layout = inferred.first(op.operands, op.operands[0].shape)
            result = inferred.after_reducing(op, layout) if op.opcode == "reduce" else layout
            return [_Placement([layout] * len(op.operands), [result] * len(op.results))]
        if op.opcode in DOTS:
            plan = inferred.dots[op]
            return [_Placement([plan.a, plan.b, plan.total], [plan.total])]
        if op.opcode == "read_shared":
            return [_Placement([self.scalar], [layout]) for layout in wanted]
        if op.opcode == "gather_shared":
            return [_Placement([self.scalar, layout], [layout]) for layout in wanted]
        if op.opcode in ("copy", "write_shared", "descriptor_store", "descriptor_reduce"):
            return [self._place_shared_write(op)]
        if op.opcode == "wait_dots":
            layouts = [inferred[result][0] for result in op.results]
            return [_Placement(layouts, layouts)]
        if not op.results:
            return [_Placement([inferred.first([value], value.shape) for value in op.operands], [])]
        if op.opcode == "gather":
            (layout,) = inferred[op.result]
            return [_Placement([inferred.first(op.operands[:1], op.operands[0].shape), layout], [layout])]
        layouts = self._where_to_compute(op, wanted)
        if op.opcode == "load":
            layouts = list(dict.fromkeys(inferred.for_access(op, [layout]) for layout in layouts))
        if op.opcode == "load" or OPS[op.opcode].elementwise or not op.operands:
            return [throughout(layout) for layout in layouts]
        return list({placement.results[0]: placement for placement in (self._view(op, at) for at in layouts)}.values())

    def _place_shared_write(self, op: Op) -> _Placement:
        tile, cta = op.operands[-1], self.inferred.cta
        buffer = op.attributes.get("buffer") or boxed_buffer("", tile.shape, tile.dtype)
        if op.opcode == "copy":
            layout = buffer.copy_layout(cta, op.attributes["run"])
        else:
            layout = next(iter(self.inferred[tile]), None) or buffer.write_layout(cta)
        return _Placement([layout if operand.shape else self.scalar for operand in op.operands], [])

    def _where_to_compute(self, op: Op, wanted: list[Layout]) -> list[Layout]:
        result = op.results[0]
        own = self.inferred[result]
        if not own:
            once = bool(effect_of(op) & Effect.OTHER)
            return (wanted[:1] or [self.inferred.plain(result.shape)]) if once else wanted
        if self.inferred.dots and OPS[op.opcode].elementwise and (cheapest := self._cheapest(op, wanted)):
            return [cheapest]
        if unconverted := [layout for layout in wanted if layout in own]:
            return unconverted[:1]
        if op.opcode == "load":
            return [self.inferred.for_access(op, [*wanted, *own])]
        source = op.operands[0]
        widens = op.opcode == "cast" and source.element.itemsize < result.element.itemsize
        moves_anyway = op.opcode == "reshape" and own[0].reshaped(source.shape) not in self.inferred[source]
        # A row's statistic is then converted where it is made, and not in each iteration of a loop of dots.
        hoists = op.opcode == "expand_dims" and bool(self.inferred.dots)
        return wanted if len(wanted) == 1 and (widens or moves_anyway or hoists) else [own[0]]

    def _cheapest(self, op: Op, wanted: list[Layout]) -> Layout | None:
        """Around dots most tiles are wanted in fragments. It may cost less to convert the operands than the result."""

        def total(layout: Layout) -> float:
            results = self._conversion(op.results[0]) * sum(each != layout for each in wanted)
            prices: dict[Value, float] = {}
            return results + sum(self._price(operand, layout, prices) for operand in set(op.operands))

        own = self.inferred[op.results[0]]
        return min([*(each for each in wanted if each in own), *own, *wanted], key=total) if wanted else None

    def _conversion(self, value: Value) -> float:
        return self.frequency[value] * (value.type.numel * value.element.itemsize + _BARRIER_BYTES)

    def _price(self, value: Value, layout: Layout, seen: dict[Value, float]) -> float:
        """What it would add to have the value in a layout too. What is `seen` has been paid for."""
        op, own = value.producer, self.inferred[value]
        if value in seen or not own or own == (layout,) or layout in self.wanted[value]:
            return 0
        price = seen[value] = self._conversion(value)
        if op is not None and op.opcode == "load":
            return 0 if self.inferred.for_access(op, [layout]) == layout else price * _LOAD_DISCOUNT
        if op is not None and OPS[op.opcode].elementwise and len(seen) < _MOST_PRICED:
            return min(price, sum(self._price(operand, layout, seen) for operand in op.operands))
        return price

    def _view(self, op: Op, layout: Layout) -> _Placement:
        """The operand's layout in which an op that only rearranges elements moves none."""
        source, last = op.operands[0], len(layout.shape) - 1
        match op.opcode:
            case "broadcast":
                return _Placement([layout.narrowed(source.shape)], [layout])
            case "expand_dims":
                return _Placement([layout.without(op.attributes["axis"])], [layout])
            case "permute":
                order = list(op.attributes["order"])
                return _Placement([layout.permuted([order.index(dim) for dim in range(len(order))])], [layout])
            case "join":
                halves = layout.without(last)
                return _Placement([halves] * 2, [halves.with_axis(last, 2) if layout.positions(last) else layout])
            case "split":
                return _Placement([layout.with_axis(last + 1, 2)], [layout] * 2)
        if before := layout.reshaped(source.shape):
            return _Placement([before], [layout])
        return _Placement([self.inferred.first([source], source.shape)], [layout], "convert")

    def _place_control_flow(self, op: Op) -> _Placement:
        count = len(op.results)
        receivers = [region.arguments[len(region.arguments) - count :] for region in op.regions if op.opcode != "if"]
        carried = [next(iter(self.inferred[result]), None) if result.shape else self.scalar for result in op.results]

        def place_regions(layouts: Sequence[Layout | None]) -> None:
            for region in reversed(op.regions):
                is_test = op.opcode == "while" and region is op.regions[0]
                self.place_block(region, [self.scalar] if is_test else layouts)

        before = self.wanted.copy()
        if receivers and None in carried:
            place_regions(carried)  # a trial, to learn what the body wants of values with no layout
        layouts = []
        for index, (result, own) in enumerate(zip(op.results, carried, strict=True)):
            wishes = [layout for values in (*receivers, op.results) for layout in self.wanted[values[index]]]
            layouts.append(own or (wishes[0] if wishes else self.inferred.plain(result.shape)))
        self.wanted = before
        place_regions(layouts)
        for values in receivers:
            self.arguments.update(zip(values, layouts, strict=True))
        leading = [self.scalar] * (len(op.operands) - (count if receivers else 0))
        return _Placement([*leading, *(layouts if receivers else ())], layouts)


class _Copier:
    def __init__(self, kernel: KernelIR, placer: _Placer) -> None:
        self.kernel, self.placer, self.groups = kernel, placer, alias_groups(kernel.function)
        self.versions: dict[Value, dict[Layout, Value]] = defaultdict(dict)
        self.defined_in: dict[Value, Block] = {}

    def _version(self, value: Value, layout: Layout, producer: Op | None) -> Value:
        copy = self.versions[value][layout] = Value(value.type, producer)
        self.kernel.layouts[copy], self.kernel.facts[copy] = layout, self.kernel.facts[value]
        if value in self.groups:
            self.kernel.alias_groups[copy] = self.groups[value]
        return copy

    def copy_block(self, block: Block) -> Block:
        layouts, scalar = self.placer.arguments, self.placer.scalar
        copy = Block([self._version(value, layouts.get(value, scalar), None) for value in block.arguments])
        self.defined_in.update(dict.fromkeys(block.arguments, copy))
        for op in block.ops:
            self.defined_in.update(dict.fromkeys(op.results, copy))
            for placement in self.placer.placements[op]:
                operands = [self._in_layout(*pair, op) for pair in zip(op.operands, placement.operands, strict=True)]
                regions = [self.copy_block(region) for region in op.regions]
                new = Op(placement.opcode or op.opcode, operands, dict(op.attributes), regions, op.location)
                new.results = [self._version(*pair, new) for pair in zip(op.results, placement.results, strict=True)]
                copy.ops.append(new)
                if op.opcode in DOTS:
                    self.kernel.dots[new] = self.placer.inferred.dots[op]
        return copy

    def _in_layout(self, value: Value, layout: Layout, user: Op) -> Value:
        """Converts as late as can be, so that loads overlap, yet outside any loop that the value is not made in."""
        versions = self.versions[value]
        if layout in versions:
            return versions[layout]
        ops = self.defined_in[value].ops
        alike = next((version for other, version in versions.items() if other.threads == layout.threads), None)
        source = alike or next(iter(versions.values()))
        # Conversions that follow one another become one op, and so share a barrier.
        if alike or not ops or ops[-1].opcode != "convert" or ops[-1].attributes or source in ops[-1].results:
            ops.append(Op("relabel" if alike else "convert", [], location=user.location))
        ops[-1].operands.append(source)
        ops[-1].results.append(self._version(value, layout, ops[-1]))
        return versions[layout]
