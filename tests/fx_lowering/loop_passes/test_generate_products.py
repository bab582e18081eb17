import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.harness import compiled
from tests.fx_lowering.spying import spied
from torch_tiles.fx_lowering.loop_passes.unpack_weights import with_codes_unrolled
from torch_tiles.fx_lowering.loops.program import Call
from torch_tiles.fx_lowering.plans import contraction, product_costs, tensor_core_tiles

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def whenever_possible(monkeypatch):
    """Small products would be left to the library."""
    monkeypatch.setattr(product_costs, "library_time", lambda *_: float("inf"))
    monkeypatch.setattr(product_costs, "_FEWEST_WEIGHTS", 0)


def widened(args):
    return [x.double() if x.dtype in (BF16, torch.float16, torch.float32) else x.clone() for x in args]


def check(function, *args, steps=1, dynamic=None):
    """No product is left to the library, and the error is at most twice eager's. Gives the graph."""
    exact_args, eager_args, own_args = widened(args), [x.clone() for x in args], [x.clone() for x in args]
    fast, graphs = spied(function, dynamic)
    results = [(function(*exact_args), *exact_args), (function(*eager_args), *eager_args), (fast(*own_args), *own_args)]
    for exact, eager, own in zip(*map(torch.utils._pytree.tree_leaves, results), strict=True):
        assert (own.shape, own.dtype) == (eager.shape, eager.dtype)
        own_error, eager_error = ((x.double() - exact.double()).norm() for x in (own, eager))
        assert own_error <= 2 * eager_error + 1e-13 * exact.double().norm()
    (graph,) = graphs
    assert not any(isinstance(step, Call) for step in graph.program.steps)
    assert steps is None or len(graph.program.steps) == steps
    return graph


def randn(device, *shape, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype)


def codes(device, *shape, dtype=torch.uint8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, device=device).to(dtype)


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "dtype", "by_column"),
    [
        (1, 48, 256, BF16, False),
        (2, 37, 200, torch.float16, True),
        (1, 5, 8200, torch.float32, False),
        (3, 20, 77, torch.float64, False),
        (5, 70, 328, BF16, True),
        (33, 40, 1050, torch.float16, False),
        (64, 128, 64, BF16, False),
    ],
)
def test_a_product_of_any_shape_and_layout(device, rows, columns, depth, dtype, by_column):
    x, w, bias = (randn(device, *shape, dtype=dtype) for shape in [(rows, depth), (columns, depth), (columns,)])
    check(F.linear, x, w.T.contiguous().T if by_column else w, bias)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mv, [(40, 128), (128,)]),
        (lambda w, x: w @ x, [(40, 128), (128, 4)]),
        (lambda x, w: x @ w.mT, [(3, 4, 128), (3, 24, 128)]),
        (lambda x, w: torch.bmm(x, w.expand(3, -1, -1)), [(3, 2, 128), (128, 24)]),
        (lambda c, x, w: torch.baddbmm(c, x, w, beta=0.5, alpha=2), [(2, 1, 1), (2, 1, 128), (2, 128, 24)]),
        (lambda c, x, w: torch.addmm(c / 0, x, w, beta=0), [(4, 24), (4, 128), (128, 24)]),
    ],
)
def test_each_op_that_multiplies_matrices(ptx_device, function, shapes):
    check(function, *(randn(ptx_device, *shape) for shape in shapes))


def nibbles(w, dtype):
    return torch.stack((w & 15, w >> 4), -1).flatten(-2).to(dtype)


def in_groups(weight, scale, zero=None):
    grouped = weight.unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]
    return (grouped if zero is None else grouped + zero[..., None]).flatten(-2)


def shifted(w, bits):
    return (w[..., None] >> torch.arange(0, 32, bits, device=w.device) & 2**bits - 1).flatten(-2)


