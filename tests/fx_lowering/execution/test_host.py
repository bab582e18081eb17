"""The code around the kernels: wrappers, allocation, order, threads and streams."""

import contextlib
import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_tiles as tt
from tests.fx_lowering.harness import assert_same, check, compiled, compiled_for_threads, copies, observe
from tests.fx_lowering.spying import spied
from torch_tiles.fx_lowering.execution import pages, schedule
from torch_tiles.fx_lowering.execution.host import write_host
from torch_tiles.fx_lowering.lowering.graph import lower_graph
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.runtime import progress, workers
from torch_tiles.torch_internals import hosting


def graphs_of(function, *args):
    watched, graphs = spied(function)
    assert_same(observe(watched, copies(args)), observe(function, copies(args)))
    return graphs


def layers(x, weight):
    for _ in range(3):
        x = (x @ weight).softmax(0)  # along rows, it would be attention
    return x


@pytest.mark.parametrize(
    ("function", "stands_alone"),
    [(torch.sin, True), (lambda x: x.add_(1).sin(), False), (lambda x: (x[0], x + 1), False)],
)
def test_wrappers_are_skipped_only_when_they_have_no_work(function, stands_alone):
    (graph,) = graphs_of(function, torch.randn(3, 4))
    assert graph.role.stands_alone == stands_alone


def test_library_calls_see_neither_gradient_mode_nor_autocast():
    def function(x, weight):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return (x @ weight).sin()

    with torch.autocast("cpu"):
        check(function, torch.randn(4, 4), torch.randn(4, 4, requires_grad=True))
    check(function, torch.randn(4, 4), torch.randn(4, 4, requires_grad=True))


def test_equal_layers_share_a_schedule_and_work_in_place(device):
    (graph,) = graphs_of(layers, *torch.randn(2, 16, 16, device=device))
    assert (len(graph.schedules), len(set(map(id, graph.schedules.values())))) == (3, 1)
    assert "empty" not in graph.source


def test_layers_that_differ_in_a_constant_or_an_order_share_nothing(device):
    def function(x, weight):
        for scale, flipped in ((0.5, False), (0.25, False), (0.25, True)):
            y = x @ weight
            x = ((y.t() if flipped else y) * scale).contiguous()
        return x

    (graph,) = graphs_of(function, *torch.randn(2, 8, 8, device=device))
    assert len(set(map(id, graph.schedules.values()))) == 3


@pytest.mark.parametrize(
    "use",
    [lambda y: y + y.t(), lambda y: y.flip(0), lambda y: y - y[0], lambda y: y.roll(1, 1), lambda y: y.cumsum(1)],
    ids=["transpose", "flip", "first_row", "roll", "scan"],
)
def test_a_buffer_that_other_iterations_read_is_not_overwritten(use):
    (graph,) = graphs_of(lambda x: use(x @ x), torch.randn(12, 12))
    assert all(set(nest.reads()).isdisjoint(nest.writes()) for nest in graph.schedules)


kept = []


@torch.library.custom_op("test_host::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    kept.append(x)
    return x.clone()


keep.register_fake(torch.empty_like)


def test_a_buffer_that_a_custom_op_saw_is_not_reused():
    x = torch.randn(8, 8)
    compiled(lambda x: (keep(x.sin()) @ x).t().contiguous().cos())(x)
    torch.testing.assert_close(kept.pop(), x.sin())


def test_large_values_are_made_when_needed_and_summed_at_once(device):
    def function(*columns):
        squares = [column @ column.t() for column in columns]
        return [(square @ column).sin() for square, column in zip(squares, columns, strict=True)]

    (graph,) = graphs_of(function, *(torch.randn(64, 2, device=device) / 8 for _ in range(4)))
    assert graph.program.peak_bytes < 1.5 * 64 * 64 * 4


def test_a_backward_pass_can_run_twice(device):
    x, weight = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))
    loss, want = compiled(layers)(x, weight)[0, 0], torch.autograd.grad(layers(x, weight)[0, 0], weight)
    for retain in (True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, weight, retain_graph=retain), want)


