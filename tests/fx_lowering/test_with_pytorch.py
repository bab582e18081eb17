"""The backend under the parts of PyTorch that call a compiler in ways of their own."""

import copy

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from tests.fx_lowering.harness import check, compiled
from torch_tiles.fx_lowering.backend import compile_graph


def model(width=64):
    return torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.Tanh(), torch.nn.Linear(width, 64), torch.nn.Tanh())


def gradients(module, function, x):
    function(x).sum().backward()
    return [parameter.grad for parameter in module.parameters()]


def test_compiled_autograd():
    eager, x = model(), torch.randn(4, 64)
    twin = copy.deepcopy(eager)
    loss = compiled(twin)(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=compile_graph)):
        loss.backward()
    torch.testing.assert_close([parameter.grad for parameter in twin.parameters()], gradients(eager, eager, x))


def test_a_graph_that_data_parallelism_cuts_into_buckets():
    eager, x = model(width=8192), torch.randn(4, 64)
    twin = copy.deepcopy(eager)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(twin, bucket_cap_mb=1)
        got = gradients(twin, compiled(parallel, fullgraph=False), x)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(got, gradients(eager, eager, x))


def test_a_tensor_subclass_keeps_its_wrappers():
    x = TwoTensor(torch.randn(4), torch.randn(4))
    result = compiled(lambda x: x.sin() + 1)(x)
    torch.testing.assert_close((result.a, result.b), (x.a.sin() + 1, x.b.sin() + 1))


def test_a_graph_from_outside_dynamo():
    eager, x = model(), torch.randn(4, 64)
    with torch.no_grad():
        torch.testing.assert_close(compile_graph(torch.fx.symbolic_trace(lambda x: [x.sin()]), [x])(x)[0], x.sin())
        torch.testing.assert_close(compile_graph(torch.fx.symbolic_trace(Listed(eager)), [x])(x)[0], eager(x))


class Listed(torch.nn.Sequential):
    def forward(self, x):
        return [super().forward(x)]


def checkpointed(x):
    return torch.utils.checkpoint.checkpoint(lambda y: (y @ y).sin(), x, use_reentrant=False).cos()


def branching(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.parametrize("function", [checkpointed, branching])
def test_graphs_within_graphs_compile_again_without_complaint(function, capfd):
    for _ in range(2):
        torch.compiler.reset()
        check(function, torch.randn(4, 4, requires_grad=True))
    assert capfd.readouterr().err == ""
