import math

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.tools.tensor_descriptor import TensorDescriptor


@tt.jit
def move(x, y, shape, strides, source, target, BLOCK: tl.constexpr, PADDING: tl.constexpr = "zero"):
    """One block of `x`, to a block of `y` that has twice its sizes."""
    doubled, dense = [2 * size for size in BLOCK], (1,)
    for size in doubled[:0:-1]:
        dense = (dense[0] * size, *dense)
    block = tl.make_tensor_descriptor(x, shape, strides, BLOCK, PADDING).load(source)
    tl.store_tensor_descriptor(tl.make_tensor_descriptor(y, doubled, dense, BLOCK), target, block)


@tt.jit
def double(source, target):
    at = [tl.program_id(0) * source.block_shape[0], source.shape[1] * 0]
    target.store(at, 2 * source.load(at))


def window(x, start, block, padding):
    pads = [amount for size in block[::-1] for amount in (size, size)]
    padded = torch.nn.functional.pad(x.double(), pads, value=padding)
    return padded[tuple(slice(at + size, at + 2 * size) for at, size in zip(start, block, strict=True))].to(x.dtype)


@pytest.mark.parametrize(
    ("shape", "block", "start", "dtype", "padding"),
    [
        ((1000,), (512,), (768,), torch.float32, "zero"),
        ((70, 45), (32, 64), (50, -16), torch.bfloat16, "nan"),
        ((3, 20), (2, 16), (2, 16), torch.int8, "zero"),
        ((600, 24), (512, 16), (-3, 8), torch.float16, "zero"),
        ((3, 9, 30), (1, 12, 24), (2, -1, 12), torch.float32, "nan"),
        ((3, 3, 5, 7), (2, 2, 4, 8), (2, 0, 3, 2), torch.int64, "zero"),
        ((2, 3, 2, 5, 40), (2, 1, 2, 4, 32), (1, 2, -1, 2, 16), torch.uint8, "zero"),
        ((0, 8), (8, 8), (0, 0), torch.float32, "zero"),
    ],
)
def test_a_block_is_padded_when_loaded_and_clipped_when_stored(device, shape, block, start, dtype, padding):
    wide = torch.randint(1, 100, (*shape[:-1], 16 * (shape[-1] // 16 + 1)), device=device).to(dtype)
    x, y = wide[..., : shape[-1]], torch.zeros([2 * size for size in block], dtype=dtype, device=device)
    target = [size + size // 2 for size in block[:-1]] + [block[-1]]
    move[(1,)](x, y, shape, x.stride(), start, tuple(target), block, padding)
    expected, loaded = torch.zeros_like(y), window(x, start, block, math.nan if padding == "nan" else 0)
    kept = expected[tuple(slice(at, None) for at in target)]
    kept.copy_(loaded[tuple(slice(size) for size in kept.shape)])
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def test_a_store_leaves_alone_what_follows_a_ragged_row(device):
    x, y = torch.randn(16, 32, device=device), torch.zeros(16, 32, device=device)
    double[(1,)](*(TensorDescriptor.from_tensor(each[:, :21], [16, 32]) for each in (x, y)))
    assert torch.equal(y, torch.nn.functional.pad(2 * x[:, :21], (0, 11)))


@pytest.mark.parametrize(
    ("target", "uses_engine"), [("sm_80", False), ("sm_90", True), ("sm_100", True), ("sm_120", True)]
)
def test_the_copy_engine_serves_from_sm_90(target, uses_engine):
    x, y = torch.zeros(64, 64), torch.zeros(64, 64)
    kernel = move.compile(x, y, x.shape, x.stride(), (0, 0), (0, 0), (32, 32), target=target)
    assert kernel.ptx.count("cp.async.bulk.tensor") == 2 * uses_engine
    assert kernel.spills == 0


@pytest.mark.parametrize(
    ("kind", "dtype", "combine"),
    [
        ("add", torch.float32, torch.add),
        ("add", torch.bfloat16, torch.add),
        ("min", torch.int32, torch.minimum),
        ("max", torch.float16, torch.maximum),
        ("and", torch.int64, torch.bitwise_and),
        ("or", torch.int32, torch.bitwise_or),
        ("xor", torch.int32, torch.bitwise_xor),
    ],
)
def test_programs_update_one_block_atomically(device, kind, dtype, combine):
    @tt.jit
    def update(x, y, METHOD: tl.constexpr):
        block = tl.make_tensor_descriptor(x, [3, 8, 16], [128, 16, 1], [1, 8, 16]).load([tl.program_id(0), 0, 0])
        getattr(tl.make_tensor_descriptor(y, [7, 16], [16, 1], [8, 16]), METHOD)([0, 0], block.reshape(8, 16))

    x, y = (torch.randint(-20, 20, shape, device=device).to(dtype) for shape in ((3, 8, 16), (8, 16)))
    expected = torch.cat([combine(combine(combine(y, x[0]), x[1]), x[2])[:7], y[7:]])
    update[(3,)](x, y, f"atomic_{kind}")
    assert torch.equal(y, expected)


def test_a_descriptor_passes_through_loops_and_reads_what_it_wrote(device):
    @tt.jit
    def kernel(x, count):
        rows = tl.make_tensor_descriptor(x, [8, 16], [16, 1], [8, 16])
        for step in range(1, count):
            following = tl.make_tensor_descriptor(x + step * 128, rows.shape, [16, 1], rows.block_shape)
            following.store([0, 0], rows.load([1, 0]) + 1)
            rows = following

    x = torch.randn(3, 8, 16, device=device)
    expected = x.clone()
    for step in (1, 2):
        expected[step] = window(expected[step - 1], (1, 0), (8, 16), 0) + 1
    kernel[(1,)](x, 3)
    assert torch.equal(x, expected)


def test_rows_are_gathered_and_scattered(device):
    @tt.jit
    def kernel(x, y):
        source, target = (tl.make_tensor_descriptor(each, [8, 16], [16, 1], [1, 16]) for each in (x, y))
        target.scatter(source.gather(tl.arange(0, 8) + 1, 0), 7 - tl.arange(0, 8), 0)

    x, y = torch.randn(8, 16, device=device), torch.ones(8, 16, device=device)
    kernel[(1,)](x, y)
    assert torch.equal(y, window(x, (1, 0), (8, 16), 0).flip(0))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_host_makes_descriptors(device, compiled):
    def doubled(x):
        y = torch.empty_like(x)
        double[(tt.cdiv(x.shape[0], 16),)](*(TensorDescriptor.from_tensor(each, [16, 32]) for each in (x, y)))
        return y

    tt.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
    function = torch.compile(doubled, backend="tiles", fullgraph=True) if compiled else doubled
    for rows in (40, 23):
        x = torch.randn(rows, 24, device=device)
        assert torch.equal(function(x), 2 * x)


def test_a_cuda_graph_keeps_its_tensor_maps(gpu):
    x, y, graph = torch.randn(40, 32, device=gpu), torch.empty(40, 32, device=gpu), torch.cuda.CUDAGraph()
    descriptors = [TensorDescriptor.from_tensor(each, [16, 32]) for each in (x, y)]
    double[(3,)](*descriptors)
    with torch.cuda.graph(graph):
        double[(3,)](*descriptors)
    double[(3,)](*descriptors[::-1])
    graph.replay()
    assert torch.equal(y, 2 * x)


@pytest.mark.parametrize(
    ("strides", "block", "padding", "message"),
    [
        ((64, 2), (8, 8), "zero", "last stride must be 1"),
        ((64, 1), (8, 2), "zero", "multiple of 16 bytes, and this one has 8"),
        ((64, 1), (2048, 1024), "zero", "a block has 1 to 1048576 elements"),
        ((64, 1), (8, 8), "one", "the padding cannot be 'one'"),
        ((64, 1), (1,) * 5 + (8,), "zero", "1 to 5 dimensions, not 6"),
    ],
)
def test_a_broken_rule_is_named_while_compiling(strides, block, padding, message):
    x = torch.zeros(64, 64)
    with pytest.raises(tt.CompilationError, match=message):
        move.compile(x, x.clone(), (8, 8), strides, (0, 0), (0, 0), block, padding, target="sm_90")


@pytest.mark.parametrize(
    ("start", "stride", "message"), [(1, 16, "base must be a multiple"), (0, 18, "strides must be")]
)
def test_misalignment_is_named_at_a_launch(device, start, stride, message):
    x = torch.zeros(1024, device=device)[start:]
    with pytest.raises((tt.LaunchError, tt.KernelFault), match=message):
        move[(1,)](x, torch.zeros(16, 16, device=device), (8, 8), (stride, 1), (0, 0), (0, 0), (8, 8))
    with pytest.raises(tt.LaunchError, match=message):
        TensorDescriptor(x, [8, 8], [stride, 1], [8, 8])
