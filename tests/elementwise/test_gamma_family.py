"""Normal, gamma, beta and Dirichlet draws, against SciPy, mpmath and the documented streams."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

from tests import oracles
from tests.elementwise.test_continuous import words
from tests.oracles import FALSE_ALARM, cdf_pvalue
from tests.support import FLOATS, assert_same
from torchmx import sample_beta, sample_dirichlet, sample_gamma, sample_normal
from torchmx._native.constants import FROM_LOGITS
from torchmx.random import key

GAMMA, BETA, DIRICHLET = 15, 16, 17
DRAWS = 2**23
LEVELS = scipy.stats.norm.cdf(np.linspace(-4.6, 4.6, 75))
WIDE = [torch.float32, torch.float64]


def pvalue(draws, law):
    """Each edge lies midway between two numbers of the draws' dtype, so rounding moves no draw."""
    draws = draws.cpu().numpy()
    edges = np.clip(law.ppf(LEVELS), -1e38, 1e38).astype(draws.dtype)
    edges = edges[(np.abs(edges) > 1e-36) & (np.abs(edges - 1) > 2e-7)]
    above = np.nextafter(edges, np.inf, dtype=draws.dtype)
    return cdf_pvalue(draws.astype(float), (edges.astype(float) + above) / 2, law.cdf)


@pytest.mark.parametrize("dtype", WIDE)
def test_normal_draws_follow_the_distribution(dtype, real_device):
    draws = sample_normal(-3, 0.7, DRAWS, dtype, key=key(1, real_device))
    assert pvalue(draws, scipy.stats.norm(-3, 0.7)) > FALSE_ALARM
    assert pvalue(draws.clamp(-3 - 0.7 * 4, -3 + 0.7 * 4), scipy.stats.norm(-3, 0.7)) < FALSE_ALARM


# The method changes at a shape of 1. Float32 attempts stop at 256, or for logarithms at 16.
@pytest.mark.parametrize(
    ("alpha", "dtype"),
    [
        *((x, torch.float32) for x in (0.01, 0.5, 1 - 1e-9, 1, 7.5, 256, 256.1, 1e6)),
        *((x, torch.float64) for x in (0.999, 1, 3e4)),
    ],
)
def test_gamma_draws_follow_the_distribution(alpha, dtype, real_device):
    draws = sample_gamma(alpha, 3, DRAWS, dtype, key=key(2, real_device))
    assert pvalue(draws, scipy.stats.gamma(alpha, scale=3)) > FALSE_ALARM


@pytest.mark.parametrize("alpha", [1e-30, 1e-5, 0.3, 16, 16.1])
def test_their_logarithms_do_too(alpha, real_device):
    draws = sample_gamma(alpha, 3, DRAWS, log=True, key=key(3, real_device))
    assert pvalue(draws, scipy.stats.loggamma(alpha, math.log(3))) > FALSE_ALARM


def test_a_huge_shape_keeps_its_variance(real_device):
    draws = sample_gamma(1e20, 1, DRAWS, "float64", key=key(4, real_device))
    assert pvalue((draws - 1e20) / 1e10, scipy.stats.norm()) > FALSE_ALARM


@pytest.mark.parametrize(
    ("a", "b"), [(0.02, 0.05), (0.999, 1), (2, 7.5), (256, 3e4), (256.1, 300), (1e5, 0.5)]
)
def test_beta_draws_follow_the_distribution(a, b, real_device):
    draws = sample_beta(a, b, DRAWS, key=key(5, real_device))
    assert pvalue(draws, scipy.stats.beta(a, b)) > FALSE_ALARM