def test_threads_and_streams(device):
    function, inputs = compiled_for_threads(layers), [torch.randn(2, 8, 8, device=device).unbind() for _ in range(12)]
    function(*inputs[0])

    def call(args):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            if device == "cuda":
                torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
                torch.cuda._sleep(10**6)  # a kernel on the wrong stream would then run too early
            return function(*(x.clone() for x in args)).cpu()

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(call, inputs)), [layers(*args).cpu() for args in inputs])


def test_allocations_go_to_the_graphs_gpu_whichever_is_current(monkeypatch):
    current, allocations = [0], []

    @contextlib.contextmanager
    def use_device(index):
        current.append(index)
        yield
        current.pop()

    with FakeTensorMode():
        graph = make_fx(lambda x: x.sin())(torch.empty(4, device="meta"))
    for node in graph.graph.nodes:
        if "val" in node.meta:
            node.meta["val"].fake_device = torch.device("cuda", 1)
    program = lower_graph(graph, Settings())
    monkeypatch.setattr(torch.cuda, "device", use_device)
    monkeypatch.setattr(hosting, "current_device_getter", lambda: lambda: current[-1])
    monkeypatch.setitem(hosting.EMPTY_STRIDED, "cuda", lambda *layout: allocations.append((current[-1], *layout)))
    write_host(program, {nest: mock.MagicMock(symbols=[]) for nest in program.steps}).run([torch.empty(4)])
    assert (allocations, current) == ([(1, (4,), (1,), torch.float32)], [0])


def test_the_profiler_shows_kernels_by_name(device):
    function, args = compiled(layers), torch.randn(2, 8, 8, device=device).unbind()
    function(*args)
    with torch.profiler.profile() as profile:
        function(*args)
    on_host = [event.name for event in profile.events() if event.device_type.name == "CPU"]
    assert on_host.count("fused_softmax") == 3


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_goes_only_to_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert list(progress.with_progress("ab", "working")) == ["a", "b"]
    assert ("working, 1 of 2" in stream.getvalue()) == is_terminal


def test_ptx_names_a_source_file_that_a_profiler_can_open():
    ptx = tt.explain(lambda x: x.sin() * 1.625, torch.randn(8)).kernels[0].ptx("sm_90")
    paths = [Path(*re.findall(r'"([^"]*)"', line)) for line in ptx.splitlines() if line.strip().startswith(".file")]
    assert any("1.625" in path.read_text() for path in paths if path.name.startswith("fused_"))


def test_a_graph_of_many_kernels_hands_them_to_workers(ptx_device, monkeypatch):
    monkeypatch.setattr(schedule, "LEAST_EFFORT_FOR_WORKERS", 2)
    monkeypatch.setattr(workers, "worker_count", lambda: 1)
    monkeypatch.setattr(workers, "generate_later", asked := mock.Mock(wraps=workers.generate_later))
    unseen = 0.4375 if ptx_device == "cpu" else 0.5625  # the emulator and a GPU share their PTX on disk
    check(lambda x: ((x * unseen) @ x).cos() - unseen, torch.randn(4, 4, device=ptx_device), dynamic=False)
    assert asked.call_count == 2


def test_huge_pages_are_asked_for_inside_a_large_result_only(monkeypatch):
    monkeypatch.setattr(pages, "_madvise", advise := mock.Mock(wraps=pages._madvise))
    function = compiled(lambda x: (x + 1, x[:9] * 2), dynamic=True)
    for length in (3 << 20, 100):
        advise.reset_mock()
        large, _ = function(torch.zeros(length))
        ((start, size, _),) = (call.args for call in advise.call_args_list)
        assert large.eq(1).all() and start % pages.HUGE_PAGE_BYTES == 0
        assert (
            size == 0 if length == 100 else large.data_ptr() <= start < start + size <= large.data_ptr() + large.nbytes
        )
