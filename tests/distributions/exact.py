"""The members of each distribution by their textbook formulas, in mpmath.

A parameter is an mpmath number, or for a row of categories a list of them.
"""

import mpmath
from mpmath import digamma, exp, floor, fsum, inf, log, loggamma, pi, sqrt


def xlog(x, y):
    return x * log(y) if x else 0


def log_beta(alpha):
    return fsum(map(loggamma, alpha)) - loggamma(fsum(alpha))


class Law:
    def stddev(self):
        variance = self.variance()
        return [*map(sqrt, variance)] if isinstance(variance, list) else sqrt(variance)

    def perplexity(self):
        return exp(self.entropy())

    def points(self):
        """Values to score: at the mean, around it and far from it."""
        mean, deviation = self.mean(), self.stddev()
        near = [mean + z * deviation for z in (-12, -3, -0.4, 0, 1, 7)]
        return [x for x in (*near, mean / 1e6, mean * 30, *self.EDGES) if self.holds(x)]


class Normal(Law):
    EDGES = (0,)

    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale

    def holds(self, x):
        return True

    def mean(self):
        return self.loc

    mode = mean

    def variance(self):
        return self.scale**2

    def entropy(self):
        return log(2 * pi * mpmath.e * self.scale**2) / 2

    def log_prob(self, x):
        return -(((x - self.loc) / self.scale) ** 2) / 2 - log(self.scale * sqrt(2 * pi))

    def cdf(self, x):
        return mpmath.ncdf(max(min((x - self.loc) / self.scale, 100), -100))

    def icdf(self, p):
        with mpmath.workdps(400):
            return self.loc + self.scale * sqrt(2) * mpmath.erfinv(2 * p - 1)

    def mean_score(self, p):
        """The mean of the log-density under another law."""
        return self.log_prob(p.mean()) - p.variance() / self.variance() / 2


class Gamma(Law):
    EDGES = (0, 1e-30, 1)

    def __init__(self, concentration, rate):
        self.a, self.rate = concentration, rate

    def holds(self, x):
        return x >= 0

    def mean(self):
        return self.a / self.rate

    def mode(self):
        return max(self.a - 1, 0) / self.rate

    def variance(self):
        return self.a / self.rate**2

    def mean_log(self):
        return digamma(self.a) - log(self.rate)

    def entropy(self):
        return -self.mean_score(self)

    def log_prob(self, x):
        return self.a * log(self.rate) + xlog(self.a - 1, x) - self.rate * x - loggamma(self.a)

    def mean_score(self, p):
        return self.log_prob(1) + (self.a - 1) * p.mean_log() - self.rate * (p.mean() - 1)

    def cdf(self, x):
        z = (x - self.mean()) / self.stddev()
        if self.a < 1e4:
            return mpmath.gammainc(self.a, 0, min(self.rate * x, 1e6), regularized=True)
        if abs(z) > 50:
            return mpmath.mpf(z > 0)
        # mpmath's series would take too long. The density falls on a scale of 1 / (1 + |z|).
        step = self.stddev() / (1 + abs(z)) * (1 if z > 0 else -1)
        ends = [x + step * n for n in (0, 2, 6, 16, 40)]
        ratio = mpmath.quad(lambda y: exp(self.log_prob(y) - self.log_prob(x)), ends)
        return (z > 0) - ratio * exp(self.log_prob(x))


class Gumbel:
    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale

    def mean_score(self, p):
        tail = exp(self.loc / self.scale) * (1 + 1 / (p.rate * self.scale)) ** -p.a
        return -log(self.scale) - (p.mean() - self.loc) / self.scale - tail


class Dirichlet(Law):
    def __init__(self, concentration):
        self.alpha, self.total = concentration, fsum(concentration)

    def mean(self):
        return [a / self.total for a in self.alpha]

    def mode(self):
        excess = [max(a - 1, 0) for a in self.alpha]
        if any(excess):
            return [x / fsum(excess) for x in excess]
        top = self.alpha.index(max(self.alpha))
        return [mpmath.nan if min(self.alpha) == 1 else i == top for i in range(len(excess))]

    def variance(self):
        return [p * (1 - p) / (self.total + 1) for p in self.mean()]

    def entropy(self):
        return -self.mean_score(self)

    def log_prob(self, x):
        return fsum(xlog(a - 1, y) for a, y in zip(self.alpha, x, strict=True)) - log_beta(
            self.alpha
        )

    def mean_score(self, p):
        logs = [digamma(a) - digamma(p.total) for a in p.alpha]
        return mpmath.fdot([a - 1 for a in self.alpha], logs) - log_beta(self.alpha)

    def points(self):
        tilts = [[1] * 9, [1 + 2 / sqrt(self.alpha[0] + 1)] + [1] * 8, [1e-6, 3] * 5]
        rows = [[p * t for p, t in zip(self.mean(), tilt, strict=False)] for tilt in tilts]
        return [[x / fsum(row) for x in row] for row in rows]


class Beta(Law):
    EDGES = (0, 1e-30, 0.5, 1 - 2**-7, 1)

    def __init__(self, concentration1, concentration0):
        self.pair = Dirichlet([concentration1, concentration0])

    def holds(self, x):
        return 0 <= x <= 1

    def mean(self):
        return self.pair.mean()[0]

    def mode(self):
        return self.pair.mode()[0]

    def variance(self):
        return self.pair.variance()[0]

    def mean_log(self):
        return digamma(self.pair.alpha[0]) - digamma(self.pair.total)

    def entropy(self):
        return self.pair.entropy()

    def log_prob(self, x):
        return self.pair.log_prob([x, 1 - x])

    def mean_score(self, p):
        return self.pair.mean_score(p.pair)


