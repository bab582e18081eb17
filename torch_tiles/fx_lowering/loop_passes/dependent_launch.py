"""Lets each kernel of a graph with generated products start while the one before it still runs.

A product can then prefetch its weights in the gaps between kernels, which would otherwise leave memory idle. The
kernels in between take part too, or the product after them could not start until they had ended.
"""

from dataclasses import replace

from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.program import Nest, Program


def overlap_launches(program: Program) -> None:
    nests = [step for step in program.steps if isinstance(step, Nest)]
    if any(isinstance(nest.horizontal.template if nest.horizontal else nest, Contraction) for nest in nests):
        program.steps = [replace(step, overlaps=True) if isinstance(step, Nest) else step for step in program.steps]
