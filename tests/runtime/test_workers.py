import sys
import threading
from unittest import mock

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.codegen import nvptx
from torch_tiles.language.extra import libdevice
from torch_tiles.runtime import Options, Parameter, Target, workers

POINTER = {"x": Parameter("x", tl.pointer_type(tl.float32), 16)}


def normalize(x):
    row = libdevice.tanh(tl.load(x + tl.arange(0, 256)))
    tl.store(x + tl.arange(0, 256), row / tl.sum(row, 0))


@pytest.fixture(autouse=True)
def one_worker(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workers, "worker_count", lambda: 1)
    workers._pool.cache_clear()
    yield
    workers._pool.cache_clear()


def check_after_starting(device, wait=True):
    kernel, x = tt.jit(normalize), torch.rand(256, device=device)
    described, want = (POINTER, Options(), Target.for_device(x.device)), x.tanh() / x.tanh().sum()
    kernel.start_specializing(*described)
    if wait:
        workers._pool().submit(int).result()
    kernel.specialize(*described).launcher(x.device)(1, 1, 1, x)
    torch.testing.assert_close(x, want)


def test_a_worker_generates_the_code(ptx_device, monkeypatch):
    monkeypatch.setattr(nvptx, "compile_function", None)
    check_after_starting(ptx_device)


def test_the_caller_takes_back_a_kernel_that_no_worker_has_begun(ptx_device):
    workers._pool().submit((free := threading.Event()).wait)
    try:
        check_after_starting(ptx_device, wait=False)
    finally:
        free.set()


def test_an_autotuner_compiles_only_its_first_configuration_itself(ptx_device, monkeypatch):
    def slowly(*arguments, compile_function=nvptx.compile_function):
        workers._pool().submit(int).result()
        return compile_function(*arguments)

    monkeypatch.setattr(nvptx, "compile_function", own := mock.Mock(wraps=slowly))
    kernel = tt.autotune([tt.Config({}, num_warps=warps) for warps in (1, 2, 4)], [])(tt.jit(normalize))
    x = torch.rand(256, device=ptx_device)
    if x.is_cuda:  # an emulated launch tunes nothing, so there `warmup` must be the first to compile
        kernel[(1,)](x)
    assert [each.options.num_warps for each in kernel.warmup(x)] == [1, 2, 4] and own.call_count == 1


@pytest.mark.parametrize("python", ["/bin/false", "/no/such/python"])
def test_a_worker_that_does_not_start_costs_only_time(python, ptx_device, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    check_after_starting(ptx_device)


def test_an_error_in_a_worker_is_raised_by_the_caller():
    kernel, described = tt.jit(normalize), (POINTER, Options(num_ctas=2), Target.parse("sm_80"))
    kernel.start_specializing(*described)
    workers._pool().submit(int).result()
    with pytest.raises(tt.CompilationError, match="clusters need sm_90"):
        kernel.specialize(*described)
