import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import torch_tiles as tt
from tests.fx_lowering.harness import compiled
from tests.fx_lowering.spying import spied
from torch_tiles.fx_lowering import pipeline
from torch_tiles.fx_lowering.loops.program import Call, Nest
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.fx_lowering.plans import epilogue_costs, tiled_product
from torch_tiles.runtime import Target
from torch_tiles.stages import Stages
from torch_tiles.torch_internals.autograd import Role

aten = torch.ops.aten
M, N, K = 136, 80, 72  # no tile divides them
X, W, TILE = (M, K), (N, K), (M, N)


@pytest.fixture
def small(monkeypatch, ptx_device):
    """Fuses whatever it can, with small tiles and so few programs that each takes several."""
    if not Target.for_device(torch.device(ptx_device)).architecture.has_wgmma:
        pytest.skip("other GPUs keep the library")
    monkeypatch.setattr(epilogue_costs, "is_worth_trying", lambda *_: True)
    monkeypatch.setattr(epilogue_costs, "is_clear_gain", lambda *_: True)
    monkeypatch.setattr(epilogue_costs, "SHAPES", [epilogue_costs.Shape(64, 64, 4)])
    monkeypatch.setattr(tiled_product.TiledPlan, "programs", lambda *_: 2)
    return ptx_device


def randn(device, *shapes, dtype=torch.bfloat16):
    return [(torch.randn(shape, device=device) / 3).to(dtype) for shape in shapes]


def results(function, args, trains):
    args = [x.detach().requires_grad_(trains and x.is_floating_point()) for x in args]
    outputs = tree_leaves(function(*args))
    if not trains:
        return outputs
    seeds = [(torch.arange(y.numel(), device=y.device) % 7 - 3).view(y.shape).to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, args, seeds)]


def assert_accurate(function, fast, args, trains=False):
    """At most twice eager's error."""
    wide = [x.double() if x.is_floating_point() else x for x in args]
    runs = [results(function, wide, trains), results(function, args, trains), results(fast, args, trains)]
    for exact, eager, own in zip(*runs, strict=True):
        assert (own.shape, own.dtype) == (eager.shape, eager.dtype)
        own_error, eager_error = ((x.double() - exact.double()).norm() for x in (own, eager))
        assert own_error <= 2 * eager_error


def check(function, args, trains=False, dynamic=False):
    """Gives the steps of all graphs."""
    fast, graphs = spied(function, dynamic)
    assert_accurate(function, fast, args, trains)
    return [step for graph in graphs for step in graph.program.steps]


def kinds(steps):
    return [type(step) for step in steps]


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def halves(x, w):
    both = F.linear(x, w)
    gate, up = both.chunk(2, -1)
    return both, F.gelu(gate) * up


def with_saved(x, w, bias):
    z = F.linear(x, w, bias)
    return z, F.gelu(z, approximate="tanh")


def with_total(dim, reduce):
    def function(x, w, z):
        y = aten.gelu_backward(F.linear(x, w), z) - 1
        return y, reduce(y, dim) * 2

    return function


def rope(x, w, cos, sin):
    q = F.linear(x, w).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat([-second, first], -1) * sin


def rope_of_pairs(x, w, cos, sin):
    q = F.linear(x, w).unflatten(-1, (-1, cos.shape[-1]))
    return q * cos + torch.stack([-q[..., 1::2], q[..., ::2]], -1).flatten(-2) * sin


def alternating(x, w, bias):
    both = x @ w + bias[:, None]
    return both, F.silu(both[..., ::2]) * both[..., 1::2]


def scaled_by_group(x, w):
    groups = F.linear(x, w).float().unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True)
    return groups / scales, scales


def with_logits_masked(x, w):
    logits = F.linear(x, w)
    return logits, logits.masked_fill(torch.arange(N, device=x.device) < 64, -math.inf).logsumexp(-1)


