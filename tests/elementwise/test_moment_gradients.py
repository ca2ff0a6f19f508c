"""Monte Carlo gradients of the moments and log-moments of each continuous sampler.

Each draw has parameters of its own, so that the gradients show their own standard error. The closed
forms are differentiated in mpmath. Draws are scored in the dtype that they come in.
"""

import itertools
import math

import mpmath
import pytest
import torch
from mpmath import digamma, fsum, log

import torchmx
from tests.support import FLOATS
from torchmx import distributions as ours
from torchmx.random import key

DRAWS = 2**16
CONCENTRATIONS = [1e-3, 0.02, 0.3, 1, 7, 300, 1e7]
WIDE = [torch.float32, torch.float64]


def gamma_moments(a, scale):
    return {"x": a * scale, "square": a * (a + 1) * scale**2, "log": digamma(a) + log(scale)}


def beta_moments(a, b):
    n = a + b
    logs = {"log": digamma(a) - digamma(n), "log_rest": digamma(b) - digamma(n)}
    return {"x": a / n, "square": a * (a + 1) / (n * (n + 1)), **logs}


def uniform_moments(low, high):
    def mean_of(integral):
        return (integral(high) - integral(low)) / (high - low)

    powers = {"x": mean_of(lambda x: x**2 / 2), "square": mean_of(lambda x: x**3 / 3)}
    return {**powers, "log": mean_of(lambda x: x * log(x) - x)}


STATISTICS = {
    "x": lambda x: x,
    "square": torch.square,
    "log": torch.log,
    "log_rest": lambda x: (-x).log1p(),
}


def faults_of(draw, moments, values, dtype, statistics=None, precision=1e-4):
    """The gradients that are over 5.5 standard errors and `precision` from their closed forms."""
    leaves = [torch.full((DRAWS,), x, dtype=dtype, requires_grad=True) for x in values]
    point, draws, faults = [mpmath.mpf(x[0].item()) for x in leaves], draw(*leaves), []
    for name in statistics or moments(*point).keys():
        gradients = torch.autograd.grad(STATISTICS[name](draws).sum(), leaves, retain_graph=True)
        for which, each in enumerate(gradients):
            order = [int(i == which) for i in range(len(point))]
            with mpmath.workdps(50):
                right = float(mpmath.diff(lambda *x, name=name: moments(*x)[name], point, order))
            mean, error = each.double().mean().item(), each.double().std().item() / DRAWS**0.5
            if not abs(mean - right) <= 5.5 * error + precision * abs(right):
                faults.append((values, name, which, mean, right, error))
    return faults


def usable(a, b):
    """The statistics that DRAWS draws can tell, and that a float near 1 can."""
    # The moments of a tiny share rest on rare draws, which must be met often enough.
    rare = min(a, b) * DRAWS < 50
    return ["log"] + ["x", "square"] * (not rare) + ["log_rest"] * (a / b < 1e3 and b > 0.01)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("a", CONCENTRATIONS)
def test_gamma(a, dtype):
    def sampler(a, scale):
        return torchmx.sample_gamma(a, scale, (), dtype, key=key(1))

    def by_class(a, scale):
        return ours.Gamma(a, 1 / scale).rsample(key=key(2))

    def by_log(a, scale):
        return torchmx.sample_gamma(a, scale, (), dtype, log=True, key=key(3))

    def log_moments(a, scale):
        mean = gamma_moments(a, scale)["log"]
        return {"x": mean, "square": mean**2 + mpmath.polygamma(1, a)}

    assert not faults_of(sampler, gamma_moments, (a, 3), dtype)
    assert not faults_of(by_class, gamma_moments, (a, 0.25), dtype)
    assert not faults_of(by_log, log_moments, (a, 3), dtype)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("a", CONCENTRATIONS)
