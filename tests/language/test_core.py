import torch

from tests.language.harness import check, normal
from torch_tiles.language import core
from torch_tiles.language.standard import _log2, zeros_like


def test_names_that_ported_sorting_networks_use(device):
    x = normal(8)
    expected = {
        "x.to(core.get_int_dtype(x.dtype.primitive_bitwidth, signed=True), bitcast=True)": x.view(torch.int32),
        "tl.core.reshape(x, [2] * _log2(x.numel)) + tl.core.CONSTEXPR_0": x.view(2, 2, 2),
        "zeros_like(x.to(tl.float64).to(x.type))": torch.zeros(8),
    }
    check(device, {"x": x}, expected, names={"core": core, "_log2": _log2, "zeros_like": zeros_like})
