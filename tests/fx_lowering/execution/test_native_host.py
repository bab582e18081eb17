"""Runs of launches. Without a GPU the call list is real, and a stand-in for the driver runs CPU kernels."""

import ctypes
import itertools
import random
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.conftest import GPU, device_for
from tests.fx_lowering.harness import compiled, compiled_for_threads
from tests.fx_lowering.models import on_device
from tests.fx_lowering.random_graphs import Program
from tests.runtime.fake_driver import FakeDriver
from torch_tiles.fx_lowering.execution import group_runs, native_host, native_run
from torch_tiles.runtime import CompiledKernel, cuda_driver
from torch_tiles.runtime.launch import call_list, stub
from torch_tiles.torch_internals import hosting, launching


class CpuDriver(FakeDriver):
    """A packet's function is a place in `bound`, and its arguments are the pointers."""

    def __init__(self):
        self.bound = []
        super().__init__()

    def packet(self, kernel, device, *arguments):
        count = sum(parameter.type.is_ptr() for parameter in kernel.parameters)
        self.bound.append((partial(kernel.address_launcher(device), *arguments[:-count]), count))
        header = struct.pack(stub.PACKET_HEADER, 1, len(self.bound), 0, 1, 1, 1, 1, 0, count, 0, 0)
        return header + bytes(8 * count)

    def _launch(self, function, x, y, z, block_x, block_y, block_z, shared_bytes, stream, arguments, extra):
        launch, count = self.bound[function - 1]
        launch(*(ctypes.c_uint64.from_address(arguments[i]).value for i in range(count)))
        return 0


def poisoned(empty, *layout):
    tensor = empty(*layout)
    tensor.untyped_storage().fill_(0xFF)
    return tensor


@pytest.fixture(params=["cpu", GPU])
def device(request, monkeypatch):
    if request.param == "cpu":
        fake = CpuDriver()
        monkeypatch.setattr(group_runs, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(CompiledKernel, "packet", lambda *arguments: fake.packet(*arguments))
        monkeypatch.setattr(cuda_driver, "api", lambda: fake)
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
        x = x + (F.layer_norm(x, x.shape[-1:]) * weight[0] + bias).flip(1).softmax(0).flip(0)
    return x, x.sum(0)


def arguments(device, rows=160):
    return [torch.randn(shape, device=device) / 4 for shape in ((rows, 64), (64, 64), (64,))]


def test_consecutive_kernels_are_one_call_from_the_second_on(device, runs):
    function, args = compiled(layers), arguments(device)
    first = function(*args)
    assert not runs
    results = [function(*args) for _ in range(2)]
    assert len(runs) == 2 and len(runs[0].steps) > 3 and runs[0].temporaries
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


@pytest.mark.parametrize("device", [GPU], indirect=True)
def test_a_model_trains_as_in_its_first_step(device, runs):
    model, batch = on_device("llama", device)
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


def test_threads_and_streams_share_a_run_while_another_waits_for_the_device(gpu, runs):
    function, inputs, done = compiled_for_threads(layers), [arguments(gpu) for _ in range(3)], threading.Event()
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
