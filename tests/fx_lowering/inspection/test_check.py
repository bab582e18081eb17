import math

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, aten


def plant(monkeypatch, op, factor):
    right = LOWERINGS[op]
    monkeypatch.setitem(LOWERINGS, op, lambda *args: right(*args) * factor)


def block(x, weight, scale):
    h = F.layer_norm(x, x.shape[-1:], scale) @ weight
    h = torch.sigmoid(h).T @ x
    return F.dropout(h.tanh(), 0.5).softmax(-1)


def block_inputs(device, dtype=torch.float32):
    shapes = (12, 40), (40, 24), (40,)
    return [(torch.randn(shape, device=device, dtype=dtype) / 4).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_kernels_are_ranked_and_none_is_suspect(device, dtype):
    inputs = block_inputs(device, dtype)
    check = tt.check(block, *inputs)
    errors = [kernel.error for kernel in check.kernels]
    assert errors == sorted(errors, reverse=True) and 0 < errors[0] < 8 * torch.finfo(dtype).eps
    assert not check.suspects and check.first_nan is None
    assert any("backward" in kernel.name for kernel in check.kernels)
    assert all(each.grad is None for each in inputs)


def test_names_the_kernel_of_a_wrong_lowering_and_none_that_follows_it(device, monkeypatch):
    plant(monkeypatch, aten.sigmoid.default, 1.001)
    with torch.no_grad():
        check = tt.check(block, *block_inputs(device))
    (suspect,) = check.suspects
    assert "sigmoid" in suspect.name and "torch.sigmoid(h)" in suspect.source_line
    assert suspect is check.kernels[0] and suspect.error == pytest.approx(1e-3, rel=0.01)
    assert f"{suspect.name} " in str(check) and "SUSPECT" in str(check)


def test_finds_a_fault_that_only_the_backward_pass_has(monkeypatch):
    plant(monkeypatch, aten.tanh_backward.default, 2)
    (suspect,) = tt.check(lambda x: x.tanh(), torch.randn(50, requires_grad=True)).suspects
    assert "tanh_backward" in suspect.name


def test_checks_updates_in_place_and_makes_each_once(monkeypatch):
    def step(cache, count, x, at):
        cache.index_copy_(0, at, x.sigmoid())
        count.add_(1)
        return cache.sum(0) * count

    inputs = torch.randn(30, 16), torch.zeros(()), torch.randn(2, 16), torch.tensor([3, 9])
    assert not tt.check(step, *inputs).suspects and inputs[1] == 1
    torch._dynamo.reset()
    plant(monkeypatch, aten.sigmoid.default, 1.5)
    (suspect,) = tt.check(step, *inputs).suspects
    assert "sigmoid" in suspect.name


def test_a_kernel_whose_result_no_op_has_is_checked_through_its_reader():
    check = tt.check(lambda x: x.softmax(0).T.contiguous(), torch.randn(3000, 300))
    report = tt.explain(lambda x: x.softmax(0).T.contiguous(), torch.randn(3000, 300))
    covered = {name for kernel in check.kernels for name in (kernel.name, *kernel.fed_by)}
    assert len(report.kernels) > 1 and covered == {kernel.name for kernel in report.kernels}


def test_the_first_nan_is_traced_to_its_op_and_line():
    def model(x, weight):
        root = x.sqrt()
        return ((root + 1) @ weight).relu()

    x = torch.ones(200, 4)
    x[2, 1] = -1
    nan = tt.check(model, x, torch.ones(4, 3)).first_nan
    assert (nan.op, nan.index, nan.cause) == ("sqrt", (2, 1), "eager gives it too") and "x.sqrt()" in nan.source_line
    x[2, 1] = math.nan
    assert tt.check(model, x, torch.ones(4, 3)).first_nan.cause == "it came in with an input"


def test_a_nan_that_eager_lacks_is_suspect(monkeypatch):
    plant(monkeypatch, aten.sigmoid.default, math.nan)
    check = tt.check(lambda x: x.sigmoid(), torch.randn(9))
    assert check.first_nan.cause == "eager gives none" and check.suspects[0].error == math.inf


def test_integers_bit_casts_and_symbolic_sizes():
    def mixed(x):
        return x.argmax(-1), x.view(torch.int32) >> 23, x.reshape(-1)[: x.shape[0]].cumsum(0)

    check = tt.check(mixed, torch.randn(20, 50), dynamic=True)
    assert check.kernels and not check.suspects