EPILOGUES = {
    "saved": (with_saved, [X, W, (N,)]),
    "residual": (lambda x, w, y: y + F.linear(x, w), [(2, 68, K), W, (2, 68, N)]),
    "broadcast": (lambda x, w, r, y: F.linear(x, w) * r + y, [(2, 68, K), W, (2, 1, 1), (68, N)]),
    "wide_and_bool": (lambda x, w, y: (F.linear(x, w).float() + y, y > 0), [X, W, TILE]),
    "transposed": (lambda x, w: F.linear(x, w).relu().T.contiguous(), [X, W]),
    "column_major": (lambda x, w: (x.T @ w).relu(), [(K, M), (K, N)]),
    "sliced": (lambda x, w: F.linear(x[1:, 8:], w[:, :-8]).tanh(), [(M + 1, K), W]),
    "gated": (gated, [X, W, W]),
    "halves": (halves, [X, (2 * N, K)]),
    "concatenated": (lambda x, w, y: torch.cat([(z := F.linear(x, w)) * y, z.tanh()], -1), [X, W, TILE]),
    "column_sums": (with_total(0, torch.sum), [X, W, TILE]),
    "row_maxima": (with_total(1, torch.amax), [X, W, TILE]),
    "maximum": (with_total((0, 1), torch.amax), [X, W, TILE]),
    "pooled": (lambda x, w: F.linear(x, w).relu().sum(1), [(2, 68, K), W]),
    "log_sum_exp": (lambda x, w: (z := F.linear(x, w), z.float().log_softmax(-1)[:, 0] * 2), [X, W]),
    "masked_log_sum_exp": (with_logits_masked, [X, W]),
    "part": (lambda x, w: F.linear(x, w)[:-3, 8:-5].relu(), [X, W]),
    "rope": (rope, [(2, 68, K), (128, K), (68, 32), (68, 32)]),
    "rope_of_pairs": (rope_of_pairs, [(2, 68, K), (128, K), (68, 1, 32), (68, 1, 32)]),
    "alternating": (alternating, [(2, 68, K), (2, K, N), (2, N)]),
    "heads": (lambda x, w: F.linear(x, w).unflatten(-1, (-1, 32)).transpose(1, 2).contiguous(), [(2, 68, K), (128, K)]),
    "norm_of_heads": (lambda x, w: F.layer_norm(F.linear(x, w).unflatten(-1, (-1, 32)), (32,)), [X, (128, K)]),
    "scaled_by_group": (scaled_by_group, [X, (128, K)]),
    "batched": (lambda x, w, y: torch.baddbmm(y, x, w.mT, alpha=2).tanh(), [(3, 40, K), (3, *W), (40, N)]),
    "batched_column_sums": (lambda x, w: (x.mT @ w).relu().sum((0, 1, 2)), [(2, 2, K, 40), (2, 2, K, N)]),
}
SUMS = {
    "two_layers": (lambda x, w, y, v: F.linear(x, w) + F.linear(y, v), [X, W, X, W]),
    "three_layers": (lambda x, w, y, v: x @ w.T + y @ v.T + y.flip(0) @ v.T, [X, W, (M, 16), (N, 16)]),
    "kept_low_rank": (lambda x, w, y, v: (z := F.linear(y, v), F.linear(x, w) + z), [X, W, (M, 8), (N, 8)]),
    "low_rank": (lambda x, w, y, v: F.linear(x, w) + F.linear(y, v) * 2, [X, W, (M, 8), (N, 8)]),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_a_product_and_its_epilogue_are_one_kernel(small, name):
    function, shapes = EPILOGUES[name]
    steps = check(function, randn(small, *shapes))
    assert Call not in kinds(steps) and kinds(steps).count(TiledProduct) == 1


@pytest.mark.parametrize(
    ("name", "count"), [("two_layers", 1), ("three_layers", 1), ("low_rank", 1), ("kept_low_rank", 2)]
)
def test_products_that_are_only_added_share_an_accumulator(small, name, count):
    function, shapes = SUMS[name]
    *_, nest = check(function, randn(small, *shapes, dtype=torch.float16))
    assert nest.accumulators == count


@pytest.mark.parametrize("shape", epilogue_costs.SHAPES, ids=str)
def test_each_shape_of_tile_is_right_and_warp_specialised(small, monkeypatch, shape):
    monkeypatch.setattr(epilogue_costs, "SHAPES", [shape])
    fast, graphs = spied(with_saved, False)
    assert_accurate(with_saved, fast, randn(small, (shape.rows + 8, K), W, (N,)))
    (graph,), target = graphs, Target.for_device(torch.device(small))
    (schedule,) = graph.schedules.values()
    (launch,) = schedule.launches(target, graph.program.hinted())
    assert launch.plan.dims[-1].block == shape.columns and launch.compile(target).notes == ()


@pytest.mark.parametrize("name", ["column_sums", "row_maxima"])
def test_an_epilogue_that_is_short_of_registers_takes_a_tile_in_pieces(small, monkeypatch, name):
    monkeypatch.setattr(epilogue_costs, "SHAPES", [epilogue_costs.Shape(64, 128, 4)])
    monkeypatch.setattr(epilogue_costs, "_TILE_REGISTERS", 76)
    function, shapes = EPILOGUES[name]
    (nest,) = check(function, randn(small, *shapes))
    (tiling,) = epilogue_costs.ranked_tilings(nest, SizeValues({}), Target.for_device(torch.device(small)))
    assert tiling.pieces == 4


def test_both_passes_of_a_block_fuse_and_overwrite_what_they_saved(small):
    def block(x, gate, up, down):
        return x + F.linear(gated(x, gate, up), down)

    steps = check(block, randn(small, X, (160, K), (160, K), (K, 160)), trains=True)
    fused = [step for step in steps if isinstance(step, TiledProduct)]
    assert len(fused) == 4  # the gate, the residual, the gate's gradient and the input's
    assert any(set(nest.reads()) & set(nest.writes()) for nest in fused)


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_a_residual_leaves_the_norm_that_it_was_fused_with(small, norm):
    def function(x, w, y):
        total = y + F.linear(x, w)
        return total, norm(total, (N,))

    fused, rest = check(function, randn(small, X, W, TILE))
    assert isinstance(fused, TiledProduct) and rest.reads() == fused.writes()


def test_products_that_a_norm_adds_up_are_summed_before_it(small):
    def function(x, w, y, v):
        return (F.linear(x, w) + F.linear(y, v)).softmax(-1)

    fused, rest = check(function, randn(small, X, W, (M, 16), (N, 16)))
    assert len(fused.products) == 2 and len(fused.writes()) == len(rest.reads()) == 1


def test_fp32_fuses_only_where_tf32_is_allowed_and_rounds_to_nearest(small, request):
    def function(x, w, v):
        return (F.linear(x, w) * (x @ v)).relu()

    # Each is just under a TF32 number, to which it rounds, and the products of those are exact.
    exact = [torch.randint(-2, 3, shape, device=small).float() for shape in (X, W, (K, N))]
    args = [each * (1 - 2**-14) for each in exact]
    assert len(tt.explain(function, *args).library_calls) == 2
    settings = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = "tf32"
    fast, graphs = spied(function, False)
    assert torch.equal(fast(*args), function(*exact))
    assert kinds(graphs[0].program.steps) == [Nest, TiledProduct]  # `v` is transposed first


@pytest.mark.parametrize("step", [lambda z: z == 1, lambda z: (-z).abs() > 1, lambda z: z.relu().ceil()])
def test_a_step_that_is_not_continuous_sees_the_product_rounded(small, step):
    x, w = torch.zeros(X, device=small).bfloat16(), torch.ones(W, device=small).bfloat16()
    x[:, 0], x[:, 1] = 1, 2**-10
    fast, graphs = spied(lambda x, w: step(F.linear(x, w)), False)
    assert torch.equal(fast(x, w), step(F.linear(x, w))) and kinds(graphs[0].program.steps) == [TiledProduct]


def test_masks_pass_through_the_copy_engine(small):
    def function(x, w, kept):
        y = F.linear(x, w) * kept
        return y, y > 0

    fast, graphs = spied(function, False)
    args = (
        *(torch.randint(-1, 2, shape, device=small).bfloat16() for shape in (X, W)),
        torch.rand(TILE, device=small) < 0.5,
    )
    assert all(map(torch.equal, fast(*args), function(*args)))
    (schedule,), target = graphs[0].schedules.values(), Target.for_device(torch.device(small))
    (launch,) = schedule.launches(target, SizeValues({}))
    assert "ld.global" not in (ptx := launch.compile(target).ptx) and "st.global" not in ptx


def test_a_tanh_is_cheaper_only_where_it_meets_a_one(small):
    def function(x, w, tiny):
        z = F.linear(x, w).float()
        return 1 + (z * 30).tanh(), (z * tiny).tanh()

    # Small integers make the product exact.
    x, w = (torch.randint(-1, 2, shape, device=small).bfloat16() for shape in (X, W))
    args = x / 32, w, torch.full((N,), 1e-6, device=small)
    fast, graphs = spied(function, False)
    (shifted, near_zero), expected = fast(*args), function(*args)
    torch.testing.assert_close(shifted, expected[0], atol=3e-7, rtol=0)
    torch.testing.assert_close(near_zero, expected[1], atol=0, rtol=1e-6)
    (nest,) = graphs[0].program.steps
    assert [expr.detail for expr in nest.exprs].count("libdevice.tanh") == 1


def test_a_package_serves_any_number_of_tokens(small, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(K, N), torch.nn.ReLU()).to(small, torch.bfloat16)
    shapes = ({0: torch.export.Dim("tokens", max=256)},)
    tt.package(torch.export.export(model, tuple(randn(small, X)), dynamic_shapes=shapes), tmp_path / "model.tiles")
    loaded = tt.load(tmp_path / "model.tiles")
    for x in randn(small, (3, K), (200, K)):
        torch.testing.assert_close(loaded(x), model(x), atol=0.01, rtol=0.02)


def test_dropout_uses_one_mask_in_both_passes(small):
    fast, graphs = spied(lambda x, w: F.dropout(F.linear(x, w).exp(), 0.5), False)
    x, w = randn(small, X, W)
    y = fast(x.requires_grad_(), w)
    (grad,) = torch.autograd.grad(y.sum(), x)
    assert TiledProduct in kinds(graphs[0].program.steps) and 0.45 < (y == 0).float().mean() < 0.55
    expected = F.linear(x, w).exp() * (y != 0) * 2
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(grad.float(), expected.float() @ w.float(), atol=0.2, rtol=0.02)


def test_token_counts_share_a_kernel(small):
    function = EPILOGUES["column_sums"][0]
    fast, graphs = spied(function)
    for tokens in (200, 3, 129):
        x, w, z = randn(small, (tokens, K), W, (tokens, N))
        for tensor in (x, z):
            torch._dynamo.mark_dynamic(tensor, 0)
        exact, eager, own = function(x.double(), w.double(), z.double()), function(x, w, z), fast(x, w, z)
        assert all((c - a).norm() <= 2 * (b - a).norm() for a, b, c in zip(exact, eager, own, strict=True))
    assert [kinds(graph.program.steps) for graph in graphs] == [[TiledProduct]]


def test_inputs_that_turn_out_misaligned_give_the_same_bits(small):
    function, shapes = EPILOGUES["residual"]
    fast, graphs = spied(function, False)
    args = randn(small, *shapes)
    shifted = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in args]
    assert torch.equal(fast(*args), fast(*shifted))
    assert [kinds(graph.program.steps) for graph in graphs] == [[TiledProduct]]


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (lambda x, w: F.linear(x, w).relu(), [(M, 70), (N, 70)], "multiples of 16 bytes"),
        (lambda x, w: F.linear(x.expand(M, K), w).relu(), [(1, K), W], None),
        (lambda x, w: F.linear(x, w).softmax(-1), [X, W], "whole rows or columns"),
        (lambda x, w: (z := F.linear(x, w), z[:, :40].relu()), [X, W], "another step needs the rest"),
        (lambda x, w: F.linear(x, w).flip(0) * 2, [X, W], "in the order that its reader takes them"),
        (lambda x, w, y: F.linear(x, w) * y, [X, W, (2, *TILE)], "each at most once"),
        (lambda x, w: F.linear(x, w), [X, W], "no kernel of ours reads it"),
        (lambda x, w: F.linear(x, w).relu(), [(0, K), W], None),
    ],
)
def test_the_library_keeps_what_does_not_fit(small, function, shapes, reason):
    args = randn(small, *shapes)
    assert TiledProduct not in kinds(check(function, args))
    if reason:
        (verdict,) = tt.explain(function, *args).products
        assert "the library" in verdict and reason in verdict


