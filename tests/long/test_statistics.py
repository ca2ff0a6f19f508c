"""A billion draws from each sampler, against SciPy's distributions.

Each case is a chi-square test with the false-alarm rate of `oracles.FALSE_ALARM`. It then tests its
counts against a slightly wrong distribution too, and fails unless that one is rejected.
"""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

import torchmx
from tests import oracles
from tests.shuffles.statistics import pair_tallies
from torchmx.random import fold_in, key, split

pytestmark = pytest.mark.long

DRAWS = 10**9
BATCH = 2 * 10**5  # Few enough to be tallied in the cache.


@pytest.fixture
def judge(request):
    def judge(draw, probabilities, total=DRAWS):
        """`draw` takes a key, and returns the count of each outcome in a batch of draws."""
        root = key(int.from_bytes(request.node.name.encode(), "little") % (2**61 - 1))
        observed = draw(root)
        for batch in range(1, math.ceil(total / observed.sum())):
            observed += draw(fold_in(root, batch))
        assert not observed[probabilities == 0].any()
        observed, right = observed[probabilities > 0], probabilities[probabilities > 0]
        # Odds are tilted by 0.1% either side of the median: a total variation of 5e-4 or less. Many
        # bins dilute that, so the test is also made on 32 groups of neighbours.
        wrong = right * np.where(right.cumsum() - right / 2 < 0.5, 1.001, 0.999)
        groups = np.unique(np.searchsorted(right.cumsum(), np.arange(32) / 32))

        def pvalue(expected):
            coarse = (np.add.reduceat(x, groups) for x in (observed, expected))
            both = oracles.chi_square_pvalue(observed, expected), oracles.chi_square_pvalue(*coarse)
            return min(2 * min(both), 1)

        found = pvalue(right), pvalue(wrong / wrong.sum())
        print(f"{observed.sum():,} draws: p = {found[0]:.3f}; if tilted, p = {found[1]:.0e}")
        assert found[0] > oracles.FALSE_ALARM > found[1]

    return judge


