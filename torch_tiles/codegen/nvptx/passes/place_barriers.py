"""Places barriers, by tracking which accesses of shared and global memory no barrier has followed yet.

    write shared [0, 16)
    read shared [0, 16)       conflicts with the write: a barrier goes first
    write shared [16, 32)     conflicts with nothing
    store(p, x)
    load(p + 1)               may be another thread's element: a barrier goes first

A block's barrier settles what only its own threads touch. Anything that another block may touch needs the cluster's.
A loop's body is seen once: what it leaves pending is checked against what it does before its first barrier.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from torch_tiles.codegen.nvptx.passes.allocate_shared import BLOCK, CLUSTER, Barrier, Exchange, overlap
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import blocks_of, buffers_of, read_together, within
from torch_tiles.ir import Block, Op, Value, effect_of, make_op
from torch_tiles.ir.descriptors import offsets_of
from torch_tiles.ir.ops import ACCESSES, CONTROL_FLOW, FOLDS


@dataclass(frozen=True, slots=True)
class MemoryAccess:
    """Of a range of bytes in shared memory, or of some groups of parameters that may alias."""

    op: Op = field(compare=False)
    memory: range | frozenset[int]
    writes: bool
    reach: int = BLOCK
    # Two accesses that share a key need no order between threads. With each goes the depth of the region it holds in.
    keys: frozenset[tuple[Hashable, int]] = frozenset()

    def conflicts(self, other: MemoryAccess, level: int) -> bool:
        a, b = self.memory, other.memory
        if isinstance(a, range):
            meet = isinstance(b, range) and overlap(a, b)
        else:
            meet = isinstance(b, frozenset) and not a.isdisjoint(b)
        hazard = (self.writes or other.writes) and max(self.reach, other.reach) >= level
        return meet and hazard and self.keys.isdisjoint(other.keys)

    def __str__(self) -> str:
        kind = f"{'shared' if isinstance(self.memory, range) else 'global'} {'write' if self.writes else 'read'}"
        return f"a {kind} by {self.op.opcode}" + (f" on line {self.op.location.line}" if self.op.location else "")


@dataclass(eq=False)
class _LoopHead:
    """Pending from the top of a loop's body until a barrier; it collects the accesses on the way."""

    exposed: list[MemoryAccess] = field(default_factory=list)


def _spins_without_acquiring(kernel: KernelIR) -> bool:
    spins = (op for loop in kernel.body.walk() if loop.opcode == "while" for op in within(loop))
    return any(op.attributes.get("sem") in ("relaxed", "release") for op in spins)


def drop_final_acquire(kernel: KernelIR) -> None:
    """An acquire orders what follows it, so a program's last access needs none.

    It also empties the multiprocessor's L1, on which Triton kernels depend that take a lock with no acquire.
    """
    if _spins_without_acquiring(kernel):
        return
    blocks = [kernel.body]
    for block in blocks:
        last = next((op for op in reversed(block.ops) if op.opcode != "yield" and effect_of(op)), None)
        if last and last.opcode == "if":
            blocks += last.regions
        elif last and last.opcode in ("atomic", "atomic_cas"):
            last.attributes["sem"] = "release" if last.attributes["sem"] in ("release", "acq_rel") else "relaxed"


def place_barriers(kernel: KernelIR) -> None:
    placer = _Placer(kernel)
    placer.visit(kernel.body, 0)
    if any(isinstance(access.memory, range) and access.reach == CLUSTER for access in placer.accesses(CLUSTER)):
        reason = "place_barriers: no block may exit while a peer can touch its shared memory"
        kernel.body.ops.append(make_op("barrier", [], level=CLUSTER, reason=reason))


def _is_on_grid(kernel: KernelIR, store: Op) -> bool:
    """Whether the store's blocks start at multiples of their size, so that only one thread ever sends an element."""

    def is_multiple(value: Value, size: int) -> bool:
        op = value.producer
        if kernel.facts[value].divisor % size == 0 or op is None:
            return kernel.facts[value].divisor % size == 0
        if op.opcode == "constant":
            return op.attributes["value"] % size == 0
        parts = (is_multiple(operand, size) for operand in op.operands)
        return any(parts) if op.opcode == "mul" else op.opcode in ("add", "sub") and all(parts)

    return all(map(is_multiple, offsets_of(store), store.attributes["block"]))


