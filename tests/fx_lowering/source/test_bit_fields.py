import pytest
import torch

from torch_tiles.fx_lowering.loops.expr import binary, load, where
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Buffer
from torch_tiles.fx_lowering.source.bit_fields import field_of


def shifted(word, count):
    return binary("shr", word, count)


def less_16_if_high(code):
    return where(code > 7, code - 16, code)


@pytest.mark.parametrize(
    ("dtype", "code", "field"),  # (shift, bits, signed, offset), or None if it is no field of the word
    [
        (torch.uint8, lambda w: binary("quotient", w, 16), (4, 4, False, 0)),
        (torch.uint8, lambda w: binary("rem", w, 4).to(torch.int32) - 2, (0, 2, False, -2)),
        (torch.uint8, lambda w: shifted(w & 0xF0, 4), (4, 4, False, 0)),
        (torch.uint8, lambda w: ((w & 15).to(torch.int8) ^ 8) - 8, (0, 4, True, 0)),
        (torch.int32, lambda w: less_16_if_high(shifted(w, 20) & 15), (20, 4, True, 0)),
        (torch.int8, lambda w: binary("quotient", w, 16), None),  # which rounds towards zero
        (torch.uint8, lambda w: less_16_if_high(w & 15), None),  # which wraps
        (torch.uint8, lambda w: (w & 15) * 2, None),
    ],
)
def test_a_code_is_recognised_by_its_values(dtype, code, field):
    word = load(Buffer("w", dtype, torch.device("cpu"), (8,), (1,)), Index.of(Axis(8)))
    found = field_of(code(word))
    assert (found[1:] if found.word is word else None) == field
