"""Gathers the work that needs a loop (stores, reductions, copies to scratch) into as few loop nests as it can.

    top = max(x)            nest 1   loads x
    e = exp(x - top)                 no loop of its own
    total = sum(e)          nest 2   needs all of nest 1; loads x again, and keeps e because nest 3 wants it
    store(p, e / total)     nest 3
    store(q, x * 2)         nest 1   has the same extents and depends on nothing

Tasks wait here until `flush`, which the program calls before control flow and whatever else must stay in order.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch_tiles.codegen.cpu.nests import Nest, Task, emit_nest
from torch_tiles.codegen.cpu.points import axes_of, extents_of
from torch_tiles.codegen.cpu.prefetch import plan_prefetches
from torch_tiles.codegen.cpu.recipes import WORTH_KEEPING, Recipe, Recipes
from torch_tiles.codegen.cpu.scratch import ScratchBuffer
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.ir import Op, Value


class Schedule:
    def __init__(self, tiles: Tiles, recipes: Recipes) -> None:
        self.tiles, self.recipes = tiles, recipes
        self._nests: list[Nest] = []
        self._promised: set[Value] = set()
        self._waiting_scalars: list[Value] = []

    def exists(self, value: Value) -> bool:
        return value in self.tiles.held or value in self._promised

    def trace(self, *roots: Value) -> Recipe:
        return self.recipes.trace(roots, self.tiles.held, self._promised)

    def touches(self, regions: set[Hashable], writing: bool) -> bool:
        """Whether an access to these regions has to wait for some task."""
        tasks = [task for nest in self._nests for task in nest.tasks]
        return any(not regions.isdisjoint([*task.writes, *(task.reads if writing else ())]) for task in tasks)

    def compute_scalar(self, value: Value) -> None:
        """Now if its operands are there. Otherwise later, so that it does not part two reductions."""
        assert value.producer
        operands = value.producer.operands
        if any(map(extents_of, operands)):
            self.flush()
        if all(extents_of(operand) or operand in self.tiles.held for operand in operands):
            self.tiles.held[value] = self.tiles.scalar(value)
        else:
            self._waiting_scalars.append(value)

    def keep(self, value: Value) -> None:
        """Have the tile in scratch memory, as it is at this place in the program."""
        if extents_of(value) and not self.exists(value):
            self._add(Task("keep", [value], writes={value}))
            self._promised.add(value)

    def keep_if_costly(self, value: Value) -> None:
        if value not in self.recipes.addressing and self.recipes.cost(self.trace(value)) >= WORTH_KEEPING:
            self.keep(value)

    def store(self, op: Op) -> None:
        self._add(Task("store", op.operands, op, writes=self.recipes.regions(op)))

    def reduce(self, op: Op) -> None:
        self._add(Task("reduce", op.operands, op, writes=set(op.results)))
        self._promised.update(op.results)

    def copy(
        self, op: Op, sources: Sequence[Value], buffers: Sequence[ScratchBuffer], replaced: Sequence[Value]
    ) -> None:
        """Write tiles to buffers, as if all at once. The buffers may still hold the values `replaced`."""
        for source in sources:
            read = self.trace(source).read
            if not all(read.get(old, True) for old in replaced):
                self.keep(source)
                self.flush()
        for extents in dict.fromkeys(map(extents_of, sources)):
            chosen = [i for i, source in enumerate(sources) if extents_of(source) == extents]
            writes: set[Hashable] = {old for old in replaced if extents_of(old) == extents}
            self._add(Task("copy", [sources[i] for i in chosen], op, writes, [buffers[i] for i in chosen]))

    def _add(self, task: Task) -> None:
        task.reads = self.trace(*task.inputs).read
        extents, axis = extents_of(task.inputs[0]), None
        if task.kind == "reduce" and task.op:
            axis = axes_of(task.inputs[0]).index(task.op.attributes["axis"])
        join_from = insert_at = 0
        for position, nest in enumerate(self._nests):
            for earlier in nest.tasks:
                if hazards := _hazards(earlier, task):
                    insert_at = position + 1
                    join_from = max(join_from, position if all(hazards) else position + 1)
        for nest in self._nests[join_from:]:
            if nest.extents == extents and (axis is None or nest.axis in (None, axis)):
                nest.tasks.append(task)
                nest.axis = nest.axis if axis is None else axis
                return
        # As early as it may be, so that what needs it can still join the nests that are open.
        self._nests.insert(insert_at, Nest(extents, axis, [task]))

    def flush(self) -> None:
        nests, self._nests = self._nests, []
        plan_prefetches(self.tiles, self.recipes, nests, self._promised)
        self._promised.clear()
        for nest in nests:
            nest.tasks[:0] = [Task("keep", [value]) for value in self._wanted_again(nest)]
            emit_nest(self.tiles, self.recipes, nest)
        for value in self._waiting_scalars:
            self.tiles.held[value] = self.tiles.scalar(value)
        self._waiting_scalars.clear()
        self.tiles.loops.forget()
        self.tiles.scratch.tick()

    def _wanted_again(self, nest: Nest) -> list[Value]:
        """The costly tiles that this nest computes and that ops outside it use too."""
        recipes, held = self.recipes, self.tiles.held
        recipe = recipes.trace(nest.inputs(), held)
        inside = {*recipe.ops(), *(task.op for task in nest.tasks)}
        kept = {task.inputs[0] for task in nest.tasks if task.kind == "keep"}
        wanted = []
        for op in sorted(set(recipe.ops()), key=recipes.position.__getitem__):
            for value in op.results:
                if not recipe.computed.get(value) or value in kept or value in recipes.addressing:
                    continue
                shared = not inside.issuperset(recipes.users[value])
                if shared and recipes.cost(recipes.trace([value], held, kept)) >= WORTH_KEEPING:
                    kept.add(value)
                    wanted.append(value)
        return wanted


def _hazards(earlier: Task, later: Task) -> list[bool]:
    """For each thing that orders two tasks, whether it is enough to order them at each point."""
    return [
        *(earlier.kind == "keep" and later.reads[thing] for thing in earlier.writes if thing in later.reads),
        *(earlier.reads[thing] for thing in later.writes if thing in earlier.reads),
        *(False for _ in earlier.writes & later.writes),
    ]
