"""Lets each kernel of a graph with generated products start while the one before it still runs.

A product can then start on its weights in the gap between two kernels, which would otherwise leave memory idle. The
kernels in between take part too, or the product after them could not start until they had ended.
"""

from dataclasses import replace

from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.program import Call, Nest, Program, buffers_in
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct


def overlap_launches(program: Program) -> None:
    """The steps must be in their final order."""
    nests = {place: step for place, step in enumerate(program.steps) if isinstance(step, Nest)}
    if not any(isinstance(n.horizontal.template if n.horizontal else n, Contraction) for n in nests.values()):
        return
    written = set(memories(buffer for step in program.steps for buffer in step.writes()))
    may_write_anything = any(isinstance(step, Call) and step.barrier for step in program.steps)
    settled = set() if may_write_anything else {*buffers_in(program.inputs), *program.constants} - written
    # A device's first starts only when all earlier work has ended, so from then on no kernel is still writing an input.
    first = {nest.device: nest for nest in reversed(nests.values())}
    for place, nest in nests.items():
        if nest is not first[nest.device] and not isinstance(nest, TiledProduct):  # which is too long to gain
            program.steps[place] = replace(nest, overlaps=True, settled=tuple(b for b in nest.buffers if b in settled))