class Counts(Law):
    EDGES = (0, 1)

    def holds(self, x):
        return x >= 0

    def points(self):
        return [floor(x) for x in super().points()]


class Poisson(Counts):
    def __init__(self, rate):
        self.rate = rate

    def mean(self):
        return self.rate

    variance = mean

    def mode(self):
        return floor(self.rate)

    def log_prob(self, k):
        return xlog(k, self.rate) - self.rate - loggamma(k + 1)

    def divergence(self, q):
        return self.rate * log(self.rate / q.rate) - self.rate + q.rate


class Categorical(Law):
    def __init__(self, probs=None, logits=None):
        weights = probs or [exp(x - max(logits)) for x in logits]
        self.p = [x / fsum(weights) for x in weights]

    def probs(self):
        return self.p

    def logits(self):
        return [*map(log, self.p)]

    def mode(self):
        return self.p.index(max(self.p))

    def mean(self):
        return mpmath.nan

    variance = mean

    def entropy(self):
        return -fsum(xlog(p, p) for p in self.p)

    def log_prob(self, i):
        return log(self.p[int(i)])

    def divergence(self, other):
        return fsum(xlog(p, p / q) if q else inf for p, q in zip(self.p, other.p, strict=True) if p)

    def points(self):
        return list(range(len(self.p)))


class Trials(Counts):
    def __init__(self, total_count, probs=None, logits=None):
        self.n = total_count
        self.p = 1 / (1 + exp(-logits)) if probs is None else probs
        self.q = 1 / (1 + exp(logits)) if probs is None else 1 - probs

    def probs(self):
        return self.p

    def logits(self):
        return log(self.p) - log(self.q)


class Binomial(Trials):
    def holds(self, k):
        return 0 <= k <= self.n

    def mean(self):
        return self.n * self.p

    def variance(self):
        return self.n * self.p * self.q

    def mode(self):
        return min(floor((self.n + 1) * self.p), self.n)

    def log_prob(self, k):
        ways = loggamma(self.n + 1) - loggamma(k + 1) - loggamma(self.n - k + 1)
        return ways + xlog(k, self.p) + xlog(self.n - k, self.q)

    def mean_of(self, function):
        """Over every count within 14 standard deviations, by the ratios of their probabilities."""
        reach = 14 * self.stddev() + 40
        first, last = max(int(self.mean() - reach), 0), min(int(self.mean() + reach), int(self.n))
        score, total = self.log_prob(mpmath.mpf(first)), 0
        for k in range(first, last + 1):
            total += exp(score) * function(k, score)
            score += log((self.n - k) * self.p / ((k + 1) * self.q))
        return total

    def entropy(self):
        variance = self.variance()
        if variance < 1e5:
            return -self.mean_of(lambda k, score: score)
        # The normal's, and the next term of its expansion. What is left is under 1 / variance^2.
        return log(2 * pi * mpmath.e * variance) / 2 - (self.p - self.q) ** 2 / variance / 12

    def divergence(self, other):
        pairs = [Categorical([x.p, x.q]) for x in (self, other)]
        return self.n * pairs[0].divergence(pairs[1])


class NegativeBinomial(Trials):
    def mean(self):
        return self.n * self.p / self.q

    def variance(self):
        return self.mean() / self.q

    def mode(self):
        return max(floor((self.n - 1) * self.p / self.q), 0)

    def log_prob(self, k):
        ways = loggamma(self.n + k) - loggamma(self.n) - loggamma(k + 1)
        return ways + xlog(k, self.p) + xlog(self.n, self.q)


class Multinomial(Law):
    def __init__(self, total_count, **given):
        self.n, self.categories = total_count, Categorical(**given)
        self.probs, self.logits = self.categories.probs, self.categories.logits

    def mean(self):
        return [self.n * p for p in self.probs()]

    def variance(self):
        return [self.n * p * (1 - p) for p in self.probs()]

    def log_prob(self, counts):
        pairs = zip(counts, self.probs(), strict=True)
        return loggamma(self.n + 1) + fsum(xlog(k, p) - loggamma(k + 1) for k, p in pairs)

    def entropy(self):
        """The Poisson scores of the counts have small means, and add up to the row's."""

        def mean_score(p):
            count, poisson = Binomial(self.n, p), Poisson(self.n * p)
            if count.variance() < 1e5:
                return count.mean_of(lambda k, _: poisson.log_prob(mpmath.mpf(k)))
            return -log(2 * pi * poisson.rate) / 2 - (1 - p) / 2  # Right to 1 / rate.

        return Poisson(self.n).log_prob(self.n) - fsum(map(mean_score, self.probs()))

    def points(self):
        rows = [[floor(x + z * sqrt(x)) for x in self.mean()[1:]] for z in (0, 2)]
        return [[self.n - fsum(row), *row] for row in rows if fsum(row) <= self.n]


def divergence(p, q):
    if type(p) is type(q) and hasattr(p, "divergence"):
        return p.divergence(q)
    return -p.entropy() - q.mean_score(p)
