import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.attention.accuracy import assert_accurate, check, fused, randn, results
from tests.fx_lowering.harness import compiled, programs_of
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.runtime import Target


def cache(device, batch=1, queries=1, keys=200, **options):
    shapes = [(4, queries), (2, keys), (2, keys)]
    return [randn(batch, *shape, 32, device=device, grad=False, **options) for shape in shapes]


def grouped(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def repeated(q, k, v, mask):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask)


def spelt(q, k, v, mask):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT / 6).masked_fill(~mask, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("function", [grouped, repeated, spelt])
def test_shared_heads_are_read_where_they_lie(ptx_device, function):
    programs = check(function, *cache(ptx_device), torch.arange(200, device=ptx_device)[None] < 150)
    (step,) = fused(programs)
    assert step.problem.k.shared == step.problem.v.shared == 2 and len(programs[0].steps) == 1


def test_a_few_queries_with_an_added_mask(ptx_device):
    mask = randn(2, 4, 3, 200, device=ptx_device, dtype=torch.float32, grad=False)
    mask[0, 1, 2], mask[1, :, :, :70] = -math.inf, -math.inf
    check(grouped, *cache(ptx_device, 2, 3, dtype=torch.float32), mask)


@pytest.mark.parametrize("causal", [False, True])
def test_a_small_problem_with_many_queries(ptx_device, causal):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, None if causal else mask, is_causal=causal, enable_gqa=True)

    mask = torch.arange(90, device=ptx_device)[None] < 77
    assert fused(check(attend, *cache(ptx_device, queries=70, keys=90), mask))


def test_the_part_of_a_cache_that_is_hidden_is_not_read(ptx_device):
    q, k, v = cache(ptx_device, keys=8192)
    keys = torch.arange(8192, device=ptx_device)
    v[:, :, :64], v[:, :, 256:] = math.nan, math.nan
    out = compiled(grouped)(q, k, v, ((keys >= 100) & (keys < 250))[None])
    torch.testing.assert_close(out, grouped(q, k[:, :, 100:250], v[:, :, 100:250]), atol=1e-2, rtol=1e-2)


def test_a_cache_that_grows(ptx_device):
    function = compiled(grouped, dynamic=None)
    for keys in (70, 71, 128):
        inputs = cache(ptx_device, keys=keys)
        torch.testing.assert_close(function(*inputs), grouped(*inputs), atol=1e-2, rtol=1e-2)


@pytest.fixture
def hopper(ptx_device):
    if not Target.for_device(torch.device(ptx_device)).architecture.has_wgmma:
        pytest.skip("other GPUs train with PyTorch's kernels")
    return ptx_device


