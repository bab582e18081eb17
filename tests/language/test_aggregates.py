import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.aggregate
class Cursor:
    at: tl.tensor
    STEP: tl.constexpr

    @tt.jit
    def read(self):
        return tl.load(self.at), Cursor(self.at + self.STEP, STEP=self.STEP)


@tl.core._aggregate
class Doubled:
    value: tl.tensor

    def __init__(self, half, misspelt=False):
        setattr(self, "valeu" if misspelt else "value", half * 2)


@tt.jit
def strided_sum(x, n, MISSPELT: tl.constexpr):
    cursor, total = Cursor(x, 2), 0.0
    for _ in range(n):
        value, cursor = cursor.read()
        total += value
    tl.store(x, Doubled(total, MISSPELT).value)


def test_fields_and_methods_pass_through_a_loop(device):
    x = torch.arange(8.0, device=device)
    strided_sum[(1,)](x, 4, False)
    assert x[0].item() == 2 * (0 + 2 + 4 + 6)


def test_a_constructor_must_set_the_fields():
    with pytest.raises(tt.CompilationError, match=r"sets \['valeu'\], but its fields are \['value'\]"):
        strided_sum[(1,)](torch.zeros(8), 4, True)
