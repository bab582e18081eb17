"""Checks what every pass over the loop IR may assume."""

from torch_tiles.errors import CompilationError
from torch_tiles.fx_lowering.loops.program import Nest, Program, buffers_in


def verify_program(program: Program) -> None:
    given = {*buffers_in(program.inputs), *program.constants}  # the host allocates an owned buffer at its first use
    for step in program.steps:
        if isinstance(step, Nest):
            verify_nest(step)
        if early := [buffer for buffer in step.reads() if buffer not in given and not buffer.owned]:
            raise CompilationError(f"{early[0]} is read before the call that returns it")
        given.update(step.writes())


def verify_nest(nest: Nest) -> None:
    def require(holds: bool, fault: str) -> None:
        if not holds:
            raise CompilationError(f"{nest.name} {fault}")

    if nest.horizontal:
        for member in nest.horizontal.members:
            verify_nest(member)
        return
    axes = set(nest.axes)
    require(len(axes) == len(nest.axes), "has an axis twice")
    require(all(buffer.plain and buffer.device == nest.device for buffer in nest.buffers), "cannot reach a buffer")
    require(all(axes.issuperset(fold.detail.axes) for fold in nest.folds), "folds over an axis that it lacks")
    for store in nest.stores:
        require(store.value.dtype == store.buffer.dtype, f"stores {store.value.dtype} in {store.buffer}")
        varying = store.index.axes | store.value.axes | store.mask.axes
        require(varying <= set(store.axes) <= axes, f"stores to {store.buffer} outside the loop over an axis it uses")
