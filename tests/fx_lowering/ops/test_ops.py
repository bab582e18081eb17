"""Families of ops on every target, in the corners that OpInfo's samples miss."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import torch_tiles as tt
from tests.fx_lowering.harness import assert_same, check, check_lowered, compiled, observe, programs_of
from torch_tiles.fx_lowering.loops.program import Call
from torch_tiles.fx_lowering.ops import scattering

INF, NAN = float("inf"), float("nan")


def test_pooling_and_upsampling(device):
    def function(x):
        pooled = F.max_pool2d(x.relu(), 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
        return pooled, F.adaptive_avg_pool2d(x, (4, 3)), F.interpolate(x, scale_factor=2)

    x = torch.randn(2, 8, 9, 10).contiguous(memory_format=torch.channels_last).requires_grad_()
    # The reference is the CPU's: on a GPU, PyTorch 2.11 gets the gradient of padded channels-last pooling wrong.
    want, there = observe(function, [x]), x.detach().to(device).requires_grad_()
    assert_same(tree_map_only(torch.Tensor, torch.Tensor.cpu, observe(compiled(function), [there])), want)
    assert tt.explain(function, there).fallbacks == []


def test_a_window_wider_than_the_input_costs_only_the_input(device):
    def pooled(x):
        padded = (F.avg_pool2d(x, 900, padding=2, ceil_mode=True, count_include_pad=each) for each in (True, False))
        return F.avg_pool2d(x, (900, 2), ceil_mode=True), F.max_pool2d(x, 900, ceil_mode=True), *padded

    report = check_lowered(pooled, torch.randn(2, 3, 7, 6, device=device, requires_grad=True))
    assert not any("900" in line for kernel in report.kernels for line in kernel.source.splitlines() if "#" not in line)


@pytest.mark.parametrize(("pool", "sizes"), [(F.fractional_max_pool2d, (4, 6)), (F.fractional_max_pool3d, (3, 1, 4))])
def test_fractional_pooling(pool, sizes, device):
    x = torch.randn(2, 3, *(7, 9, 6)[: len(sizes)], device=device, requires_grad=True)
    samples = torch.rand(2, 3, len(sizes), device=device)
    check_lowered(lambda x, samples: pool(x, 2, sizes, return_indices=True, _random_samples=samples), x, samples)


def test_max_pooling_picks_eagers_place(device):
    x = torch.randint(3, (2, 14, 14), device=device).float()
    x[0, :4] = -INF
    x[1, 2, 3] = x[1, 3, 2] = NAN
    check_lowered(lambda x: [F.max_pool2d(x, size, 2, 1, return_indices=True) for size in (3, 7)], x)


def test_pooling_at_symbolic_sizes(device):
    x = torch.randn(2, 3, 9, 12, device=device, requires_grad=True)
    check(lambda x: F.max_pool2d(x, 3, 2, 1).sum() + F.avg_pool2d(x, 2), x, dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_scatters_with_reductions(dtype, device):
    def function(x, ids, source):
        kinds = [("amax", True), ("amin", False), ("mean", False), ("sum", True)]
        return [x.scatter_reduce(0, ids, source, kind, include_self=own) for kind, own in kinds]

    x, source = (torch.randint(-9, 9, (size,), device=device).to(dtype) for size in (12, 70))
    if dtype.is_floating_point:
        source[3], source[40], x[11] = NAN, -INF, NAN
    check_lowered(function, x, torch.randint(10, (70,), device=device), source)


def test_distances_to_no_points(device):
    check(lambda x: (torch.cdist(x, x[:0], INF), torch.cdist(x, x, INF)), torch.randn(3, 5, device=device))


def test_histograms(device):
    x = torch.cat([torch.randn(500), torch.tensor([-1.0, 2.0, 0.5, NAN, INF])]).to(device)
    check_lowered(lambda x: (x.histc(6, -1, 2), x.floor().histc(3, 0, 2)), x)


def test_the_gradient_of_picking_labels_is_one_kernel(device):
    x, labels = torch.randn(7, 300, device=device, requires_grad=True), torch.randint(300, (7, 1), device=device)
    report = check_lowered(lambda x, labels: x.logsumexp(1, True) - x.gather(1, labels), x, labels)
    assert "atomic" not in "".join(kernel.source for kernel in report.kernels) and "tl.exp" in report.kernels[-1].source


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16])
def test_a_scatter_of_one_element_into_each_row(dtype, device):
    x, source = (torch.randint(-120, 120, shape, device=device).to(dtype) for shape in [(5, 9), (6, 10)])
    ids = torch.randint(5, (1, 9), device=device)
    check_lowered(lambda x: (x.scatter(0, ids, source), x.scatter_add(0, ids, source), x.scatter(0, ids, 1)), x)
    if device == "cpu":
        with pytest.raises(tt.KernelFault, match="out of range"):
            compiled(lambda x: x.scatter(0, ids + 4, 1))(x)


def test_16_bit_scatters_accumulate_in_32(device):
    table = torch.zeros(5, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    ids = torch.tensor([1] * 1000 + [2] * 3 + [4], device=device)
    compiled(lambda table: F.embedding(ids, table, padding_idx=4))(table).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 1000, 3, 0, 0]


def test_a_large_tables_gradient_has_wide_totals_only_for_its_tokens(device, monkeypatch):
    monkeypatch.setattr(scattering, "_LARGE_TABLE", 0)
    table = torch.zeros(700, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    ids = torch.tensor([[699] * 150 + [0, 4], [2, 699] + [699] * 149 + [2]], device=device)
    with programs_of() as programs:
        compiled(lambda table: F.embedding(ids, table, padding_idx=4))(table).sum().backward()
    expected = torch.zeros_like(table)
    expected[[0, 2, 699]] = table.new_tensor([[1], [2], [300]])
    assert torch.equal(table.grad, expected)
    wide = {buffer.shape for step in programs[-1].steps for buffer in step.writes() if buffer.dtype == torch.float32}
    assert wide == {(ids.numel(), 8)}


@pytest.mark.parametrize("target", ["cpu", "emulator"])
@pytest.mark.parametrize("bad", [-1, 6])
def test_a_scatter_out_of_range_raises_and_stays_inside(bad, device):
    memory = torch.zeros(8)
    with pytest.raises(tt.KernelFault, match="index out of range"):
        compiled(lambda x, ids: x.index_add_(0, ids, torch.ones(2)))(memory[1:7], torch.tensor([2, bad]))
    assert memory[0] == memory[7] == 0


@pytest.mark.parametrize("target", ["cpu", "emulator"])
@pytest.mark.parametrize(
    "function", [lambda x, ids: F.max_unpool1d(x, ids, 2), lambda x, ids: torch.zeros_like(x)[ids]]
)
def test_every_index_from_the_user_is_checked(function, device):
    check_lowered(function, torch.randn(2, 2), torch.tensor([[0, 1], [1, 0]]))
    with pytest.raises(tt.KernelFault, match="index out of range"):
        compiled(function)(torch.randn(2, 2), torch.tensor([[0, 4], [1, 0]]))


def test_upsampling_a_long_row_stays_inside_it():
    memory = torch.tensor([1, 2, 3, 99], dtype=torch.uint8)
    stretched = compiled(lambda x: F.interpolate(x, 2**23 + 2, mode="nearest-exact"))(memory[:3].view(1, 1, 3))
    assert stretched.max() == 3


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_casts_give_eagers_bits(dtype, device):
    edges = torch.tensor([448, 463.9, 464, 464.1, 57344, 61439, 61440, 1e9, INF, NAN, 0, 2**-10, 2**-17])
    x = torch.cat([edges, -edges, torch.randn(200) * torch.logspace(-6, 4, 200)]).to(device)

    def function(x):
        narrow = x.to(dtype)
        return narrow, narrow.float(), torch.cat([narrow, narrow])

    for got, want in zip(compiled(function)(x), function(x), strict=True):
        assert got.dtype == want.dtype
        torch.testing.assert_close(got.float(), want.float(), rtol=0, atol=0, equal_nan=True)
    assert not tt.explain(function, x).fallbacks


def test_special_functions_in_float64(device):
    def function(x):
        bessel = [getattr(torch.special, name)(x) for name in ("i0", "i0e", "i1", "i1e")]
        bessel += [torch.special.modified_bessel_k0(x / 8), torch.special.scaled_modified_bessel_k1(x / 8)]
        return bessel, x.digamma(), [x.polygamma(order) for order in (1, 2, 5)], x.frexp(), torch.special.erfcx(x / 9)

    x = torch.linspace(-45.3, 45.1, 150, dtype=torch.float64, device=device)
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=1e-8, atol=1e-12, equal_nan=True)


def test_orthogonal_polynomials(device):
    rules = [getattr(torch.special, name) for name in dir(torch.special) if "_polynomial_" in name]
    x = torch.linspace(-1.5, 1.5, 13, dtype=torch.float64, device=device)
    check_lowered(lambda x: [rule(x, 5) + rule(x, 1) + rule(x, 0) for rule in rules], x)


def test_running_extremes_and_searches(device):
    def function(x, whole):
        return x.cummax(1), x.cummin(0), torch.bucketize(x, x[0].sort().values), torch.gcd(whole, whole.flip(0))

    x = torch.randint(9, (5, 70), device=device).float()
    x[2, 30] = x[2, 50] = NAN
    check(function, x, torch.randint(-60, 60, (40,), device=device))


def test_group_norm_at_symbolic_sizes(device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 12, 5, 7), (12,)])
    with programs_of() as programs:
        check(lambda x, weight: F.group_norm(x, 4, weight), x, weight, dynamic=True)
    assert not [step for program in programs for step in program.steps if isinstance(step, Call)]


def test_a_symbolic_size_of_one_broadcasts(device):
    def function(x, ids):
        return x + x[1::3].exp(), (x[1::3] * 2).expand(5, -1) + 1, x[ids[1::3], ids]

    check(function, torch.randn(4, 6, device=device), torch.tensor([3, 2, 0, 1], device=device), dynamic=True)


def test_indices_past_32_bits(gpu):
    x = torch.zeros(2**31 + 1000, dtype=torch.int8, device=gpu)
    x[-3] = 7
    doubled, place, picked = compiled(lambda x, ids: (x * 2, x.argmax(), x[ids]))(x, torch.tensor([-3, 5], device=gpu))
    assert doubled[-4:].tolist() == [0, 14, 0, 0] and place == len(x) - 3 and picked.tolist() == [7, 0]
