"""Software pipelining in registers: a loop's small loads are made one iteration ahead.

    for t in range(T):                       k = load(p)
        k = load(p)                          for t in range(T):
        state = state * k[:, None]    ->         following = load(p + stride), unless this iteration is the last
        p += stride                              state = state * k[:, None]
                                                 k, p = following, p + stride

Without it each iteration waits for memory. It costs registers, so it is for loops where those are few beside what the
loop carries anyway: a recurrence on a large state, or the scales and gates beside a loop's dots. It runs once layouts
are assigned, since a value that a loop carries has only one.
"""

from __future__ import annotations

from torch_tiles.codegen.nvptx.passes.issue_early import lets_loads_pass
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.pipeline import Slice, mask_load
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, copy_op, is_arithmetic, replace_uses
from torch_tiles.ir import DType, Op, Value, constant_of

_MOST_REGISTERS = 24  # a tenth of what a thread can have
_REGISTERS_PER_LOADED = 2  # that the loop carries anyway
_ELEMENTS_PER_LOADED = 4  # of the state. A reduction has about one, and enough blocks at once to keep memory busy
_L2_DISTANCE = 4  # iterations: main memory takes about three times as long as L2


def load_ahead(kernel: KernelIR) -> None:
    for block in blocks_of(kernel.body):
        for loop in [op for op in block.ops if op.opcode == "for"]:
            if loads := _worth_loading_ahead(kernel, loop):
                _rewrite(kernel, loop, loads).insert(block, block.ops.index(loop))


def _registers(kernel: KernelIR, value: Value) -> int:
    return -(-kernel.layouts[value].register_count * value.element.itemsize // 4)


def _worth_loading_ahead(kernel: KernelIR, loop: Op) -> list[Op]:
    (body,), step = loop.regions, constant_of(loop.operands[2])
    stages = loop.attributes.get("num_stages")
    if step is None or step < 1 or (kernel.function.options.num_stages if stages is None else stages) < 2:
        return []
    written: set[int] = set()
    for op in body.walk():
        if not lets_loads_pass(op) or op.opcode == "for":
            return []
        if op.opcode == "store":
            written |= kernel.alias_groups[op.operands[0]]
    loads = [op for op in body.ops if op.opcode == "load" and written.isdisjoint(kernel.alias_groups[op.operands[0]])]
    loads = [op for op in loads if all(map(is_arithmetic, Slice.of(body, op.operands).ops))]
    state = [value for value in loop.results if value.dtype.is_floating() and not value.element.is_ptr()]
    room = min(_MOST_REGISTERS, sum(_registers(kernel, value) for value in state) // _REGISTERS_PER_LOADED)
    if not loop.attributes.get("pipelined"):
        largest = max((value.type.numel for value in state), default=0)
        is_recurrence = _ELEMENTS_PER_LOADED * sum(op.result.type.numel for op in loads) <= largest
        # One load that stays makes the iteration wait all the same.
        if not is_recurrence or sum(_registers(kernel, op.result) for op in loads) > room:
            return []
    chosen = []
    for load in sorted(loads, key=lambda op: _registers(kernel, op.result)):
        if (room := room - _registers(kernel, load.result)) >= 0:
            chosen.append(load)
    return chosen


class _LaidOutWriter(Writer):
    def __init__(self, kernel: KernelIR, loop: Op) -> None:
        super().__init__(kernel.facts, loop.location)
        self.kernel = kernel

    def like(self, new: Value, old: Value) -> Value:
        kernel = self.kernel
        kernel.facts[new], kernel.layouts[new] = kernel.facts[old], kernel.layouts[old]
        if old in kernel.alias_groups:
            kernel.alias_groups[new] = kernel.alias_groups[old]
        return new

    def repeat(self, ops: list[Op], values: dict[Value, Value], comes: Value | None = None) -> None:
        """Copy ops, reading and extending `values`. Loads read only if the iteration `comes`."""
        for op in ops:
            copy, start = copy_op(op, values), len(self.ops)
            for new, old in zip(copy.results, op.results, strict=True):
                self.like(new, old)
            if comes and op.opcode == "load":
                mask_load(self, copy, comes)
                copy.attributes["stays"] = True  # the assembler would sink a read-only load to its use
                tiles = [each.result for each in self.ops[start:] if each.result.shape]
                self.kernel.layouts.update(dict.fromkeys(tiles, self.kernel.layouts[op.result]))
            self.ops.append(copy)

    def finish(self) -> None:
        for value in (result for op in self.ops for result in op.results):
            self.kernel.layouts.setdefault(value, self.kernel.cta.replicated())


def _rewrite(kernel: KernelIR, loop: Op, loads: list[Op]) -> Writer:
    """Gives the ops that go before the loop."""
    (body,), (start, stop, step, *initial) = loop.regions, loop.operands
    counter, leading = body.arguments[0], Slice.of(body, [operand for load in loads for operand in load.operands])
    carried = [body.arguments[1 + at] for at in leading.carried]

    before = _LaidOutWriter(kernel, loop)
    first = {counter: start} | {body.arguments[1 + at]: initial[at] for at in leading.carried}
    before.repeat([*leading.ops, *loads], first, before.value("lt", start, stop))

    head, present = _LaidOutWriter(kernel, loop), dict[Value, Value]()
    head.repeat(leading.ops, present)
    yielded = (body.yielded[at] for at in leading.carried)
    following = {argument: present.get(value, value) for argument, value in zip(carried, yielded, strict=True)}
    following[counter] = head.like(head.value("add", counter, step), counter)
    # The next counter may wrap, but the distance left cannot.
    unsigned = DType(f"uint{step.dtype.bits}")
    left, stride = (head.value("cast", value, to=unsigned) for value in (head.value("sub", stop, counter), step))
    head.repeat([*leading.ops, *loads], following, head.value("gt", left, stride))
    for load in [] if loop.attributes.get("pipelined") else loads:  # an iteration of dots takes as long as memory
        pointer = load.operands[0]
        head.op("prefetch_onward", present.get(pointer, pointer), following.get(pointer, pointer), steps=_L2_DISTANCE)

    arguments = {load.result: head.like(Value(load.result.type), load.result) for load in loads}
    body.ops = [op for op in body.ops if op not in loads]
    replace_uses(body.ops, arguments)
    body.ops[:0] = head.ops
    loop.attributes["loaded"] = range(len(loop.results), len(loop.results) + len(loads))
    for value, argument in arguments.items():
        body.arguments.append(argument)
        body.yielded.append(following[value])
        loop.operands.append(first[value])
        loop.results.append(head.like(Value(value.type, loop), value))
    before.finish()
    head.finish()
    return before
