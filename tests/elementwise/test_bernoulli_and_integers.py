"""`sample_bernoulli` and `sample_integers` beside rational arithmetic, and beside SciPy."""

import math
from fractions import Fraction

import numpy as np
import pytest
import scipy.stats
import torch

from tests import oracles
from tests.support import FLOATS, SIGNED, UNSIGNED, assert_same, layouts_of
from torchmx import sample_bernoulli, sample_integers, sample_uniform
from torchmx.random import key, split

KEY = key(29)


def expected_trials(p):
    return torch.tensor(
        [u < x for u, x in zip(oracles.bernoulli_uniforms(KEY, len(p)), p, strict=True)]
    )


@pytest.mark.parametrize("p", [0, 1, 0.5, 0.1, 255 / 256, 0.999, 1e-3, 1 - 2**-53, 5e-324])
def test_a_trial_compares_the_documented_number_with_p(p, device):
    n = 4100  # More than one tile.
    expected = expected_trials([p] * n)
    assert_same(sample_bernoulli(p, n, key=KEY.to(device)), expected)
    each = torch.full((n,), p, dtype=torch.float64, device=device)
    assert_same(sample_bernoulli(each, key=KEY), expected)


def test_the_last_bit_of_p_counts(device):
    """No affordable sample shows an error of 2^-53, so p is put on each side of each number."""
    numbers = oracles.bernoulli_uniforms(KEY, 3000)
    nearest = torch.tensor([float(u) for u in numbers], dtype=torch.float64)
    for p, outcome in (
        (nearest.nextafter(nearest * 0), False),
        (nearest.nextafter(nearest + 1), True),
    ):
        assert (sample_bernoulli(p.to(device), key=KEY) == outcome).all()
    assert_same(sample_bernoulli(nearest.to(device), key=KEY), expected_trials(nearest.tolist()))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32])
def test_any_dtype_and_layout_of_p_gives_the_same_trials(dtype, device):
    p = (torch.rand(37, 111) * 1.1).clamp(max=1).to(device, dtype)
    expected = expected_trials(p.flatten().tolist()).view(p.shape)
    for layout in layouts_of(p):
        assert_same(sample_bernoulli(layout, key=KEY), expected)
    for wanted in (*FLOATS, *SIGNED, *UNSIGNED):
        assert sample_bernoulli(p, (), wanted, key=KEY).tolist() == expected.tolist()


def rare_pvalue(trials, p):
    return scipy.stats.binomtest(int(trials.sum()), trials.numel(), p).pvalue


@pytest.mark.parametrize("p", [0.3, 1 / 300, 1e-5])
def test_trials_succeed_as_often_as_they_should(p, real_device):
    trials = sample_bernoulli(p, 2**25, key=KEY.to(real_device))
    assert rare_pvalue(trials, p) > oracles.FALSE_ALARM
    planted = sample_bernoulli(math.floor(p * 256) / 256, 2**25, key=KEY)  # By the lead alone.
    assert rare_pvalue(planted, p) < oracles.FALSE_ALARM


@pytest.mark.parametrize("bad", [-1e-300, 1 + 2**-52, math.nan, math.inf])
def test_a_bad_probability_is_named_or_marked(bad, device):
    p = torch.ones(3, 5000, dtype=torch.float64, device=device)
    p[1, 4321] = p[2, 7] = bad
    with pytest.raises(ValueError, match=r"p must be from 0 to 1, but p\[1, 4321\] is"):
        sample_bernoulli(p, 2)
    with pytest.raises(ValueError, match="sample_bernoulli: p must be from 0 to 1, but p is"):
        sample_bernoulli(bad, 0, key=KEY.to(device))
    assert_same(sample_bernoulli(p, check=False).view(torch.uint8), (p == 1).byte())
    assert_same(sample_bernoulli(p, (), "int8", check=False), (p == 1).char() * 2 - 1)
    assert_same(sample_bernoulli(p, (), "float16", check=False).isnan(), p != 1)


RANGES = [
    *((0, span) for span in (1, 2, 7, 10**8, 2**31 + 1, 2**32 - 1, 2**32, 2**32 + 1, 10**18)),
    *[(-5, 3), (2**63 - 4, 2**63 - 1), (-(2**63), 0), (-(2**63), 2**63 - 1), (-(2**62), 2**63 - 1)],
]


