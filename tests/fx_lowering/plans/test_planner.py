import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from benchmarks.workloads import WORKLOADS, Inputs
from tests.fx_lowering.harness import assert_same, check, check_lowered, observe
from torch_tiles import settings
from torch_tiles.fx_lowering.backend import compile_graph
from torch_tiles.fx_lowering.execution import launches, tuning
from torch_tiles.fx_lowering.execution.schedule import Schedule
from torch_tiles.fx_lowering.plans import tiler
from torch_tiles.fx_lowering.plans.planner import neighbours


@pytest.fixture
def small_chip(monkeypatch):
    """Brings the plans of large tensors within reach of small ones."""
    real = tiler.thresholds_of

    def shrunk(target):
        limits = real(target)
        sizes = {"cores": 2, "programs": 16, "tile": 512, "resident": 2048, "cluster_share": 1024, "least_work": 256}
        return dataclasses.replace(limits, **sizes, beside_totals=2560, prefetch_bytes=min(limits.prefetch_bytes, 2048))

    monkeypatch.setattr(tiler, "thresholds_of", shrunk)


def layer_norm(x, w):
    return F.layer_norm(x, w.shape, w, w * 2)


def modulated(x, w):
    return F.layer_norm(x, x.shape[-1:]) * w


# name: (function, shapes, what its source for sm_90 must hold)
PLANS = {
    "ragged rows": (lambda x: x.softmax(-1), [(7, 1003)], "tl.multiple_of"),
    "prefetched rows": (lambda x: x.softmax(-1), [(40, 256)], "cuda.prefetch"),
    "cluster": (lambda x: x.softmax(-1), [(3, 4099)], "num_ctas="),
    "online softmax": (lambda x: x.log_softmax(-1), [(2, 17001)], "lane_peak"),
    "split online softmax": (lambda x: x.log_softmax(-1)[:, 0], [(2, 5000)], "fused_finish"),
    "streamed moments": (lambda x: x.var(-1), [(30, 2500)], "lane_squares"),
    "moments with one count": (lambda x: x.var(-1), [(30, 2048)], "lane_count = tl.full([], "),
    "split columns": (lambda x: torch.var_mean(x, 0), [(700, 40)], "fused_finish"),
    "middle axis": (lambda x: x.sum(1), [(3, 300, 24)], "lane_total"),
    "columns held whole": (lambda x: x.softmax(0), [(20, 130)], "keep_dims"),
    "whole tensor": (lambda x: x.amax(), [(90, 101)], "fused_finish"),
    "split argmax": (lambda x: x.round().argmax(), [(9001,)], "lane_place"),
    "rows and columns": (layer_norm, [(75, 96), (96,)], "fused_finish"),
    "ragged rows and columns": (layer_norm, [(75, 501), (501,)], "- head"),
    "crossed rows": (lambda x, y: (x * y.T).sum(1), [(70, 300), (300, 70)], "row * 70 + column"),
    "batched rows and columns": (modulated, [(3, 50, 96), (3, 1, 96)], "batch = "),
    "one batch of rows and columns each": (modulated, [(20, 37, 96), (20, 1, 96)], "batch = "),
    "shifted copies": (lambda x, w: x.softmax(-1) * w, [(90, 1003), (1003,)], "fused_shift"),
    "rows that start before their buffer": (lambda x: F.pad(x, (1, 0), value=9.0).sum(-1), [(4, 301)], "- head"),
    "a row before its buffer": (lambda x: F.pad(x, (0, 0, 1, 0), value=1.0).sum(-1), [(6, 301)], "- head"),
    "padded pointwise rows": (lambda x: F.pad(x, (1, 1), value=2.0).half(), [(4, 4096)], "- head"),
    "a padded vector": (lambda x, w: (x + F.pad(w, (0, 803))).softmax(-1), [(90, 1003), (200,)], "- head"),
    "unrolled halves": (lambda x: torch.cat((-x[:, 16:], x[:, :16]), 1) * x, [(9, 32)], "column + 16"),
    "unrolled pairs": (lambda x: torch.stack((-x[:, 1::2], x[:, ::2]), -1).sum(0), [(20, 14)], "column * 2 + 1"),
    "streamed scan": (lambda x: x.abs().cumsum(-1), [(3, 2100)], "for start"),
    "column scan": (lambda x: x.abs().cumsum(0), [(300, 20)], "for start"),
    "chained scan": (lambda x: x.abs().cumsum(0), [(70000,)], "relay.before"),
    "chained ragged rows": (lambda x: (x * 9).long().cumsum(-1), [(2, 9001)], "relay.before"),
    "chained columns": (lambda x: x.double().logcumsumexp(0), [(1500, 20)], "relay.before"),
    "chained middle axis": (lambda x: x.cummax(1), [(2, 1100, 9)], "relay.before"),
    "chained scan of a broadcast": (lambda x, y: x.expand_as(y).cummin(0).values + y, [(1100, 1), (1100, 9)], "relay"),
    "transpose": (lambda x, y: x + y.transpose(1, 2), [(2, 70, 50), (2, 50, 70)], "batch = "),
    "ragged transpose": (lambda x: x.T.contiguous(), [(131, 140)], "tl.arange(0, 128)"),
    "ragged pointwise rows": (lambda x, y: x * y, [(3, 2051), (3, 1)], "tl.multiple_of"),
}