# name: (the weights from codes, scales and offsets; the codes' type; how many weights each holds)
RECIPES = {
    "int8": (lambda w, s, z: w.to(s.dtype) * s[:, :1], torch.int8, 1),
    "uint8 with offsets": (lambda w, s, z: in_groups(w.to(s.dtype), s, z), torch.uint8, 1),
    "fp8": (lambda w, s, z: in_groups((w & 0xB7).view(torch.float8_e4m3fn).to(s.dtype), s), torch.uint8, 1),
    "nibbles": (lambda w, s, z: in_groups(nibbles(w, s.dtype) - 7.5, s), torch.uint8, 2),
    "nibbles with offsets": (lambda w, s, z: in_groups(nibbles(w, s.dtype) - 8, s, z), torch.uint8, 2),
    "halves": (lambda w, s, z: in_groups(torch.cat((w >> 4, w & 15), -1).to(s.dtype) - z[:, :1], s), torch.uint8, 2),
    "signed nibbles": (
        lambda w, s, z: in_groups(torch.stack((w << 4 >> 4, w >> 4), -1).flatten(1).to(s.dtype), s),
        torch.int8,
        2,
    ),
    "words": (lambda w, s, z: (shifted(w, 4) - 8).to(s.dtype) * s.repeat_interleave(128, 1), torch.int32, 8),
    "zero points": (lambda w, s, z: in_groups((shifted(w, 4) - (w[:, :1] & 15)).to(s.dtype), s), torch.int32, 8),
    "two bits in fp32": (lambda w, s, z: in_groups(shifted(w, 2) / 3, s.float()).to(s.dtype), torch.int32, 16),
    "a table": (lambda w, s, z: in_groups(z.flatten()[nibbles(w, torch.long)], s), torch.uint8, 2),
}


