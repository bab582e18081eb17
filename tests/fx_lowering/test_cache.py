"""A compiled graph comes back from disk, unless something that it depends on has changed."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor, FakeTensorMode, fake_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tiles as tt
import torch_tiles.language as tl
from tests.conftest import GPU
from tests.fx_lowering.harness import check, compiled
from tests.fx_lowering.models import MODELS, on_device
from torch_tiles.fx_lowering import backend, pipeline
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.runtime import Target, cache


@pytest.fixture
def lowerings(monkeypatch, tmp_path):
    """Fills with the graphs that are lowered. The folder is new, but kernels are still in memory."""
    seen, lower = [], pipeline.lower_graph
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipeline, "lower_graph", lambda graph, *rest: (seen.append(graph), lower(graph, *rest))[1])
    return seen


def block(x, weight):
    return F.layer_norm((x @ weight).relu(), weight.shape[1:]) * torch.tensor([1.0, -2.0, 3.0], device=x.device)


@pytest.mark.parametrize(("grad", "dynamic"), [(False, False), (True, False), (True, True)])
def test_a_second_compilation_lowers_nothing(grad, dynamic, lowerings, device):
    for _ in range(2):
        torch.compiler.reset()
        args = (torch.randn(shape, device=device, requires_grad=grad) for shape in ((5, 4), (4, 3)))
        check(block, *args, dynamic=dynamic)
        assert len(lowerings) == 1 + grad


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("target", ["cpu", GPU])
def test_a_model_is_lowered_once(name, lowerings, device):
    model, batch = on_device(name, device)
    losses = []
    for _ in range(2):
        torch.compiler.reset()
        losses.append(compiled(model)(**batch).loss)
        assert len(lowerings) == 2
    torch.testing.assert_close(*losses)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x) + 1


CHANGES = {
    "strides": {"prepare": lambda x: x.mT},
    "dtype": {"prepare": lambda x: x.double()},
    "options": {"options": {"round_every_op": True}},
    "autocast": {"context": lambda: torch.autocast("cpu", torch.float16)},
    "attention_kernels": {"context": lambda: sdpa_kernel(SDPBackend.MATH)},
    "source": {"digest": "other"},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_a_miss(change, lowerings, monkeypatch):
    x = torch.randn(1, 2, 8, 8)
    compiled(attend)(x)
    torch.compiler.reset()
    monkeypatch.setattr(cache, "COMPILER_DIGEST", change.get("digest", cache.COMPILER_DIGEST))
    with change.get("context", contextlib.nullcontext)():
        compiled(attend, options=change.get("options"))(change.get("prepare", torch.clone)(x))
    assert len(lowerings) == 2


def test_each_gpu_has_its_own_entry_for_code_that_names_none(monkeypatch):
    monkeypatch.setattr(Target, "for_device", lambda device: Target.parse("sm_90"))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    monkeypatch.setattr(fake_tensor, "init_gpu_context", lambda device: None)  # there may be no second GPU

    def key_on(gpu):
        graph = torch.fx.symbolic_trace(lambda x: x.to("cuda"))
        (moved,) = graph.graph.find_nodes(op="call_method", target="to")
        moved.meta["example_value"] = FakeTensor(FakeTensorMode(), torch.empty(4, device="meta"), torch.device(gpu))
        return backend._cache_for(graph, Settings()).key

    assert key_on("cuda:0") == key_on("cuda:0") != key_on("cuda:1")


def test_overlapping_inputs_never_get_the_graph_of_separate_ones(lowerings):
    def function(a, b):
        return a.add_(1) + b

    compiled(function)(torch.zeros(4), torch.zeros(4))
    torch.compiler.reset()
    x = torch.zeros(4)
    assert compiled(function)(x[:], x[:]).tolist() == [2] * 4


def either_guard(x):
    """Unflattening guards that a size is 2 or even."""
    return x.reshape(x.shape[::-1]) + 1, x.unflatten(1, (2, -1)) + 1


def guard_on_a_size_that_is_fixed_later(x):
    return x.reshape(x.shape[::-1]) + 1, F.group_norm(x, 1)


@pytest.mark.parametrize("function", [either_guard, guard_on_a_size_that_is_fixed_later])
def test_sizes_that_break_a_guard_are_a_miss(function, lowerings):
    for rows, lowered in ((24, 1), (42, 1), (28, 2)):  # tracing relies on rows * 6 being a multiple of 9
        torch.compiler.reset()
        check(function, torch.randn(rows, 6, 9), dynamic=True)
        assert len(lowerings) == lowered


@pytest.mark.parametrize("share", [0.0, 0.3, 0.6, 0.99])
def test_an_entry_that_is_damaged_anywhere_is_a_miss(share, lowerings, tmp_path):
    check(torch.sin, torch.randn(4, requires_grad=True))
    (entry,) = (tmp_path / "graphs").iterdir()
    data = bytearray(entry.read_bytes())
    data[int(share * len(data))] ^= 1
    entry.write_bytes(data)
    torch.compiler.reset()
    check(torch.sin, torch.randn(4, requires_grad=True))
    assert len(lowerings) == 4


@tt.jit
def add_step(x, STEP: tl.constexpr):
    tl.store(x, tl.load(x) + STEP)


def test_a_graph_with_a_launch_is_cached_for_that_launch_alone(lowerings):
    def function(x, step):
        add_step[(1,)](y := x * 2, step)
        return y

    for step, lowered in ((1, 1), (1, 1), (5, 2)):
        torch.compiler.reset()
        assert compiled(function)(torch.ones(1), step) == 2 + step
        assert len(lowerings) == lowered


def test_an_autograd_function_is_cached_with_its_backward_pass(lowerings):
    for factor, lowered in ((3, 2), (3, 2), (4, 4)):

        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x.sin()

            @staticmethod
            def backward(context, gradient, factor=factor):
                return gradient * factor

        torch.compiler.reset()
        compiled(lambda x, apply=Scaled: apply.apply(x))(x := torch.ones(2, requires_grad=True)).sum().backward()
        assert x.grad.tolist() == [factor] * 2
        assert len(lowerings) == lowered


def test_the_number_of_threads_is_in_the_key_only_if_the_cpu_computes(monkeypatch):
    def key_with(threads, device):
        monkeypatch.setattr(Target, "for_device", lambda _: Target("cpu", 0, threads, 0, 0))
        graph = torch.fx.symbolic_trace(lambda x: x)
        next(iter(graph.graph.nodes)).meta["example_value"] = torch.empty(4, device=device)
        return backend._cache_for(graph, Settings()).key

    assert key_with(2, "meta") == key_with(8, "meta")
    assert key_with(2, "cpu") != key_with(8, "cpu")
