import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.harness import check, compiled

NORMS = {
    "layer": lambda x, w: F.layer_norm(x.transpose(1, 3), w.shape, w, w * 2),
    "layer over two axes": lambda x, w: F.layer_norm(x, x.shape[2:]) * w[:, None, None],
    "group": lambda x, w: F.group_norm(x, 3, w, w * 2),
    "group with no places": lambda x, w: F.group_norm(x[..., 0, 0], 2, bias=w, weight=w),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_norm_under_an_activation_matches_eager(device, name, dynamic, layout):
    x = torch.randn(2, 12, 5, 7, device=device).to(memory_format=layout).requires_grad_()
    w = torch.randn(12, device=device, requires_grad=True)
    check(lambda x, w: F.silu(NORMS[name](x, w)), x, w, dynamic=dynamic)


@pytest.mark.parametrize("name", ["layer over two axes", "group"])
def test_only_the_input_of_the_norm_is_saved(name):
    x, w, saved = torch.randn(2, 12, 5, 7, requires_grad=True), torch.randn(12, requires_grad=True), []
    function = compiled(lambda x, w: F.silu(NORMS[name](x, w)))
    function(x, w)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function(x, w)
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() == x.numel()] == [x.data_ptr()]