def test_a_product_does_not_wait_for_its_reader_if_that_raises_the_peak(small):
    def parallel_branches(x, up, down):
        first = F.linear(F.linear(x, up), down)
        return first + F.linear(F.linear(x.flip(0), up), down)

    products = tt.explain(parallel_branches, *randn(small, X, (640, K), (M, 640))).products
    assert sum("raise the peak" in verdict for verdict in products) == 2


def test_options_keep_the_library(small):
    for options in ({"library_products": True}, {}):
        report = tt.explain(gated, *randn(small, X, W, W), options=options)
        assert len(report.library_calls) == 2 * len(options)


@pytest.mark.parametrize("winner", [0, 1, None])
def test_a_timing_overrules_the_estimates(winner):
    def stopwatch(choices, program):
        timed.extend(map(kinds, choices))
        return winner

    timed = []
    assert (kinds(planned_gate("sm_90", 16384, 1024, stopwatch)) == [TiledProduct]) == (winner != 0)
    assert timed == [[Call, Call, Nest], [TiledProduct]]


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
def test_autotune_times_both_ways():
    args, options = randn("cuda", (4096, 256), (1024, 256), (1024, 256)), {"autotune": True}
    assert all("when both were timed" in verdict for verdict in tt.explain(gated, *args, options=options).products)
    assert_accurate(gated, compiled(gated, options=options), args)