@pytest.mark.parametrize("alpha", [[0.05, 1, 9.5], [0.3, 300] + [2] * 31], ids=len)
@pytest.mark.parametrize("dtype", WIDE)
def test_dirichlet_shares_and_their_sums_are_beta(alpha, dtype, real_device):
    given = torch.tensor(alpha, dtype=torch.float64, device=real_device)
    draws = sample_dirichlet(given, DRAWS // len(alpha), dtype, key=key(6))
    assert (draws.sum(-1, dtype=torch.float64) - 1).abs().max() < 8 * torch.finfo(dtype).eps
    for chosen in ([0], [1], [0, 2]):
        own = given[chosen].sum().item()
        law = scipy.stats.beta(own, sum(alpha) - own)
        assert pvalue(draws[:, chosen].sum(-1), law) > FALSE_ALARM


def test_mixed_shapes_follow_their_distributions(real_device):
    parameters = 10 ** (torch.rand(2, 2**20, dtype=torch.float64) * 4 - 0.7)
    draws = sample_gamma(*parameters.to(real_device), key=key(7)).cpu().numpy()
    a, b = parameters.numpy()
    assert oracles.uniform_pvalue(scipy.special.gammainc(a, draws / b)) > FALSE_ALARM
    assert oracles.uniform_pvalue(scipy.special.gammainc(a, draws / b * 1.003)) < FALSE_ALARM


def test_tiny_concentrations_put_their_draws_at_the_ends(real_device):
    draws = sample_beta(1e-3, 1e-3, 2**20, key=key(8, real_device))
    law = scipy.stats.beta(1e-3, 1e-3)
    edges = [1e-30, 1e-6, 0.4, 0.6, 1 - 2**-10]
    assert cdf_pvalue(draws.cpu().numpy(), edges, law.cdf) > FALSE_ALARM
    rows = sample_dirichlet(torch.tensor([1e-30, 1e-30, 2e-30], device=real_device), 2**16)
    assert rows.amax(-1).min() == 1
    wins = rows.argmax(-1).bincount().cpu().numpy()
    assert oracles.chi_square_pvalue(wins, [0.25, 0.25, 0.5]) > FALSE_ALARM


def test_the_same_test_rejects_planted_samplers():
    random = np.random.default_rng(0)
    d = 30 - 1 / 3
    never_rejecting = d * (1 + random.standard_normal(DRAWS) / (9 * d) ** 0.5) ** 3
    assert pvalue(torch.tensor(never_rejecting), scipy.stats.gamma(30)) < FALSE_ALARM
    x, y = torch.tensor(random.gamma(0.02, size=(2, 2**20))).float().clamp(min=2e-38)
    assert pvalue(x / (x + y), scipy.stats.beta(0.02, 0.02)) < FALSE_ALARM


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("alpha", [1e-30, 1e-3, 3e3])
def test_draws_stay_inside_the_support(alpha, dtype, device):
    shares = sample_beta(alpha, 1e-3, 999, dtype, key=key(9, device))
    assert (shares > 0).all() and (shares < 1).all()
    assert (sample_gamma(alpha, 1e-9, 999, dtype, key=key(9, device)) > 0).all()
    assert (sample_dirichlet(torch.full((4,), alpha, device=device), 99, dtype) > 0).all()


@pytest.mark.parametrize("categories", [3, 40])
@pytest.mark.parametrize("dtype", WIDE)
def test_a_concentration_of_zero_has_a_share_of_zero(categories, dtype, device):
    alpha = torch.tensor([4, 0, 7] + [0] * (categories - 3), dtype=dtype, device=device)
    leaves = alpha.repeat(4000, 1).requires_grad_()
    shares = sample_dirichlet(leaves, (), dtype, key=key(15))
    assert torch.equal(shares == 0, leaves == 0) and not shares.signbit().any()
    assert pvalue(shares[:, 0].detach(), scipy.stats.beta(4, 7)) > FALSE_ALARM
    (slopes,) = torch.autograd.grad(torch.xlogy(alpha > 0, shares)[:, :2].sum(), leaves)
    assert not slopes[:, 1].any()
    expected = scipy.special.polygamma(1, [4, 11]) @ [1, -1]
    assert slopes[:, 0].mean().item() == pytest.approx(expected, rel=0.05)


# The streams, as docs/internals/streams.md defines them.

COUNT = 2**18


def uniform_at(stream, numbers, attempt, number, place):
    first = 3 * (attempt * numbers + number)
    a, b, c = (int(words(1, stream, COUNT, first + word)[place]) for word in range(3))
    return mpmath.mpf(a << 64 | b << 32 | c) / 2**96


def exact_gammas(stream, shapes, place):
    """The draws of the first attempt that accepts one for each shape."""
    for attempt in range(99):
        draws = []
        for i, alpha in enumerate(map(mpmath.mpf, shapes)):
            u, v = (uniform_at(stream, 2 * len(shapes), attempt, 2 * i + j, place) for j in (0, 1))
            d, w = (
                alpha + (alpha < 1) - mpmath.mpf(1) / 3,
                mpmath.sqrt(2) * mpmath.erfinv(2 * u - 1),
            )
            cube = (1 + w / mpmath.sqrt(9 * d)) ** 3
            if cube > 0:
                spare = w**2 / 2 + d * (1 - cube + mpmath.log(cube)) - mpmath.log1p(-v)
                draws += [d * cube * mpmath.exp(-spare / alpha if alpha < 1 else 0)] * (spare > 0)
        if len(draws) == len(shapes):
            return draws
    raise AssertionError


def telling_places(stream):
    """Those with the most extreme first and second numbers, and some ordinary ones."""
    orders = [np.argsort(words(1, stream, COUNT, word)) for word in (0, 3)]
    return np.concatenate([np.arange(60), *(x[:12] for x in orders), *(x[-12:] for x in orders)])


@pytest.mark.parametrize("alpha", [0.25, 3.0, 1000.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-12)])
def test_draws_are_those_of_their_bits_in_the_far_tails_too(alpha, dtype, tolerance, device):
    options = {"dtype": dtype, "key": key(1, device)}
    gammas = sample_gamma(alpha, 2, COUNT, **options).cpu()
    betas = sample_beta(alpha, 2, COUNT, **options).cpu()
    rows = sample_dirichlet(torch.full((2,), alpha, device=device), COUNT // 2, **options).cpu()
    with mpmath.workprec(200):
        for place in telling_places(GAMMA):
            assert (
                abs(gammas[place].item() / 2 / exact_gammas(GAMMA, [alpha], place)[0] - 1)
                < tolerance
            )
        for place in telling_places(BETA):
            x, y = exact_gammas(BETA, [alpha, 2], place)
            assert abs(betas[place].item() * (x + y) / x - 1) < tolerance
        for place in telling_places(DIRICHLET):
            (x,), (y,) = (exact_gammas(DIRICHLET, [alpha], i) for i in (place, place ^ 1))
            assert abs(rows.flatten()[place].item() * (x + y) / x - 1) < tolerance


# Gradients. A draw's slope is that of the quantile at its own probability.


def implicit_slope(cdf, parameters, which, x):
    def at(shift, move):
        moved = [mpmath.mpf(p) + shift * (i == which) for i, p in enumerate(parameters)]
        return cdf(*moved, mpmath.mpf(x) + move)

    with mpmath.workdps(40):
        h, dx = 1e-12 * parameters[which], 1e-12 * min(x, abs(1 - x))
        return float((at(-h, 0) - at(h, 0)) / h / ((at(0, dx) - at(0, -dx)) / dx))


@pytest.mark.parametrize("alpha", [0.0625, 0.75, 2.5, 9.0, 40.0, 3000.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-7)])
def test_a_gamma_draws_gradient_is_the_implicit_one(alpha, dtype, tolerance, device):
    shapes, scales = (
        torch.full((12,), x, dtype=dtype, device=device).requires_grad_() for x in (alpha, 2.0)
    )
    draws = sample_gamma(shapes, scales, dtype=dtype, key=key(10))
    by_shape, by_scale = torch.autograd.grad(draws.sum(), (shapes, scales))
    torch.testing.assert_close(by_scale, draws.detach() / 2)

    def cdf(a, x):
        return mpmath.gammainc(a, 0, x / 2, regularized=True)

    expected = [implicit_slope(cdf, [alpha], 0, x) for x in draws.tolist()]
    assert by_shape.tolist() == pytest.approx(expected, rel=tolerance, abs=0)
    logs = sample_gamma(shapes, scales, dtype=dtype, log=True, key=key(10))
    (of_log,) = torch.autograd.grad(logs.sum(), shapes)
    torch.testing.assert_close(of_log * draws.detach(), by_shape, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "shapes", [(0.25, 0.5), (2.0, 7.5), (30.0, 0.75), (0.5, 900.0), (400.0, 700.0)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-6)])
