"""The path to the CUDA driver: against a stand-in on any machine, and for real on a GPU."""

import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.runtime.fake_driver import ATTRIBUTE, STATUS, FakeDriver, Launch
from tests.runtime.samples import increment, put
from torch_tiles.fx_lowering.plans.thresholds import thresholds_of
from torch_tiles.runtime import Target, assembler, cuda_driver, target
from torch_tiles.runtime.launch import stub, tensor_maps
from torch_tiles.torch_internals import launching

STREAM = 0x7F00_0000_3000


@pytest.fixture
def fake(monkeypatch):
    def forget():
        cuda_driver._primary_context.cache_clear()
        stub.launch_stub.cache_clear()
        tensor_maps.encoder_address.cache_clear()

    stand_in = FakeDriver()
    monkeypatch.setattr(cuda_driver, "api", lambda: stand_in)
    monkeypatch.setattr(launching, "current_stream_getter", lambda: lambda index: STREAM + index)
    forget()
    yield stand_in
    forget()


def launcher_of(function, *arguments, device="cuda:0", **options):
    return tt.jit(function).compile(*arguments, target="sm_90", **options).launcher(torch.device(device))


def row_sum(x, out, N: tl.constexpr):
    row = tl.program_id(0)
    tl.store(out + row, tl.sum(tl.load(x + row * N + tl.arange(0, N)), 0))


def test_every_argument_reaches_the_driver(fake):
    def mixed(out, flag, small: tl.int8, wide, single, double: tl.float64, half: tl.bfloat16, huge):
        tl.store(out, flag + small + wide + single + double + half + huge)

    out, numbers = torch.zeros(1), (True, -3, -(2**40), 1.5, 0.1, -2.0, 2**63 + 5)
    fake.argument_sizes = [8, 1, 1, 8, 4, 8, 2, 8]
    launcher_of(mixed, out, *numbers, num_warps=2)(5, 6, 7, out, *numbers)
    expected = list(map(struct.pack, "Q?bqfdHQ", (out.data_ptr(), *numbers[:5], 0xC000, numbers[6])))
    assert fake.launches == [Launch(fake.context_of(0), (5, 6, 7), (64, 1, 1), 0, STREAM, expected)]