def merge_fences(kernel: KernelIR) -> None:
    """What a `wgmma` reads needs a fence and then a barrier. One pair serves all the writes before it."""
    for block in blocks_of(kernel.body) if kernel.uses_wgmma else ():
        has_barrier = has_pair = False
        for op in reversed(block.ops):
            if op.opcode == "barrier" or any(each.before_reads for each in op.attributes.get("exchanges", ())):
                has_barrier = True
            elif op.opcode == "wait_copies" or op.attributes.get("for_wgmma"):
                op.attributes |= {"fenced_later": True} if has_pair else {}
                has_pair |= has_barrier
            elif op.opcode == "wgmma" or op.opcode in CONTROL_FLOW:
                has_barrier = has_pair = False


class _Placer:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel, self.uses = kernel, kernel.body.use_counts()
        self.program_level = CLUSTER if kernel.cta.num_ctas > 1 else BLOCK
        self.pending: list[frozenset[MemoryAccess | _LoopHead]] = [frozenset(), frozenset()]  # by level
        self.depths: dict[Value, int] = {}

    def accesses(self, level: int) -> list[MemoryAccess]:
        return [each for each in self.pending[level] if isinstance(each, MemoryAccess)]

    def visit(self, block: Block, depth: int) -> None:
        ops, block.ops = block.ops, []
        self.depths.update(dict.fromkeys(block.arguments, depth))
        for at, op in enumerate(ops):
            self.depths.update(dict.fromkeys(op.results, depth))
            accesses = [access for each in read_together(ops, at) for access in self._accesses_of(each, depth)]
            for barrier in filter(None, map(self._before, accesses)):
                block.ops.append(make_op("barrier", [], op.location, **barrier._asdict()))
            block.ops.append(op)
            if op.opcode == "barrier":
                op.attributes = {"level": self.program_level, "reason": "the kernel asks for it", **op.attributes}
                self._pass(Barrier(**op.attributes))
            elif op.opcode == "release":  # asynchronous reads last until their wait, so they count as made now
                self._merge([frozenset([MemoryAccess(op, self.kernel.buffers[op.attributes["buffer"]], False)])] * 2)
            elif op.opcode == "if":
                entering = self.pending
                self.visit(op.regions[0], depth + 1)
                self.pending, then = entering, self.pending
                self.visit(op.regions[1], depth + 1)
                self._merge(then)
            elif op.opcode in ("for", "while") or (op.regions and effect_of(op)):
                self._visit_loop(op, depth)
            for exchange in op.attributes.get("exchanges", ()):
                self._visit_exchange(op, exchange)
            if op.opcode in FOLDS and effect_of(op):  # the combiner also runs after the exchanges
                self._visit_loop(op, depth)

    def _accesses_of(self, op: Op, depth: int) -> Iterator[MemoryAccess]:
        """Those ahead of its exchanges. A copy's write is not among them: a barrier follows its wait."""
        kernel = self.kernel
        if op.opcode in ("allocate", "write_shared"):
            buffer = op.attributes["buffer"]
            yield MemoryAccess(op, kernel.buffers[buffer], True, keys=frozenset({(buffer, depth)}))
        elif op.opcode in ("wgmma", "read_shared", "gather_shared"):
            yield from (MemoryAccess(op, kernel.buffers[buffer], False) for buffer in buffers_of(op))
        elif op.opcode in ("for", "while") and not op.attributes.get("pipelined"):
            # What was written for a loop gets its barrier before it, and not in each iteration.
            own = {inner.attributes["buffer"] for inner in within(op) if inner.opcode == "allocate"}
            placed = buffers_of(op).intersection(kernel.buffers)  # the stores by the copy engine guard their own
            yield from (MemoryAccess(op, kernel.buffers[buffer], False) for buffer in placed - own)
        elif op.opcode == "descriptor_store":  # the engine keeps the order in which it is given its work
            keys = {(op, 0)} if _is_on_grid(kernel, op) else set()
            yield MemoryAccess(op, kernel.alias_groups[op.operands[0]], True, keys=frozenset(keys))
        elif (op.opcode in ACCESSES and op.opcode != "descriptor_reduce") or op.opcode == "copy":
            pointer, writes = op.operands[2 if op.opcode == "copy" else 0], op.opcode not in ("load", "copy")
            # Acquire and release speak for the whole program, so they are ordered with all its accesses.
            is_relaxed = op.attributes.get("sem", "relaxed") == "relaxed"
            groups = kernel.alias_groups[pointer] if is_relaxed else kernel.written_groups
            if groups & kernel.written_groups:
                yield MemoryAccess(op, groups, writes, self.program_level, frozenset(self._keys(op, pointer, writes)))

    def _keys(self, op: Op, pointer: Value, writes: bool) -> Iterator[tuple[Hashable, int]]:
        """What shows that another access meets this one only within single threads, or commutes with it."""
        layout, fact = self.kernel.layouts[pointer], self.kernel.facts[pointer]
        repeats = any(size > 1 and fact.constancy(dim) > 1 for dim, size in enumerate(layout.shape))
        if op.opcode != "copy" and not repeats and (writes or not layout.positions(None)):
            yield pointer, self.depths[pointer]
        if writes and len(layout.positions(None)) == len(layout.threads):
            yield "first thread", 0
        is_blind = op.opcode == "atomic" and op.attributes["sem"] == "relaxed" and not self.uses[op.result]
        if is_blind and op.attributes["kind"] != "xchg":
            yield op.attributes["kind"], 0

    def _visit_exchange(self, op: Op, exchange: Exchange) -> None:
        if exchange.slots:
            exchange.before_reads = self._pass(Barrier(BLOCK, "place_barriers: lanes may leave an mbarrier apart"))
            return
        writes, reads = (CLUSTER if remote else BLOCK for remote in (exchange.remote_writes, exchange.remote_reads))
        exchange.before_writes = self._before(MemoryAccess(op, exchange.memory, True, writes))
        exchange.before_reads = self._before(MemoryAccess(op, exchange.memory, False, reads))

    def _visit_loop(self, loop: Op, depth: int) -> None:
        heads = (_LoopHead(), _LoopHead())
        entering = leaving = self.pending
        self._merge([frozenset([head]) for head in heads])
        for region in loop.regions:
            self.visit(region, depth + 1)
            if region is not loop.regions[-1]:  # a while loop leaves after its test
                leaving = self.pending
        for level in (CLUSTER, BLOCK):
            # A pointer made in the body is another pointer in the next iteration.
            left = [replace(a, keys=frozenset(k for k in a.keys if k[1] <= depth)) for a in self.accesses(level)]
            if barrier := self._separate(heads[level].exposed, left, level):
                loop.regions[-1].ops.insert(-1, make_op("barrier", [], loop.location, **barrier._asdict()))
        self._merge(entering)
        self._merge(leaving)
        self.pending = [pending.difference(heads) for pending in self.pending]

    def _before(self, access: MemoryAccess) -> Barrier | None:
        barrier = None
        for level in (CLUSTER, BLOCK):
            barrier = barrier or self._separate([access], self.accesses(level), level)
        for head in self.pending[BLOCK] | self.pending[CLUSTER]:
            if isinstance(head, _LoopHead):
                head.exposed.append(access)
        self._merge([frozenset([access])] * 2)
        return barrier

    def _separate(self, later: list[MemoryAccess], earlier: list[MemoryAccess], level: int) -> Barrier | None:
        reasons = [f"place_barriers: {b} follows {a}" for b in later for a in earlier if b.conflicts(a, level)]
        return self._pass(Barrier(level, min(reasons))) if reasons else None

    def _pass(self, barrier: Barrier) -> Barrier:
        self.pending = [frozenset(), frozenset() if barrier.level == CLUSTER else self.pending[CLUSTER]]
        return barrier

    def _merge(self, other: list[frozenset[MemoryAccess | _LoopHead]]) -> None:
        self.pending = [ours | theirs for ours, theirs in zip(self.pending, other, strict=True)]
