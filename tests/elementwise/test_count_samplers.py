"""Binomial, negative binomial and multinomial counts, against SciPy and the documented streams."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

from tests import oracles
from tests.elementwise.test_gamma_family import COUNT, exact_gammas, telling_places
from tests.oracles import FALSE_ALARM
from tests.support import assert_same, layouts_of
from torchmx import (
    sample_binomial,
    sample_counts,
    sample_generalized_negative_binomial,
    sample_negative_binomial,
)
from torchmx.random import key, split

BINOMIAL, COUNTS, NEGATIVE_BINOMIAL, GENERALIZED = 18, 20, 22, 25
DRAWS = 2**23
LEVELS = scipy.stats.norm.cdf(np.linspace(-4.8, 4.8, 77))


def pvalue(counts, law):
    counts = torch.as_tensor(counts).cpu().numpy()
    edges = np.quantile(counts[:99999], LEVELS).round()[:, None] + [-1, 0]
    return oracles.cdf_pvalue(counts, edges.flatten(), law.cdf)


# Shortcuts change at means of 4, 12 and 2^30, the rule at a variance of 256, and all at p = 1/2.
@pytest.mark.parametrize(
    ("n", "p"),
    [
        (1, 0.3), (8, 0.4999), (8, 0.5), (8, 0.5001), (100, 0.1199), (100, 0.12), (40, 0.97),
        (1023, 0.5), (1024, 0.5), (10**9, 1e-7), (10**6, 1 - 3e-4), (2**32 - 512, 0.25),
        (2**32, 0.25), (2**53, 1e-15),
    ],
)  # fmt: skip
def test_binomial_counts_follow_the_distribution(n, p, real_device):
    counts = sample_binomial(n, p, DRAWS, key=key(1, real_device))
    assert pvalue(counts, scipy.stats.binom(n, p)) > FALSE_ALARM


@pytest.mark.parametrize("p", [0.3, 0.5, 0.9])
def test_the_most_trials_keep_their_variance_and_their_last_digits(p, real_device):
    counts = sample_binomial(2**53, p, 2**21, key=key(2, real_device)).cpu().numpy()
    deviations = (counts - 2**53 * p) / math.sqrt(2**53 * p * (1 - p))
    assert oracles.uniform_pvalue(scipy.stats.norm.cdf(deviations)) > FALSE_ALARM
    assert oracles.chi_square_pvalue(np.bincount(counts % 64), [1 / 64] * 64) > FALSE_ALARM


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("most", [30, 3000, 1e7])
def test_binomial_draws_beside_a_boundary_fall_on_the_right_side(most, dtype, device):
    """These are the draws that a shortcut with too small an error bound would get wrong."""
    random, u = np.random.default_rng(3), oracles.uniforms(key(3), BINOMIAL, 2**15)
    n = np.floor(np.exp(random.uniform(0, np.log(most), len(u))))
    k = np.floor(n * random.random(len(u)) ** 2)
    on_boundary = scipy.special.betainccinv(k + 1, n - k, u)
    step = np.minimum(1 / n, np.minimum(on_boundary, 1 - on_boundary))
    gap = 10 ** random.uniform(-7, -1.5, len(u)) * random.choice([-1, 1], len(u))
    p = (on_boundary + gap * step).astype(dtype)
    counts = sample_binomial(*(torch.tensor(x, device=device) for x in (n, p)), key=key(3))
    distance = np.abs(p - on_boundary) / step
    clear = (distance > 5e-8) & (distance < 0.1)
    assert clear.mean() > 0.85
    expected = k + (scipy.special.betaincc(k + 1, n - k, p.astype(float)) <= u)
    assert np.array_equal(counts.cpu().numpy()[clear], expected[clear])


# Found by search: a draw of each of these seeds has a head of all zeros or all ones.
EXTREME_DRAWS = [(1683627497, 3), (2432719170, 0)]


@pytest.mark.parametrize(("seed", "draw"), EXTREME_DRAWS)
@pytest.mark.parametrize(("n", "k"), [(9, 0), (9, 8), (200, 30), (1000, 600), (10**5, 4000)])
def test_binomial_tails_beyond_one_in_four_billion_are_exact(seed, draw, n, k, device):
    u = oracles.exact_uniforms(key(seed), BINOMIAL, 4)[draw]
    assert min(u, 1 - u) < 2**-32
    if u < 0.5:
        on_boundary = scipy.special.betainccinv(k + 1, n - k, float(u))
    else:
        on_boundary = scipy.special.betaincinv(k + 1, n - k, float(1 - u))
    gap = max(1e-7 * min(on_boundary, 1 - on_boundary), 4e-16 * on_boundary)
    for p, expected in [(on_boundary - gap, k), (on_boundary + gap, k + 1)]:
        assert sample_binomial(n, p, 4, key=key(seed, device))[draw] == expected


# The gamma draw changes method at k = 1, and float32 stops at 64 and at a rate of 16,384.
@pytest.mark.parametrize(
    ("k", "p"),
    [
        (0.01, 0.02),
        (0.999, 0.4),
        (1, 0.4),
        (64, 0.3),
        (64.1, 0.3),
        (9, 5e-4),
        (1e9, 1 - 1e-8),
        (2.5, 1e-12),
    ],
)
def test_negative_binomial_counts_follow_the_distribution(k, p, real_device):
    counts = sample_negative_binomial(k, p, DRAWS, "int64", key=key(4, real_device))
    assert pvalue(counts, scipy.stats.nbinom(k, p)) > FALSE_ALARM


@pytest.mark.parametrize(
    ("mu", "alpha"), [(0.2, 30), (64, 1e-3), (64.1, 1e-3), (7, 0), (5000, 0), (7, 1e-20)]
)
def test_generalized_counts_follow_the_distribution(mu, alpha, real_device):
    counts = sample_generalized_negative_binomial(mu, alpha, DRAWS, key=key(5, real_device))
    is_poisson = alpha < 1e-12
    law = (
        scipy.stats.poisson(mu)
        if is_poisson
        else scipy.stats.nbinom(1 / alpha, 1 / (1 + mu * alpha))
    )
    assert pvalue(counts, law) > FALSE_ALARM


@pytest.mark.parametrize("k", [0.5, 4.0])
def test_a_negative_binomial_count_is_the_poisson_count_of_its_gamma_draw(k, device):
    for stream, counts in [
        (NEGATIVE_BINOMIAL, sample_negative_binomial(k, 1 / 8, COUNT, key=key(1, device))),
        (
            GENERALIZED,
            sample_generalized_negative_binomial(7 * k, 1 / k, COUNT, key=key(1, device)),
        ),
    ]:
        u = oracles.uniforms(key(1), stream + 1, COUNT)
        places = [*telling_places(stream), u.argmin(), u.argmax()]
        with mpmath.workprec(200):
            rates = [float(7 * exact_gammas(stream, [k], place)[0]) for place in places]
        assert counts[places].tolist() == scipy.stats.poisson.ppf(u[places], rates).tolist()


def test_the_same_test_rejects_planted_samplers():
    random = np.random.default_rng(0)
    rounded_normal = random.normal(300, math.sqrt(210), DRAWS).round()
    assert pvalue(rounded_normal, scipy.stats.binom(1000, 0.3)) < FALSE_ALARM
    assert pvalue(random.poisson(10, DRAWS), scipy.stats.binom(1000, 0.01)) < FALSE_ALARM
    whole_k = random.negative_binomial(64, 64 / (64 + 64.4 * 7 / 3), DRAWS)  # With the same mean.
    assert pvalue(whole_k, scipy.stats.nbinom(64.9, 64.9 / (64.9 + 64.4 * 7 / 3))) < FALSE_ALARM


@pytest.mark.parametrize("total", [3, 500, 10**12])
def test_each_category_and_each_pair_of_them_has_a_binomial_count(total, real_device):
    weights = torch.tensor([5, 0, 0.01, 2, 2, 30, 0.7], dtype=torch.float64, device=real_device)
    counts = sample_counts(total, weights, DRAWS // 8, key=key(6))
    assert (counts.sum(-1) == total).all() and not counts[:, 1].any()
    for chosen in ([0], [2], [3], [5], [6], [3, 4], [0, 6]):
        law = scipy.stats.binom(total, (weights[chosen].sum() / weights.sum()).item())
        assert pvalue(counts[:, chosen].sum(-1), law) > FALSE_ALARM


def test_a_light_category_keeps_its_share_of_a_huge_total(real_device):
    weights = torch.tensor([1, 1e-15, 3, 1e-300], dtype=torch.float64, device=real_device)
    counts = sample_counts(2**53, weights, 2**18, key=key(7))
    assert (counts.sum(-1) == 2**53).all() and not counts[:, 3].any()
    assert pvalue(counts[:, 1], scipy.stats.poisson(2**53 / 4e15)) > FALSE_ALARM


def split_by_the_rule(total, weights, u, start, width):
    if width == 1:
        return [total]
    middle = start + width // 2
    left, right = sum(weights[start:middle]), sum(weights[middle : start + width])
    lighter = min(left, right)
    count = int(scipy.stats.binom.ppf(u[middle], total, lighter / (left + right))) if lighter else 0
    own = count if left < right else total - count
    halves = [(own, start), (total - own, middle)]
    return [x for n, at in halves for x in split_by_the_rule(n, weights, u, at, width // 2)]


@pytest.mark.parametrize("categories", [1, 2, 13, 64])
def test_counts_are_those_of_the_documented_tree(categories, device):
    weights = torch.randint(9, (3, categories))
    weights[:, 0] += 1
    totals, width = [0, 40, 10**6], 1 << (categories - 1).bit_length()
    counts = sample_counts(torch.tensor(totals, device=device), weights.to(device), 2, key=key(8))
    u = oracles.uniforms(key(8), COUNTS, counts.numel()).reshape(3, 2, -1)
    for row, draw in np.ndindex(3, 2):
        expected = split_by_the_rule(totals[row], weights[row].tolist(), u[row, draw], 0, width)
        assert counts[row, draw].tolist() == expected[:categories]


# The CPU makes every node's random bits at once from a total of 13, and before that one by one.
@pytest.mark.parametrize("total", [1, 3, 12, 13, 200])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_counts_in_long_rows_are_those_of_the_documented_tree(rows, total, device):
    weights, keys = torch.randint(9, (rows, 1000)), split(key(8), rows)
    counts = sample_counts(total, weights.to(device), key=keys.to(device))
    for row in range(rows):
        u = oracles.uniforms(keys[row], COUNTS, 1000)
        expected = split_by_the_rule(total, weights[row].tolist(), u, 0, 1024)
        assert counts[row].tolist() == expected[:1000]


@pytest.mark.parametrize("shape", [(1, 300001), (9001, 5), (40, 2000)], ids=str)
def test_threads_strides_and_neighbours_change_no_count(shape, set_threads):
    weights, keys = torch.rand(shape), split(key(9), shape[0])
    expected = sample_counts(10**7, weights, 2, key=keys)
    assert (expected.sum(-1) == 10**7).all()
    assert_same(sample_counts(10**7, weights[-1], 2, key=keys[-1]), expected[-1])
    for threads, other in enumerate(layouts_of(weights), 1):
        set_threads(threads)
        assert_same(sample_counts(10**7, other, 2, key=keys), expected)


def test_certain_outcomes(device):
    n = torch.tensor([0, 1, 50, 2**53], device=device).repeat(100)
    assert_same(sample_binomial(n, 1), n)
    assert not sample_binomial(n, 0).any() and not sample_negative_binomial(n, 1).any()
    assert not sample_negative_binomial(0, 1e-30, 400, key=key(1, device)).any()
    assert not sample_generalized_negative_binomial(0, n).any()
