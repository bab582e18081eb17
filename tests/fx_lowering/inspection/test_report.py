import re

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.harness import compiled


def test_reports_kernels_library_calls_and_fallbacks(device):
    def layer(x, weight):
        return F.gelu(x @ weight + 1).mode(1).values

    report = tt.explain(layer, torch.randn(8, 16, device=device), torch.randn(16, 24, device=device))
    assert [kernel.name for kernel in report.kernels] == ["fused_add_gelu"]
    assert report.library_calls == ["aten.mm.default"]
    (fallback,) = report.fallbacks
    assert "mode" in fallback.op and "no lowering" in fallback.reason
    assert "test_report.py" in fallback.source_line and "F.gelu(x @ weight + 1)" in fallback.source_line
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
        ({"options": {"eager_ops": "gelu"}}, "takes a list"),
        ({"options": {"eager_ops": ["gleu"]}}, "'gleu', which is no ATen op"),
    ],
)
def test_bad_modes_and_options_are_named(keywords, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **keywords)(torch.ones(3))


def test_opens_with_a_table_in_which_like_layers_share_a_row():
    def stack(x, weight):
        for _ in range(3):
            x = (x @ weight).tanh()
        return x.median()

    summary, table, *_ = str(tt.explain(stack, torch.randn(300, 250), torch.randn(250, 250))).split("\n\n")
    assert summary == "graphs: 1, kernels: 3, library calls: 3, fallbacks: 1, graph breaks: 0"
    header, kernel, product, fallback = (re.split(r"\s{2,}", line) for line in table.splitlines())
    assert header == ["Name", "Count", "Source line", "Shapes", "Bytes", "Plan"]
    assert kernel[:2] == ["fused_tanh", "3"] and kernel[2].endswith("x = (x @ weight).tanh()")
    assert kernel[3:5] == ["f32[300, 250] → f32[300, 250]", "600.0 kB"] and re.fullmatch(r"\d+ of \[\d+\]", kernel[5])
    assert (product[0], product[1], product[4], product[5]) == ("aten.mm.default", "3", "850.0 kB", "library")
    assert (fallback[0], fallback[5]) == ("aten.median.default", "fallback")


def test_kernels_that_fuse_the_same_ops_have_distinct_names():
    report = tt.explain(lambda x, y: (x.softmax(-1), y.softmax(-1)), torch.randn(4, 90), torch.randn(7, 33))
    assert [kernel.name for kernel in report.kernels] == ["fused_softmax", "fused_softmax__2"]
    assert all(
        f"def {kernel.name}(" in kernel.source and f"# {kernel.name}[" in kernel.source for kernel in report.kernels
    )


def test_lists_graph_breaks_with_their_lines():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    for _ in range(2):
        report = tt.explain(broken, torch.randn(5))
        (graph_break,) = report.graph_breaks
        assert "graph_break" in graph_break.reason and graph_break.source_line.endswith("torch._dynamo.graph_break()")
        assert str(graph_break) in str(report)


def noisy(x):
    return x + torch.rand_like(x)


class Noisy(torch.nn.Module):
    def forward(self, x, **unused):
        return noisy(x)


def compiled_in_place(**keywords):
    (module := Noisy()).compile(**keywords)
    return module


@pytest.mark.parametrize(
    "explain",
    [
        lambda x, **keywords: tt.explain(noisy, x, **keywords),
        lambda x, **keywords: tt.explain(torch.compile(noisy, backend="tiles", **keywords), x),
        lambda x, **keywords: tt.explain(torch.compile(Noisy(), backend="tiles", **keywords), x),
        lambda x, **keywords: tt.explain(compiled_in_place(backend="tiles", **keywords), x),
    ],
)
def test_describes_a_mode_options_and_dynamic_sizes(explain):
    report = explain(torch.randn(6, 70), options={"eager_random": True}, dynamic=True)
    assert ["rand" in fallback.op for fallback in report.fallbacks] == [True]
    assert re.search(r"f32\[s\d+, s\d+\]", str(report))
    assert explain(torch.randn(6, 70), mode="reduce-overhead").graphs[0].settings.cuda_graphs


def test_a_keyword_that_the_function_takes_is_its_own():
    def wave(x, mode):
        return getattr(x, mode)()

    assert tt.explain(wave, torch.randn(2, 5), mode="cos").kernels[0].name == "fused_cos"


def test_what_cannot_be_called_is_refused():
    with pytest.raises(TypeError, match="a function or a module, not Tensor"):
        tt.explain(torch.ones(3))


@pytest.mark.parametrize("ops", [["softmax", "silu"], [torch.ops.aten._softmax.default, "aten.silu"]])
def test_the_option_eager_ops_sends_ops_back_to_pytorch(ops):
    def function(x):
        return F.silu(x + 1).softmax(-1) * 2

    x = torch.randn(5, 40)
    report = tt.explain(function, x, options={"eager_ops": ops})
    assert [each.op for each in report.fallbacks] == ["aten.silu.default", "aten._softmax.default"]
    assert [kernel.name for kernel in report.kernels] == ["fused_add", "fused_mul"]
    assert torch.equal(compiled(function, options={"eager_ops": ops})(x), function(x))
