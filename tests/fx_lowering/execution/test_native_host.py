"""Runs of launches. Without a GPU the call list is real, and calls back into CPU kernels and PyTorch's products."""

import ctypes
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.conftest import GPU, device_for
from tests.fx_lowering.harness import compiled
from tests.fx_lowering.models import on_device
from tests.fx_lowering.random_graphs import Program
from tests.runtime.fake_driver import FakeDriver
from torch_tiles.fx_lowering.execution import group_runs, native_host, native_run
from torch_tiles.runtime import CompiledKernel, driver
from torch_tiles.runtime.launch import call_list, cublas
from torch_tiles.torch_internals import hosting, launching

_callbacks = []


def add_callback(calls, function, addresses):
    def callback(words):
        function(*words[: len(addresses)])
        return 0

    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))(callback))
    calls.call(ctypes.cast(_callbacks[-1], ctypes.c_void_p).value, [calls.data(addresses)], RuntimeError)


class CpuProduct:
    workspace_bytes = 64

    def __init__(self, device, dtype, left, right, bias, allows_tf32):
        shape = (*left.shape[:2], right.shape[2])
        self.dtype = dtype
        self.layouts = [(shape, torch.empty(shape).stride()), left[:2], right[:2], (shape[2:], (1,))]

    def multiply(self, *addresses):
        tensors = []
        for address, (shape, strides) in zip(addresses, self.layouts, strict=False):
            count = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            memory = (ctypes.c_char * (count * self.dtype.itemsize)).from_address(address)
            tensors.append(torch.frombuffer(memory, dtype=self.dtype).as_strided(shape, strides))
        result, left, right, *bias = tensors
        result.copy_(left @ right + sum(bias))

    def add_to(self, calls, workspace, *operands):
        add_callback(calls, self.multiply, operands)


def poisoned(empty, *layout):
    tensor = empty(*layout)
    tensor.untyped_storage().fill_(0xFF)
    return tensor


@pytest.fixture(params=["cpu", GPU])
def device(request, monkeypatch):
    if request.param == "cpu":

        def packet(kernel, device, *arguments):
            return lambda *pointers: kernel.address_launcher(device)(*arguments[: -len(pointers)], *pointers)

        monkeypatch.setattr(group_runs, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(CompiledKernel, "packet", packet)
        monkeypatch.setattr(call_list.CallList, "launch", lambda calls, run, at, name: add_callback(calls, run, at))
        monkeypatch.setattr(cublas, "product", CpuProduct)
        monkeypatch.setattr(driver, "api", lambda fake=FakeDriver(): fake)  # noqa: B008
        monkeypatch.setattr(hosting, "current_device_getter", lambda: lambda: None)
        monkeypatch.setattr(launching, "current_stream_getter", lambda: lambda index: 0)
    for kind, empty in hosting.EMPTY_STRIDED.items():  # else an earlier call's right values would hide a missed write
        monkeypatch.setitem(hosting.EMPTY_STRIDED, kind, partial(poisoned, empty))
    call_list._issue.cache_clear()
    with device_for(request.param) as name:
        yield name
    call_list._issue.cache_clear()


@pytest.fixture
def runs(monkeypatch):
    """Fills with each run that is called."""
    seen, call = [], native_run.NativeRun.__call__
    monkeypatch.setattr(native_run.NativeRun, "__call__", lambda run, *args: (seen.append(run), call(run, *args))[1])
    return seen


def layers(x, weight, bias):
    for _ in range(3):
        x = x + F.linear(F.layer_norm(x, x.shape[-1:]), weight, bias).softmax(-1) @ weight
    return x, x.sum(0)


def arguments(device, rows=160):
    return [torch.randn(shape, device=device) / 4 for shape in ((rows, 64), (64, 64), (64,))]


def test_kernels_and_products_are_one_call_from_the_second_on(device, runs):
    function, args = compiled(layers), arguments(device)
    first = function(*args)
    assert not runs
    results = [function(*args) for _ in range(2)]
    assert len(runs) == 2 and len(runs[0].steps) > 8 and runs[0].temporaries
    torch.testing.assert_close([first, *results], [layers(*args)] * 3, rtol=1e-4, atol=1e-4)
    assert len({each.data_ptr() for result in results for each in result}) == 4


def test_sizes_vary_and_inputs_start_anywhere(device, runs):
    function = compiled(layers, dynamic=True)
    for rows, start in itertools.product((160, 200, 160), (0, 0, 1, 4, 0)):
        args = [
            torch.cat([x.new_zeros(start), x.flatten()])[start:].view_as(x).detach() for x in arguments(device, rows)
        ]
        torch.testing.assert_close(function(*args), layers(*args), rtol=1e-4, atol=1e-4)
    assert len(runs) >= 10


@pytest.mark.parametrize("name", ["llama"])
def test_a_model_trains_as_in_its_first_step(name, device, runs):
    model, batch = on_device(name, device)
    function, steps = compiled(model), []
    for _ in range(2):
        loss = function(**batch).loss
        steps.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*steps, rtol=1e-3, atol=1e-4)
    assert runs


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program_gives_what_it_gave_in_python(seed, device):
    program = Program(seed)
    function = compiled(program.function(torch.float32), dynamic=program.dynamic)
    inputs = [program.inputs(program.size_sets[0], torch.float32, device) for _ in range(2)]
    torch.testing.assert_close(*([function(*each), each] for each in inputs), rtol=1e-4, atol=1e-3, equal_nan=True)


