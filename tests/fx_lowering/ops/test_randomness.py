import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions
from torch.utils.checkpoint import checkpoint

import torch_tiles as tt
from tests.fx_lowering.harness import assert_same, compiled, copies, observe

SAMPLES = 20_000
CONTINUOUS = {
    "rand": (lambda x: torch.rand(x.shape, device=x.device), distributions.Uniform(0, 1)),
    "rand in float64": (lambda x: torch.rand_like(x, dtype=torch.float64), distributions.Uniform(0, 1)),
    "randn": (torch.randn_like, distributions.Normal(0, 1)),
    "randn in float64": (lambda x: torch.randn_like(x.double()), distributions.Normal(0, 1)),
    "uniform": (lambda x: x.clone().uniform_(-2, 3), distributions.Uniform(-2, 3)),
    "normal": (lambda x: torch.normal(x + 1, 2.0), distributions.Normal(1, 2)),
    "exponential": (lambda x: x.clone().exponential_(3), distributions.Exponential(3)),
    "cauchy": (lambda x: x.clone().cauchy_(1, 2), distributions.Cauchy(1, 2)),
    "log normal": (lambda x: x.clone().log_normal_(0.5, 0.25), distributions.LogNormal(0.5, 0.25)),
}
DISCRETE = {
    "randint": (lambda x: torch.randint(-1, 2, x.shape, device=x.device) + 1, [1 / 3] * 3),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.2), [0.8, 0.2]),
    "dropout": (lambda x: F.dropout(x.bfloat16() + 0.75, 0.25), [0.25, 0.75]),
    "geometric": (lambda x: x.clone().geometric_(0.5).clamp(max=3), [0, 0.5, 0.25, 0.25]),
}


def drawn_by_kernels(rules, device):
    results = []
    report = tt.explain(lambda x: results.extend([draw(x) for draw, _ in rules]), torch.zeros(SAMPLES, device=device))
    assert not report.fallbacks
    return [result.cpu() for result in results]


def test_continuous_distributions(device):
    drawn = drawn_by_kernels(list(CONTINUOUS.values()), device)
    uniform = [law.cdf(values).double() for values, (_, law) in zip(drawn, CONTINUOUS.values(), strict=True)]
    for name, values in zip(CONTINUOUS, uniform, strict=True):
        gap = (values.sort().values - torch.arange(SAMPLES) / SAMPLES).abs().max()
        assert gap < 2.3 / math.sqrt(SAMPLES), name  # Kolmogorov-Smirnov, at one in 20,000
    # Neither neighbours nor different ops may be related.
    lagged = torch.stack([values.roll(lag) for values in uniform for lag in (0, 1, 2, 4)])
    assert (torch.corrcoef(lagged) - torch.eye(len(lagged))).abs().max() < 5 / math.sqrt(SAMPLES)


def test_discrete_distributions(device):
    drawn = drawn_by_kernels(list(DISCRETE.values()), device)
    for values, (name, (_, shares)) in zip(drawn, DISCRETE.items(), strict=True):
        assert torch.equal(values, values.round()), name
        assert (values.long().bincount() / SAMPLES).tolist() == pytest.approx(shares, abs=0.015), name


def test_16_bit_uniform_numbers_stay_below_one(device):
    assert 0.99 < compiled(torch.rand_like)(torch.zeros(SAMPLES, dtype=torch.bfloat16, device=device)).max() < 1


def test_manual_seed_governs_and_calls_advance(device):
    function, x = compiled(lambda x: F.dropout(x, 0.5), dynamic=True), torch.ones(37, 11, device=device).t()
    torch.manual_seed(5)
    first, second = function(x), function(x)
    torch.manual_seed(5)
    assert torch.equal(function(x), first) and not torch.equal(first, second)
    assert first.stride() == x.stride()


@pytest.mark.parametrize("eager_random", [False, True])
@pytest.mark.parametrize("wrap", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)])
def test_the_backward_pass_sees_the_same_mask(wrap, eager_random, device):
    function = compiled(
        lambda x: wrap(lambda y: F.dropout(y.exp(), 0.5) * y, x), options={"eager_random": eager_random}
    )
    x = (torch.rand(500, device=device) + 1).requires_grad_()
    for _ in range(2):
        y = function(x)
        assert 150 < (y == 0).sum() < 350
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y + y / x, rtol=1e-5, atol=0)


def test_checkpointed_attention(device):
    def block(q):
        return F.scaled_dot_product_attention(q * 2, q, q.sin(), is_causal=True).tanh()

    def function(q):
        return checkpoint(block, q, use_reentrant=False)

    args = (torch.randn(2, 2, 16, 16, device=device, requires_grad=True),)
    assert_same(observe(compiled(function), copies(args)), observe(function, copies(args)))


def test_eager_random_gives_eagers_numbers(device):
    def function(x):
        return F.dropout(x, 0.3) + torch.randn_like(x), torch.randint(9, (4,), device=x.device)

    x, seen = torch.randn(64, 9, device=device, requires_grad=True), []
    for each in (compiled(function, options={"eager_random": True}), function):
        torch.manual_seed(1)
        seen.append(observe(each, copies((x,))))
    assert_same(*seen)


def test_numbers_advance_under_a_cuda_graph(gpu):
    function, x, graph = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(1000, device=gpu), torch.cuda.CUDAGraph()
    function(x)
    with torch.cuda.graph(graph):
        y = function(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert 400 < (y == 0).sum() < 600 and 400 < (y != first).sum() < 600


def test_random_slopes_are_those_of_the_gradient(device):
    x = torch.randn(500, device=device, requires_grad=True)
    y = compiled(lambda x: torch.rrelu(x, 0.2, 0.4, training=True))(x)
    (slopes,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(y, x * slopes)
    assert (slopes[x > 0] == 1).all() and 0.2 <= slopes[x < 0].min() < 0.22 and 0.38 < slopes[x < 0].max() < 0.4
    assert not tt.explain(lambda x: torch.rrelu(x, training=True), x).fallbacks


@pytest.mark.parametrize(
    ("kind", "dtype", "mean"),
    [
        ("uniform", torch.float32, 0.5),
        ("normal", torch.float32, 0),
        ("short", torch.int32, 2**15),
        ("bits", torch.int64, 2**62),
    ],
)
def test_a_body_that_pytorch_runs_can_draw(kind, dtype, mean):
    first, again = (torch.ops.torch_tiles.philox(torch.tensor(5), kind, [SAMPLES], [0], dtype) for _ in range(2))
    assert torch.equal(first, again) and first.double().mean().item() == pytest.approx(mean, rel=0.03, abs=0.03)
