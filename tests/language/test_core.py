import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import check, normal
from torch_tiles.language import core
from torch_tiles.language.standard import _log2, zeros_like


def test_names_that_ported_sorting_networks_use(device):
    x = normal(8)
    expected = {
        "x.to(core.get_int_dtype(x.dtype.primitive_bitwidth, signed=True), bitcast=True)": x.view(torch.int32),
        "tl.core.reshape(x, [2] * _log2(x.numel)) + tl.core.CONSTEXPR_0": x.view(2, 2, 2),
        "tl.unsqueeze(tl.sub(tl.mul(x, 2), x), -1)": x[:, None],
        "tl.add(x[None, :].squeeze(0), tl.to_tensor(1))": x + 1,
        "tl.load(x_ptr.to(tl.int64).to(tl.pointer_type(tl.float32, 1, const=True)))": x[0],
        "tl.zeros(x.type.get_block_shapes(), x.type.with_element_ty(tl.int8).element_ty) + x.type.nbytes": (
            torch.full((8,), 32, dtype=torch.int8)
        ),
        "zeros_like(x.to(tl.float64).to(x.type))": torch.zeros(8),
    }
    check(device, {"x": x}, expected, names={"core": core, "_log2": _log2, "zeros_like": zeros_like})


def test_a_const_pointer_is_only_read(device):
    @tt.jit
    def copy(source: tl.const, out, BACKWARDS: tl.constexpr):
        ends = tl.tuple([out, source] if BACKWARDS else [source, out])
        i = 0
        while tl.condition(i < 2, disable_licm=True):
            tl.store(ends[1] + i, tl.load(ends[0] + i))
            i += 1

    source, out = torch.ones(2, device=device), torch.zeros(2, device=device)
    copy[(1,)](source, out, False)
    assert out.eq(1).all()
    with pytest.raises(tt.CompilationError, match=r"source is annotated tl\.const"):
        copy[(1,)](source, out, True)
