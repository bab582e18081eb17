"""Chooses between one CUDA graph for a program, several, and none."""

from collections.abc import Callable
from functools import partial

from torch_tiles.fx_lowering.execution.cuda_graphs.graph_sequence import Run, Segment
from torch_tiles.fx_lowering.execution.cuda_graphs.runner import CudaGraphRunner, warn_and_run
from torch_tiles.fx_lowering.execution.cuda_graphs.segments import split_into_segments
from torch_tiles.fx_lowering.execution.cuda_graphs.static_tensors import StaticTensors
from torch_tiles.fx_lowering.loops.program import Program


def with_cuda_graphs(tensors: StaticTensors, run: Run, write: Callable[[Program], Run]) -> Run:
    """`run` is the whole program's host code, and `write` makes that of a part."""
    if reason := tensors.why_not_captured():
        loses_speed = tensors.uses_gpu and not tensors.why_not_worthwhile()
        return partial(warn_and_run, reason, run) if loses_speed else run
    if tensors.outside:
        return CudaGraphRunner(tensors.boundary(), run, split_into_segments(tensors.program, tensors.outside, write))
    return CudaGraphRunner(tensors.boundary(), run, [Segment(run, tuple(range(len(tensors.program.inputs))))])
