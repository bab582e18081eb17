"""The host interface, reached as code that has only changed its imports would reach it."""

import re
from pathlib import Path

import pytest
import torch

import torch_tiles as triton
import torch_tiles.language as tl
from tests.runtime.samples import blocks, increment
from torch_tiles.triton_host import modules

CONFIGS = [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})]


def test_the_docs_list_every_module_and_name():
    docs = (Path(__file__).parents[2] / "docs" / "triton.md").read_text()
    listed = set(re.findall(r"\w+", " ".join(re.findall("`(.+?)`", docs))))
    assert {word for path, names in modules._NAMES.items() for word in (*path.split("."), *names)} <= listed


def test_our_own_package_has_tritons_paths():
    from torch_tiles.compiler.errors import CompileTimeAssertionFailure
    from torch_tiles.language.target_info import is_hip
    from torch_tiles.runtime.autotuner import Autotuner
    from torch_tiles.runtime.errors import OutOfResources

    assert triton.runtime.jit.JITFunction is triton.JITFunction and triton.runtime.Autotuner is Autotuner
    assert issubclass(OutOfResources, triton.TritonError) and not is_hip()
    with pytest.raises(CompileTimeAssertionFailure):
        triton.compile(triton.compiler.ASTSource(refuses, {}))


def test_a_program_can_take_its_allocator_away():
    from torch_tiles.runtime._allocation import NullAllocator, set_allocator

    set_allocator(allocator := NullAllocator())
    with pytest.raises(RuntimeError, match="no memory"):
        allocator(16, 16, None)


@triton.jit
def refuses():
    tl.static_assert(False)


def test_the_driver_describes_the_emulated_card():
    active = triton.runtime.driver.active
    with triton.emulate("sm_80"):
        target, properties = (
            active.get_current_target(),
            active.utils.get_device_properties(active.get_current_device()),
        )
        assert (target.backend, target.arch, target.warp_size) == ("cpu", 80, 32)
        assert (properties["multiprocessor_count"], properties["max_shared_mem"]) == (108, 163 * 1024)
        assert active.get_active_torch_device() == torch.device("cpu") and active.get_device_capability() == (8, 0)
        assert len(active.get_benchmarker()(lambda: None, quantiles=(0.5, 0.2, 0.8), rep=1)) == 3


def test_one_backend_is_active():
    assert [each.driver.is_active() for each in triton.backends.backends.values()] == [True]


def test_the_driver_describes_the_gpu(gpu):
    active, card = triton.runtime.driver.active, torch.cuda.get_device_properties(0)
    assert active.get_current_target() == triton.backends.compiler.GPUTarget("cuda", card.major * 10 + card.minor, 32)
    assert active.utils.get_device_properties(0)["multiprocessor_count"] == card.multi_processor_count
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert active.get_current_stream(active.get_current_device()) == stream.cuda_stream


def test_target_info_answers_for_what_is_being_compiled(device, target):
    @triton.jit
    def kernel(out):
        tl.store(out, tl.target_info.is_cuda() + 2 * tl.target_info.cuda_capability_geq(8, 6) + 40)

    out = torch.zeros(1, dtype=torch.int32, device=device)
    for name, expected in [("sm_80", 41), ("sm_86", 43), ("cpu", 40)]:
        assert re.search(rf"\b{expected}\b", kernel.compile(out, target=name).ir)
    kernel[(1,)](out)
    assert out.item() % 2 == (target != "cpu")


def test_knobs_are_only_read():
    knobs = triton.knobs
    assert knobs.runtime.interpret is False and int(knobs.nvidia.ptxas.version.split(".")[0]) >= 12
    knobs.runtime.interpret = False
    with pytest.raises(AttributeError, match=r"knobs\.runtime\.interpret can only be read"):
        knobs.runtime.interpret = True
    assert not hasattr(knobs.nvidia, "ptxas_blackwell")


def test_a_kernel_compiles_from_a_signature():
    source = triton.compiler.ASTSource(
        increment, {"x": "*fp16", "n": "i64"}, {"BLOCK": 1024}, {(i,): [["tt.divisibility", 16]] for i in (0, 1)}
    )
    kernel = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 80, 32), {"num_warps": 2})
    assert ".target sm_80" in kernel.asm["ptx"] and ".v4" in kernel.asm["ptx"] and kernel.metadata.num_warps == 2
    with pytest.raises(triton.LaunchError, match="'BLOCK' needs a type in `signature` or a value"):
        triton.compile(triton.compiler.ASTSource(increment, {"x": "*fp16", "n": "i64"}))
    with pytest.raises(ValueError, match="'\\*half' names no type"):
        triton.compile(triton.compiler.ASTSource(increment, {"x": "*half"}))


