"""`sample_truncated_normal` beside mpmath and SciPy, from the middle to absurdly far out."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

from tests import oracles
from tests.support import FLOATS, assert_same
from torchmx import sample_truncated_normal, sample_uniform
from torchmx.random import key

KEY, INF = key(29), math.inf

# The method changes at a mass of 0.3, at 32 deviations and at a width of 2^-11.
RANGES = [
    (-2, 2), (-INF, INF), (0, INF), (-INF, 0.5), (-0.39, 0.39), (-0.38, 0.38), (0.52, INF), (1, 3),
    (-9, -5), (31.9, INF), (32.1, INF), (-INF, -32.1), (32.1, 32.2), (1e3, INF), (-2e-4, 3e-4),
    (-1e5, -99999.9999), (-2e-4, 2e-4), (31, 31.0005), (31, 31.0004), (2, 2 + 1e-7), (0, 1e-200),
]  # fmt: skip


def mass(a, b):
    """From the tail that keeps its digits."""
    a, b = (mpmath.mpf(x) / mpmath.sqrt(2) for x in ((a, b) if a >= 0 else (-b, -a)))
    return mpmath.erfc(a) - mpmath.erfc(b) if a > 1 else mpmath.erf(b) - mpmath.erf(a)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-6), (torch.float64, 2e-9)])
@pytest.mark.parametrize(("a", "b"), RANGES)
def test_a_draw_is_the_quantile_of_the_documented_number(a, b, dtype, bound, device):
    """The mean puts an end at 0, where a float is fine enough to show the Kolmogorov distance."""
    origin = min(max(0, a), b)
    sigma = 1e180 if b - a < 1e-100 else 1.0
    if sigma > 1 and dtype is torch.float32:
        sigma = 1e195
    ends = [(x - origin) * sigma for x in (a, b)]
    draws = sample_truncated_normal(-origin, sigma, *ends, 2000, dtype, key=KEY.to(device)).cpu()
    numbers = oracles.endless_uniforms(KEY, oracles.TRUNCATED_NORMAL, 2000)
    order = draws.argsort()
    with mpmath.workdps(50):
        a, b = (mpmath.mpf(x) / sigma + origin for x in ends)
        for i in [*order[::80], *order[-2:]]:
            share = mass(a, mpmath.mpf(draws[i].item()) / sigma + origin) / mass(a, b)
            assert abs(float(share) - float(numbers[i])) < bound


def test_float32_is_within_its_bound_wherever_it_is_used(real_device):
    a = torch.rand(2**21, device=real_device) * 6 - 5
    b = a + 0.7 + torch.rand_like(a) ** 3 * 6
    narrow, wide = (sample_truncated_normal(0, 1, a, b, (), x, key=KEY) for x in FLOATS[2:])
    below, above, ours, exact = (torch.special.ndtr(x.double()) for x in (a, b, narrow, wide))
    is_used = above - below > 0.29
    assert 1e-8 < ((ours - exact).abs() / (above - below))[is_used].max() < 1e-6


def pvalue(draws, a, b):
    return oracles.uniform_pvalue(scipy.stats.truncnorm.cdf(draws.double().cpu().numpy(), a, b))


@pytest.mark.parametrize(("a", "b"), [(-2, 2), (-INF, -3), (5.2, INF), (33, 33.1), (-1e-4, 1e-4)])
def test_the_draws_follow_scipys_distribution(a, b, real_device):
    draws = sample_truncated_normal(0, 1, a, b, 2**16, torch.float32, key=KEY.to(real_device))
    assert pvalue(draws, a, b) > oracles.FALSE_ALARM


def test_the_usual_shortcuts_fail_that_test():
    assert pvalue(torch.randn(2**16).clamp(-2, 2), -2, 2) < oracles.FALSE_ALARM
    levels = sample_uniform(math.erf(5.2 / 2**0.5), 1, 2**16, torch.float32, key=KEY)
    assert pvalue(levels.erfinv() * 2**0.5, 5.2, INF) < oracles.FALSE_ALARM


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounded_draws_stay_in_the_range(dtype, device):
    mu = torch.tensor([0.0, 50, -1e6, 0.3], dtype=torch.float64, device=device)
    draws = sample_truncated_normal(mu, 0.7, -0.1, 0.3, 3000, dtype, key=KEY).double()
    assert ((draws >= -0.1) & (draws <= 0.3)).all() and len(draws[0].unique()) > 300


def test_limits_of_the_parameters(device):
    mu = torch.tensor([-5.0, 0, 0.25, 1, 7], device=device)
    assert_same(sample_truncated_normal(mu, 0, 0, 1), mu.clamp(0, 1))
    assert_same(sample_truncated_normal(mu, 2, mu + 1, mu + 1), mu + 1)
    options = {"dtype": torch.float64, "key": KEY.to(device)}
    assert sample_truncated_normal(-1e290, 1e-300, 3, INF, **options) == 3
    largest = torch.finfo(torch.float64).max
    whole, nearly = (sample_truncated_normal(0, 2, -x, x, 99, **options) for x in (INF, largest))
    assert_same(whole, nearly)


@pytest.mark.parametrize(
    "parameters",
    [(0, 1, 2, 1), (0, -1, 0, 1), (INF, 1, 0, 1), (0, INF, 0, 1), (0, 1, INF, INF),
     (0, 1, -INF, -INF), (0, 1, math.nan, 1), (math.nan, 1, 0, 1)],
)  # fmt: skip
def test_bad_parameters_are_named_or_marked(parameters, device):
    pairs = zip((0.0, 1.0, -1.0, 1.0), parameters, strict=True)
    tensors = [torch.tensor([good, good, bad], device=device) for good, bad in pairs]
    with pytest.raises(ValueError, match=r"from low to high, but mu\[2\] is .* and high\[2\] is"):
        sample_truncated_normal(*tensors, 70)
    assert sample_truncated_normal(*tensors, check=False).isnan().tolist() == [False, False, True]


def test_a_dtype_that_cannot_hold_the_draws_is_refused(device):
    with pytest.raises(ValueError, match="float32, is too coarse"):
        sample_truncated_normal(0, 1, 1e4, INF, key=KEY.to(device))
    with pytest.raises(ValueError, match="bfloat16 has no number in that range"):
        sample_truncated_normal(0, 1, 1.001, 1.002, (), torch.bfloat16, key=KEY.to(device))


def exact_slopes(a, b, u, start):
    def density(x):
        return mpmath.exp(-x * x / 2) * mpmath.sqrt(2 / mpmath.pi)

    z, total = mpmath.mpf(start), mass(a, b)
    for _ in range(8):
        z -= (mass(a, z) - u * total) / density(z)
    by_a, by_b = (1 - u) * density(a) / density(z), u * density(b) / density(z)
    by_sigma = z - (a * by_a if by_a else 0) - (b * by_b if by_b else 0)
    return [float(x) for x in (1 - by_a - by_b, by_sigma, by_a, by_b)]


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 3e-4), (torch.float64, 1e-5)])
@pytest.mark.parametrize(("a", "b"), [x for x in RANGES if x[1] - x[0] > 1e-6])
def test_each_draws_slopes_are_the_quantiles(a, b, dtype, bound, device):
    given = [torch.full((12,), x, dtype=dtype, device=device) for x in (0.0, 1.0, a, b)]
    a, b = (mpmath.mpf(x[0].item()) for x in given[2:])
    if a == b:
        return
    starts = sample_truncated_normal(*given, (), torch.float64, key=KEY).tolist()
    draws = sample_truncated_normal(*(x.requires_grad_() for x in given), (), dtype, key=KEY)
    found = torch.stack(torch.autograd.grad(draws.sum(), given), -1).cpu().numpy()
    with mpmath.workdps(60):
        numbers = oracles.endless_uniforms(KEY, oracles.TRUNCATED_NORMAL, 12)
        numbers = [mpmath.mpf(u.numerator) / u.denominator for u in numbers]
        expected = [exact_slopes(a, b, *pair) for pair in zip(numbers, starts, strict=True)]
    np.testing.assert_allclose(found, expected, rtol=bound, atol=bound / 300)


def test_forward_mode_takes_an_infinite_end(real_device):
    mu, high = torch.zeros(9, device=real_device), torch.full((9,), INF, device=real_device)

    def draw(mu):
        return sample_truncated_normal(mu, 1.0, 0.5, high, key=KEY)

    draws, tangent = torch.func.jvp(draw, (mu,), (torch.ones_like(mu),))
    assert_same(draws, draw(mu))
    torch.testing.assert_close(tangent, torch.autograd.grad(draw(mu.requires_grad_()).sum(), mu)[0])


def test_first_derivatives_pass_gradcheck_and_a_second_is_refused(real_device):
    given = [
        torch.tensor(x, dtype=torch.float64, device=real_device, requires_grad=True)
        for x in ([0.3, -50], [1, 0.7], [-1, 0], [2, 0.1])
    ]

    def draw(*parameters):
        return sample_truncated_normal(*parameters, 3, torch.float64, key=KEY)

    assert torch.autograd.gradcheck(draw, given, check_forward_ad=True, check_batched_grad=True)
    (slope,) = torch.autograd.grad(draw(*given).sum(), given[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="truncated normal draws have none"):
        slope.sum().backward()
