import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tiles.fx_lowering.graph_passes import scales


def adapter_gradients(factor):
    def function(dy, b, h):
        scaled = (dy * factor).view(-1, 64)
        return scaled @ b, scaled.t() @ h

    return function


@pytest.mark.parametrize(
    ("function", "dtype", "moves"),
    [
        (adapter_gradients(2.0), torch.bfloat16, True),
        (adapter_gradients(-0.25), torch.float32, True),
        (adapter_gradients(3.0), torch.bfloat16, False),
        (adapter_gradients(2.0), torch.float16, False),
        (lambda dy, b, h: ((scaled := dy * 2).view(-1, 64) @ b, scaled), torch.bfloat16, False),
        (lambda dy, b, h: [(row := (dy * 2).view(2, -1)) @ row.t()], torch.bfloat16, False),
    ],
)
def test_a_factor_moves_to_small_results_only_if_their_bits_stay(monkeypatch, function, dtype, moves):
    monkeypatch.setattr(scales, "_FEWEST_ELEMENTS", 0)
    args = [torch.randn(shape).to(dtype) for shape in [(2, 32, 64), (64, 2), (64, 2)]]
    module = make_fx(function, tracing_mode="fake")(*args)
    scales.move_scales(module.graph)
    module.recompile()
    scaled = [node.meta["val"].shape for node in module.graph.nodes if node.target is torch.ops.aten.mul.Tensor]
    assert (args[0].shape not in scaled) == moves
    assert all(map(torch.equal, module(*args), function(*args)))
