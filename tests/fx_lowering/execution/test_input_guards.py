import contextlib

import pytest
import torch

from tests.fx_lowering.harness import compiled

VIEWS = {
    "separate": lambda x: (x[:6], x[6:].clone()),
    "side by side": lambda x: (x[:6], x[6:]),
    "overlapping": lambda x: (x[:6], x[2:8]),
    "overlapping further on": lambda x: (x[3:9], x[5:11]),
}


def update(a, b):
    a.mul_(2)
    return a + b


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("first", ["separate", "side by side", "overlapping"])
def test_every_call_gives_eagers_values_however_its_inputs_overlap(first, mode, device):
    function = compiled(update)
    for name in (first, *VIEWS):
        differs = name != first and "overlapping" in name + first
        with mode(), pytest.warns(match="uncompiled") if differs else contextlib.nullcontext():
            x, y = torch.arange(12.0, device=device), torch.arange(12.0, device=device)
            assert torch.equal(function(*VIEWS[name](x)), update(*VIEWS[name](y))) and torch.equal(x, y)


@pytest.mark.filterwarnings("error:inputs overlap")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inputs_that_are_only_read_may_overlap_in_any_way(mode):
    function = compiled(lambda total, a, b: total.add_(a * b))
    with mode():
        x, total = torch.arange(12.0).add_(1), torch.zeros(6)
        for views in VIEWS.values():
            function(total, *views(x))
        assert torch.equal(total, sum(a * b for a, b in (views(x) for views in VIEWS.values())))


@pytest.mark.parametrize(
    "write", [lambda a, b: torch._foreach_add_([a], [b]), lambda a, b: a.data.add_(b)], ids=["foreach", "data"]
)
def test_writes_that_pytorch_does_not_count(write):
    function, x = compiled(lambda a, b: write(a, b.flip(0))), torch.arange(5000.0)
    function(torch.ones(5000), torch.ones(5000))
    with pytest.warns(match="uncompiled"):
        function(x, x[:])
    assert x.unique().tolist() == [4999]


def test_two_storages_over_the_same_memory():
    x = torch.arange(5000.0)
    with pytest.warns(match="uncompiled"):
        compiled(lambda a, b: a.add_(b.flip(0)))(x, torch.from_dlpack(x))
    assert x.unique().tolist() == [4999]


def test_the_same_overlap_in_a_shorter_storage():
    function = compiled(update)
    function(*VIEWS["overlapping"](torch.arange(5000.0)))
    x, y = torch.arange(8.0), torch.arange(8.0)
    with pytest.warns(match="uncompiled"):
        assert torch.equal(function(*VIEWS["overlapping"](x)), update(*VIEWS["overlapping"](y))) and torch.equal(x, y)


def test_a_third_input_leaves_the_storage_of_two_that_overlap():
    function, x = compiled(lambda a, b, c: update(a, b) + c), torch.arange(12.0)
    function(x[:4], x[1:5], x[8:])
    x, y = torch.arange(12.0), torch.arange(12.0)
    with pytest.warns(match="uncompiled"):
        assert torch.equal(function(x[:4], x[1:5], torch.zeros(4)), update(y[:4], y[1:5]))


class Reversing(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.state = kind(torch.zeros(5000))

    def forward(self, x):
        self.state.copy_(x.flip(0) + 1)
        return self.state.detach()


@pytest.mark.parametrize("kind", [torch.nn.Buffer, torch.nn.Parameter])
def test_a_module_is_called_on_the_state_that_it_writes(kind, device):
    function, x = compiled(Reversing(kind).to(device)), torch.arange(5000.0, device=device)
    with torch.no_grad():
        state = function(x)
        function(x)
        with pytest.warns(match="uncompiled"):
            assert torch.equal(function(state), x + 2)


def test_an_input_that_is_written_lies_in_a_parameter_that_is_read():
    weight = torch.nn.Parameter(torch.arange(5000.0), requires_grad=False)
    function = compiled(lambda x: x.copy_(weight.flip(0)))
    function(torch.zeros(5000))
    with pytest.warns(match="uncompiled"):
        assert torch.equal(function(weight.detach()), torch.arange(5000.0).flip(0))


def test_two_buffers_come_to_share_memory():
    a, b = (torch.nn.Parameter(torch.arange(5000.0), requires_grad=False) for _ in range(2))
    function = compiled(lambda: a.copy_(b.flip(0)))
    function()
    a.data = b.data
    with pytest.warns(match="uncompiled"):
        assert torch.equal(function(), torch.arange(5000.0).flip(0))


@pytest.mark.filterwarnings("ignore:a parameter's layout")
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.bias, "data", layer.bias.new_ones(9).cumsum(0)[1::2]),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
    ],
    ids=["gaps", "transposed where it lies"],
)
def test_a_parameter_is_given_another_layout(change, grad, device):
    def function(x):
        return layer(x).relu() + layer.bias + layer.weight

    layer, x, ours = torch.nn.Linear(4, 4, device=device), torch.randn(4, 4, device=device), compiled(function)
    with torch.set_grad_enabled(grad):
        ours(x), ours(x)
        change(layer)
        torch.testing.assert_close(ours(x), function(x))
