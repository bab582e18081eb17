"""Special functions, over the whole of their domains."""

import pytest
import sympy
import torch

from tests.fx_lowering.harness import check_lowered, compiled

INF, NAN = float("inf"), float("nan")


def assert_as_in_float64(function, *args, rtol, atol=1e-37):
    want = function(*(arg.cpu().double() for arg in args))
    torch.testing.assert_close(compiled(function)(*args).cpu(), want.float(), rtol=rtol, atol=atol, equal_nan=True)


def test_zeta(device):
    powers = torch.tensor([0.5, 1, 1.01, 2, 2.5, 4, 19, 60], device=device)
    starts = torch.tensor([-30.25, -2, -0.75, 0, 0.3, 1, 7.5, 40, 1e6], device=device)
    assert_as_in_float64(torch.special.zeta, powers[:, None], starts, rtol=1e-5)


def test_incomplete_gamma_functions(device):
    shapes = torch.tensor([-1, 0, 1e-3, 0.5, 1, 3, 25.5, 499, 501, 1e5, INF, NAN], device=device)[:, None]
    fixed = torch.tensor([-1, 0, 1e-6, 1, 30, INF, NAN], device=device).expand(len(shapes), -1)
    x = torch.cat([fixed, shapes + torch.tensor([-4, -1, 0, 0.1, 1, 5], device=device) * shapes.sqrt()], 1)
    assert_as_in_float64(lambda a, x: torch.stack([a.igamma(x), a.igammac(x)]), shapes, x, rtol=2e-6)


def test_airy_function(device):
    """Eager's own is off by 1e-6 near -2, even in float64."""
    x = torch.cat([torch.linspace(-30, 20, 201), torch.tensor([200, -INF, INF, NAN])])
    want = torch.tensor([*(float(sympy.airyai(point)) for point in x[:-3].tolist()), NAN, NAN, NAN])
    torch.testing.assert_close(
        compiled(torch.special.airy_ai)(x.to(device)).cpu(), want, rtol=1e-6, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    "name", ["shifted_chebyshev_polynomial_v", "hermite_polynomial_h", "laguerre_polynomial_l", "legendre_polynomial_p"]
)
def test_polynomials_whose_degree_comes_from_data(name, device):
    x = torch.tensor([-0.25, 0, 0.1, 0.45, 0.8, 1, 1.5], dtype=torch.float64, device=device)
    check_lowered(getattr(torch.special, name), x[:, None], torch.tensor([-2, 0, 1, 2.7, 9, 40, 41], device=device))
