"""Atomic updates and fences."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.instructions.access import assemble, describe_access, locate, synchronize, vector_length
from torch_tiles.emulator.kernel import TYPES, UNSIGNED, Array, Instruction
from torch_tiles.emulator.memory import Storage
from torch_tiles.emulator.ordering import Fence
from torch_tiles.emulator.table import Form, Function, Step, effect, expect_operands, function_of

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

UPDATES: dict[str, Function] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
SPACE = "{,.global,.shared,.shared::cluster}"
REDUCTIONS = ("{and,or,xor}.b{32,64}", "add.{s32,u32,u64,f32,f64}", "{min,max}.{s,u}{32,64}", "{inc,dec}.u32")
PATTERN = " ".join(
    [f"{{atom,red}}{SPACE}.{update}" for update in (*REDUCTIONS, "add.noftz.{f16,f16x2,bf16,bf16x2}")]
    + [f"atom{SPACE}.{{exch.b32,exch.b64,cas.b16,cas.b32,cas.b64}}"]
    + ["{atom,red}.global.add.{v2,v4}.f32 {atom,red}.global.add.noftz.{v2,v4}.{f16,f16x2,bf16,bf16x2}"]
)


def _update(form: Form, is_global: bool) -> Function:
    name = form.types[0]
    if "f" not in name:
        return UPDATES[form.pick(UPDATES)]
    add = function_of("add.ftz.f32" if name == "f32" and is_global else f"add.{name}")
    return lambda old, value: add(old, value).view(old.dtype)


def _in_turn(
    cells: Array, indices: Array, update: Function, operands: list[Array], likely: Function
) -> tuple[Array, Array]:
    """Update the cells in the order given, and give each update's old and new value."""
    old, new = np.empty(indices.size, cells.dtype), np.empty(indices.size, cells.dtype)
    order = np.argsort(indices, kind="stable")
    ranked = indices[order]
    # A cell's first update is made in the first round, its second in the second, and so on.
    rounds = np.arange(indices.size) - np.searchsorted(ranked, ranked)
    starts = np.flatnonzero(rounds == 0)
    if isinstance(likely, np.ufunc) and starts.size < rounds.max():
        # Few cells with many updates: NumPy scans each at once, which stands unless the GPU would round otherwise.
        for run in np.split(order, starts[1:]):
            totals = likely.accumulate(np.append(cells[indices[run[0]]], operands[0][run]), dtype=cells.dtype)
            old[run], new[run] = totals[:-1], totals[1:]
        if update(old, operands[0]).tobytes() == new.tobytes():
            cells[indices] = new
            return old, new
    for turn in np.split(order[np.argsort(rounds, kind="stable")], np.cumsum(np.bincount(rounds))[:-1]):
        places = indices[turn]
        old[turn] = before = cells[places]
        new[turn] = cells[places] = update(before, *[operand[turn] for operand in operands])
    return old, new


@effect(PATTERN)
def _atomic(form: Form, instruction: Instruction) -> Step:
    access, dtype, length = describe_access(form, instruction, "atomic"), TYPES[form.types[0]], vector_length(form)
    sources = instruction.inputs[1 : 1 + length + ("cas" in form)]
    expect_operands(instruction, length * (form.opcode == "atom"), 1 + len(sources) + ("L2::cache_hint" in form))
    updates, bits = {is_global: _update(form, is_global) for is_global in (False, True)}, UNSIGNED[dtype.itemsize]

    def step(batch: Batch) -> None:
        places, values = locate(batch, access), [batch.read_running(slot, dtype) for slot in sources]
        results: list[list[Array]] = [[] for _ in range(length)]
        for place in places:
            cells, changes = place.region.data.view(dtype), np.zeros(place.threads.size, bool)
            for index, parts in enumerate(results):
                operands = [value[place.chosen] for value in (values if length == 1 else [values[index]])]
                update = updates[isinstance(place.region, Storage)]
                indices = place.offsets // dtype.itemsize + index
                old, new = _in_turn(cells, indices, update, operands, UPDATES[form.pick(UPDATES)])
                changes |= old.view(bits) != new.view(bits)
                parts.append(old)
            writes = old == operands[0] if "cas" in form else np.ones_like(changes)
            synchronize(batch, form, access, place, writes, changes)
        for slot, parts in zip(instruction.outputs, results, strict=False):
            batch.write_running(slot, assemble(batch.count, places, parts))

    return step


@effect("fence{,.sc,.acq_rel}.{cta,cluster,gpu,sys} membar.{cta,gl,sys}")
def _fence(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        batch.ordering.log.append(Fence(batch.ordering.now, batch.threads))

    return step
