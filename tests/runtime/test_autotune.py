import runpy
import sys
import time

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.runtime.samples import Matrix, axpy, blocks, increment, scaled_copy
from torch_tiles.errors import ResourceError
from torch_tiles.runtime import bench, progress

CONFIGS = [tt.Config({"BLOCK": 32}, num_warps=1), tt.Config({"BLOCK": 64}), tt.Config({"BLOCK": 128})]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path))


@pytest.fixture
def timings(monkeypatch):
    """The times that the next trials will report, in order."""
    pending = []

    def scripted(fn, *arguments, **keywords):
        fn()
        return pending.pop(0)

    monkeypatch.setattr(bench, "do_bench", scripted)
    return pending


def tuned(kernel=increment, **keywords):
    return tt.autotune(CONFIGS, key=["n"], warmup=1, rep=1, **keywords)(kernel)


def test_tuning_leaves_no_trace_in_a_tensor_updated_in_place(device):
    x = torch.zeros(200, device=device)
    tuned()[blocks](x, 200)
    assert x.eq(1).all()
    tuned(axpy)[blocks](x, x, x, 2.0, 200)
    assert x.eq(3).all()
    by_warps = tt.autotune([tt.Config({}, num_warps=1), tt.Config({})], ["tensors"], rep=1)(scaled_copy)
    by_warps[(1,)]((x, x), Matrix(16, (16, 1)), (2.0, tl.constexpr(16)))
    assert x[:16].eq(6).all()


def test_the_fastest_is_chosen_once_for_each_key_and_kept_on_disk(timings):
    kernel, x = tuned(), torch.zeros(200)
    timings += [3, 1, 2, 1, 2, 3, 3, 2, 1]
    chosen = []
    for tensor, n in [(x, 200), (x, 100), (x.double(), 100), (x, 200)]:
        kernel[blocks](tensor, n)
        chosen.append(CONFIGS.index(kernel.best_config))
    assert chosen == [1, 0, 2, 1] and not timings
    in_a_new_process = tuned()
    in_a_new_process[blocks](x, 200)
    assert in_a_new_process.best_config is CONFIGS[1]


