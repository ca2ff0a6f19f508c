"""The draws of the continuous samplers, against the documented streams and SciPy."""

import functools
import math

import mpmath
import numpy as np
import pytest
import scipy.stats
import torch

from tests import oracles
from tests.support import FLOATS, assert_same
from torchmx import sample_exponential, sample_normal, sample_uniform
from torchmx.random import key

UNIFORM, EXPONENTIAL, NORMAL = 12, 13, 14


@functools.cache
def words(seed, stream, n, word):
    blocks = oracles.blocks(key(seed), stream + 256 * word, np.arange(n // 4))
    return np.stack(blocks, axis=1).flatten()


def exact_uniforms(seed, stream, n, places):
    """All 96 bits, of which a draw may use fewer."""
    parts = [words(seed, stream, n, word)[places].tolist() for word in range(3)]
    return [mpmath.mpf(a << 64 | b << 32 | c) / 2**96 for a, b, c in zip(*parts, strict=True)]


INVERSES = {
    "uniform": (UNIFORM, lambda n, **k: sample_uniform(0, 3, n, **k), lambda u: 3 * u),
    "uniform below zero": (UNIFORM, lambda n, **k: sample_uniform(-1, 0, n, **k), lambda u: u - 1),
    "exponential": (
        EXPONENTIAL,
        lambda n, **k: sample_exponential(0.3, n, **k),
        lambda u: -mpmath.log1p(-u) / mpmath.mpf(0.3),
    ),
    "normal": (
        NORMAL,
        lambda n, **k: sample_normal(0, 2, n, **k),
        lambda u: mpmath.sqrt(8) * mpmath.erfinv(2 * u - 1),
    ),
}


@pytest.mark.parametrize("name", INVERSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_draw_inverts_its_uniform_number_in_the_middle_and_at_both_ends(name, dtype, device):
    stream, draw, inverse = INVERSES[name]
    n = 2**20
    by_size = np.argsort(words(1, stream, n, 0))
    places = np.concatenate([by_size[:400], by_size[-400:], np.arange(1000)])
    drawn = draw(n, dtype=dtype, key=key(1, device)).cpu()[places].tolist()
    with mpmath.workprec(200):
        for x, u in zip(drawn, exact_uniforms(1, stream, n, places), strict=True):
            tolerance = 4 * torch.finfo(dtype).eps * abs(inverse(u))
            if stream == NORMAL:  # Near the median it is u that is rounded.
                tolerance += 2 * torch.finfo(dtype).eps
            if dtype is torch.float32 and min(u, 1 - u) > 2**-16:  # There, one word is read.
                tolerance += abs(inverse(u + mpmath.mpf(2) ** -32) - inverse(u))
            assert abs(x - inverse(u)) <= tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mixed_parameters_follow_their_distributions(dtype, real_device):
    n, options = 2**22, {"dtype": dtype, "key": key(2, real_device)}
    scale = 10 ** (torch.rand(n, dtype=torch.float64, device=real_device) * 68 - 34)
    waits = (sample_exponential(scale, **options) * scale).cpu()
    assert oracles.uniform_pvalue(scipy.stats.expon.cdf(waits)) > oracles.FALSE_ALARM
    assert oracles.uniform_pvalue(scipy.stats.expon.cdf(waits * 1.01)) < oracles.FALSE_ALARM
    shares = ((sample_uniform(-scale, 2 * scale, **options) / scale + 1) / 3).cpu()
    assert oracles.uniform_pvalue(shares) > oracles.FALSE_ALARM


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_narrow_results_are_the_float64_ones_rounded(dtype, device):
    """But for the few that float32's own error carries over a boundary."""
    lam = 10 ** (torch.rand(20011, device=device) * 9 - 3)
    for draw in (
        functools.partial(sample_exponential, lam),
        functools.partial(sample_uniform, -9, 7),
    ):
        wide = draw(2, torch.float64, key=key(3, device))
        info, error = torch.finfo(dtype), (draw(2, dtype, key=key(3, device)) - wide).abs()
        steps = error / (wide.abs().clamp(min=info.tiny) * info.eps + 1e-6 * wide.abs().mean())
        assert steps.max() < 3 and (steps > 0.51).double().mean() < 0.02


def numbers_of(dtype, low, high):
    """Those in [low, high), for a range that holds few."""
    x, found = torch.tensor(low, dtype=torch.float64).to(dtype), []
    up = torch.tensor(math.inf, dtype=dtype)
    while x.item() < high:
        found += [x.item()] * (x.item() >= low)
        x = torch.nextafter(x, up)
    return found


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("centre", [1, -1, 1024, -0.75, 0, "tiny", "max"])
@pytest.mark.parametrize(("under", "over"), [(0, 1), (3, 2), (2.3, 1.6), (0.2, 0.4)])
def test_a_range_of_a_few_numbers_gives_those_and_no_others(dtype, centre, under, over, device):
    info = torch.finfo(dtype)
    centre = {"tiny": info.tiny, "max": info.max * (1 - 8 * info.eps)}.get(centre, centre)
    centre = torch.tensor(centre, dtype=dtype).item()
    step = max(abs(centre), info.tiny) * info.eps
    low, high = centre - under * step, centre + over * step
    allowed = numbers_of(dtype, low, high) or [low]  # In float64 the range may have closed.
    drawn = sample_uniform(low, high, 999, dtype, key=key(4, device))
    # The last is left out if it is `high` as rounded, so that `drawn < high` holds in torch too.
    if len(allowed) > 1:
        assert (drawn < high).all()
        allowed = [x for x in allowed if torch.tensor(x, dtype=dtype) < high]
    assert drawn.unique().tolist() == allowed


def test_bounds_finer_than_float32_keep_each_numbers_share(device):
    low, high, step = 2**20 + 0.05, 2**20 + 0.95, 0.125
    drawn = sample_uniform(low, high, 2**18, "float32", key=key(5, device)).cpu().double()
    observed = ((drawn - 2**20) / step).long().bincount()[1:].numpy()
    edges = np.array([0.05, *(np.arange(1.5, 7) * step), 0.95])
    assert oracles.chi_square_pvalue(observed, np.diff(edges) / 0.9) > oracles.FALSE_ALARM


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_widest_range_does_not_overflow(dtype, device):
    largest = torch.finfo(dtype).max
    shares = sample_uniform(-largest, largest, 999, dtype, key=key(6, device)).double() / largest
    expected = sample_uniform(-1, 1, 999, torch.float64, key=key(6, device))
    torch.testing.assert_close(shares, expected, rtol=0, atol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", FLOATS)
def test_equal_bounds_give_that_number(dtype, device):
    bounds = torch.tensor([0.1, -3, 0, 1e-42, 6e4], dtype=torch.float64, device=device).repeat(300)
    assert_same(sample_uniform(bounds, bounds, dtype=dtype), bounds.to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_wait_is_never_zero(dtype, device):
    assert (sample_exponential(1.7e308, 999, dtype, key=key(7, device)) > 0).all()


@pytest.mark.parametrize("given", [torch.float64, torch.int64, torch.int16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_only_the_value_of_a_parameter_counts_and_not_its_dtype(given, dtype, device):
    low, options = -torch.arange(1.0, 1500, device=device), {"dtype": dtype, "key": key(8, device)}
    expected = sample_uniform(low, 3, **options)
    assert_same(
        sample_uniform(low.to(given), torch.tensor(3).to(low.device, given), **options), expected
    )
    assert_same(
        sample_exponential((-low).to(given), **options), sample_exponential(-low, **options)
    )
