import dataclasses

import pytest
import torch

import torch_tiles as tt
from tests.fx_lowering.harness import compiled
from tests.fx_lowering.spying import spied
from torch_tiles.fx_lowering import pipeline
from torch_tiles.fx_lowering.loops.printer import print_nest


def test_every_stage_of_a_graph_is_dumped_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TILES_DUMP", str(tmp_path))
    spied(lambda x: (x @ x.T).softmax(-1))[0](torch.randn(200, 30))
    (folder,) = tmp_path.glob("*_inference_graph.*")
    texts = {file.stem[3:]: file.read_text() for file in sorted(folder.iterdir())}
    loop_passes = [run.__name__ for run in pipeline.LOOP_PASSES]
    assert list(texts)[-len(loop_passes) - 3 :] == ["lower_graph", *loop_passes, "kernels", "host"]
    assert "aten.mm" in texts["graph"] and "@tt.jit" in texts["kernels"] and "def run(" in texts["host"]
    assert (texts["lower_graph"].count(": for "), texts["fuse_nests"].count(": for ")) == (3, 1)


def test_a_nest_prints_its_loops_and_stores():
    function, graphs = spied(lambda x: x.sum(1))
    function(torch.randn(8, 100))
    assert print_nest(graphs[0].program.steps[0]).splitlines() == [
        "fused_sum: for i0 < 8, i1 < 100 on cpu",
        "    v0 = load(input0[100 * i0 + i1])",
        "    v1 = reduce(v0, sum over i1)",
        "    buffer2[i0] = v1",
    ]


def lose_an_axis(program):
    program.steps[-1] = dataclasses.replace(program.steps[-1], axes=program.steps[-1].axes[1:])


def reverse_steps(program):
    program.steps.reverse()


@pytest.mark.parametrize(("faulty", "message"), [(lose_an_axis, "outside the loop"), (reverse_steps, "read before")])
def test_the_verifier_names_the_pass_that_broke_a_program(monkeypatch, faulty, message):
    monkeypatch.setattr(pipeline, "LOOP_PASSES", (faulty, *pipeline.LOOP_PASSES))
    with pytest.raises(Exception, match=message) as caught:
        compiled(lambda x: (x @ x).sin())(torch.randn(200, 200))
    assert faulty.__name__ in str(caught.value)


def test_an_emulated_division_is_the_gpus():
    with tt.emulate():
        (kernel,) = tt.explain(lambda x: x / 4, torch.randn(8)).kernels
    assert "* 0.25" in kernel.source


def test_an_emulated_integer_division_by_zero_is_the_gpus():
    with tt.emulate():
        assert compiled(torch.fmod)(torch.tensor([7, 7]), torch.tensor([0, 4])).tolist() == [2**32 - 1, 3]