def test_warmup_compiles_what_run_launches(ptx_device):
    x = torch.zeros(100, device=ptx_device)
    kernel = increment.warmup(torch.float32, 100, BLOCK=64, grid=(2,))
    kernel._init_handles()
    assert kernel.n_regs == kernel.registers > 0 and kernel.n_spills == 0 and kernel.metadata.shared == 0
    assert kernel.asm["cubin"].startswith(b"\x7fELF") and kernel.asm["llir"] == kernel.llvm_ir
    assert increment.run(x, 100, BLOCK=64, grid=(2,), warmup=False) is kernel
    kernel[(2, 1, 1)](x, 100, 64)
    assert x.eq(2).all()
    assert len({each.hash for each in triton.autotune(CONFIGS, [])(increment).warmup(x, 100, grid=blocks)}) == 2


def test_a_derived_autotuner_sees_each_launch_and_may_choose(device):
    class Remembering(triton.runtime.autotuner.Autotuner):
        def run(self, *args, **kwargs):
            self.cache[args[1] if args else kwargs["n"], "torch.float32"] = triton.Config({"BLOCK": 16})
            return super().run(*args, **kwargs)

    tuner, x = Remembering(increment, increment.arg_names, CONFIGS, ["n"], None, None), torch.zeros(40, device=device)
    tuner[blocks](x, 40)
    triton.heuristics({"n": lambda arguments: len(arguments["x"]) // 2})(tuner)[blocks](x)
    assert x.tolist() == [2] * 20 + [1] * 20
    assert list(tuner.cache.values()) == [tuner.best_config] * 2 and tuner.best_config not in CONFIGS


def test_a_librarys_own_wrappers_go_over_and_under_ours():
    grids = []

    class Logged(triton.KernelInterface):
        def __init__(self, fn):
            self.fn = fn

        def run(self, *args, **kwargs):
            grids.append(kwargs["grid"])
            return self.fn.run(*args, **kwargs)

    class LoggedFunction(triton.JITFunction):
        def run(self, *args, **kwargs):
            grids.append(kwargs["grid"])
            return super().run(*args, **kwargs)

    x = torch.zeros(8)
    Logged(triton.autotune(CONFIGS[:1], [])(Logged(LoggedFunction(increment.fn))))[(1,)](x, 8)
    assert grids == [(1,)] * 3 and x.eq(1).all()


def test_parameters_may_have_the_names_of_the_hosts_keywords():
    @triton.autotune(CONFIGS[:1], [])
    @triton.jit
    def kernel(target, grid, warmup, BLOCK: tl.constexpr):
        tl.store(target, grid + warmup)

    out = torch.zeros(1)
    launched = kernel[(1,)](target=out, grid=2, warmup=3)
    assert out.item() == 5 and kernel.compile(target=out, grid=2, warmup=3) is launched
    assert kernel.compile(out, 2, 3, target="sm_80").target.arch == 80


def test_an_absent_attribute_says_what_to_use_until_it_is_set():
    tuner = triton.autotune(CONFIGS[:1], [])(increment)
    for owner, name in [(increment, "preload"), (tuner, "nargs"), (tuner[(1,)](torch.zeros(1), 1), "function")]:
        with pytest.raises(AttributeError, match=f"{name} is a Triton name that torch_tiles does not have: "):
            getattr(owner, name)
    tuner.nargs = {}
    assert tuner.nargs == {}


def test_assert_close_has_tritons_defaults():
    triton.testing.assert_close(torch.tensor([1.0, torch.nan]), [1.005, torch.nan])
    with pytest.raises(AssertionError, match="too far"):
        triton.testing.assert_close(torch.ones(2), 1.005, atol=lambda dtype: torch.finfo(dtype).eps, err_msg="too far")


def test_configs_are_equal_by_value():
    assert {triton.Config({"BLOCK": 32}, ir_override=None), *CONFIGS} == set(CONFIGS)
    assert triton.Config({"BLOCK": 32}, num_warps=8) not in CONFIGS


def test_a_hook_that_takes_reset_only_cleans_up_after_the_trials(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path))
    calls = []
    kernel = triton.autotune(CONFIGS, [], pre_hook=lambda values, reset_only=False: calls.append(reset_only), rep=0)
    kernel(increment)[blocks](torch.zeros(8), 8)
    assert not calls[0] and calls[-1]


def test_a_function_describes_itself():
    def make(step):
        @triton.jit
        def helper():
            return step

        @triton.jit(do_not_specialize=["n"])
        def kernel(out, n, BLOCK: tl.constexpr = 4):
            tl.store(out, helper() + PLACEHOLDER)  # noqa: F821

        return kernel

    kernel, out = make(1), torch.zeros(1)
    assert kernel.cache_key == make(1).cache_key != make(2).cache_key
    assert [(p.num, p.name, p.do_not_specialize, p.has_default) for p in kernel.params][1:] == [
        (1, "n", True, False),
        (2, "BLOCK", False, True),
    ]
    assert kernel.constexprs == [2] and kernel.src.startswith("def kernel(out, n, BLOCK: tl.constexpr = 4):\n    tl.")
    for old, new, expected in [("PLACEHOLDER", "BLOCK * n", 13), ("* n", "- n", 2)]:
        kernel._unsafe_update_src(kernel.src.replace(old, new))
        kernel[(1,)](out, 3)
        assert out.item() == expected
