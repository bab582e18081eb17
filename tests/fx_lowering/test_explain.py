import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.harness import compiled


def test_reports_kernels_library_calls_and_fallbacks(device):
    def layer(x, weight):
        return F.gelu(x @ weight + 1).median(1).values

    report = tt.explain(layer, torch.randn(8, 16, device=device), torch.randn(16, 24, device=device))
    assert [kernel.name for kernel in report.kernels] == ["fused_add_gelu"]
    assert report.library_calls == ["aten.mm.default"]
    (fallback,) = report.fallbacks
    assert "median" in fallback.op and "no lowering" in fallback.reason
    assert "test_explain.py" in fallback.source_line and "F.gelu(x @ weight + 1)" in fallback.source_line
    assert str(fallback) in str(report) and "def fused_add_gelu" in str(report)


def test_covers_the_backward_pass(device):
    report = tt.explain(lambda x: x.softmax(-1), torch.randn(4, 33, device=device, requires_grad=True))
    assert any("backward" in kernel.name for kernel in report.kernels)


def test_gives_ptx_without_a_gpu():
    (kernel,) = tt.explain(lambda x: x.exp() + 1, torch.randn(100)).kernels
    assert ".target sm_90" in kernel.ptx("sm_90")


def test_explaining_twice_gives_the_same_report():
    def double(x):
        return x * 2

    first, second = (tt.explain(double, torch.randn(5)) for _ in range(2))
    assert len(first.kernels) == 1 and str(first) == str(second)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mode": "fastest"}, "no mode 'fastest'"),
        ({"options": {"unroll": True}}, "no option 'unroll'.*'eager_random'"),
        ({"options": {"eager_random": "yes"}}, "takes True or False, not 'yes'"),
    ],
)
def test_bad_modes_and_options_are_named(keywords, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **keywords)(torch.ones(3))