def test_tensor_maps_are_made_from_the_arguments(fake):
    def check(x, batch, rows, width):
        blocks = tl.make_tensor_descriptor(x + width, [batch * rows - 1, width // 2], [width, 1], [8, 32])
        tl.device_assert(blocks.load([0, 0]) == 0)

    out, fake.argument_sizes = torch.zeros(1024), [8, 4, 4, 4, 128]
    launch = launcher_of(check, out, 3, 5, 68)
    launch(1, 1, 1, out, 3, 5, 68)
    assert fake.launches[0].arguments[4].decode().strip() == repr(
        (7, out.data_ptr() + 272, [34, 14], [272], [32, 8], 3, 0)
    )
    with pytest.raises(tt.LaunchError, match="base must be a multiple of 16 bytes, and is 12 past one"):
        launch(1, 1, 1, out, 3, 5, 67)
    assert len(fake.launches) == 1


@pytest.mark.parametrize(("target", "switched_on"), [("sm_90", True), ("sm_80", False)])
def test_a_dependent_launch_has_its_attribute_where_the_gpu_knows_it(fake, target, switched_on):
    out, fake.argument_sizes = torch.zeros(1), [8]
    put.compile(out, 2, target=target, launch_pdl=True).launcher(torch.device("cuda:0"))(5, 6, 7, out, 2)
    attributes = [("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", 1)] if switched_on else []
    arguments = [struct.pack("Q", out.data_ptr())]
    assert fake.launches == [Launch(fake.context_of(0), (5, 6, 7), (128, 1, 1), 0, STREAM, arguments, attributes)]


def test_a_kernel_may_have_no_arguments_and_a_grid_no_programs(fake):
    def nothing():
        pass

    launch = launcher_of(nothing)
    launch(1, 0, 1)
    launch(2, 1, 1)
    assert [launch.grid for launch in fake.launches] == [(2, 1, 1)]


@pytest.mark.parametrize("current", [[], [0], [1]], ids=["none", "another", "its own"])
def test_the_tensors_context_is_used_and_the_threads_is_left_alone(fake, current):
    before = [fake.context_of(index) for index in current]
    fake.stack.extend(before)
    launcher_of(put.fn, torch.zeros(1), 2, device="cuda:1")(1, 1, 1, torch.zeros(1), 2)
    assert [(launch.context, launch.stream) for launch in fake.launches] == [(fake.context_of(1), STREAM + 1)]
    assert fake.stack == before


def test_a_cluster_of_16_is_allowed_and_counted_in_blocks(fake):
    x, out = torch.zeros(1), torch.zeros(1)
    launcher_of(row_sum, x, out, 32768, num_ctas=16)(3, 1, 1, x, out)
    assert fake.attributes == {ATTRIBUTE.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: 1}
    assert fake.launches[0].grid == (48, 1, 1) and fake.launches[0].shared_bytes > 0


def test_large_shared_memory_is_asked_for(fake):
    cuda_driver.load_function(b"\x7fELF.text.k\0", "k", 0, 100_000, 1)
    assert fake.attributes == {ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: 100_000}


def test_failures_name_the_call_and_the_status(fake):
    out = torch.zeros(1)
    fake.launch_status = STATUS.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(tt.LaunchError, match=r"launching put on cuda:0 .*OUT_OF_RESOURCES: the driver's own words"):
        launcher_of(put.fn, out, 2)(1, 1, 1, out, 2)
    fake.load_status = STATUS.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(tt.LaunchError, match="cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY"):
        launcher_of(put.fn, out, 2)
    assert not fake.stack


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no driver")
def test_a_missing_driver_says_what_to_install():
    with pytest.raises(tt.LaunchError, match=r"(?s)CUDA driver.*hint"):
        launcher_of(put.fn, torch.zeros(1), 2)


def test_a_launch_from_a_thread_that_never_used_cuda(gpu):
    x = torch.zeros(64, device=gpu)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tt.jit(increment.fn)[(1,)], x, 64, 64).result()
    assert x.eq(1).all()


def test_a_launch_is_ordered_on_the_current_stream(gpu):
    x = torch.zeros(64, device=gpu)
    increment[(1,)](x, 64, 64)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(10)
        increment[(1,)](x, 64, 64)
    torch.cuda.synchronize()
    assert x.eq(11).all()


def test_a_first_launch_can_be_captured_in_a_cuda_graph(gpu):
    x, graph = torch.zeros(64, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tt.jit(increment.fn)[(1,)](x, 64, 64)
    for _ in range(3):
        graph.replay()
    assert x.eq(3).all()


def test_the_largest_cluster(ptx_device):
    x, out = torch.randint(9, (2, 32768), device=ptx_device).float(), torch.zeros(2, device=ptx_device)
    tt.jit(row_sum)[(2,)](x, out, 32768, num_ctas=16 if Target.for_device(x.device).arch >= 90 else 1)
    assert torch.equal(out, x.sum(1))


def test_a_kernel_with_more_than_48_kb_of_shared_memory(ptx_device):
    @tt.jit
    def shuffle(x, order, out):
        at = tl.arange(0, 16384)
        tl.store(out + at, tl.gather(tl.load(x + at), tl.load(order + at), 0))

    x, order = torch.randn(16384, device=ptx_device), torch.randperm(16384, device=ptx_device)
    out = torch.empty_like(x)
    assert shuffle[(1,)](x, order.int(), out, num_warps=16).shared_bytes > 48 << 10
    assert torch.equal(out, x[order])


def test_the_launcher_for_addresses_sends_the_same_bytes(fake):
    out, fake.argument_sizes = torch.zeros(1), [8, 4]
    kernel, device = tt.jit(put.fn).compile(out, 2.5, target="sm_90"), torch.device("cuda:0")
    kernel.launcher(device)(2, 1, 1, out, 2.5)
    kernel.address_launcher(device)(2, 1, 1, out.data_ptr(), 2.5)
    assert fake.launches[0] == fake.launches[1]


@pytest.mark.parametrize(("allowed", "planned"), [(16, 16), (10, 8), (7, 4)])
def test_plans_use_only_the_clusters_that_the_driver_allows(allowed, planned, fake, monkeypatch):
    card = {"major": 9, "minor": 0, "multi_processor_count": 78, "L2_cache_size": 1 << 25, "name": "cut down"}
    properties = SimpleNamespace(**card, shared_memory_per_block_optin=227 << 10)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    fake.largest_cluster = allowed
    found = target._gpu_target.__wrapped__(0)
    assert found.max_cluster == thresholds_of(found).cluster == planned and not fake.stack


@pytest.mark.parametrize(("arch", "toolkit"), [(103, (12, 8)), (130, (13, 0))])
def test_the_driver_compiles_for_a_gpu_that_the_assembler_does_not_know(arch, toolkit, fake, monkeypatch):
    monkeypatch.setattr(assembler, "assembler_version", lambda: toolkit)
    monkeypatch.setattr(Target, "parse", lambda name: Target("cuda", arch, 100, 99 << 10, 1 << 25))
    launcher_of(row_sum, torch.zeros(64), torch.zeros(1), 64)
    assert fake.image.startswith(b"//") and f".target sm_{min(arch, 121)}".encode() in fake.image


def test_a_kernel_that_the_driver_compiles_runs(gpu, monkeypatch):
    monkeypatch.setattr(assembler, "assembler_version", lambda: (11, 0))
    x, out = torch.randn(3, 64, device=gpu), torch.empty(3, device=gpu)
    assert b".entry" in tt.jit(row_sum)[(3,)](x, out, 64).binary
    torch.testing.assert_close(out, x.sum(1))
