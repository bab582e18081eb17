import math

import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.attention.accuracy import check, fused, randn
from tests.fx_lowering.harness import compiled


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