def test_a_beta_draws_gradient_is_the_implicit_one(shapes, dtype, tolerance, device):
    leaves = [torch.full((6,), x, dtype=dtype, device=device, requires_grad=True) for x in shapes]
    draws = sample_beta(*leaves, dtype=dtype, key=key(11))

    def cdf(a, b, x):
        return mpmath.betainc(a, b, 0, x, regularized=True)

    for which, slopes in enumerate(torch.autograd.grad(draws.sum(), leaves)):
        expected = [implicit_slope(cdf, shapes, which, x) for x in draws.tolist()]
        assert slopes.tolist() == pytest.approx(expected, rel=tolerance, abs=0)


def test_slopes_in_float32_are_near_those_in_float64_at_any_shapes():
    torch.manual_seed(5)
    a, b = (4 * torch.randn(2, 50_000)).exp()
    first, second = (sample_gamma(x, 1.0, log=True) for x in (a, b))
    ops = torch.ops.torchmx

    def slopes(a, b, log, logit):
        return torch.stack(
            [ops._gamma_slope(a, log, 0), *ops._beta_slopes(a, b, logit, FROM_LOGITS)]
        )

    given = a, b, first, first - second
    errors = slopes(*given) / slopes(*(x.double() for x in given)) - 1
    assert errors.abs().max() < 3e-4
    assert errors.mean(1).abs().max() < 1e-6