@pytest.mark.parametrize("name", PLANS)
def test_each_kind_of_plan_is_chosen_and_right(device, small_chip, name):
    function, shapes, marker = PLANS[name]
    args = [torch.randn(shape, device=device, requires_grad=function in (layer_norm, modulated)) for shape in shapes]
    report = check_lowered(function, *args)
    assert any(marker in kernel.source_for("sm_90") for kernel in report.kernels)


@pytest.mark.parametrize("name", ["ragged rows", "online softmax", "split columns", "rows and columns", "transpose"])
def test_plans_are_right_with_64_bit_indices(device, small_chip, monkeypatch, name):
    monkeypatch.setattr(launches, "needs_wide_indices", lambda nest, sizes: True)
    function, shapes, _ = PLANS[name]
    check(function, *(torch.randn(shape, device=device, requires_grad=function is layer_norm) for shape in shapes))


@pytest.mark.parametrize("name", ["ragged rows", "cluster", "split columns", "ragged pointwise rows"])
def test_every_neighbouring_plan_is_right(ptx_device, small_chip, monkeypatch, name):
    (function, shapes, _), choose = PLANS[name], launches.choose_plan
    for number in range(1, 8):

        def neighbour(*args, number=number):
            plans = neighbours(choose(*args), args[1])
            return plans[number % len(plans)]

        monkeypatch.setattr(launches, "choose_plan", neighbour)
        torch.compiler.reset()
        check(function, *(torch.randn(shape, device=ptx_device) for shape in shapes))


@pytest.mark.parametrize(
    ("function", "side"), [(lambda x, y: x + y.T, 128), (lambda x, y: (x.double() + y.T.double().exp()).half(), 64)]
)
def test_only_light_work_is_transposed_in_large_tiles(ptx_device, small_chip, function, side):
    x, y = (torch.randn(shape, device=ptx_device).half() for shape in [(264, 296), (296, 264)])
    (kernel,) = check_lowered(function, x, y).kernels
    assert kernel.source_for("sm_90").count(f"tl.arange(0, {side})") == 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("shape", "dims"), [((3, 5001), 1), ((701, 37), 0), ((3, 67, 2100), 1), ((9, 5, 301), (0, 2))])
def test_a_cpu_folds_each_iteration_of_a_plain_reduction(small_chip, shape, dims, dynamic):
    def function(x):
        return x.sum(dims), (-x.abs() - 1).amax(dims), (x.abs() + 1).long().amin(dims), (x * 0 + 1).sum(dims)

    x = torch.randint(-9, 9, shape).float()
    x.view(-1)[-2] = 1e3
    check(function, x, dynamic=dynamic)
    check(lambda x: x.amax(dims), x.where(x < 1e3, torch.nan), dynamic=dynamic)
    first = tt.explain(function, x).kernels[0].source.split("@tt.jit")[1]  # a finishing kernel has several inputs
    assert "for start" in first and "carry" in first and "lane_" not in first


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_runs_of_a_cpus_parts_cover_each_row_once(small_chip, dynamic):
    def function(x):
        return x.sum(0), x.argmax(0), x.double().var(0)

    for rows in (1024, 1025, 1279, 1601):  # even shares, a lone last row, and few and many blocks to spare
        x = torch.randint(1, 1000, (rows, 24))
        check(function, x, dynamic=dynamic)
    assert "range(first, " in tt.explain(function, x).kernels[0].source


