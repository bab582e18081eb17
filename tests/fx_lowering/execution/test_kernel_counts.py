"""Many sizes, or many pieces, share few kernels."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.harness import compiled
from torch_tiles.fx_lowering.execution.launches import Launch


@pytest.fixture
def kernels(monkeypatch):
    """Fills with each kernel that is asked for."""
    seen, compile_ = {}, Launch.compile

    def noting(launch, *args):
        kernel = compile_(launch, *args)
        return seen.setdefault(id(kernel), kernel)

    monkeypatch.setattr(Launch, "compile", noting)
    return seen


def test_small_symbolic_sizes_fall_into_few_classes(kernels, device, target):
    functions = [lambda x: F.layer_norm(x, x.shape[-1:]), lambda x: x.softmax(-1), lambda x: x.sum(0)]
    pairs, draw = [(compiled(function, dynamic=True), function) for function in functions], random.Random(0).randint
    for _ in range({"emulator": 25, "cpu": 150, "gpu": 500}[target]):
        x = torch.randn(draw(2, 64), draw(2, 512), device=device)
        for fast, function in pairs:
            torch.testing.assert_close(fast(x), function(x), rtol=1e-4, atol=1e-5)
    assert 3 < len(kernels) <= 40


def test_the_pieces_of_a_long_cat_share_kernels(kernels, device, target):
    pieces = [torch.randn(3, 1 + n % 7, device=device) for n in range(50 if target == "emulator" else 200)]
    assert torch.equal(compiled(lambda pieces: torch.cat(pieces, 1))(pieces), torch.cat(pieces, 1))
    assert 7 <= len(kernels) <= 15


def test_slices_that_are_gathered_from_and_written_share_kernels(kernels, device):
    def function(table, ids, weights):
        return [(table[n][ids[n]] * 2) @ weights[n] for n in range(9)]

    args = (
        torch.randn(9, 6, 4, device=device),
        torch.randint(6, (9, 4), device=device),
        torch.randn(9, 4, 3, device=device),
    )
    torch.testing.assert_close(compiled(function)(*args), function(*args))
    assert len(kernels) <= 4  # each of the two offsets is a whole number of vectors, or is not


def test_layers_that_differ_only_in_their_seeds_share_a_kernel(kernels, device):
    def function(*layers):
        return [F.dropout(x, 0.5).softmax(-1) @ x.t() for x in layers]

    x = torch.randn(200, 256, device=device)
    first, second, third = compiled(function, options={"library_products": True})(x, x.clone(), x.clone())
    assert len(kernels) == 1 and not first.equal(second) and not second.equal(third)
