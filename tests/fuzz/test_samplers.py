"""At any size, layout and mix of values, a draw follows from its uniform number as documented."""

import math

import numpy as np
import scipy.special
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchmx
from tests import oracles
from tests.support import FLOATS, layouts_of

# Kernels change method, and leave ragged ends, beside powers of two.
SIZES = st.integers(1, 40) | st.builds(
    lambda power, step: 2**power + step, st.integers(4, 17), st.integers(-3, 3)
)
KEYS = st.tuples(*[st.integers(-(2**63), 2**63 - 1)] * 2).map(torch.tensor)
THREADS = st.sampled_from([1, 2, 5])
ROOM = 2**17 + 3  # The most elements of an input or a result.
BAD = [-1.0, math.nan, math.inf]


@st.composite
def batches(draw, exponents, specials):
    """Rows of magnitudes from a range of powers of ten, with special values strewn in."""
    width = draw(SIZES)
    rows = min(draw(SIZES), ROOM // width)
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    low, high = sorted(draw(st.sampled_from(exponents)) for _ in range(2))
    values = 10.0 ** random.uniform(low, high, (rows, width))
    for special in draw(st.lists(st.sampled_from(specials), max_size=2)):
        share = draw(st.sampled_from([0, 0.01, 0.9]))
        values[random.random(values.shape) < share] = special
        values.flat[draw(st.sampled_from([0, -1, values.size // 2]))] = special
    return torch.from_numpy(values).to(draw(st.sampled_from([torch.float32, *FLOATS])))


def laid_out(data, tensor, device):
    tensor = tensor.to(device)
    return [tensor, *layouts_of(tensor)][data.draw(st.sampled_from([0, 0, 0, 1, 2, 3, 4]))]


def bad_rows(weights):
    return ~((weights >= 0) & (weights < math.inf)).all(-1) | ~(weights > 0).any(-1)


def assert_inverts(weights, samples, uniforms, tolerance):
    """For good rows: each number lies in its sample's step of the distribution function."""
    shares = weights / weights.max(-1, keepdims=True)
    shares /= shares.sum(-1, keepdims=True)
    assert (samples >= 0).all() and (np.take_along_axis(weights, samples, -1) > 0).all()
    ends = np.take_along_axis(shares.cumsum(-1), samples, -1)
    assert (uniforms <= ends + tolerance).all()
    assert (uniforms >= ends - np.take_along_axis(shares, samples, -1) - tolerance).all()


def assert_wins_the_race(log_weights, samples, uniforms, tolerance):
    scores = log_weights - np.log(-np.log1p(-uniforms))
    assert (samples >= 0).all() and (np.diff(np.sort(samples)) > 0).all()
    best = -np.sort(-scores)[..., : samples.shape[-1]]
    np.testing.assert_allclose(np.take_along_axis(scores, samples, -1), best, atol=tolerance)


def test_poisson_counts_invert_the_distribution(real_device, set_threads, fuzzing):
    @fuzzing(50)
    @given(
        batches([-9, -1, 0, 1, 2, 4, 9, 17.9], [0.0, 12.0, 2e18, *BAD]), KEYS, THREADS, st.data()
    )
    def check(lam, key, threads, data):
        set_threads(threads)
        draws = min(data.draw(st.just(1) | SIZES), ROOM // lam.numel())
        given = laid_out(data, lam, real_device)
        counts = torchmx.sample_poisson(given, draws, torch.int64, key=key, check=False)
        counts, rates = counts.cpu().numpy().ravel(), lam.double().numpy().repeat(draws)
        good = (rates >= 0) & (rates <= 1e18)
        assert ((counts == -1) == ~good).all()
        u = oracles.uniforms(key, oracles.POISSON, len(counts))
        small, large = good & (rates < 1e5), good & (rates >= 1e5)
        below, above = (scipy.stats.poisson.cdf(counts[small] - i, rates[small]) for i in (1, 0))
        assert ((below - 1e-7 <= u[small]) & (u[small] <= above + 1e-7)).all()
        # SciPy drifts at large rates, where the Cornish-Fisher quantile is within a count.
        z, root = scipy.special.ndtri(u[large]), np.sqrt(rates[large])
        excess = counts[large] - rates[large].astype(np.int64) - rates[large] % 1
        assert (abs(excess - z * root - (z * z - 1) / 6) < 0.6 + 1e-6 * root).all()

    check()


def test_draws_from_weights_invert_the_distribution(real_device, set_threads, fuzzing):
    @fuzzing(80)
    @given(batches([-44, -8, -1, 0, 0, 4, 38], [0.0, 0.0, 1.0, *BAD]), KEYS, THREADS, st.data())
    def check(weights, key, threads, data):
        set_threads(threads)
        draws = min(data.draw(st.just(1) | SIZES), ROOM // len(weights))
        given = laid_out(data, weights, real_device)
        samples = torchmx.sample_multinomial(given, draws, key=key, check=False).cpu().numpy()
        weights = weights.double().numpy()
        bad = bad_rows(weights)
        assert (samples[bad] == -1).all()
        u = oracles.uniforms(key, oracles.MULTINOMIAL, samples.size).reshape(samples.shape)
        assert_inverts(weights[~bad], samples[~bad], u[~bad], 1e-9)

    check()


def test_draws_without_replacement_win_the_race(real_device, set_threads, fuzzing):
    @fuzzing(50)
    @given(batches([-44, -8, -1, 0, 0, 4, 38], [0.0, 0.0, 1.0, *BAD]), KEYS, THREADS, st.data())
    def check(weights, key, threads, data):
        set_threads(threads)
        draws = max(min(data.draw(SIZES), weights.shape[1]), 2)
        given = laid_out(data, weights, real_device)
        samples = torchmx.multinomial(given, draws, key=key, check=False).cpu().numpy()
        weights = weights.double().numpy()
        bad = bad_rows(weights) | ((weights > 0).sum(-1) < draws)
        assert (samples[bad] == -1).all()
        u = oracles.uniforms(key, oracles.RACE, weights.size).reshape(weights.shape)
        if not bad.all():
            with np.errstate(divide="ignore"):
                assert_wins_the_race(np.log(weights[~bad]), samples[~bad], u[~bad], 1e-6)

    check()


FILTERS = st.fixed_dictionaries(
    {"temperature": st.sampled_from([1.0, 0.0, 0.3, 7.0])},
    optional={"top_k": SIZES, "top_p": st.floats(0.01, 0.99), "min_p": st.floats(0.001, 0.99)},
)


def test_draws_from_logits_follow_the_filtered_distribution(real_device, set_threads, fuzzing):
    @fuzzing(80)
    @given(batches([-3, 0, 0.5, 1], [-math.inf, 0.0, 3.0, *BAD]), FILTERS, KEYS, THREADS, st.data())
    def check(logits, filters, key, threads, data):
        set_threads(threads)
        replacement = data.draw(st.booleans())
        draws = min(data.draw(st.just(1) | SIZES), ROOM // len(logits))
        given = laid_out(data, logits, real_device)
        samples = torchmx.sample_categorical(
            given, draws, **filters, replacement=replacement, key=key, check=False
        )
        samples, logits = samples.cpu().numpy(), logits.double().numpy()
        stream, like = (oracles.MULTINOMIAL, samples) if replacement else (oracles.RACE, logits)
        u = oracles.uniforms(key, stream, like.size).reshape(like.shape)
        bad = ~(logits < math.inf).all(-1) | (logits == -math.inf).all(-1)
        assert (samples[bad] == -1).all()
        good = np.flatnonzero(~bad)
        for row in {*good[:4], *good[-4:], *good[:: len(good) // 8 + 1]}:
            # Rounding decides a category that is at a filter's very edge.
            tight, loose = (
                oracles.filtered_log_probs(
                    logits[row], **{k: v * scale if "_p" in k else v for k, v in filters.items()}
                )
                for scale in (1 - 1e-6, 1 + 1e-6)
            )
            if not np.array_equal(tight, loose):
                continue
            if replacement:
                assert_inverts(np.exp(tight), samples[row], u[row], 1e-5)
            elif np.isfinite(tight).sum() < draws:
                assert (samples[row] == -1).all()
            else:
                assert_wins_the_race(tight, samples[row], u[row], 1e-4)

    check()