def check_recipe(device, name, rows, dtype):
    recipe, code_dtype, packed = RECIPES[name]
    x, scale, zero = (randn(device, *shape, dtype=dtype) for shape in [(rows, 384), (24, 3), (24, 3)])
    w = codes(device, 24, 384 // packed, dtype=code_dtype)
    (step,) = check(lambda x, *stored: F.linear(x, recipe(*stored)), x, w, scale, zero).program.steps
    assert with_codes_unrolled(step).codes_per_word == packed


@pytest.mark.parametrize("name", RECIPES)
def test_weights_are_computed_as_they_load(ptx_device, name):
    check_recipe(ptx_device, name, 1, BF16)


@pytest.mark.parametrize("name", ["int8", "nibbles with offsets", "words"])
def test_a_cpu_computes_weights_as_they_load(name):
    check_recipe("cpu", name, 2, BF16)


@pytest.mark.parametrize(("name", "rows"), [("int8", 9), ("nibbles with offsets", 20), ("words", 9), ("fp8", 3)])
def test_weights_are_computed_for_the_tensor_cores(ptx_device, name, rows):
    check_recipe(ptx_device, name, rows, torch.float16)


def halves_of_groups(w, s, z):
    return ((torch.cat((w & 15, w >> 4), -1).to(s.dtype) - 8) * s).flatten(1).T


def halves_of_columns(w, s, z):
    return ((torch.cat((w >> 4, w & 15)).to(s.dtype) - z) * s).view(64, 256).T


def nibbles_down_columns(w, s, z):
    return ((torch.stack((w & 15, w >> 4), 1).view(4, 64, 64).to(s.dtype) - 8) * s).flatten(0, 1)


def gptq(w, s, z):
    return ((shifted(w.T, 4).T.reshape(4, 64, 64) - (shifted(z, 4) + 1)) * s).flatten(0, 1)


def awq(w, s, z):
    return ((shifted(w, 4).view(4, 64, 64) - shifted(z, 4)) * s).flatten(0, 1)


# Each gives weights of [256, 64] in groups of 64: (the codes' type and shape, the scales' shape)
PACKINGS = {
    halves_of_groups: (torch.uint8, (64, 4, 32), (64, 4, 1)),
    halves_of_columns: (torch.uint8, (128, 64), (256, 1)),
    nibbles_down_columns: (torch.uint8, (128, 64), (4, 1, 64)),
    gptq: (torch.int32, (32, 64), (4, 1, 64)),
    awq: (torch.int32, (256, 8), (4, 1, 64)),
}


@pytest.mark.parametrize(
    ("packing", "rows", "dtype"),
    [*((each, 3, BF16) for each in PACKINGS), (gptq, 1, torch.float32), (awq, 1, torch.float16)],
)
def test_a_word_loads_once_however_it_is_packed(ptx_device, packing, rows, dtype):
    code_dtype, shape, groups = PACKINGS[packing]
    x, w = randn(ptx_device, rows, 256, dtype=dtype), codes(ptx_device, *shape, dtype=code_dtype)
    scale, zero = (randn(ptx_device, *groups, dtype=dtype) for _ in range(2))
    zero = codes(ptx_device, 4, 1, 8, dtype=code_dtype) if code_dtype == torch.int32 else zero
    (step,) = check(lambda x, *stored: F.silu(x @ packing(*stored)), x, w, scale, zero).program.steps
    unrolled = with_codes_unrolled(step)
    assert (len(unrolled.words), unrolled.codes_per_word) == (1, 2 * code_dtype.itemsize)


def test_groups_keep_their_scales_to_the_ragged_end_of_a_long_depth(ptx_device, monkeypatch):
    monkeypatch.setattr(contraction.Extents, "parts", lambda *_: 1)
    x, w, scale = randn(ptx_device, 3, 4224), codes(ptx_device, 16, 2112), randn(ptx_device, 16, 33)
    check(lambda x, w, scale: F.linear(x, in_groups(nibbles(w, x.dtype) - 7.5, scale)), x, w, scale)


def test_wide_tiles_run_as_wgmma(monkeypatch):
    monkeypatch.setattr(
        tensor_core_tiles, "_TILINGS", [each for each in tensor_core_tiles._TILINGS if each.slices == 1]
    )
    with tt.emulate():
        x, w = randn("cpu", 20, 256), randn("cpu", 70, 256)
        check(F.linear, x, w)
        assert "wgmma" in tt.explain(F.linear, x, w).kernels[0].ptx()


def rotated(x, cos, sin):
    return x * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin


@pytest.mark.parametrize("rows", [1, 4])
def test_a_decoders_projections_are_one_launch(ptx_device, rows):
    def project(x, gain, cos, sin, position, keys, values, *weights):
        y = F.rms_norm(x, gain.shape, gain, 1e-5)
        q, k, v = (F.linear(y, w).unflatten(-1, (-1, 64)).transpose(1, 2) for w in weights)
        keys.index_copy_(2, position, rotated(k, cos, sin))
        values.index_copy_(2, position, v)
        return rotated(q, cos, sin)

    shapes = [
        (rows, 1, 256),
        (256,),
        (64,),
        (64,),
        (rows, 1, 5, 64),
        (rows, 1, 5, 64),
        (128, 256),
        (64, 256),
        (64, 256),
    ]
    args = [randn(ptx_device, *shape) for shape in shapes]
    check(project, *args[:4], torch.tensor([3], device=ptx_device), *args[4:], steps=1 if rows == 1 else 2)


@pytest.mark.parametrize(("rows", "joined"), [(1, True), (2, False), (6, True)])
def test_a_gated_mlp_is_two_kernels_after_its_norm(ptx_device, rows, joined):
    def mlp(x, gain, both, down):
        y = F.layer_norm(x, gain.shape, gain, gain)
        gate, up = F.linear(y, both).chunk(2, -1) if joined else (F.linear(y, w) for w in both.chunk(2))
        return x + F.linear(F.silu(gate) * up, down)

    args = [randn(ptx_device, *shape) for shape in [(rows, 128), (128,), (320, 128), (128, 160)]]
    check(mlp, *args, steps=2 if rows <= 2 else 3)


def test_a_product_does_not_move_past_a_write_to_its_operands(device):
    def function(x, w):
        y = F.linear(x, w)
        x.add_(y)
        return y * 2

    check(function, randn(device, 1, 128), randn(device, 128, 128), steps=None)
    check(lambda x, w: x.add_(F.linear(x, w)), randn(device, 1, 128), randn(device, 128, 128), steps=None)


def test_a_norm_that_the_epilogue_reads_too_stays_stored(ptx_device):
    def function(x, w):
        y = F.layer_norm(x, x.shape[-1:])
        return y + F.linear(y, w)

    check(function, randn(ptx_device, 1, 128), randn(ptx_device, 128, 128), steps=2)


def test_one_element_of_a_product_has_no_columns(device):
    check(lambda x, w: F.linear(x, w)[0] * 2, randn(device, 17, 128), randn(device, 4, 128), steps=2)


def test_weights_that_the_graph_writes_are_read_after_the_wait():
    def function(x, w, other):
        other.mul_(2)
        return F.linear(F.linear(F.linear(x, w), other), w)

    with tt.emulate():  # which faults on a read of what a running kernel writes
        graph = check(function, *(randn("cpu", rows, 128) / 8 for rows in (1, 128, 128)), steps=None)
    (other,) = {*graph.program.inputs} & {buffer for step in graph.program.steps for buffer in step.writes()}
    settled = {buffer for step in graph.program.steps for buffer in step.settled}
    assert settled == {*graph.program.inputs} - {other} and not graph.program.steps[0].overlaps


def test_a_position_past_the_cache_is_an_error_and_writes_nothing_outside_it():
    def function(x, w, cache, position):
        cache.index_copy_(0, position, F.linear(x, w))

    memory = torch.zeros(8, 64)
    with tt.emulate(), pytest.raises(Exception, match="index out of range"):
        compiled(function)(torch.randn(1, 128), torch.randn(64, 128), memory[:4], torch.tensor([4]))
    assert not memory[4:].any()


def test_a_product_with_several_users_is_computed_once(device):
    def function(x, w):
        y = F.linear(x, w)
        return y[:, :, None] * y[:, None], y.sum()

    graph = check(function, randn(device, 2, 128), randn(device, 24, 128), steps=None)
    assert sum(graph.program.inputs[1] in step.reads() for step in graph.program.steps) == 1


def test_one_graph_serves_every_number_of_rows(device):
    def function(x, w):
        return F.linear(x, w.to(x.dtype))

    w, fast = codes(device, 24, 128, dtype=torch.int8), compiled(function, dynamic=True)
    for rows in (3, 2, 150):
        x = torch.randint(-1, 2, (rows, 128), device=device).float()
        assert torch.equal(fast(x, w), function(x, w))
    with pytest.warns(UserWarning, match="slow with many"):
        fast(torch.zeros(600, 128, device=device), w)


def test_the_report_says_who_computes_each_product_and_why():
    x, tall, w = randn("cpu", 1, 128), randn("cpu", 200, 128), randn("cpu", 256, 128)
    with tt.emulate():
        few, many = tt.explain(lambda: (F.linear(x, w), F.linear(tall, w))).products
    assert "[1, 128] by [128, 256]: generated" in few
    assert "the library, since it has more than 128 rows" in many


def test_many_rows_are_generated_only_with_quantised_or_small_weights(ptx_device):
    x, w = randn(ptx_device, 100, 64), codes(ptx_device, 128, 64, dtype=torch.int8)
    check(lambda x, w: F.linear(x, w.to(x.dtype)), x, w)
    check(F.linear, x, w.to(BF16))
    (large,) = tt.explain(F.linear, randn(ptx_device, 65, 4096), randn(ptx_device, 6144, 4096)).products
    assert "the library, since with more than 64 rows" in large


def test_a_small_product_is_generated_only_among_larger_ones(monkeypatch):
    monkeypatch.setattr(product_costs, "_FEWEST_WEIGHTS", 1000)

    def mixture(x, router, experts):
        shares, chosen = F.linear(x, router).softmax(-1).topk(2)
        return (experts[chosen[0]] @ x[0] * shares.T).sum(0)

    with tt.emulate():
        x, router, experts = (randn("cpu", *shape, dtype=torch.float32) for shape in [(1, 128), (4, 128), (4, 16, 128)])
        check(mixture, x, router / 16, experts, steps=3)
        assert "the library, since it is small" in tt.explain(F.linear, x, router).products[0]


def test_an_option_leaves_every_product_to_the_library(device):
    function, graphs = spied(F.linear, library_products=True)
    function(randn(device, 1, 128), randn(device, 256, 128))
    assert [type(step) for step in graphs[0].program.steps] == [Call]