def trained(device, batch=2, queries=70, keys=90, **options):
    """Laid out as a projection leaves them."""
    shapes = [(queries, 4), (keys, 2), (keys, 2)]
    return [randn(batch, *shape, 32, device=device, **options).transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize("function", [grouped, repeated])
@pytest.mark.parametrize("hidden", [None, -math.inf, torch.finfo(torch.bfloat16).min])
def test_training_under_a_mask(hopper, function, hidden):
    mask = torch.rand(2, 1, 70, 90, device=hopper) < 0.7
    mask[1, 0, 3] = False
    if hidden is not None:
        mask = torch.where(mask, randn(2, 1, 70, 90, device=hopper, grad=False), hidden)

    def written_out(q, k, v, mask):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores = q @ k.mT * 32**-0.5 + (torch.where(mask, 0, -math.inf) if hidden is None else mask)
        return torch._safe_softmax(scores, -1).to(v.dtype) @ v

    assert len(fused(check(function, *trained(hopper), mask, reference=written_out))) == 2


def test_layers_share_the_lists_of_a_mask_until_it_changes(hopper):
    def function(q, k, v, mask):
        twice = grouped(grouped(q, k, v, mask), k, v, mask)
        mask[:, 300:] = True
        return twice, grouped(q, k, v, mask)

    inputs = [x.detach() for x in trained(hopper, 1, 20, 520)]
    mask = (torch.arange(520, device=hopper) < 200).expand(20, -1)
    with programs_of() as programs:
        got = compiled(function)(*inputs, mask.clone())
    torch.testing.assert_close(got, function(*inputs, mask.clone()), atol=1e-2, rtol=1e-2)
    first, second, third = (step.blocks for step in fused(programs))
    assert first is second and third not in (None, first)


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropout_is_the_same_in_both_passes(hopper, dynamic):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=True)

    q, k = (randn(2, 2, 64, 16, device=hopper) for _ in range(2))
    v = torch.eye(64, device=hopper, dtype=q.dtype).expand(2, 2, 64, 64).clone().requires_grad_()
    fast, visible = compiled(function, dynamic=dynamic), torch.ones(64, 64, dtype=torch.bool, device=hopper).tril()
    with programs_of() as programs:
        got = results(fast, [q, k, v])
    kept = got[0] != 0  # the result is the weights
    assert len(fused(programs)) == 2 and 0.73 < kept[..., visible].float().mean() < 0.77
    assert not torch.equal(kept, fast(q, k, v) != 0)

    def written_out(q, k, v):
        return ((q @ k.mT / 4).masked_fill(~visible, -math.inf).softmax(-1) * kept / 0.75) @ v

    assert_accurate(got, *(results(written_out, [q, k, v], dtype) for dtype in (q.dtype, torch.float64)))


def test_autocast_narrows_the_operands(hopper):
    def function(q, k, v, mask):
        with torch.autocast(hopper, torch.bfloat16, enabled=q.dtype == torch.float32):
            return grouped(q, k, v, mask)

    check(
        function, *trained(hopper, dtype=torch.float32), randn(90, device=hopper, dtype=torch.float32, grad=False)[None]
    )


def test_what_stays_with_pytorch_in_training(hopper):
    def dropping(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, enable_gqa=True)

    cases = [
        (grouped, trained(hopper), {}),
        (grouped, [*trained(hopper), randn(70, 90, device=hopper)], {}),
        (dropping, trained(hopper), {"eager_random": True}),
        (dropping, trained(hopper, dtype=torch.float32), {}),
    ]
    for function, inputs, options in cases:
        graphs = tt.explain(function, *inputs, options=options).graphs
        assert len(graphs) == 2 and not fused([graph.program for graph in graphs])


def test_the_checker_has_a_reference_for_both_passes(hopper):
    mask = torch.rand(70, 90, device=hopper) < 0.7
    checked = tt.check(lambda *x: grouped(*x, mask).sum(), *(x.detach().requires_grad_() for x in trained(hopper)))
    attention = [each for each in checked.kernels if "sdpa" in each.name]
    assert len(attention) == 2 and not any(each.suspect for each in attention)


def test_many_batches_and_lengths_share_a_few_kernels(hopper):
    def attend(x, mask):
        return F.scaled_dot_product_attention(*x.permute(2, 0, 3, 1, 4), mask)

    x, mask = randn(5, 37, 3, 2, 16, device=hopper), torch.ones(5, 1, 37, 37, dtype=torch.bool, device=hopper)
    for tensor, dims in ((x, (0, 1)), (mask, (0, 2, 3))):
        torch._dynamo.mark_dynamic(tensor, dims)
    kernels = set()
    for graph in tt.explain(attend, x, mask).graphs:
        ((nest, schedule),) = (pair for pair in graph.schedules.items() if pair[0].given)
        for batch, length in itertools.product((2, 9, 32), (7, 30, 64, 100, 128, 208, 500)):
            sizes = SizeValues({symbol: {5: batch, 37: length}[n] for symbol, n in graph.program.hints.items()})
            for each in schedule.launches(graph.program.target(nest.device), sizes):
                kernels.add((each.source.text(), each.options, *each.divisors.values()))
    # Each of the three for whole tiles, whole vectors, or neither, and one that walks twice for a few queries.
    assert len(kernels) == 3 * 3 + 1