def test_nothing_is_prefetched_past_a_padded_buffer(ptx_device, small_chip):
    (kernel,) = check_lowered(
        lambda x: F.pad(x, (0, 0, 0, 30)).softmax(-1), torch.randn(40, 256, device=ptx_device)
    ).kernels
    assert "prefetch" not in kernel.source_for("sm_90")


@pytest.mark.parametrize("width", [1000, 1501])
def test_a_wide_norms_gradients_take_one_pass_of_a_cluster(ptx_device, small_chip, width):
    args = [torch.randn(shape, device=ptx_device, requires_grad=True) for shape in [(37, width), (width,)]]
    _, backward = (kernel.source_for("sm_90") for kernel in check_lowered(layer_norm, *args).kernels)
    assert "num_ctas=" in backward


def test_one_graph_serves_every_size_class(device, small_chip):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return compile_graph(graph, inputs)

    compiled = torch.compile(layer_norm, backend=counting, dynamic=True)
    for rows, width in [(5, 24), (300, 7), (9, 1001), (3, 4100), (2, 17000)]:
        args = [torch.randn(shape, device=device, requires_grad=True) for shape in [(rows, width), (width,)]]
        assert_same(observe(compiled, args), observe(layer_norm, args))
    assert len(graphs) == 1


def test_online_softmax_keeps_eagers_infinities(device, small_chip):
    x = torch.randn(5, 17001, device=device)
    x[0], x[1, :9000], x[2, 77], x[3, 16000] = -torch.inf, -torch.inf, torch.inf, torch.nan
    check(lambda x: (x.softmax(-1), x.log_softmax(-1)[:, -1]), x)


def test_max_autotune_keeps_its_winner(gpu, monkeypatch):
    x = torch.randn(512, 1000, device=gpu)
    check(lambda x: x.softmax(-1), x, mode="max-autotune-no-cudagraphs")
    torch.compiler.reset()
    monkeypatch.setattr(tuning.bench, "do_bench", None)
    check(lambda x: x.softmax(-1), x, mode="max-autotune-no-cudagraphs")
    assert list((settings.cache_dir() / "autotune").iterdir())


def test_a_tensor_past_2_to_the_31_elements(gpu):
    x = torch.ones(2**16 + 1, 2**15, dtype=torch.int8, device=gpu)
    x[-1, -1] = 5
    doubled, totals = torch.compile(lambda x: (x * 2, x.sum(1)), backend=compile_graph)(x)
    assert (doubled[-1, -2:].tolist(), totals[-2:].tolist()) == ([2, 10], [2**15, 2**15 + 4])


class Unallocated(Inputs):
    """The GPU's sizes and types. Pages that nothing touches cost nothing."""

    def weight(self, *shape, grad=False, dtype=None):
        return torch.empty(shape, dtype=dtype or torch.bfloat16, requires_grad=grad)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_assemble_with_wide_accesses_and_no_spills(name, monkeypatch):
    monkeypatch.setattr(Schedule, "__missing__", lambda self, key: lambda *arguments: None)
    build, sizes = WORKLOADS[name]
    function, args = build(Unallocated("cpu"), *sizes)
    with tt.emulate():
        kernels = tt.explain(function, *args).kernels
    for target in ("sm_80", "sm_90"):
        compiled = [each for kernel in kernels for each in kernel.compile(target)]
        assert [each.spills for each in compiled] == [0] * len(compiled)
        assert re.search(r"ld\.global\S*\.v4\.b32", compiled[0].ptx)