@pytest.mark.parametrize(("low", "high"), RANGES)
def test_an_integer_is_the_floor_of_the_documented_number_times_the_span(low, high, device):
    numbers = oracles.endless_uniforms(KEY, oracles.INTEGERS, 2003)
    expected = torch.tensor([low + math.floor(u * (high - low)) for u in numbers])
    assert_same(sample_integers(low, high, len(numbers), key=KEY.to(device)), expected)
    lows, highs = (torch.full(expected.shape, x, device=device) for x in (low, high))
    assert_same(sample_integers(lows, highs, key=KEY), expected)


def test_each_element_may_have_its_own_range(device):
    highs = (2 ** (torch.rand(3001, dtype=torch.float64) * 62.9)).long()
    lows = -torch.randint(2**62, (3001,)) >> torch.randint(63, (3001,))
    triples = zip(
        lows.tolist(),
        highs.tolist(),
        oracles.endless_uniforms(KEY, oracles.INTEGERS, 3001),
        strict=True,
    )
    expected = torch.tensor([low + math.floor(u * (high - low)) for low, high, u in triples])
    assert_same(sample_integers(lows.to(device), highs.to(device), key=KEY), expected)


def test_a_carry_from_the_fourth_word_is_found(device):
    """A span from the continued fraction of u puts u * span within 2^-62 of a whole number."""
    numbers = oracles.endless_uniforms(KEY, oracles.INTEGERS, 400)
    spans = [u.limit_denominator(2**63 - 1).denominator for u in numbers]
    expected = [math.floor(u * span) for u, span in zip(numbers, spans, strict=True)]
    by_three_words = [
        math.floor(Fraction(int(u * 2**96), 2**96) * n) for u, n in zip(numbers, spans, strict=True)
    ]
    assert expected != by_three_words
    assert sample_integers(0, torch.tensor(spans, device=device), key=KEY).tolist() == expected


def uniformity_pvalue(draws, span):
    """Of the top digit and the last two bits together."""
    draws = draws.cpu().numpy().astype(np.uint64)
    counts = np.bincount((draws // np.uint64(span // 12) * 4 + draws % 4).astype(int), minlength=48)
    return scipy.stats.chisquare(counts).pvalue


@pytest.mark.parametrize("span", [48, 96 * 10**6, 3 * 2**30, 3 * 2**61])
def test_integers_are_uniform_in_their_first_and_last_digits(span, real_device):
    draws = sample_integers(0, span, 2**20, key=KEY.to(real_device))
    assert uniformity_pvalue(draws, span) > oracles.FALSE_ALARM


def test_the_usual_shortcuts_fail_that_test():
    cast = sample_uniform(0, 96 * 10**6, 2**20, torch.float32, key=KEY).long()
    assert uniformity_pvalue(cast, 96 * 10**6) < oracles.FALSE_ALARM
    remainders = sample_integers(0, 2**32, 2**20, key=KEY) % (3 * 2**30)
    assert uniformity_pvalue(remainders, 3 * 2**30) < oracles.FALSE_ALARM


@pytest.mark.parametrize("dtype", [*FLOATS, *SIGNED[:3], *UNSIGNED[:3]])
def test_a_dtype_must_hold_the_whole_range(dtype, device):
    last = round(2 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max
    first = -last if dtype.is_floating_point else torch.iinfo(dtype).min
    keys = split(KEY, 3).to(device)
    drawn = sample_integers(first, last + 1, 999, dtype, key=keys)
    assert drawn.tolist() == sample_integers(first, last + 1, 999, key=keys).tolist()
    for ends in ((first - 1, 1), (0, last + 2)):
        with pytest.raises(ValueError, match=f"{dtype} does not hold every integer between"):
            sample_integers(*ends, 9, dtype, key=keys)


def test_a_bad_range_is_named_or_marked(device):
    highs = torch.tensor([[5, 9], [3, 4]], device=device)
    with pytest.raises(
        ValueError, match=r"low must be under high.* low is 3 and high\[1, 0\] is 3"
    ):
        sample_integers(3, highs, 2000)
    assert (sample_integers(3, highs, check=False) == -1).tolist() == [[0, 0], [1, 0]]
    past = torch.tensor([2**64 - 1], dtype=torch.uint64, device=device)
    for ends in ((-5, past), (past, 5)):
        with pytest.raises(ValueError, match="must be within int64"):
            sample_integers(*ends)
    with pytest.raises(ValueError, match="high is 9223372036854775808, which does not fit"):
        sample_integers(0, 2**63)
    with pytest.raises(TypeError, match="high, if not a tensor, must be an integer, but is 100"):
        sample_integers(0, 1e2)
    assert sample_integers(np.int64(2**62 + 1), np.uint64(2**62 + 2)) == 2**62 + 1
    with pytest.raises(TypeError, match="high must hold integers"):
        sample_integers(0, highs.float())