def planned_gate(arch, tokens, width, stopwatch=None):
    with tt.emulate(arch), FakeTensorMode():
        graph = make_fx(lambda *args: [gated(*args)])(*randn("cpu", (tokens, width), (4096, width), (4096, width)))
        stages = Stages("products")
        lowered = pipeline.lower_program(graph, Role("inference"), Settings(), stages, stopwatch)
        return pipeline.optimized(lowered, stages).steps


@pytest.mark.parametrize(
    ("arch", "tokens", "width", "is_fused"),
    [
        ("sm_90", 16384, 1024, True),
        ("sm_90", 130, 1024, False),
        ("sm_90", 16384, 1000, False),
        ("sm_80", 16384, 1024, False),
    ],
)
def test_cost_decides_and_only_where_it_was_measured(arch, tokens, width, is_fused):
    assert kinds(planned_gate(arch, tokens, width)) == ([TiledProduct] if is_fused else [Call, Call, Nest])


_STEPS = """
    {a} + {b} ; {a} * {b} ; F.silu({a}) ; {a}.tanh() * 2 ; {a} - tile ; {a} * bias ; {a} + column ; {a}.flip(-1) + {b}
    F.linear(x, w) ; F.linear(x, v, bias) ; {a} + F.linear(y, u) ; {a} + F.linear(x, v) ; F.linear({a}, square) + {b}
    {a} - {a}.mean(-1, keepdim=True) ; {a}.mT.contiguous().mT ; torch.cat({a}.chunk(2, -1)[::-1], -1) * {b}
"""
_ENDS = ["{a}", "{a}", "{a}.float() * 3", "{a}.sum((0, 1))", "{a}.sum(-1)", "{a}[..., :40] * {a}[..., 40:]"]


@pytest.mark.parametrize("seed", range(1, 4))
def test_a_random_program_of_products(small, seed):
    rng, lines = random.Random(seed), ["t0 = F.linear(x, w, bias)"]
    steps = [step for line in _STEPS.strip().splitlines() for step in line.strip().split(" ; ")]
    for number in range(1, rng.randint(3, 7)):
        lines.append(f"t{number} = " + rng.choice(steps).format(a=f"t{number - 1}", b=f"t{rng.randrange(number)}"))
    ends = [rng.choice(_ENDS).format(a=f"t{number}") for number in range(len(lines)) if rng.random() < 0.3]
    shapes = {"x": (2, 68, K), "y": (2, 68, 16), "w": W, "v": W, "u": (N, 16), "square": (N, N), "bias": (N,)}
    shapes |= {"tile": (2, 68, N), "column": (68, 1)}
    lines.append(f"return t{len(lines) - 1}, {', '.join(ends)}")
    source = "\n    ".join([f"def program({', '.join(shapes)}):", *lines])
    print(source)
    exec(source, names := {"torch": torch, "F": F})
    check(names["program"], randn(small, *shapes.values()), dynamic=seed % 4 == 3)