def test_steps_with_large_buffers_stay_in_python(device, runs, monkeypatch):
    def function(x):
        wide = x.repeat(1, 16).cumsum(0).sin() @ x.repeat(16, 1)
        return layers(wide, x, x[0])

    monkeypatch.setattr(group_runs, "MOST_RUN_BYTES", 64 * 64 * 4 * 8)
    ours, x = compiled(function), torch.randn(64, 64, device=device)
    torch.testing.assert_close(ours(x), ours(x), rtol=1e-3, atol=1e-3)
    assert runs and all(native_run.lay_out(run.temporaries)[1] <= group_runs.MOST_RUN_BYTES for run in runs)


def test_steps_on_a_growing_cache_stay_in_python_and_the_rest_do_not(device, runs, monkeypatch):
    def function(cache, *args):
        x, total = layers(*args)
        return x, torch.cat([cache, total[None]])

    monkeypatch.setattr(native_host, "_MOST_VALUES", 3)
    ours, args = compiled(function), arguments(device)
    for length in range(2, 12):
        cache = torch.randn(length, 64, device=device)
        torch.testing.assert_close(ours(cache, *args), function(cache, *args), rtol=1e-4, atol=1e-4)
    assert runs and not runs[-1].symbols


def test_a_package_keeps_its_runs(device, runs, tmp_path):
    class Layers(torch.nn.Module):
        forward = staticmethod(layers)

    args = tuple(arguments(device))
    program = torch.export.export(
        Layers(), args, dynamic_shapes=({0: torch.export.Dim("rows", min=130, max=256)}, None, None)
    )
    tt.package(program, tmp_path / "layers.tiles")
    loaded = tt.load(tmp_path / "layers.tiles")
    for _ in range(2):
        torch.testing.assert_close(loaded(*args), layers(*args), rtol=1e-4, atol=1e-4)
    assert runs


def test_the_profiler_still_sees_each_launch(device, runs):
    function, args = compiled(layers), arguments(device)
    function(*args)
    with torch.profiler.profile() as profile:
        function(*args)
    assert not runs and any(event.name.startswith("fused_") for event in profile.events())


def test_temporaries_that_live_at_once_never_overlap():
    rng = random.Random(0)
    pieces = [
        native_run.Temporary(rng.randrange(5000), i := rng.randrange(50), i + rng.randrange(6)) for _ in range(99)
    ]
    offsets, total = native_run.lay_out(pieces)
    for (a, at), (b, other) in itertools.combinations(zip(pieces, offsets, strict=True), 2):
        if a.first <= b.last and b.first <= a.last:
            assert at + a.nbytes <= other or other + b.nbytes <= at
    assert all(at % 256 == 0 and at + piece.nbytes <= total for piece, at in zip(pieces, offsets, strict=True))
    assert total < sum(piece.nbytes for piece in pieces) / 3


PRODUCTS = {
    "linear": lambda x, w, b: F.linear(x, w).relu(),
    "with a bias": lambda x, w, b: (F.linear(x, w, b), x.sum()),
    "not transposed": lambda x, w, b: (x[:, 8:] @ w.t().contiguous()[8:]).relu(),
    "left transposed": lambda x, w, b: (x.t() @ x).relu(),
    "batched": lambda x, w, b: (x.unflatten(1, (4, -1)).transpose(0, 1) @ w.view(4, -1, w.shape[0])).relu(),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_product_has_the_bits_that_pytorch_gave_it(product, dtype, gpu, runs):
    args = [torch.randn(shape, device=gpu, dtype=dtype) for shape in ((160, 2048), (768, 2048), (768,))]
    function = compiled(product)
    torch.testing.assert_close(function(*args), function(*args), rtol=0, atol=0)
    assert runs


def test_threads_and_streams_share_a_run_while_another_waits_for_the_device(gpu, runs):
    function, inputs, done = compiled(layers), [arguments(gpu) for _ in range(3)], threading.Event()
    want = [function(*args) for args in inputs]
    torch.cuda.synchronize()

    def work(args):
        with torch.cuda.stream(torch.cuda.Stream()) as _:
            results = [function(*args) for _ in range(50)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        waiting = pool.submit(lambda: [torch.cuda.synchronize() for _ in iter(done.is_set, True)])
        got = list(pool.map(work, inputs))
        done.set()
        waiting.result()
    torch.testing.assert_close(got, [[each] * 50 for each in want], rtol=0, atol=0)


def test_the_caller_may_capture_a_run(gpu, runs):
    function, args, graph = compiled(layers), arguments(gpu), torch.cuda.CUDAGraph()
    function(*args)
    with torch.cuda.graph(graph):
        got = function(*args)
    args[0].mul_(2)
    graph.replay()
    torch.testing.assert_close(got, layers(*args), rtol=1e-4, atol=1e-4)
    assert runs