def test_reset_to_zero_and_hooks(timings):
    @tt.jit
    def total(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(out, tl.sum(tl.load(x + at, at < n), 0))

    before, after, out = [], [], torch.zeros(1)
    timings += [1, 2, 3]
    kernel = tuned(
        total,
        reset_to_zero=["out"],
        pre_hook=lambda values: before.append((values["BLOCK"], values["out"].item())),
        post_hook=lambda values, exception: after.append(values["out"].item()),
    )
    kernel[blocks](torch.ones(200), out, 200)
    assert before == [(32, 0), (64, 0), (128, 0)] and after == [200] * 3 and out.item() == 200


def test_a_configs_own_hook_runs_before_every_launch():
    kernel = tt.autotune([tt.Config({"BLOCK": 8}, pre_hook=lambda values: values["x"].fill_(5))], [])(increment)
    x = torch.zeros(8)
    for _ in range(2):
        kernel[blocks](x, 8)
    assert x.eq(6).all()


def test_a_performance_model_limits_the_trials(timings):
    kernel = tuned(prune_configs_by={"perf_model": lambda BLOCK, **rest: -BLOCK, "top_k": 2})
    timings += [2, 1]
    kernel[blocks](torch.zeros(200), 200)
    assert kernel.best_config is CONFIGS[1] and not timings


def test_configurations_that_do_not_fit_are_skipped(ptx_device):
    @tt.jit
    def reverse(x, out, N: tl.constexpr):
        at = tl.arange(0, N)
        tl.store(out + at, tl.gather(tl.load(x + at, at < 64), N - 1 - at, 0), at < 64)

    x, out = torch.arange(64.0, dtype=torch.float64, device=ptx_device), torch.zeros(64, device=ptx_device)
    too_large, fitting = tt.Config({"N": 32768}, num_warps=32), tt.Config({"N": 64})
    tt.autotune([too_large, fitting], [])(reverse)[(1,)](x, out)
    assert out.tolist() == list(range(63, -1, -1))
    with pytest.raises(ResourceError, match="no configuration fits"):
        tt.autotune([too_large], [])(reverse)[(1,)](x, out)


def test_slow_tuning_shows_progress(timings, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    timings += [1, 2, 3]
    tuned()[blocks](torch.zeros(8), 8)
    assert "tuning increment, 2 of 3" in capsys.readouterr().err


def test_an_untuned_kernel_can_be_captured_in_a_cuda_graph(gpu):
    kernel, x, graph = tuned(), torch.zeros(200, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel[blocks](x, 200)
    graph.replay()
    assert x.eq(1).all() and not kernel.cache


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="'size', which is no parameter of increment"):
        tt.autotune(CONFIGS, key=[], reset_to_zero=["size"])(increment)
    with pytest.warns(UserWarning, match="'size', which is no parameter of increment") as warned:
        tt.autotune(CONFIGS, key=["size"])(increment)
    assert warned[0].filename == __file__
    with pytest.raises(TypeError, match="goes above"):
        tuned(increment.fn)
    with pytest.raises(tt.LaunchError, match="'BLOCK' is set by autotune"):
        tuned()[blocks](torch.zeros(8), 8, BLOCK=8)
    with pytest.raises(tt.LaunchError, match="'BLOCK' is set by autotune"):
        tuned()[blocks](torch.zeros(8), 8, 8)


def test_heuristics_fill_in_arguments_and_options():
    rules = {"BLOCK": lambda values: tt.next_power_of_2(values["n"]), "num_warps": lambda values: values["BLOCK"] // 64}
    kernel, x = tt.heuristics(rules)(increment), torch.zeros(100)
    assert kernel[(1,)](x, 100).options.num_warps == kernel.compile(x, 100, target="sm_80").options.num_warps == 2
    assert x.eq(1).all()


def test_do_bench_reports_milliseconds():
    leaf = torch.zeros(1, requires_grad=True)
    leaf.grad = torch.zeros(1)
    low, high = tt.testing.do_bench(lambda: time.sleep(0.002), 1, 10, [leaf], quantiles=[0, 1], device="cpu")
    assert 2 <= low <= high and leaf.grad is None


def test_do_bench_waits_for_the_gpu(gpu):
    x = torch.zeros(2**28, device=gpu)
    assert tt.testing.do_bench(x.neg_, return_mode="min") > 2 * x.nbytes / 20e9  # no memory moves 20 TB/s


def test_a_users_own_timer_decides():
    times = [2, 3, 1]
    kernel = tuned(do_bench=lambda call, quantiles: [times.pop(0)] * len(quantiles))
    kernel[blocks](torch.zeros(8), 8)
    assert kernel.best_config is CONFIGS[2]


def test_a_kernel_is_tuned_after_its_file_has_gone(tmp_path):
    path = tmp_path / "cell.py"
    path.write_text("def fill(x, BLOCK: tl.constexpr):\n    tl.store(x + tl.arange(0, 4), 1.0)\n")
    kernel, x = tt.autotune(CONFIGS, key=[])(tt.jit(runpy.run_path(str(path), {"tl": tl})["fill"])), torch.zeros(4)
    path.unlink()
    kernel[(1,)](x)
    assert x.eq(1).all()


def test_a_pruner_written_for_triton_finds_arguments_among_its_keywords():
    def prune(configs, named_args, **kwargs):
        return [config for config in configs if config.kwargs["BLOCK"] == kwargs["n"] == len(named_args["x"])]

    kernel = tuned(prune_configs_by={"early_config_prune": prune})
    kernel[blocks](torch.zeros(64), n=64)
    assert kernel.best_config is CONFIGS[1]


def test_a_configuration_that_fails_a_static_assertion_is_skipped():
    @tt.jit
    def picky(x, n, LEAST: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK >= LEAST, "too small")
        increment(x, n, BLOCK)

    kernel, x = tuned(picky), torch.zeros(8)
    torch.compile(lambda x: kernel[blocks](x, 8, 128), backend="aot_eager", fullgraph=True)(x)
    assert kernel.best_config is CONFIGS[2] and x.eq(1).all()
    with pytest.raises(tt.CompilationError, match=r"no configuration fits.*too small"):
        kernel[blocks](x, 7, 256)


def test_fn_is_the_kernel_under_a_decorator():
    kernel, x = tt.heuristics({})(tuned()), torch.zeros(8)
    kernel.fn.fn[blocks](x, 8, BLOCK=8)
    assert x.eq(1).all() and kernel.arg_names == ["x", "n", "BLOCK"]
