"""The documented streams and distributions, worked out without torchmx."""

import bisect
import itertools
from fractions import Fraction

import mpmath
import numpy as np
import scipy.special
import scipy.stats

SPLIT, FOLD_IN, POISSON, MULTINOMIAL, RACE, ALIAS, RACE_LEADS = 0, 1, 2, 4, 6, 8, 10
TRUNCATED_NORMAL, BERNOULLI, INTEGERS, SHUFFLE, CIPHER, SEGMENT_RACE = range(28, 34)
LOW = np.uint64(2**32 - 1)

# A correct sampler fails a test once in a million seeds: investigate, do not reseed.
FALSE_ALARM = 1e-6


def philox(counter, key):
    """Philox4x32-10 on four and two 32-bit words, each a number or an array."""
    c0, c1, c2, c3 = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    k0, k1 = (np.uint64(word) for word in key)
    for _ in range(10):
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & LOW, (p0 >> 32) ^ c3 ^ k1, p0 & LOW
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & LOW, (k1 + np.uint64(0xBB67AE85)) & LOW
    return c0, c1, c2, c3


def blocks(key, stream, indices):
    first, second = (word % 2**64 for word in key.tolist())
    upper = (second + stream * 0x9E3779B97F4A7C15) % 2**64
    indices = np.asarray(indices, np.uint64)
    counter = (indices & LOW, indices >> 32, upper % 2**32, upper >> 32)
    return philox(counter, (first % 2**32, first >> 32))


