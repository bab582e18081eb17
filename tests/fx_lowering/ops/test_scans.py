import pytest
import torch

from tests.fx_lowering.harness import check, check_lowered, compiled


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape, dim", [((70_001,), 0), ((2, 66_001), 1), ((4_500, 21), 0)])
def test_a_long_row_is_scanned_by_many_programs(dynamic, shape, dim, ptx_device):
    x = torch.randint(-(2**40), 2**40, shape, device=ptx_device)
    check(lambda x: (x + 1).cumsum(dim), x, dynamic=dynamic)
    (kernel,) = check_lowered(lambda x: x.cumsum(dim), x).kernels
    assert "relay.before" in kernel.source


@pytest.mark.parametrize("shape, dim", [((30_000_001,), 0), ((3, 9_000_001), 1), ((400_000, 70), 0), ((9000, 3000), 0)])
def test_a_scan_larger_than_the_gpu_is_exact_and_repeats_its_bits(gpu, shape, dim):
    counts, noise = torch.randint(9, shape, device=gpu), torch.randn(shape, device=gpu)
    scan = compiled(lambda x: x.cumsum(dim))
    assert torch.equal(scan(counts), counts.cpu().cumsum(dim).to(gpu))
    first = scan(noise)
    assert all(torch.equal(scan(noise), first) for _ in range(20))
    torch.testing.assert_close(first, noise.cpu().double().cumsum(dim).to(noise), rtol=0, atol=2e-2)


def test_logcumsumexp_keeps_eagers_infinities(device):
    x = torch.randn(5, 300, device=device) * 30
    x[0], x[1, :90], x[2, 7:9], x[3, 160] = -torch.inf, -torch.inf, torch.inf, torch.nan
    check_lowered(lambda x: x.logcumsumexp(1), x)


def test_logcumsumexp_has_eagers_gradient(device):
    check_lowered(lambda x: x.logcumsumexp(0), torch.randn(40, 7, device=device, requires_grad=True))