def batch_of(rows, draws):
    """Copies of the rows, along a new first dimension."""
    return rows.expand(max(BATCH // draws // len(rows), 1), *rows.shape).contiguous()


def tally(outcomes, bins):
    return np.bincount(outcomes.cpu().numpy().ravel(), minlength=bins)


def by_row(samples, categories):
    """The counts of each row's categories, row after row."""
    rows = samples.shape[-2]
    starts = torch.arange(rows, device=samples.device)[:, None] * categories
    return tally(samples.add_(starts), rows * categories)


def skewed(rows, categories):
    """Weights over six powers of ten, in no order, with a zero in each row."""
    weights = 10 ** (-6 * torch.rand(rows, categories) ** 2)
    weights[:, categories // 3] = 0
    return weights


def normalized(weights):
    weights = np.asarray(weights, np.float64)
    return (weights / weights.sum(-1, keepdims=True)).ravel() / len(weights)


@pytest.mark.parametrize(
    ("rates", "draws"),
    [
        *(([rate], 1) for rate in [0.3, 3.5, 11.5, 12.5, 150.0, 4e4, 1e9, 1e18]),
        ([0.01, 700.0, 2.0, 30.0, 1e6, 0.7, 9.0], 1),  # Neighbours take different methods.
        ([0.3, 40.0, 5e3], 10**5),
    ],
    ids=str,
)
def test_poisson(rates, draws, judge, real_device):
    # Bins of a power of two, at most a thirtieth of a deviation wide, out to six deviations.
    rates = torch.tensor(rates)
    exact = rates.double().numpy()
    shifts = np.maximum(np.log2(np.sqrt(exact) / 30), 0).astype(np.int64)
    lows = np.maximum(exact.astype(np.int64) - (6 * np.sqrt(exact)).astype(np.int64), 0)
    bins = 800
    probabilities = [
        np.diff([0, *oracles.poisson_cdf(low + (np.arange(1, bins) << shift) - 1, rate), 1])
        for rate, low, shift in zip(exact, lows, shifts, strict=True)
    ]
    # Far out, differences of the distribution function round to zero.
    probabilities = np.maximum(probabilities, 1e-17)
    lam = batch_of(rates, draws).to(real_device)
    lows, shifts = (torch.tensor(x, device=real_device)[:, None] for x in (lows, shifts))

    def draw(key):
        counts = torchmx.sample_poisson(lam, draws, torch.int64, key=key)
        return by_row(counts.sub_(lows).bitwise_right_shift_(shifts).clamp_(0, bins - 1), bins)

    judge(draw, normalized(probabilities))


@pytest.mark.parametrize(("categories", "draws"), [(5, 1), (18, 4), (3000, 200), (128256, 10**6)])
def test_multinomial(categories, draws, judge, real_device):
    weights = skewed(2, categories)
    batch = batch_of(weights, draws).to(real_device)
    judge(
        lambda key: by_row(torchmx.sample_multinomial(batch, draws, key=key), categories),
        normalized(weights),
    )


@pytest.mark.parametrize(
    ("categories", "draws", "filters"),
    [
        (6, 1, {}),
        (50257, 10**5, {"temperature": 0.7}),
        (50257, 10**5, {"temperature": 1.3, "top_p": 0.9}),
        (50257, 10**4, {"top_k": 500, "top_p": 0.95, "min_p": 0.01}),
    ],
    ids=str,
)
def test_logits(categories, draws, filters, judge, real_device):
    logits = 3 * torch.randn(2, categories)
    batch = batch_of(logits, draws).to(real_device)
    judge(
        lambda key: by_row(
            torchmx.sample_categorical(batch, draws, **filters, key=key), categories
        ),
        normalized(np.exp([oracles.filtered_log_probs(row, **filters) for row in logits])),
    )


def test_ordered_draws_without_replacement(judge, real_device):
    """The outcome is the whole ordered sample of four from six, so a billion are 2.5e8 of those."""
    weights = np.array([8, 0.01, 3, 1, 20, 0.3], np.float32).astype(np.float64)
    probabilities = np.zeros((6,) * 4)
    for order in itertools.permutations(range(6), 4):
        drawn = weights[list(order)]
        probabilities[order] = np.prod(drawn / (weights.sum() - drawn.cumsum() + drawn))
    batch = torch.tensor(weights, dtype=torch.float32, device=real_device).repeat(BATCH // 4, 1)
    digits = 6 ** torch.arange(3, -1, -1, device=real_device)
    judge(
        lambda key: tally((torchmx.multinomial(batch, 4, key=key) * digits).sum(-1), 6**4),
        probabilities.ravel(),
        DRAWS // 4,
    )


@pytest.mark.parametrize("categories", [7, 10**5])
def test_alias(categories, judge, real_device):
    weights = skewed(1, categories)
    sampler = torchmx.AliasSampler(weights[0]).to(real_device)
    judge(lambda key: tally(sampler.sample(BATCH, key=key), categories), normalized(weights))


# Positive floats are tallied by exponent and first seven bits, so a tail is seen on a log scale.
DROPPED_BITS = 16
FLOAT_BINS = 0x7F800000 >> DROPPED_BITS  # Those of infinity.


def tally_floats(draws):
    return tally(draws.view(torch.int32) >> DROPPED_BITS, FLOAT_BINS)


def float_probabilities(oracle):
    edges = (np.arange(FLOAT_BINS + 1, dtype=np.int32) << DROPPED_BITS).view(np.float32)
    return between(edges.astype(np.float64), oracle)


def between(edges, oracle):
    """The probability of each interval, from whichever tail keeps its digits."""
    below, above = oracle.cdf(edges), oracle.sf(edges)
    return np.maximum(np.where(below[1:] < 0.5, np.diff(below), -np.diff(above)), 0)


def batches_of(parameters, device):
    return [torch.full((BATCH,), float(x), device=device) for x in parameters]


@pytest.mark.parametrize(
    ("name", "parameters", "oracle"),
    [
        ("uniform", (0, 3), stats.uniform(0, 3)),
        ("exponential", (2.5,), stats.expon(scale=0.4)),
        ("normal", (8, 1), stats.norm(8)),
        *(
            ("truncated_normal", (mu, 1, 1, high), stats.truncnorm(1 - mu, high - mu, mu))
            # A draw may be rounded to `high`, so that is inside a bin.
            for mu, high in [(3, 4.984375), (-4, math.inf), (-39, 1.5)]
        ),
        *(("gamma", (alpha, 2), stats.gamma(alpha, scale=2)) for alpha in (0.375, 1, 6.5, 1000)),
        *(("beta", pair, stats.beta(*pair)) for pair in [(0.5, 0.75), (2, 40)]),
    ],
    ids=lambda x: str(x) if isinstance(x, str | tuple) else "",
)
def test_continuous(name, parameters, oracle, judge, real_device):
    sample = getattr(torchmx, f"sample_{name}")
    given = batches_of(parameters, real_device)
    judge(lambda key: tally_floats(sample(*given, key=key)), float_probabilities(oracle))


def judge_counts(judge, draw, oracle, total=DRAWS):
    """In at most 4,096 bins of equal width. The outer two take the far tails."""
    low, high = int(oracle.ppf(1e-12)), int(oracle.isf(1e-12))
    shift = max((high - low).bit_length() - 12, 0)
    bins = ((high - low) >> shift) + 1
    edges = np.array([-1, *(low + (np.arange(1, bins) << shift) - 1), np.inf])
    judge(
        lambda key: tally(((draw(key) - low) >> shift).clamp_(0, bins - 1), bins),
        between(edges, oracle),
        total,
    )


@pytest.mark.parametrize(
    ("name", "parameters", "oracle"),
    [
        *(
            ("binomial", pair, stats.binom(*pair))
            for pair in [(9, 0.25), (700, 2**-7), (1000, 0.875), (10**7, 0.5)]
        ),
        *(("negative_binomial", pair, stats.nbinom(*pair)) for pair in [(0.5, 0.125), (8, 0.5)]),
        ("generalized_negative_binomial", (300, 0.25), stats.nbinom(4, 4 / 304)),
    ],
    ids=lambda x: str(x) if isinstance(x, str | tuple) else "",
)
def test_discrete(name, parameters, oracle, judge, real_device):
    sample = getattr(torchmx, f"sample_{name}")
    given = batches_of(parameters, real_device)
    judge_counts(judge, lambda key: sample(*given, dtype=torch.int64, key=key), oracle)


@pytest.mark.parametrize("p", [0.3, 0.9])
def test_bernoulli(p, judge, real_device):
    """The outcome is eight neighbours together, of which there are 2.5e8."""
    successes = np.array([i.bit_count() for i in range(256)])

    def draw(key):
        trials = torchmx.sample_bernoulli(p, 8 * BATCH, key=key.to(real_device))
        return np.bincount(np.packbits(trials.cpu().numpy()), minlength=256)

    judge(draw, p**successes * (1 - p) ** (8 - successes), DRAWS // 4)


@pytest.mark.parametrize("factor", [1, 97_001, 3 * 2**20, 3 * 2**51])
def test_integers(factor, judge, real_device):
    """Under 1024 times the factor. The outcome is the first ten bits, and the last."""

    def draw(key):
        x = torchmx.sample_integers(0, 1024 * factor, BATCH, key=key.to(real_device))
        return tally(x // factor * 2 + (x % factor & 1), 2048)

    judge(draw, normalized([[factor - factor // 2, factor // 2] * 1024]))


def test_shuffles(judge, real_device):
    """The outcome is a whole order of five."""
    probabilities = np.zeros((5,) * 5)
    probabilities[tuple(np.array([*itertools.permutations(range(5))]).T)] = 1 / 120
    digits = 5 ** torch.arange(4, -1, -1, device=real_device)

    def draw(key):
        orders = torchmx.permutation(5, key=split(key.to(real_device), BATCH // 5))
        return tally((orders * digits).sum(-1), 5**5)

    judge(draw, probabilities.ravel(), DRAWS // 5)


@pytest.mark.parametrize("n", [1025, 2049, 2**18 + 1, 2**24 + 1, 2**35 + 10**9])
def test_the_cipher(n):
    """Five places of each of 1e8 permutations."""
    totals = 0
    for batch in range(DRAWS // 10 // BATCH):
        keys = split(fold_in(key(n), batch), BATCH)
        at = functools.partial(torchmx.permutation, n, key=keys)
        tallies, expected = zip(*pair_tallies(lambda i, at=at: at(index=i), n), strict=True)
        totals = totals + np.concatenate(tallies)
    observed = np.split(totals, np.cumsum([len(x) for x in expected])[:-1])
    found = [oracles.chi_square_pvalue(*pair) for pair in zip(observed, expected, strict=True)]
    print(f"the least of {len(found)} p-values is {min(found):.3f}")
    assert min(found) * len(found) > oracles.FALSE_ALARM


@pytest.mark.parametrize("replacement", [False, True])
def test_weighted_segments(replacement, judge, real_device):
    """The outcome is an ordered pair from six."""
    weights = np.array([8, 0.01, 3, 1, 20, 0.3])
    shares = weights / weights.sum()
    both = np.outer(shares, shares)
    both = both if replacement else (both - np.diag(shares**2)) / (1 - shares[:, None])
    offsets = torch.arange(BATCH // 4 + 1, device=real_device) * 6
    given = torch.tensor(weights, device=real_device).repeat(BATCH // 4)

    def draw(key):
        places = torchmx.sample_segments(offsets, 2, given, replacement=replacement, key=key)[0] % 6
        return tally(places[::2] * 6 + places[1::2], 36)

    judge(draw, both.ravel(), DRAWS // 5)


def test_dirichlet(judge, real_device):
    """A sum of shares has a beta distribution. A billion shares are 2.5e8 rows."""
    alpha = torch.tensor([0.5, 3, 0.25, 7], device=real_device).repeat(BATCH, 1)
    judge(
        lambda key: tally_floats(torchmx.sample_dirichlet(alpha, key=key)[:, ::2].sum(-1)),
        float_probabilities(stats.beta(0.75, 10)),
        DRAWS // 4,
    )


@pytest.mark.parametrize("total", [12, 5000])
def test_counts(total, judge, real_device):
    """A sum of counts has a binomial distribution. A billion counts are 2.5e8 rows."""
    weights = torch.tensor([1.0, 8, 4, 3], device=real_device).repeat(BATCH, 1)
    judge_counts(
        judge,
        lambda key: torchmx.sample_counts(total, weights, key=key)[:, ::2].sum(-1),
        stats.binom(total, 5 / 16),
        DRAWS // 4,
    )