def test_beta(a, dtype):
    def draw(a, b):
        return ours.Beta(a, b).rsample(key=key(4))

    found = [
        faults_of(draw, beta_moments, (a, b), dtype, usable(a, b), 0.011) for b in CONCENTRATIONS
    ]
    assert not any(found)


ROWS = [
    (1, 0.02, 0.02, 0.02),
    (1e-3, 1e-3, 1e-3),
    (0.3, 7, 1e-3),
    (1e7, 1, 0.02),
    (300, 1e7, 1e7),
    (2, 2),
]


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_dirichlet(row, dtype):
    for place in range(2):

        def draw(*alpha, place=place):
            return ours.Dirichlet(torch.stack(alpha, -1)).rsample(key=key(5))[:, place]

        def moments(*alpha, place=place):
            return beta_moments(alpha[place], fsum(alpha) - alpha[place])

        assert not faults_of(draw, moments, row, dtype, ["x", "square", "log"])


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("size", [1e-3, 1, 1e7])
def test_the_samplers_that_invert(size, dtype):
    def drawing(sample):
        return lambda *parameters: sample(*parameters, (), dtype, key=key(6))

    for sample, moments, values in [
        (torchmx.sample_exponential, lambda lam: gamma_moments(1, 1 / lam), (size,)),
        (torchmx.sample_uniform, uniform_moments, (size, 3 * size)),
        (torchmx.sample_normal, lambda mu, s: {"x": mu, "square": mu**2 + s**2}, (size, size)),
    ]:
        assert not faults_of(drawing(sample), moments, values, dtype)


@pytest.mark.parametrize(("leaves", "draws"), [*itertools.product(WIDE, FLOATS[1:3])], ids=str)
def test_draws_in_a_narrower_dtype_than_their_parameters(leaves, draws):
    """They are clamped at that dtype's floor, from which the gradient must then start."""
    for sample, moments in [
        (torchmx.sample_gamma, gamma_moments),
        (torchmx.sample_beta, beta_moments),
    ]:

        def draw(*parameters, sample=sample):
            return sample(*parameters, (), draws, key=key(7)).to(leaves)

        assert not faults_of(draw, moments, (0.02, 3), leaves, ["x", "log"], 0.01)


def test_the_same_test_rejects_draws_that_stop_at_the_ends():
    def stopping(a, b):
        draws = torchmx.sample_beta(a, b, key=key(8))
        return draws.where((draws > torch.finfo().tiny) & (draws < 1 - 2**-24), draws.detach())

    assert faults_of(stopping, beta_moments, (0.02, 7), torch.float32, ["log"], 0.011)
    assert faults_of(stopping, beta_moments, (1, 0.3), torch.float32, ["log_rest"], 0.011)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", ["Gamma", "Beta", "Dirichlet"])
def test_sparse_draws_under_a_dense_prior(name, dtype):
    """The slope of the score in a draw at the floor is past the range of the dtype."""
    small = 0.05 if dtype is torch.float32 else 0.005

    def model(a):
        other = torch.ones_like(a)
        return getattr(ours, name)(
            *([torch.stack([a, other], -1)] if name[0] == "D" else [a, other])
        )

    leaf = torch.full((DRAWS,), small, dtype=dtype, requires_grad=True)
    guide = model(leaf)
    draws = guide.rsample(key=key(9))
    scores = model(torch.tensor(6.0, dtype=dtype)).log_prob(draws)
    (bound,) = torch.autograd.grad((scores - guide.log_prob(draws)).sum(), leaf, retain_graph=True)
    (summed,) = torch.autograd.grad(scores.sum(), leaf, retain_graph=True)
    (averaged,) = torch.autograd.grad(scores.mean(), leaf)
    assert summed.isfinite().all() and bound.isfinite().all()
    right = 5 * mpmath.polygamma(1, small) - 1 if name == "Gamma" else 5 / small**2
    assert math.isclose(averaged.sum().item(), right, rel_tol=5.5 / DRAWS**0.5)
