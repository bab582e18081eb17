"""`tt.compile_fx` takes a graph from any tracer, and gives a function that does what the graph does."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module

import torch_tiles as tt
from tests.fx_lowering.harness import programs_of
from torch_tiles.fx_lowering.loops.program import Nest


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.scale = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Parameter(torch.randn(4))

    def forward(self, x, times=2):
        y = self.norm(self.linear(x)) * self.scale
        return {"one": y * times, "pair": torch.max(y, 1), "nothing": None}


def split(module):
    order = {node: place for place, node in enumerate(module.graph.nodes)}
    return split_module(module, module, lambda node: int(order[node] > 3))


TRACERS = {
    "traced": lambda model, x: fx.symbolic_trace(model),
    "split": lambda model, x: split(fx.symbolic_trace(model)),
    "exported": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_module_keeps_its_results_gradients_and_state(tracer):
    model, x = Block(), torch.randn(5, 4)
    module = tracer(copy.deepcopy(model), x)
    with programs_of() as programs:
        function = tt.compile_fx(module, [x])
        assert any(isinstance(step, Nest) for step in programs[0].steps)
        x = torch.randn(5, 4)
        got, want = function(x), model(x)
        assert len(programs) == 1
    torch.testing.assert_close(got, want)
    for result in (got, want):
        result["one"].sum().backward()
    torch.testing.assert_close([p.grad for p in module.parameters() if p.dim() == 2], [model.linear.weight.grad])
    torch.testing.assert_close([*module.buffers()], [*model.buffers()])


def test_a_call_unlike_the_example_is_still_right():
    model = Block()
    module = fx.symbolic_trace(copy.deepcopy(model))
    function = tt.compile_fx(module, [torch.randn(5, 4)])
    x = torch.randn(4, 7).T
    torch.testing.assert_close(function(x), model(x))
    torch.testing.assert_close(function(x[:5].contiguous(), times=3), model(x[:5], times=3))
    for each in (module, model):
        each.eval()
    torch.testing.assert_close(function(x[:5].contiguous()), model(x[:5]))


@pytest.mark.parametrize("tracing_mode", ["real", "symbolic"])
def test_an_aten_graph_with_one_output(tracing_mode, device):
    x = torch.randn(3, 8, device=device)
    module = make_fx(lambda x: (x.sin() + 1).sum(1), tracing_mode=tracing_mode)(x)
    (placeholder,) = module.graph.find_nodes(op="placeholder")
    torch.testing.assert_close(tt.compile_fx(module, [placeholder.meta["val"]])(x), module(x))


def test_the_pieces_of_a_graph_with_dynamic_sizes_inside_another_backend():
    def backend(graph, inputs):
        parent = split(graph)
        for name, piece in list(parent.named_children()):
            examples = [node.meta["example_value"] for node in piece.graph.find_nodes(op="placeholder")]
            piece.forward = tt.compile_fx(copy.copy(piece), examples)
            pieces.append(name)
        return parent

    def function(x):
        return (x.sin().cos() * x.shape[0]).softmax(0) + x

    pieces, compiled = [], torch.compile(function, backend=backend, dynamic=True)
    with programs_of() as programs:
        for rows in (3, 9):
            torch.testing.assert_close(compiled(x := torch.randn(rows, 5)), function(x))
    assert len(programs) == len(pieces) == 2


def test_it_serves_as_a_backend_even_with_a_symbolic_float():
    norm = nn.LayerNorm(4)  # whose eps is one under dynamic=True
    compiled = torch.compile(lambda x: norm(x) * 2, backend=tt.compile_fx, dynamic=True, fullgraph=True)
    for rows in (3, 9):
        torch.testing.assert_close(compiled(x := torch.randn(rows, 4)), norm(x) * 2)


def test_bad_arguments_are_named():
    module = fx.symbolic_trace(lambda x: x + 1)
    with pytest.raises(TypeError, match=r"takes a torch\.fx\.GraphModule, not Block"):
        tt.compile_fx(Block(), [])
    with pytest.raises(TypeError, match="example_inputs is a Tensor"):
        tt.compile_fx(module, torch.ones(2))
    with pytest.raises(TypeError, match="missing a required argument: 'x'"):
        tt.compile_fx(module, [])
    with pytest.raises(ValueError, match="no option 'fast'"):
        tt.compile_fx(module, [torch.ones(2)], fast=True)
