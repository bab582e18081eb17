"""Lets each kernel of a graph with generated products start while the one before it still runs.

A product can then start on its weights in the gap between two kernels, which would otherwise leave memory idle. The
kernels in between take part too, or the product after them could not start until they had ended.
"""

from dataclasses import replace

from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.program import Call, Nest, Program, buffers_in


def overlap_launches(program: Program) -> None:
    nests = {place: step for place, step in enumerate(program.steps) if isinstance(step, Nest)}
    if not any(isinstance(n.horizontal.template if n.horizontal else n, Contraction) for n in nests.values()):
        return
    written = set(memories(buffer for step in program.steps for buffer in step.writes()))
    may_write_anything = any(isinstance(step, Call) and step.barrier for step in program.steps)
    settled = set() if may_write_anything else {*buffers_in(program.inputs), *program.constants} - written
    # The first starts only when all earlier work has ended, so from then on no kernel is still writing an input.
    for place, nest in list(nests.items())[1:]:
        program.steps[place] = replace(nest, overlaps=True, settled=tuple(b for b in nest.buffers if b in settled))
