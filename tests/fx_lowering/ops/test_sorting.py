import pytest
import torch

import torch_tiles as tt
from tests.fx_lowering.harness import check, check_lowered, compiled


def with_ties(*shape, dtype, device):
    """Few distinct values, among them the extremes, NaN and both zeros."""
    if dtype.is_floating_point:
        choices = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1.5, -1.5, 3e-5]).to(dtype)
    elif dtype == torch.bool:
        choices = torch.tensor([False, True])
    else:
        choices = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1, 7], dtype=dtype)
    return choices[torch.randint(len(choices), shape)].to(device)


def assert_identical(got, want):
    for own, eagers in zip(got, want, strict=True):
        torch.testing.assert_close(own.cpu(), eagers, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(own.cpu().signbit()[eagers == 0], eagers.signbit()[eagers == 0])


DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sort_is_stable_and_keeps_every_value(dtype, device):
    def function(x):
        return *x.sort(stable=True, descending=True), *x.sort(dim=0, stable=True)

    x, results = with_ties(3, 21, dtype=dtype, device=device), []
    assert not tt.explain(lambda x: results.extend(function(x)), x).fallbacks
    assert_identical(results, function(x.cpu()))


@pytest.mark.parametrize(
    ("shape", "dim", "k", "largest", "dtype"),
    [
        ((2, 5001), 1, 3, True, torch.float32),
        ((4100, 2), 0, 2, False, torch.float16),
        ((1, 4200), 1, 2, False, torch.int64),
        ((3, 9000), 1, 1, True, torch.float32),
        ((3, 7), 1, 7, False, torch.int8),
    ],
    ids=str,
)
def test_topk_takes_the_first_of_equal_elements(shape, dim, k, largest, dtype, device):
    ties, results = with_ties(*shape, dtype=dtype, device=device), []
    assert not tt.explain(lambda x: results.extend(x.topk(k, dim, largest)), ties).fallbacks
    for x in (ties, torch.randn(shape, device=device).mul(50).to(dtype)):
        want = [part.narrow(dim, 0, k) for part in x.cpu().sort(dim=dim, stable=True, descending=largest)]
        assert_identical(compiled(lambda x: x.topk(k, dim, largest))(x), want)


def test_symbolic_rows_may_grow_past_a_block():
    fast = compiled(lambda x: x.topk(3), dynamic=True)
    for length in (5, 30, 5000, 16_000):
        x = torch.randperm(2 * length).view(2, length).float()
        assert_identical(fast(x), x.topk(3))


def softmax_first(logits):
    weights, experts = logits.softmax(-1, dtype=torch.float32).topk(4)
    return weights / weights.sum(-1, keepdim=True), experts


def softmax_last(logits):
    best, experts = logits.topk(9)
    return best.softmax(-1), experts.int()


@pytest.mark.parametrize("route", [softmax_first, softmax_last])
def test_a_mixtures_routing_is_one_kernel(route, device):
    logits = torch.randn(7, 24, device=device)
    assert len(check_lowered(route, logits).kernels) == 1
    check(route, logits.requires_grad_())


def test_what_follows_topk_touches_nothing_past_k(device):
    def function(x, table):
        best, places = x.topk(3)
        return torch.zeros_like(x).scatter(1, places, best * table), table[places % 3].cumsum(1), best.var(1)

    check_lowered(function, torch.randn(5, 20, device=device), torch.randn(3, device=device))


def test_k_larger_than_the_row_is_an_error():
    fast = compiled(lambda x: x.topk(5), dynamic=True, fullgraph=False)
    fast(torch.randn(2, 9))
    with pytest.raises(RuntimeError, match=r"out of range|not in range"):
        fast(torch.randn(2, 4))


def test_long_sorts_stay_with_pytorch():
    (fallback,) = tt.explain(lambda x: x.sort(), torch.randn(5000)).fallbacks
    assert "longer than 4,096" in fallback.reason
