"""A graph's first kernel must not start early: the kernel before it may still be writing what it takes for weights."""

from dataclasses import replace

import torch

import torch_tiles as tt
from tests.fx_lowering.harness import compiled, programs_of
from torch_tiles.fx_lowering.loop_passes.dependent_launch import overlap_launches


def program_whose_steps_are_reordered():
    def function(x, weight, column):
        return (column * column.T).sin(), (x @ weight.float()).amax(1)

    with tt.emulate(), programs_of() as programs:
        compiled(function)(torch.randn(2, 256), torch.ones(256, 2048, dtype=torch.int8), torch.randn(64, 1))
    return programs[0]


def test_only_the_kernel_that_runs_first_waits_for_all_earlier_work():
    first, *rest = program_whose_steps_are_reordered().steps
    assert first.folds and not first.overlaps
    assert rest and all(step.overlaps for step in rest)


def test_each_device_has_a_first_kernel():
    program = program_whose_steps_are_reordered()
    program.steps = [replace(step, overlaps=False) for step in program.steps]
    program.steps[0].device = torch.device("cuda", 1)
    overlap_launches(program)
    assert [step.overlaps for step in program.steps] == [False, False, True]