@pytest.mark.parametrize("alpha", [[0.5, 2.0, 6.0], [0.05, 0.1, 0.02], [300.0, 20.0, 1.0]], ids=str)
def test_dirichlet_gradients_are_those_of_its_moments_on_average(alpha, real_device):
    def loss(mean, square):
        return (mean * torch.tensor([1, -2, 0.5], device=real_device) + square).sum()

    leaf = torch.tensor(alpha, device=real_device, requires_grad=True)
    total = leaf.sum()
    moments = leaf / total, leaf * (leaf + 1) / (total * (total + 1))
    (expected,) = torch.autograd.grad(loss(*moments), leaf)
    each = leaf.detach().repeat(2**17, 1).requires_grad_()
    draws = sample_dirichlet(each, key=key(12))
    (slopes,) = torch.autograd.grad(loss(draws, draws**2), each)
    assert ((slopes.mean(0) - expected).abs() < 5 * slopes.std(0) / len(each) ** 0.5).all()
    assert (slopes.std(0) / len(each) ** 0.5 < expected.abs().max() / 20).all()


DIFFERENTIABLE = {
    "normal": lambda x: sample_normal(x, x.flip(0), 2, x.dtype, key=key(13)),
    "gamma": lambda x: sample_gamma(x, x.flip(0), 2, x.dtype, key=key(13)),
    "log gamma": lambda x: sample_gamma(x, x.flip(0), 2, x.dtype, log=True, key=key(13)),
    "beta": lambda x: sample_beta(x, x.flip(0), 2, x.dtype, key=key(13)),
    "dirichlet": lambda x: sample_dirichlet(x, 2, x.dtype, key=key(13)),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_mode_gives_the_same_draws_and_derivatives(name):
    draw, x = DIFFERENTIABLE[name], torch.tensor([0.3, 1.5, 20], dtype=torch.float64)
    expected = torch.autograd.functional.jacobian(draw, x)
    torch.testing.assert_close(torch.func.jacfwd(draw)(x), expected)
    torch.testing.assert_close(torch.func.jacrev(draw)(x), expected)
    assert_same(torch.func.jvp(draw, (x,), (x,))[0], draw(x))


@pytest.mark.parametrize("name", sorted(set(DIFFERENTIABLE) - {"normal"}))
def test_a_second_derivative_in_a_shape_is_refused_or_nan(name):
    draw, x = DIFFERENTIABLE[name], torch.tensor([0.3, 1.5, 20], requires_grad=True)
    (slope,) = torch.autograd.grad(draw(x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        slope.sum().backward()
    assert torch.func.hessian(lambda x: draw(x).square().sum())(x.detach()).diag().isnan().all()


def test_locations_and_scales_have_second_derivatives():
    def draw(x):
        options = {"dtype": "float64", "key": key(14)}
        return sample_normal(x, x * x, **options) * sample_gamma(0.7, x, **options)

    x = torch.tensor([0.3, 1.5], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(draw, [x], check_fwd_over_rev=True)
