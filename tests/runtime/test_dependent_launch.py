"""Kernels that start before the one before them has ended."""

import re

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.language.extra.cuda import gdc_launch_dependents, gdc_wait


@tt.jit
def scale(src, weight, dst, ORDER: tl.constexpr):
    """ORDER spells the steps: let dependents start, load the weight, wait, load the input, store."""
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    w = x = tl.zeros([128], tl.float32)
    for at in tl.static_range(len(ORDER)):
        if ORDER[at] == "release":
            gdc_launch_dependents()
        elif ORDER[at] == "weight":
            w = tl.load(weight + i)
        elif ORDER[at] == "wait":
            gdc_wait()
        elif ORDER[at] == "input":
            x = tl.load(src + i)
        else:
            tl.store(dst + i, x * w + 1)


RIGHT = ("release", "weight", "wait", "input", "store")
CAUTIOUS = ("weight", "wait", "release", "input", "store")


def tensors(count, device="cpu", size=256):
    return [torch.ones(size, device=device) for _ in range(count)]


def test_a_chain_sees_each_kernel_before_it(device):
    a, b, weight = tensors(3, device)
    for _ in range(4):
        scale[(2,)](a, weight, b, RIGHT, launch_pdl=True)
        scale[(2,)](b, weight, a, RIGHT, launch_pdl=True)
    assert a.tolist() == [9] * 256


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_chain_can_be_captured_in_a_cuda_graph():
    (a, b, weight), graph = tensors(3, "cuda", 1 << 20), torch.cuda.CUDAGraph()
    scale[(1 << 13,)](a, weight, b, RIGHT, launch_pdl=True)
    with torch.cuda.graph(graph):
        for _ in range(50):
            scale[(1 << 13,)](a, weight, b, RIGHT, launch_pdl=True)
            scale[(1 << 13,)](b, weight, a, RIGHT, launch_pdl=True)
    graph.replay()
    graph.replay()
    assert a.unique().tolist() == [201]


def test_loads_stay_on_their_side_of_the_wait_and_older_gpus_get_none():
    new, old = (scale.compile(*tensors(3), RIGHT, launch_pdl=True, target=arch).ptx for arch in ("sm_90", "sm_80"))
    steps = re.findall(r"griddepcontrol\.\w+|ld\.global(?:\.nc)?", new)
    assert steps == ["griddepcontrol.launch_dependents", "ld.global", "griddepcontrol.wait", "ld.global"]
    assert "griddepcontrol" not in old


def test_pipelining_moves_no_load_ahead_of_a_wait():
    @tt.jit
    def square(src, dst, count):
        at, total = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32), tl.zeros([32, 32], tl.float32)
        for step in range(count):
            gdc_wait()
            x = tl.load(src + step * 1024 + at)
            total = tl.dot(x, x, total)
        tl.store(dst + at, total)

    ptx = square.compile(torch.ones(2048).half(), torch.ones(1024), 2, target="sm_90").ptx
    assert ptx.index("griddepcontrol.wait") < re.search(r"ld\.global|cp\.async", ptx).start()


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (
            ("input", "wait", "store"),
            "read of byte 0 of 'src' before gdc_wait, while kernel scale may still be writing",
        ),
        (("store", "wait"), "write of byte 0 of 'dst' before gdc_wait, while kernel scale may still be using"),
    ],
)
def test_the_emulator_reports_an_access_before_the_wait(order, message):
    a, b, weight = tensors(3)
    with tt.emulate():
        scale[(2,)](a, weight, b, RIGHT)
        scale[(2,)](b, weight, a, order)
        scale[(2,)](a, weight, b, RIGHT)
        with pytest.raises(tt.KernelFault, match=message):
            scale[(2,)](b, weight, a, order, launch_pdl=True)


def test_the_emulator_allows_early_reads_of_other_parts_of_a_tensor():
    a, b, both = *tensors(2), torch.ones(512)
    with tt.emulate():
        scale[(2,)](a, b, both[:256], RIGHT)
        scale[(2,)](both[:256], both[256:], a, RIGHT, launch_pdl=True)
    assert a.tolist() == [3] * 256


def test_an_older_kernel_is_in_flight_until_one_waits_before_it_releases():
    a, b, c, ones, weight = tensors(5)

    def run(middle):
        with tt.emulate():
            scale[(2,)](a, ones, weight, RIGHT)
            scale[(2,)](a, ones, b, middle, launch_pdl=True)
            scale[(2,)](b, weight, c, RIGHT, launch_pdl=True)

    run(CAUTIOUS)
    assert c.tolist() == [5] * 256
    with pytest.raises(tt.KernelFault, match="of 'weight' before gdc_wait"):
        run(RIGHT)
