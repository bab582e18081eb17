"""Gives a new buffer the memory of one that has ended: in the same kernel where that is safe, or a few steps later."""

from collections import defaultdict
from collections.abc import Hashable

import torch

from torch_tiles.fx_lowering.loop_passes.order_steps import Lifetimes
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, load
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Program, Store, buffers_in
from torch_tiles.fx_lowering.loops.sizes import as_size, product
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct

aten = torch.ops.aten

# Their result is a whole new allocation.
_ALLOCATING_OPS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)
_LONGEST_WAIT = 32  # steps for which an ended buffer is kept from the allocator
# A kernel that works in place is one more kernel to compile, so the buffer must be this share of the peak.
_LEAST_SHARE_IN_PLACE = 1 / 50
# A saved tensor is copied first if its graph is retained, so only one that decides the peak is overwritten.
_LEAST_SHARE_DONATED = 1 / 8


def reuse_buffers(program: Program) -> None:
    """Fills `program.reused`. Nests that then work in place are rewritten."""
    lifetimes = Lifetimes(program)
    spans, in_use = lifetimes.spans(program.steps), lifetimes.in_use(program.steps)
    givers, taken = _private_buffers(program, lifetimes), program.reused
    program.peak_bytes = max(in_use, default=0)
    givers -= {b for b in program.donated if lifetimes.bytes.get(b, 0) < program.peak_bytes * _LEAST_SHARE_DONATED}
    least_bytes = program.peak_bytes * _LEAST_SHARE_IN_PLACE
    touched = [lifetimes.touched[step] for step in program.steps]
    for place, nest in enumerate(program.steps):
        if not isinstance(nest, Nest) or nest.horizontal:
            continue
        ending = [b for b in touched[place] if b in givers and spans[b][1] == place]
        ending = [b for b in ending if spans[b][0] < place or b in program.donated]  # else it was never written
        ending = [buffer for buffer in ending if lifetimes.bytes[buffer] >= least_bytes]
        renamed = {}
        for store in nest.stores if ending else ():
            if store.buffer.owned and spans[store.buffer][0] == place:
                giver = next((b for b in ending if b not in renamed and _can_overwrite(nest, store, b)), None)
                if giver is not None:
                    renamed[giver], taken[store.buffer] = store.buffer, giver
                    givers.remove(giver)
                    in_use[place] -= lifetimes.bytes[giver]
        if renamed:
            program.steps[place] = _reading_instead(nest, renamed)

    peak = max(in_use, default=0)
    givers.difference_update(program.donated)  # the allocator reuses their memory just as well
    ended: dict[Hashable, list[Buffer]] = defaultdict(list)
    for place, buffers in enumerate(touched):
        for buffer in buffers:
            is_new = buffer.owned and spans[buffer][0] == place and buffer not in taken
            if is_new and _is_dense(buffer) and (alike := ended[_kind(buffer)]):
                wait, size = range(spans[alike[-1]][1] + 1, place), lifetimes.bytes[buffer]
                if len(wait) <= _LONGEST_WAIT and all(in_use[step] + size <= peak for step in wait):
                    taken[buffer] = alike.pop()
                    for step in wait:
                        in_use[step] += size
        for buffer in buffers:
            if buffer in givers and spans[buffer][1] == place:
                ended[_kind(buffer)].append(buffer)


def _private_buffers(program: Program, lifetimes: Lifetimes) -> set[Buffer]:
    """Dense allocations that nothing outside the program can still hold. Any op but a library call might keep one."""
    private = {buffer for buffer in lifetimes.bytes if buffer.owned or buffer in program.donated}
    calls = [step for step in program.steps if isinstance(step, Call)]
    private.update(b for call in calls if call.target in _ALLOCATING_OPS for b in buffers_in(call.result))
    private.difference_update(b for call in calls if not call.is_library for b in lifetimes.touched[call])
    return {buffer for buffer in private - lifetimes.outputs if _is_dense(buffer)}


def _is_dense(buffer: Buffer) -> bool:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides, strict=True))
    return buffer.plain and 0 not in buffer.shape and as_size(extent) == product(buffer.shape)


def _kind(buffer: Buffer) -> Hashable:
    return buffer.device, buffer.dtype, product(buffer.shape)


def _can_overwrite(nest: Nest, store: Store, giver: Buffer) -> bool:
    """Whether each element of `giver` is read only by the iteration that would replace it."""
    loads = [access.index for access in nest.loads if access.buffer is giver]
    return (
        _kind(giver) == _kind(store.buffer)
        and _is_dense(store.buffer)
        and loads == [store.index]
        and giver not in nest.writes()
        and nest.writes().count(store.buffer) == 1
        and store.buffer not in nest.reads()
        and store.mask is TRUE
        and store.combine is None
        and store.index.is_affine()
        and (nest.may_overwrite(store, giver) if isinstance(nest, TiledProduct) else _is_elementwise(nest, store))
    )


def _is_elementwise(nest: Nest, store: Store) -> bool:
    return (
        store.index.axes == set(store.axes) == set(nest.axes)
        # Sums over both rows and columns may run as two kernels, and a scan may look back at earlier elements.
        and len({frozenset(fold.detail.axes) for fold in nest.folds}) <= 1
        and all(fold.op == "reduce" for fold in nest.folds)
    )


def _reading_instead(nest: Nest, renamed: dict[Buffer, Buffer]) -> Nest:
    def visit(expr: Expr) -> Expr:
        if expr.op == "load" and expr.detail.buffer in renamed:
            return load(renamed[expr.detail.buffer], expr.detail.index, *expr.operands)
        return expr

    return nest.rewritten(visit)
