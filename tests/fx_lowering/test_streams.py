"""Streams, events and waits inside a compiled function."""

import pytest
import torch

from tests.fx_lowering.harness import assert_same, compiled, copies, observe
from tests.fx_lowering.spying import spied

SLOW_CYCLES = 50_000_000  # tens of milliseconds: long enough for a stream that does not wait to run ahead
seen_streams = []


@torch.library.custom_op("tests::slow_copy", mutates_args=())
def slow_copy(x: torch.Tensor) -> torch.Tensor:
    seen_streams.append(torch.cuda.current_stream())
    result = torch.full_like(x, torch.nan)
    torch.cuda._sleep(SLOW_CYCLES)
    return result.copy_(x)


slow_copy.register_fake(torch.empty_like)
slow_copy.register_autograd(lambda context, gradient: slow_copy(gradient))


@pytest.fixture
def side(device):
    if device == "cpu" and torch.backends.cuda.is_built():
        pytest.skip("a CUDA build of PyTorch traces only CUDA's streams")
    return torch.Stream(device)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_is_cut_at_streams_and_waits(side, device, dynamic):
    def function(x, total):
        y = x.flatten().sin()
        side.synchronize()
        if x.is_cuda:
            side.wait_stream(torch.cuda.current_stream())
        with side:
            z = y.view(x.shape).softmax(1)
            with torch.no_grad():
                total += z.sum(0)
        with torch.autocast(x.device.type, enabled=False):
            side.synchronize()
            return z @ x.t(), y

    fast = compiled(function, dynamic=dynamic)
    for rows in (5, 7):
        args = torch.randn(rows, 9, device=device, requires_grad=True), torch.zeros(9, device=device)
        assert_same(observe(fast, copies(args)), observe(function, copies(args)))


def test_pieces_know_their_parameters_and_inputs_that_come_to_overlap(side, device):
    def function(x, y):
        hidden = linear(x)
        side.synchronize()
        x.add_(1)
        return linear(hidden + y)

    linear, rows = torch.nn.Linear(4, 4, device=device).requires_grad_(False), torch.randn(3, 4, device=device)
    (fast, graphs), twin = spied(function), rows.clone()
    fast(rows[:2].clone(), rows[1:].clone())
    assert [len(graph.role.parameters) for graph in graphs] == [2, 2]
    with pytest.warns(UserWarning, match="inputs overlap otherwise"):
        torch.testing.assert_close(fast(rows[:2], rows[1:]), function(twin[:2], twin[1:]))


def test_a_size_from_data_and_inference_mode_cross_a_wait(side, device):
    def function(x):
        with torch.inference_mode():
            kept = x[x > 0]
            side.synchronize()
            return kept.sum() * kept.shape[0]

    x = torch.randn(20, device=device)
    torch.testing.assert_close(compiled(function)(x), function(x))


def joined_by_streams(x, side):
    y = slow_copy(x * 2)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        z = slow_copy(y.sin()) + 1
    torch.cuda.current_stream().wait_stream(side)
    return z * y


def joined_by_events(x, side):
    ready, done = torch.cuda.Event(), torch.cuda.Event()
    y = slow_copy(x * 2)
    ready.record()
    with torch.cuda.stream(side):
        ready.wait()
        z = slow_copy(y.sin()) + 1
        done.record()
    done.wait()
    return z * y


def joined_by_the_host(x, side):
    y = slow_copy(x * 2)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        z = slow_copy(y.sin()) + 1
    side.synchronize()
    return z * y


@pytest.mark.parametrize("function", [joined_by_streams, joined_by_events, joined_by_the_host])
def test_work_runs_on_its_stream_and_waits_hold(function, gpu):
    fast, side, main = compiled(function, fullgraph=False), torch.cuda.Stream(), torch.cuda.current_stream()
    for _ in range(2):
        x = torch.randn(1000, device=gpu, requires_grad=True)
        seen_streams.clear()
        got = observe(lambda x: fast(x, side), [x])
        assert seen_streams == [main, side, side, main]
        assert_same(got, observe(lambda x: ((x * 2).sin() + 1) * (x * 2), [x]))
