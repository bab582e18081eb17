from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
)
def real_device(request):
    return request.param


def layers(x, weight):
    for _ in range(2):
        x = (x @ weight).softmax(0)  # </pre><script>alert("é")</script>
    return x


def test_ranks_kernels_calls_and_what_runs_outside_the_graphs(real_device):
    def step(x, weight):
        return torch.compiler.disable(torch.cumsum)(layers(x, weight), 0)

    weight = torch.randn(64, 64, device=real_device, requires_grad=True)
    profile = tt.profile(step, torch.randn(300, 64, device=real_device), weight)
    times = [timing.ms for timing in profile.timings]
    assert times == sorted(times, reverse=True) and min(times) > 0
    assert {timing.row for timing in profile.timings} - {None} == set(profile.report.rows)
    outside = next(timing for timing in profile.timings if timing.name == "aten::cumsum")
    assert outside.kind == "eager" and outside.floor_share is None
    products = [timing.row for timing in profile.timings if timing.row and timing.row.flops]
    assert sum(row.flops * len(row.steps) for row in products) == 5 * 2 * 300 * 64 * 64
    assert any("softmax_backward" in timing.name for timing in profile.timings) and weight.grad is None
    assert all(timing.name in str(profile) for timing in profile.timings) and "idle" in str(profile)


def test_a_function_that_runs_its_own_backward_pass_gets_no_second_one():
    def step(x):
        loss = x.tanh().sum()
        loss.backward()
        return loss

    profile = tt.profile(step, torch.randn(99, requires_grad=True))
    assert [graph.role.kind for graph in profile.report.graphs] == ["forward", "backward"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_users_text_as_text(tmp_path, real_device):
    profile = tt.profile(layers, torch.randn(300, 64, device=real_device), torch.randn(64, 64, device=real_device))
    profile.save(tmp_path / "report.html")
    page = Page(text := (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert '</pre><script>alert("é")</script>' in page.text and [tag for tag, _ in page.tags].count("script") == 1
    assert "def fused_softmax(" in page.text and ".target sm_" in page.text
    links = {value for _, attributes in page.tags for name, value in attributes.items() if name in ("href", "src")}
    assert links == {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("circle"), tags.count("path")) == (4, 3)
    ((_, frame),) = Page(profile._repr_html_()).tags
    assert frame["srcdoc"] == text


def test_attention_with_shared_heads_counts_its_visible_products():
    q, k, v = (torch.randn(1, heads, 256, 32, requires_grad=True) for heads in (4, 2, 2))
    report = tt.explain(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), q, k, v)
    forward = 2 * 2 * 4 * 256 * 256 * 32 // 2
    assert [row.flops for row in report.rows if row.flops] == [forward, forward * 5 // 2]


def test_generated_attention_counts_as_the_librarys_does():
    def attend(q):
        return (q @ q.mT).masked_fill(torch.arange(64) > torch.arange(64)[:, None], -torch.inf).softmax(-1) @ q

    report = tt.explain(attend, torch.randn(2, 4, 64, 32, requires_grad=True))
    forward = 2 * 2 * (2 * 4 * 64 * 64 * 32)  # its mask spares no block, so all of them count
    assert [row.flops for row in report.rows if row.flops] == [forward, forward * 5 // 2]


def test_a_depthwise_convolution_counts_one_channel_for_each_output():
    image, weight = (torch.randn(shape, requires_grad=True) for shape in ((2, 6, 9, 9), (6, 1, 3, 3)))
    report = tt.explain(lambda *args: F.conv2d(*args, groups=6), image, weight)
    forward = 2 * (2 * 6 * 7 * 7) * 9
    assert [row.flops for row in report.rows if row.flops] == [forward, 2 * forward]
