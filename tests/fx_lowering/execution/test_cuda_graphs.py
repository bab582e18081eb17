"""`mode="reduce-overhead"`, with real CUDA graphs on a GPU and with a stand-in for them on the CPU."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch._higher_order_ops import scan
from torch.distributed import _functional_collectives as collectives

import torch_tiles as tt
from tests.conftest import GPU
from tests.fx_lowering.fake_gpu import FakeGpu
from tests.fx_lowering.harness import assert_same, compiled, compiled_for_threads, copies, observe
from tests.fx_lowering.spying import spied
from torch_tiles.fx_lowering.execution.cuda_graphs import runner, segments, static_tensors
from torch_tiles.fx_lowering.execution.cuda_graphs.recording import Recording
from torch_tiles.torch_internals import capturing

CALLS = 7
pytestmark = pytest.mark.filterwarnings("error:torch_tiles runs a graph without")


@pytest.fixture(params=["fake", GPU])
def where(request, monkeypatch):
    monkeypatch.setattr(runner, "_device_state", functools.cache(runner._Device))
    if request.param == "gpu":
        return "cuda"
    monkeypatch.setattr(capturing, "Gpu", FakeGpu)
    monkeypatch.setattr(static_tensors, "DEVICE_TYPE", "cpu")
    return "cpu"


@pytest.fixture
def replays(monkeypatch):
    """Fills with the recording of each replay."""
    seen, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self, inputs: (seen.append(self), replay(self, inputs))[1])
    return seen


def layers(where):
    linear = functools.partial(torch.nn.Linear, 16, 16)
    return torch.nn.Sequential(linear(), torch.nn.Tanh(), linear(), torch.nn.Tanh(), linear()).to(where)


def reduced(function, **keywords):
    return compiled(function, mode="reduce-overhead", **keywords)


def chain(x):
    return ((x @ x).tanh() @ x).tanh()


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_outputs_stay_valid_and_parameters_are_read_where_they_lie(where, replays):
    model = layers(where)
    fast, got, want = reduced(model), [], []
    for _ in range(CALLS):
        model[0].weight.add_(0.01)
        got.append(fast(x := torch.randn(4, 16, device=where)))
        want.append(model(x))
    assert len(replays) == CALLS - 2
    assert len(replays[0].tensors.copied_in) == 1
    model[2].weight.data = torch.randn(16, 16, device=where)
    close([*got, fast(x)], [*want, model(x)])


def test_training_follows_eager(where, replays):
    eager = layers(where)
    model = copy.deepcopy(eager)
    fast, records = reduced(model), {eager: [], model: []}
    for _ in range(CALLS):
        x = torch.randn(4, 16, device=where)
        for owner, function in ((eager, eager), (model, fast)):
            output = function(x)
            output.square().sum().backward()
            records[owner].append([output, *(parameter.grad for parameter in owner.parameters())])
            torch.optim.SGD(owner.parameters(), lr=0.01).step()
            owner.zero_grad()
    close(records[model], records[eager])
    assert len(set(replays)) == 2


def test_a_second_forward_pass_spares_what_the_first_saved(where, replays):
    model = layers(where)
    fast, parameters = reduced(model), list(model.parameters())
    for _ in range(CALLS):
        inputs = torch.randn(3, 4, 16, device=where)
        got, want = ([function(x.clone()).square().sum() for x in inputs] for function in (fast, model))
        for retain in (True, False):
            gradients = [[torch.autograd.grad(y, parameters, retain_graph=retain) for y in ys] for ys in (got, want)]
            close(*gradients)
    assert len(set(replays)) == 2


def shared_outputs(x):
    y = chain(x)
    return y[1:], y.t(), y.argmax(0), x[0], x


def changes_its_input(x):
    return chain(x.mul_(0.5))


@pytest.mark.parametrize("function", [shared_outputs, changes_its_input])
def test_aliases_and_mutations_are_eagers(function, where, replays):
    fast, x = reduced(function), torch.empty(8, 8, device=where)
    for _ in range(CALLS):
        twin = x.normal_().clone()
        assert_same(observe(fast, [x]), observe(function, [twin]))
    assert replays


def test_inputs_with_gaps_overlaps_and_odd_addresses(where, replays):
    def function(x, row):
        return chain(x + row)

    fast = reduced(function)
    for start in range(CALLS):
        args = torch.randn(8, 24, device=where)[:, start : start + 8], torch.randn(8, device=where).expand(8, 8)
        close(fast(*args), function(*args))
    assert replays


def test_each_replay_draws_new_random_numbers(where, replays):
    fast, x = reduced(lambda x: chain(x) + torch.rand_like(x)), torch.zeros(8, 8, device=where)
    assert len({fast(x).sum().item() for _ in range(CALLS)}) == CALLS
    assert replays


def test_a_recording_made_in_inference_mode_serves_outside_it(where, replays):
    fast, x = reduced(chain), torch.randn(8, 8, device=where)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            close([fast(x) for _ in range(3)], [chain(x)] * 3)
    assert replays


@pytest.mark.parametrize(("limit", "value", "message"), [("MOST_RECORDINGS", 2, "2 other"), ("MEMORY_SHARE", 0, "0%")])
def test_sizes_beyond_a_limit_run_normally(limit, value, message, where, replays, monkeypatch):
    monkeypatch.setattr(runner, limit, value)
    fast = reduced(chain, dynamic=True)
    with pytest.warns(UserWarning, match=message):
        for size in [4, 8, 12, 16] * 3:
            x = torch.randn(size, size, device=where)
            close(fast(x), chain(x))
    assert len(set(replays)) == value


def test_threads_share_a_recording(where, replays):
    fast = compiled_for_threads(chain, mode="reduce-overhead")
    inputs = [torch.randn(8, 8, device=where) for _ in range(64)]
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(fast, inputs)), list(map(chain, inputs)))
    assert len(set(replays)) == 1


def test_a_failed_capture_warns_once_and_runs_normally(where, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no luck")

    monkeypatch.setattr(capturing.Gpu, "capture", refuse)
    fast, x = reduced(chain), torch.randn(8, 8, device=where)
    with pytest.warns(UserWarning, match="no luck") as warned:
        close([fast(x) for _ in range(CALLS)], [chain(x)] * CALLS)
    assert sum("no luck" in str(each.message) for each in warned) == 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + 1, "so few launches"),
        (lambda x: chain(x).sum().expand(1 << 22).contiguous(), "copying 16 MiB"),
    ],
)
def test_what_is_not_captured_has_a_reason(function, reason, where, replays):
    (fast, graphs), x = spied(function, cuda_graphs=True), torch.eye(4, device=where)
    for _ in range(3):
        assert_same(observe(fast, copies([x])), observe(function, [x]))
    assert reason in graphs[0].why_not_captured
    assert not replays


calls, kept = [], []


@torch.library.custom_op("tests::counted", mutates_args=())
def counted(x: torch.Tensor, keep: bool = False) -> torch.Tensor:
    calls.append(x.sum().item())
    kept.extend([x] * keep)
    return x.flip(0) * 2


@torch.library.custom_op("tests::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x /= 2


counted.register_fake(lambda x, keep=False: torch.empty_like(x))
counted.register_autograd(lambda context, gradient: (counted(gradient), None))


def custom_ops(x):
    early = chain(x)
    return chain(counted(counted(chain(early))) + early) @ x, counted(early)


def changes_in_between(x):
    y = chain(counted(x))
    halve(y)
    halve(x)
    return chain(chain(y + x))


def waits(x):
    y = chain(x)
    known = torch.isin(y.gt(0).long(), torch.arange(1, 2000, device=x.device))
    return chain(chain(torch.linalg.inv(y + 9 * torch.eye(len(x), device=x.device)) * known))


def branches(x):
    return chain(torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (chain(x),)))


@pytest.mark.parametrize(
    ("function", "dynamic"), [(custom_ops, True), (changes_in_between, False), (waits, False), (branches, True)]
)
def test_the_rest_is_captured_around_what_a_graph_cannot_hold(function, dynamic, where, replays):
    (fast, graphs), x = spied(function, dynamic, cuda_graphs=True), torch.empty(8, 8, device=where)
    x.requires_grad_(function is custom_ops)
    for _ in range(CALLS):
        (twin,) = copies([x.detach().normal_(0, 0.15).requires_grad_(x.requires_grad)])
        calls.clear()
        got, count = observe(fast, [x]), len(calls)
        assert_same(got, observe(function, [twin]))
        assert len(calls) == 2 * count
    assert graphs[0].captured_around and len(set(replays)) == len(graphs)


def test_an_argument_that_an_op_keeps_is_not_overwritten(where, replays):
    fast, inputs = reduced(lambda x: chain(counted(chain(x), keep=True))), torch.randn(CALLS, 8, 8, device=where)
    kept.clear()
    for x in inputs:
        fast(x.clone())
    close(kept, list(map(chain, inputs)))
    assert replays


def test_a_scan_is_captured_whole(where, replays):
    def function(x):
        return scan(lambda state, row: ((state + row).tanh(), state * row), x[0] * 0, x)

    (fast, graphs), inputs = spied(function, cuda_graphs=True), torch.randn(CALLS, 5, 8, device=where)
    close([fast(x.clone()) for x in inputs], [compiled(function)(x.clone()) for x in inputs])
    assert graphs[0].why_not_captured is None and replays and not graphs[0].captured_around


def test_a_graph_that_cannot_be_captured_says_so(where):
    with pytest.warns(UserWarning, match="nonzero.* depends on a number from it"):
        reduced(lambda x: chain(chain(x)).nonzero() + 1)(torch.randn(8, 8, device=where))


def test_a_capture_that_really_fails_leaves_the_gpu_usable(gpu, monkeypatch):
    monkeypatch.setattr(segments, "waits_for_gpu", lambda op: False)
    fast, x = reduced(lambda x: waits(x) + torch.rand_like(x) * 0), torch.randn(8, 8, device=gpu) / 3
    with pytest.warns(UserWarning, match="its capture failed"):
        close([fast(x) for _ in range(CALLS)], [waits(x)] * CALLS)
    assert not torch.equal(torch.rand(9, device=gpu), torch.rand(9, device=gpu))
    torch.cuda.empty_cache()
    other = reduced(lambda x: chain(x) + torch.rand_like(x))
    assert len({other(x).sum().item() for _ in range(CALLS)}) == CALLS


def test_explain_names_a_second_device(gpu):
    report = tt.explain(lambda x: chain(x).cpu(), torch.eye(4, device=gpu))
    assert "No CUDA graph:\n  inference graph: it uses cpu and cuda:0" in str(report)


def test_replays_on_different_streams_wait_for_other_streamss(gpu, replays):
    fast, streams = reduced(chain), [torch.cuda.Stream() for _ in range(3)]
    inputs, results = [torch.randn(512, 512, device=gpu) / 20 for _ in range(30)], []
    torch.cuda.synchronize()
    for number, x in enumerate(inputs):
        with torch.cuda.stream(streams[number % 3]):
            results.append(fast(x))
    torch.cuda.synchronize()
    close(results, list(map(chain, inputs)))
    assert replays


def test_it_runs_inside_a_users_own_capture(gpu):
    fast, x, graph = reduced(chain), torch.randn(8, 8, device=gpu), torch.cuda.CUDAGraph()
    for _ in range(3):
        fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    close(result, chain(x))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_memory_stays_flat_over_many_steps_and_sizes(mode, gpu):
    fast, held = compiled(layers(gpu), mode=mode, dynamic=True), []
    for _ in range(4):
        for rows in [8, 24, 40, 56] * 10:
            fast(torch.randn(rows, 16, device=gpu)).sum().backward()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[-1] <= held[1]


def test_a_replay_notices_a_write_to_an_input_that_it_saved_a_view_of(where, replays):
    model = layers(where)
    function, x = reduced(model), torch.randn(2, 3, 16, device=where)
    for _ in range(CALLS):
        function(x).sum().backward()
    replays.clear()
    loss = function(x).sum()
    with torch.no_grad():
        model[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert len(replays) == 1


def test_the_rest_is_captured_around_collectives(where, replays):
    def function(x):
        total = collectives.all_reduce(chain(x), "sum", dist.group.WORLD)
        return chain(collectives.all_gather_tensor(chain(chain(x) + total), 0, dist.group.WORLD))

    with pytest.MonkeyPatch.context() as patch:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(variable, "lo")
        dist.init_process_group("nccl" if where == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            fast, inputs = reduced(function), torch.randn(CALLS, 8, 8, device=where) / 4
            close([fast(x.clone()) for x in inputs], [chain(chain(2 * chain(x))) for x in inputs])
        finally:
            dist.destroy_process_group()
    assert replays
