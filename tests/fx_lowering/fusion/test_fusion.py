import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.harness import check, check_lowered
from torch_tiles.fx_lowering.backend import compile_graph


def rms_norm(x, w):
    return w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def rope(q, cos):
    q = q.transpose(1, 2)
    return q * cos + torch.cat((-q[..., 8:], q[..., :8]), -1) * cos


def residual_norm(x, r, w, b):
    h = x + r
    return h, F.layer_norm(h, w.shape, w, b)


def softmax_by_hand(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


ONE_KERNEL_EACH_WAY = {
    "gate": (lambda g, u: F.silu(g) * u, [(9, 40), (9, 40)]),
    "rms norm": (rms_norm, [(3, 20, 96), (96,)]),
    "residual and layer norm": (residual_norm, [(60, 96), (60, 96), (96,), (96,)]),
    "softmax by hand": (softmax_by_hand, [(5, 70)]),
    "across a reshape": (lambda x: (x.view(6, 5, 32).softmax(-1).view(30, 32) * x).sum(-1), [(30, 32)]),
}


@pytest.mark.parametrize("name", ONE_KERNEL_EACH_WAY)
def test_forward_and_backward_are_one_kernel_each(device, name):
    function, shapes = ONE_KERNEL_EACH_WAY[name]
    report = check_lowered(function, *(torch.randn(shape, device=device, requires_grad=True) for shape in shapes))
    assert len(report.kernels) == 2


def test_slices_and_cat_fuse_into_their_consumer(device):
    q, cos = torch.randn(2, 7, 3, 16, device=device), torch.randn(7, 16, device=device)
    assert len(check_lowered(rope, q, cos).kernels) == 1


def test_group_norm_with_channels_last(device):
    x = (torch.randn(3, 20, 9, 11, device=device) + 5).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(20, device=device)
    got = torch.compile(lambda x: F.group_norm(x, 2, weight), backend=compile_graph)(x)
    torch.testing.assert_close(got, F.group_norm(x.double(), 2, weight.double()).float())


def test_a_value_used_only_inside_a_kernel_gets_no_buffer():
    report = tt.explain(rms_norm, torch.randn(8, 64), torch.randn(64))
    assert report.kernels[0].source.count("tl.store") == 1


def test_explain_says_why_kernels_stayed_apart():
    def function(x):
        total = x.sum(1)
        return total.flip(0)[:, None] * x

    report = tt.explain(function, torch.randn(40, 64))
    assert len(report.kernels) == 2
    assert any("another iteration" in refusal for refusal in report.refusals)


def test_a_library_call_between_two_nests_keeps_them_apart(device):
    def function(x, w):
        h = x.sin()
        return (h @ w) + h

    x, w = torch.randn(16, 16, device=device), torch.randn(16, 16, device=device)
    assert len(check_lowered(function, x, w).kernels) == 2


def test_like_updates_of_many_tensors_share_a_launch(device):
    def step(weights, grads, rate):
        for weight, grad in zip(weights, grads, strict=True):
            weight.mul_(0.9).sub_(grad * rate)

    shapes = [(3,), (70, 33), (1024,), (5, 4, 3), (4100,), (1,), (64, 64)]
    weights, grads = ([torch.randn(shape, device=device) for shape in shapes] for _ in range(2))
    report = check_lowered(step, weights, grads, torch.tensor(0.1, device=device))
    assert len(report.kernels) <= 2


def test_nests_that_feed_each_other_do_not_share_a_launch(device):
    def function(a, b, w):
        first = (a * 2) @ w
        second = (first * 2) @ w
        return second * 2, b * 2

    check(function, *(torch.randn(8, 8, device=device) for _ in range(3)))