def race_heads(key, draws, words):
    leads = np.stack(blocks(key, RACE_LEADS, draws // 16), axis=-1).astype("<u4").view(np.uint8)
    return leads[np.arange(len(draws)), draws % 16].astype(np.uint64) << 24 | words >> 8


def words(key, stream, n):
    return np.stack(blocks(key, stream, np.arange((n + 3) // 4)), axis=1).flatten()[:n]


def heads_and_extensions(key, stream, n):
    heads = words(key, stream, n)
    if stream == RACE:
        heads = race_heads(key, np.arange(n), heads)
    low, high, _, _ = blocks(key, stream + 1, np.arange(n))
    return heads, high << 32 | low


def uniforms(key, stream, n):
    heads, extensions = heads_and_extensions(key, stream, n)
    return (heads + extensions / 2.0**64) / 2.0**32


def exact_uniforms(key, stream, n):
    pairs = zip(*heads_and_extensions(key, stream, n), strict=True)
    return [Fraction(int(head) << 64 | int(extension), 2**96) for head, extension in pairs]


def endless_uniforms(key, stream, n, first=0):
    """Numbers that have as many 32-bit digits as it takes. Six are plenty for a test."""
    digits = [words(key, stream + 256 * place, n).astype(object) for place in range(first, 6)]
    joined = sum(x << 32 * place for place, x in enumerate(reversed(digits)))
    return [Fraction(x, 2 ** (32 * len(digits))) for x in joined]


def bernoulli_uniforms(key, n):
    leads = words(key, BERNOULLI, n // 4 + 1).astype("<u4").view(np.uint8)[:n].tolist()
    rests = endless_uniforms(key, BERNOULLI, n, first=1)
    return [(lead + rest) / 256 for lead, rest in zip(leads, rests, strict=True)]


def enciphered(keys, n, places, pairs=None):
    """For a tensor of keys, in shape (keys, places)."""
    bits = (n - 1).bit_length()
    low_bits = bits // 2
    factor_bits = bits - low_bits if bits <= 24 else 8 if bits <= 36 else 0
    zeros = bits - low_bits - factor_bits
    factor = (n - 1 >> low_bits + zeros) + 1
    first, second = keys.numpy().view(np.uint64).T[..., None]
    upper = second + np.uint64(CIPHER * 0x9E3779B97F4A7C15 % 2**64)
    rounds = [
        philox((i, 0, upper & LOW, upper >> 32), (first & LOW, first >> 32))
        for i in range(pairs or (4 if bits > 18 else 6))
    ]

    def hashed(x, a, b):
        x = (x ^ a) * np.uint64(0xD2511F53) & LOW
        return (x ^ x >> 16) * (b | 1) & LOW

    x, is_open = np.array(places, np.uint64), np.array(True)
    while is_open.any():
        high, low = x >> low_bits, x % 2**low_bits
        for a, b, c, d in rounds:
            low = (low + (hashed(high, a, b) >> 32 - low_bits)) % 2**low_bits
            step = (hashed(low, c, d) >> factor_bits) * factor >> 32 - factor_bits - zeros
            high = (high + step) % (factor << zeros)
        x = np.where(is_open, high << low_bits | low, x)
        is_open = x >= n
    return x.astype(np.int64)


def permuted(key, n, places):
    if n > 1024:
        return enciphered(key[None], n, list(places))[0].tolist()
    deck = list(range(n))
    for i, u in enumerate(endless_uniforms(key, SHUFFLE, n)):
        j = i + int(u * (n - i))
        deck[i], deck[j] = deck[j], deck[i]
    return [deck[place] for place in places]


def categories_for(weights, exact):
    """Inverts one row's distribution at each uniform number, with no rounding at all."""
    sums = list(itertools.accumulate(map(Fraction, weights)))
    return [bisect.bisect_right(sums, u * sums[-1]) for u in exact]


def filtered_log_probs(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """One row in float64, by a stable sort and one filter after another."""
    scores = np.asarray(logits, np.float64).copy()
    order = np.argsort(-scores, kind="stable")
    if temperature == 0:
        scores[order[1:]] = -np.inf
    scores = (scores - scores.max()) / (temperature or 1)
    if top_k and top_k < len(scores):
        scores[scores < scores[order[top_k - 1]]] = -np.inf
    if top_p is not None and top_p < 1:
        before = np.cumsum(scipy.special.softmax(scores)[order])[:-1]
        scores[order[1:][before >= top_p]] = -np.inf
    if min_p:
        scores[np.exp(scores) < min_p] = -np.inf
    return scipy.special.log_softmax(scores)


def race_order(log_weights, uniform):
    """The categories of positive weight, in the order of drawing without replacement."""
    scores = log_weights - np.log(-np.log1p(-uniform))
    return np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]


def poisson_cdf(k, rate):
    """SciPy's, but its tails drift past rate 1e5. There Temme's uniform expansion takes over."""
    if rate < 1e5:
        return scipy.stats.poisson.cdf(k, rate)
    return np.array([float(large_poisson_cdf(int(count), rate)) for count in k])


def large_poisson_cdf(k, rate):
    """To a relative error of about rate^-1.5 in either tail (DLMF 8.12)."""
    with mpmath.workdps(80):
        a = mpmath.mpf(k + 1) + mpmath.mpf(10) ** -12  # The formula is 0 / 0 at a = rate.
        mu = rate / a - 1
        eta = mpmath.sign(mu) * mpmath.sqrt(2 * (mu - mpmath.log1p(mu)))
        z = eta * mpmath.sqrt(a)
        return mpmath.ncdf(-z) + mpmath.npdf(z) / mpmath.sqrt(a) * (1 / mu - 1 / eta)


def chi_square_pvalue(observed, probabilities):
    """Bins that expect under 20 draws are merged with the next."""
    expected = np.asarray(probabilities) * observed.sum()
    starts, gathered = [0], 0
    for i, amount in enumerate(expected):
        gathered += amount
        if gathered >= 20:
            starts.append(i + 1)
            gathered = 0
    assert len(starts) > 2, "too few bins for a test"
    observed, expected = (np.add.reduceat(x, starts[:-1]) for x in (observed, expected))
    return scipy.stats.chi2.sf(((observed - expected) ** 2 / expected).sum(), len(observed) - 1)


def poisson_pvalue(counts, rate):
    """64 bins of about equal probability, and finer ones out to five deviations in each tail."""
    tails = np.arange(2.5, 5.1, 0.25)
    z = np.concatenate([-tails, scipy.stats.norm.ppf(np.arange(1, 64) / 64), tails])
    offsets = np.round(z * rate**0.5 + z * z / 6).astype(np.int64)
    edges = np.unique(np.maximum(int(rate) + offsets, 0))
    observed = np.bincount(np.searchsorted(edges, counts), minlength=len(edges) + 1)
    return chi_square_pvalue(observed, np.diff([0, *poisson_cdf(edges, rate), 1]))


def uniform_pvalue(probabilities):
    """Of numbers that should be uniform, in bins that reach 4.5 deviations into each tail."""
    edges = scipy.stats.norm.cdf(np.linspace(-4.5, 4.5, 73))
    observed = np.bincount(
        np.searchsorted(edges, np.asarray(probabilities)), minlength=len(edges) + 1
    )
    return chi_square_pvalue(observed, np.diff([0, *edges, 1]))


def cdf_pvalue(draws, edges, cdf):
    """Of the draws between each two edges. A draw on an edge counts as under it."""
    edges = np.unique(edges)
    observed = np.diff([0, *np.searchsorted(np.sort(draws), edges, "right"), len(draws)])
    return chi_square_pvalue(observed, np.diff([0, *cdf(edges), 1]))


def mixed_poisson_pvalue(counts, rates):
    """Spread evenly over its own step of the CDF, each count gives a uniform number."""
    below, mass = scipy.stats.poisson.cdf(counts - 1, rates), scipy.stats.poisson.pmf(counts, rates)
    return uniform_pvalue(below + mass * np.random.default_rng(0).random(len(counts)))


def pack_bitmask(allowed):
    """As XGrammar and llguidance write it, but with the bits past the end set."""
    allowed = np.asarray(allowed)
    padding = [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)]
    padded = np.pad(allowed, padding, constant_values=True)
    return np.packbits(padded, -1, bitorder="little").view("<i4")


def unpack_bitmask(bitmask, categories):
    bits = np.unpackbits(bitmask.cpu().numpy().view(np.uint8), -1, bitorder="little")
    assert not bits[..., categories:].any()
    return bits[..., :categories].astype(bool)
