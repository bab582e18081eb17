import math

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.attention.accuracy import assert_accurate, check, fused, randn, results, steps_of
from tests.fx_lowering.harness import compiled, programs_of
from torch_tiles.fx_lowering.loops.expr import postorder

HEADS, QUERIES, KEYS, SIZE = 2, 40, 72, 16


def tensors(device, queries=QUERIES, keys=KEYS, batch=2, shared=1, **options):
    shapes = [(HEADS, queries), (HEADS // shared, keys), (HEADS // shared, keys)]
    return [randn(batch, *shape, SIZE, device=device, **options) for shape in shapes]


def future(q, k):
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)


def capped(q, k, v):
    scores = 5 * torch.tanh(q @ k.mT * SIZE**-0.5 / 5)
    return scores.masked_fill(future(q, k), -math.inf).float().softmax(-1).to(v.dtype) @ v


def by_einsum(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bqhk", q, k)
    return torch.einsum("bqhk,bhkd->bqhd", (scores / 4).softmax(-1), v)


def transposed(q, k, v):
    return v.mT @ (k @ q.mT / 4).softmax(-2)


def by_baddbmm(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.baddbmm(k[:, None, :, 0], q, k.mT, beta=0.5, alpha=0.25).softmax(2), v)


def one_head(q, k, v):
    return (q[0, 0] @ k[0, 0].T).mul_(0.25).softmax(1) @ v[0, 0]


def shifted(q, k, v):
    scores = q @ k.mT / 4
    return (scores - scores.amax(-1, keepdim=True).detach()).float().softmax(-1).to(v.dtype) @ v


def shared_heads(q, k, v):
    k, v = (x[:, :1, None].expand(-1, -1, HEADS, -1, -1).flatten(1, 2).clone() for x in (k, v))
    return (q @ k.mT / 4).softmax(-1) @ v


def learned_temperature(q, k, v):
    return (q @ k.mT * v[0, :, :1, :1].sigmoid() * v[1, 0, 0, 0].cos()).softmax(-1) @ v


def full_bias(q, k, v):
    return (q @ k.mT / 4 + q[..., :1] * k[..., 0].unsqueeze(2)).softmax(-1) @ v


def divided_after(q, k, v):
    """Past the last key, the divisor reads as zero."""
    return (q @ k.mT / 4).softmax(-1) / (k[:, :, None, :, 0].detach().abs() + 1) @ v


def masked_twice(q, k, v):
    scores = torch.where(future(q, k), torch.finfo(torch.bfloat16).min, q @ k.mT / 4)
    return scores.softmax(-1).masked_fill(k[:, :, None, :, 0] > 1, 0) @ v


SPELLINGS = [
    divided_after,
    shifted,
    by_einsum,
    transposed,
    by_baddbmm,
    one_head,
    shared_heads,
    learned_temperature,
    full_bias,
    masked_twice,
]


def test_a_soft_cap_and_a_mask(device):
    check(capped, *tensors(device))


@pytest.mark.parametrize("function", SPELLINGS)
def test_spellings(function):
    check(function, *tensors("cuda" if torch.cuda.is_available() else "cpu"))


def test_a_row_with_every_key_hidden_is_nan_and_one_of_lowest_scores_is_uniform():
    def function(q, k, v, hidden, lowest):
        return (q @ k.mT + lowest).masked_fill(hidden, -math.inf).softmax(-1) @ v

    hidden, lowest = torch.zeros(QUERIES, KEYS, dtype=torch.bool), torch.zeros(QUERIES, 1, dtype=torch.bfloat16)
    lowest[5] = torch.finfo(torch.bfloat16).min
    q, k, v = tensors("cpu")
    check(function, q, k, v, hidden, lowest)
    hidden[3] = True
    out = compiled(function)(q, k, v, hidden, lowest)
    assert out.isnan().all(-1).nonzero()[:, 2].unique().tolist() == [3]
    torch.testing.assert_close(out[:, :, 5], v.mean(2), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("by_row", [False, True])
def test_a_hidden_row_whose_weights_are_refilled_is_zero(by_row):
    def function(q, k, v, hidden):
        weights = (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1)
        return (torch.where(hidden.all(-1, True), 0, weights) if by_row else weights.masked_fill(hidden, 0)) @ v

    hidden = torch.rand(QUERIES, KEYS) < 0.5
    hidden[3] = True
    check(function, *tensors("cpu"), hidden)


@pytest.mark.parametrize(("additive", "queries"), [(False, 150), (True, 40)])
def test_blocks_that_a_mask_hides_are_skipped(additive, queries):
    """Their values are NaN, so reading them would show."""

    def function(q, k, v, keep):
        scores = q @ k.mT / 4
        if additive:
            return (scores + torch.where(keep, 0, torch.finfo(torch.bfloat16).min).to(q.dtype)).softmax(-1) @ v
        return scores.masked_fill(~keep, -math.inf).softmax(-1) @ v

    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = tensors(device, queries, 600)
    keep = (torch.arange(600) < torch.tensor([300, 129]).view(2, 1, 1, 1)).to(device)
    check(function, q, k, v, keep)
    poisoned = v.detach().index_fill(2, torch.arange(384, 600, device=device), math.nan).requires_grad_()
    assert all(x.isfinite().all() for x in results(compiled(function), [q, k, poisoned, keep]))


def test_a_mask_that_only_the_forward_pass_sees_through():
    """The backward pass reads it from memory, since that is less to keep than what it is made from."""

    def function(q, k, v, first, second):
        return (q @ k.mT / 4 + torch.where(first < second, 0, -math.inf).to(q.dtype)).softmax(-1) @ v

    check(function, *tensors("cpu"), torch.randn(KEYS).double(), torch.randn(KEYS).double())


def test_both_passes_see_a_mask_of_positions_as_a_mask():
    def function(q, k, v):
        visible = torch.arange(QUERIES)[:, None] >= torch.arange(KEYS)
        return torch.where(visible, q @ k.mT / torch.full((), 4.0, dtype=q.dtype), -math.inf).softmax(-1) @ v

    for step in fused(check(function, *tensors("cpu"))):
        hooks = step.problem.hooks
        assert hooks.score is None and not any(expr.op == "load" for expr in postorder([hooks.mask]))


def test_dropout_is_the_same_in_both_passes_and_never_stored(device):
    def function(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.25) @ v

    q, k = randn(1, 2, 64, SIZE, device=device), randn(1, 2, 32, SIZE, device=device)
    v = torch.eye(32, device=device, dtype=q.dtype).expand(1, 2, 32, 32).clone().requires_grad_()
    with programs_of() as programs:
        got = results(compiled(function), [q, k, v])
    kept = got[0] != 0  # the result is the weights
    assert len(fused(programs)) == 2 and 0.72 < kept.float().mean() < 0.78
    for neighbours in (kept.roll(1, dim) for dim in (1, 2, 3)):
        assert 0.53 < (kept & neighbours).float().mean() < 0.595
    assert not [b for step in steps_of(programs) for b in step.writes() if b.dtype == torch.bool]
    want = results(lambda q, k, v: ((q @ k.mT / 4).softmax(-1) * kept / 0.75) @ v, [q, k, v], torch.float64)
    for ours, truth in zip(got, want, strict=True):
        assert (ours - truth).norm() < 0.01 * truth.norm()


def returns_weights(q, k, v):
    weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v, weights


def squares_weights(q, k, v):
    return (q @ k.mT / 4).softmax(-1).square() @ v


def stops_a_gradient(q, k, v):
    weights = (q @ k.mT / 4).softmax(-1)
    return (weights.detach() * 0.5 + weights * 0.5) @ v


def over_the_queries(q, k, v):
    return (q @ k.mT / 4).softmax(-2) @ v


@pytest.mark.parametrize("function", [returns_weights, squares_weights, stops_a_gradient, over_the_queries])
def test_what_only_looks_like_attention_is_left_alone(function):
    check(function, *tensors("cpu"), fuses=False)


def test_unfused_scores_are_scaled_before_they_could_overflow(device):
    def function(q, k, v):
        weights = torch.baddbmm(k[:, None, :, 0], q * 256, k.mT * 256, alpha=2**-18).softmax(-1)
        return weights @ v, weights

    check(function, *(x[0] for x in tensors(device, dtype=torch.float16, grad=False)), fuses=False)


def test_a_gradient_that_the_user_clips():
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: grad.clamp(-0.01, 0.01))

    def function(q, k, v):
        return Clipped.apply(q @ k.mT / 4).softmax(-1) @ v

    inputs = tensors("cpu")
    assert_accurate(
        *(results(f, inputs) for f in (compiled(function), function)), results(function, inputs, torch.float64)
    )


@pytest.mark.parametrize("trained", [0, 1])
def test_one_gradient_alone(trained):
    check(capped, *(x.requires_grad_(place == trained) for place, x in enumerate(tensors("cpu"))))


def test_check_finds_no_fault_with_the_kernels():
    found = tt.check(capped, *tensors("cpu"))
    assert sum("attention" in kernel.name for kernel in found.kernels) >= 2
    assert not any(kernel.suspect for kernel in found.kernels)


def test_dynamic_lengths_share_a_graph():
    function = compiled(capped, dynamic=True)
    with programs_of() as programs:
        for queries, keys in ((40, 72), (33, 50)):
            inputs = tensors("cpu", queries, keys, batch=3)
            for ours, truth in zip(results(function, inputs), results(capped, inputs, torch.float64), strict=True):
                assert (ours - truth).norm() < 0.01 * truth.norm()
    assert len(programs) == len(fused(programs)) == 2
