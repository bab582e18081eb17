import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from torch_tiles.fx_lowering.plans import product_costs

CODES = {
    "signed bytes": lambda w: w.view(torch.int8),
    "bytes": lambda w: w,
    "centred bytes": lambda w: w.int() - 128,
    "a middle field": lambda w: (w >> 2 & 7).to(torch.int8) - 4,
    "a signed field": lambda w: w.view(torch.int8) << 3 >> 5,
    "a difference that wraps": lambda w: (w & 15) - 8,
    "a mask with a gap": lambda w: w & 0b1011,
    "the low bits of a signed field": lambda w: (w.view(torch.int8) >> 6) & 15,
    "a remainder less a zero point": lambda w: (w % 16).int() - ((w[:, :1] >> 4).int() + 1),
    "a byte less a zero point": lambda w: w.int() - w[:, 1:2].flip(0).int(),
}
WIDER = [("signed bytes", torch.float16), ("a signed field", torch.float16), ("signed bytes", torch.float32)]


@pytest.mark.parametrize(("name", "dtype"), [*((name, torch.bfloat16) for name in CODES), *WIDER])
def test_every_code_converts_exactly_without_a_conversion(ptx_device, monkeypatch, name, dtype):
    monkeypatch.setattr(product_costs, "library_time", lambda *_: float("inf"))
    monkeypatch.setattr(product_costs, "_FEWEST_WEIGHTS", 0)
    w = torch.arange(256, device=ptx_device).to(torch.uint8).view(64, 4).repeat(1, 16)
    picks, results = torch.eye(4, 64, device=ptx_device, dtype=dtype), []
    (kernel,) = tt.explain(lambda: results.append(F.linear(picks, CODES[name](w).to(dtype)))).kernels
    assert torch.equal(results[0], CODES[name](w)[:, :4].T.to(dtype))
    assert "products.with_bits" in kernel.source
