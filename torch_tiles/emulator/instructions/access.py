"""Loads, stores and asynchronous copies."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.kernel import TYPES, UNSIGNED, Array, Fault, Instruction
from torch_tiles.emulator.memory import WINDOWS, Access, Place, Storage
from torch_tiles.emulator.ordering import THREAD_BITS, THREAD_MASK, Signal
from torch_tiles.emulator.races import IN_FLIGHT, Conflict
from torch_tiles.emulator.table import ORDERS, Form, Step, effect, expect_operands
from torch_tiles.errors import CompilationError

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

SHAPES = ("{,.v2,.v4}.{b,s,u}{8,16,32}", "{,.v2,.v4}.f32", "{,.v2}.{b,s,u,f}64")
SPACES = ",.global,.shared,.shared::cluster"


def _rows(prefix: str) -> str:
    return " ".join(prefix + shape for shape in SHAPES)


def vector_length(form: Form) -> int:
    return int(form.pick(("v2", "v4"), "v1")[1])


def describe_access(form: Form, instruction: Instruction, verb: str) -> Access:
    if not instruction.offsets:
        raise CompilationError(f"{form.name} needs an address in brackets")
    return Access(instruction, verb, form.pick(WINDOWS), TYPES[form.types[-1]].itemsize * vector_length(form))


def addresses_of(batch: Batch, instruction: Instruction, index: int = 0) -> Array:
    slot = instruction.inputs[index]
    if batch.dtypes[slot].itemsize == 4:
        return (batch.read_running(slot, TYPES["s32"]) + instruction.offsets[index]).astype(np.int64)
    return batch.read_running(slot, TYPES["s64"]) + instruction.offsets[index]


def locate(batch: Batch, access: Access) -> list[Place]:
    batch.ordering.tick(access.instruction)
    return batch.memory.locate(access, addresses_of(batch, access.instruction), batch.threads)


def race(batch: Batch, access: Access, place: Place, conflict: Conflict) -> Fault:
    where, launch = place.region.describe(conflict.offset), batch.launch
    if not conflict.stamp:
        return Fault(f"{access.verb} of unwritten memory at {where}", conflict.thread)
    other = conflict.stamp & THREAD_MASK
    if conflict.stamp >= IN_FLIGHT:
        detail = f"the copy was started by {launch.describe(other)}"
        return Fault(f"{access.verb} at {where} before the wait for a cp.async to it", conflict.thread, detail)
    detail = launch.describe_earlier(f"earlier {conflict.kind}", other, conflict.stamp >> THREAD_BITS)
    if ".nc" in access.instruction.name:
        return Fault(f"race: {where} is read through the read-only cache after a write", conflict.thread, detail)
    message = f"race at {where}: nothing orders this {access.verb} after another thread's {conflict.kind}"
    return Fault(message, conflict.thread, detail)


def synchronize(batch: Batch, form: Form, access: Access, place: Place, writes: Array, changes: Array) -> None:
    """Log and check atomic accesses. `writes` tells which of them write, and `changes` which write a new value."""
    region, ordering, reads = place.region, batch.ordering, form.opcode != "st"
    if not region.shadow:
        return
    batch.launch.memory.changes += isinstance(region, Storage) and bool(changes.any())
    order = form.pick(ORDERS)
    acquires, releases = order in ("acquire", "acq_rel"), order in ("release", "acq_rel")
    if acquires or releases or batch.launch.kernel.has_fence:
        keys = place.offsets + region.data.ctypes.data if isinstance(region, Storage) else ~place.offsets
        # A narrow scope orders nothing beyond it, so there each group of threads has its own key.
        group = {"cta": ordering.block_size, "cluster": ordering.cluster_threads}.get(form.pick(("cta", "cluster")))
        if not isinstance(region, Storage):
            keys = keys - (batch.first_block << THREAD_BITS)
        elif group:
            keys = keys + (place.threads // group + 1 << 47)
        observes = reads and form.opcode != "red"
        # Each element of a vector is an atomic of its own, which a narrower one may meet.
        parts = np.arange(0, access.width, 2 if form.types[-1].endswith("x2") else TYPES[form.types[-1]].itemsize)
        keys = (keys[:, None] + (parts if isinstance(region, Storage) else -parts)).ravel()
        threads, writes = (np.repeat(each, parts.size) for each in (place.threads, writes))
        ordering.log.append(Signal(ordering.now, threads, keys, observes, writes, acquires, releases))
    try:
        region.shadow.atomic(place.offsets, access.width, place.threads, reads, changes)
    except Conflict as conflict:
        raise race(batch, access, place, conflict) from None


def fetch(batch: Batch, access: Access, place: Place) -> Array:
    """Make a plain read, and give one item of the access's width for each thread."""
    if batch.fills and place.region is batch.memory.shared:
        batch.fills.check(batch, access, place, overwrites=False)
    if shadow := place.region.shadow:
        try:
            (shadow.read_only if ".nc" in access.instruction.name else shadow.read)(
                place.offsets, access.width, place.threads
            )
        except Conflict as conflict:
            raise race(batch, access, place, conflict) from None
    return place.region.items(access.width).take(place.offsets // access.width)


def deposit(batch: Batch, access: Access, place: Place, values: Array, asynchronous: bool = False) -> None:
    """Make a plain write of one item for each thread."""
    if batch.fills and place.region is batch.memory.shared:
        batch.fills.check(batch, access, place, overwrites=True)
    if not place.region.shadow:
        place.region.items(access.width)[place.offsets // access.width] = values
        return
    batch.launch.memory.changes += isinstance(place.region, Storage)
    try:
        place.region.shadow.write(place.offsets, access.width, place.threads, values, asynchronous)
    except Conflict as conflict:
        raise race(batch, access, place, conflict) from None


def assemble(count: int, places: list[Place], parts: list[Array]) -> Array:
    """Put together what was read from several regions."""
    if len(parts) == 1:
        return parts[0]
    whole = np.empty(count, parts[0].dtype)
    for place, part in zip(places, parts, strict=True):
        whole[place.chosen] = part
    return whole


@effect(_rows("ld.param"))
def _load_parameter(form: Form, instruction: Instruction) -> Step:
    describe_access(form, instruction, "read")
    expect_operands(instruction, vector_length(form), 1)

    def step(batch: Batch) -> None:
        # LLVM turns a choice between parameters into a load from a chosen address, which differs between threads.
        offsets = batch.registers[instruction.inputs[0]].astype(np.int64) + instruction.offsets[0]
        dtype, parameters = TYPES[form.types[0]], np.frombuffer(batch.launch.parameters, np.uint8)
        for index, slot in enumerate(instruction.outputs):
            places = offsets[:, None] + index * dtype.itemsize + np.arange(dtype.itemsize)
            batch.write(slot, parameters.take(places, mode="clip").view(dtype).ravel())  # idle lanes hold anything

    return step


@effect(_rows(f"ld{{{SPACES},.local,.const}}"))
def _load(form: Form, instruction: Instruction) -> Step:
    access, dtype, outputs = describe_access(form, instruction, "read"), TYPES[form.types[0]], instruction.outputs
    expect_operands(instruction, vector_length(form), 1 + ("L2::cache_hint" in form))
    is_atomic = bool(form.pick(ORDERS)) or instruction.seeds_cas

    def atomically(batch: Batch, access: Access, place: Place) -> Array:
        never = np.zeros(place.threads.size, bool)
        synchronize(batch, form, access, place, never, never)
        return place.region.items(access.width).take(place.offsets // access.width)

    def step(batch: Batch) -> None:
        places = locate(batch, access)
        parts = [(atomically if is_atomic else fetch)(batch, access, place) for place in places]
        values = assemble(batch.count, places, parts).view(dtype)
        for index, slot in enumerate(outputs):
            batch.write_running(slot, values[index :: len(outputs)])
        for place in places if batch.poison.active else ():
            batch.poison.load(place, dtype.itemsize)

    return step


@effect(_rows(f"st{{{SPACES},.local}}"))
def _store(form: Form, instruction: Instruction) -> Step:
    access, length = describe_access(form, instruction, "write"), vector_length(form)
    expect_operands(instruction, 0, 1 + length + ("L2::cache_hint" in form))
    dtype, sources = UNSIGNED[access.width // length], instruction.inputs[1 : 1 + length]
    is_atomic = bool(form.pick(ORDERS))

    def step(batch: Batch) -> None:
        values = np.empty(batch.count * length, dtype)
        for index, slot in enumerate(sources):
            values[index::length] = batch.read_running(slot, dtype)
        for place in locate(batch, access):
            if batch.poison.active:
                batch.poison.store(place, sources, dtype.itemsize)
            items = place.region.items(access.width)
            chosen = values.view(items.dtype)[place.chosen]
            if is_atomic:
                always = np.ones(place.threads.size, bool)
                synchronize(batch, form, access, place, always, always)
                items[place.offsets // access.width] = chosen
            else:
                deposit(batch, access, place, chosen)

    return step


@effect("cp.async.shared.global")
def _copy(form: Form, instruction: Instruction) -> Step:
    """Copy at once, and leave the destination marked as in flight until the thread waits for it."""
    hinted = "L2::cache_hint" in form
    expect_operands(instruction, 0, 3 + hinted, 4 + hinted)
    limits = instruction.inputs[3 : len(instruction.inputs) - hinted]

    def step(batch: Batch) -> None:
        width, threads = int(batch.registers[instruction.inputs[2]][0]), batch.threads
        sizes = np.full(batch.count, width)
        if limits and batch.dtypes[limits[0]].kind == "b":
            sizes[batch.read_running(limits[0], TYPES["pred"])] = 0
        elif limits and (sizes := batch.read_running(limits[0], TYPES["u32"])).max() > width:
            raise Fault(f"cp.async of {width} bytes is asked to read {sizes.max()}", threads[sizes.argmax()])
        writing = Access(instruction, "write", "shared", width)
        (target,) = locate(batch, writing)
        sources, data = addresses_of(batch, instruction, 1), np.zeros((batch.count, width), np.uint8)
        if (misaligned := (sources % width != 0) & (sizes > 0)).any():
            raise Fault(f"misaligned read of {width} bytes by cp.async", threads[misaligned.argmax()])
        # Read the given size as pieces whose widths are powers of two.
        for piece in (16, 8, 4, 2, 1):
            if (rows := np.flatnonzero(sizes & piece)).size:
                starts, reading = sizes[rows] & ~np.array(2 * piece - 1), Access(instruction, "read", "global", piece)
                for place in batch.memory.locate(reading, sources[rows] + starts, threads[rows]):
                    items = fetch(batch, reading, place)
                    data.view(items.dtype)[rows[place.chosen], starts[place.chosen] // piece] = items
        deposit(batch, writing, target, data.view(target.region.items(width).dtype).ravel(), asynchronous=True)
        batch.copies.append((batch.copy_groups[batch.lanes].copy(), width, target))

    return step


@effect("cp.async.commit_group")
def _commit(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        batch.copy_groups[batch.lanes] += 1

    return step


@effect("cp.async.{wait_group,wait_all}")
def _wait(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, int("wait_group" in form))

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        if "wait_all" in form:
            batch.copy_groups[batch.lanes] += 1
        allowed = int(batch.registers[instruction.inputs[0]][0]) if instruction.inputs else 0
        copies, batch.copies = batch.copies, []
        for groups, width, place in copies:
            lanes = place.threads - batch.all_threads[0]
            done = batch.mask[lanes] & (groups < batch.copy_groups[lanes] - allowed)
            if done.any():
                batch.memory.shared.tracker.land(place.offsets[done], width, place.threads[done])
            if not done.all():
                rest = place._replace(offsets=place.offsets[~done], threads=place.threads[~done])
                batch.copies.append((groups[~done], width, rest))

    return step


@effect(
    "prefetch{,.global}.{L1,L2} createpolicy.fractional.L2::{evict_first,evict_last,evict_normal}.b64 nanosleep.u32 "
    "cp.async.bulk.prefetch.L2.global prefetch.tensormap"
)
def _hint(form: Form, instruction: Instruction) -> Step:
    """These change only how long things take."""
    return lambda batch: None
