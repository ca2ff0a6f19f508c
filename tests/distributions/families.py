"""The distribution classes that `test_beside_torch.py` runs. A class joins with a line in FAMILIES.

Each needs an exact twin: a plain float64 subclass of torch's class that says what is right. A twin
also has `is_typical(draws)`, which a correct sampler fails less than once in 1e9 times.
"""

import math
from dataclasses import dataclass, field

import mpmath
import torch
from torch import distributions as theirs
from torch.nn.functional import logsigmoid

from torchmx import distributions as ours

DRAWS = 600


@dataclass
class Parameter:
    ordinary: tuple  # The range of ordinary values.
    extremes: object  # From a dtype's finfo to a list of values.
    mask: float  # The value that rules an outcome out.


@dataclass
class Family:
    ours: type
    theirs: type
    exact: type
    parameters: dict  # The constructor takes any one of them.
    event: tuple  # The dimensions of a parameter after those of the batch.
    members: tuple  # Attributes, or methods with no arguments.
    accuracy: float = 0  # The error allowed in float64, if that is more than rounding.
    fixed: dict = field(default_factory=dict)  # The constructor's other arguments.
    lacks: tuple = ()  # Of "assignment", "writes" and "divergence", what torch's class lacks.


def subnormal(info):
    return info.tiny / 64


def finite_log(x):
    return x.masked_fill(x == 0, 1).log().masked_fill(x == 0, -math.inf)


class ExactCategorical(theirs.Categorical):
    """It keeps only the tensor that was assigned last, and normalizes that at each use."""

    def __init__(self, probs=None, logits=None, validate_args=None):
        self.assign(*(("logits", logits) if probs is None else ("probs", probs)))
        self._validate_args, self._event_shape = False, torch.Size()

    def assign(self, name, values):
        self.name, self._param = name, values
        self._batch_shape, self._num_events = values.shape[:-1], values.shape[-1]

    def normalized(self):
        return (self._param if self.name == "logits" else finite_log(self._param)).log_softmax(-1)

    def proportions(self):
        if self.name == "logits":
            return self._param.softmax(-1)
        return self._param / self._param.sum(-1, keepdim=True)

    logits = property(normalized, lambda self, values: self.assign("logits", values))
    probs = property(proportions, lambda self, values: self.assign("probs", values))

    def expand(self, batch_shape):
        return ExactCategorical(**{self.name: self._param.expand(*batch_shape, -1)})

    def entropy(self):
        return -(self.probs * self.logits.masked_fill(self.probs == 0, 0)).sum(-1)

    def divergence(self, other):
        unused = (self.probs == 0) | other.logits.isneginf()
        terms = self.probs * (self.logits - other.logits).masked_fill(unused, 0)
        return terms.masked_fill(unused & (self.probs > 0), math.inf).sum(-1)

    def outcomes(self, random):
        return torch.randint(self._num_events, (2, *self.batch_shape), generator=random)

    def is_typical(self, draws):
        shares = torch.nn.functional.one_hot(draws, self._num_events).double().mean(0)
        # By Hoeffding's inequality, with DRAWS draws.
        return ((shares - self.probs).abs() < 0.15).all() and not shares[self.probs == 0].any()


def precisely(function, estimate, *tensors):
    """The values of an mpmath function, with the gradient of a float64 `estimate` of it."""
    columns = [x.flatten().tolist() for x in torch.broadcast_tensors(*tensors)]
    with mpmath.workdps(50):
        values = [float(function(*map(mpmath.mpf, row))) for row in zip(*columns, strict=True)]
    slope = (estimate - estimate.detach()).nan_to_num(0)
    return estimate.new_tensor(values).view_as(estimate) + slope


class ExactPoisson(theirs.Poisson):
    def log_prob(self, value):
        def exact(k, rate):
            return (k * mpmath.log(rate) if k else 0) - rate - mpmath.loggamma(k + 1)

        k = value.double()
        estimate = k * finite_log(self.rate).where(k > 0, 0) - self.rate
        return precisely(exact, estimate, k, self.rate)

    def divergence(self, other):
        def exact(a, b):
            return (a * (mpmath.log(a) - mpmath.log(b)) if a else 0) - a + b

        a, b = self.rate, other.rate
        estimate = a * (finite_log(a) - finite_log(b)).where(a > 0, 0) - a + b
        return precisely(exact, estimate.masked_fill((b == 0) & (a > 0), math.inf), a, b)

    def outcomes(self, random):
        rate = self.rate.detach()
        noise = torch.randn(2, *self.batch_shape, generator=random)
        return (rate + noise * (rate + 1).sqrt()).round().clamp(min=0)

    def is_typical(self, draws):
        # Counts are rounded to the dtype of the rates.
        slack = 7 * (self.rate / DRAWS).sqrt() + 0.02 + 2 * torch.finfo(draws.dtype).eps * self.rate
        close = (draws.double().mean(0) - self.rate).abs() < slack + 1e-13 * self.rate
        return close.all() and not draws[:, self.rate.expand(self.batch_shape) == 0].any()


def is_near_the_mean(distribution, draws):
    """By Bernstein's inequality, for draws whose tails are at most exponential."""
    mean, variance = distribution.mean, distribution.variance
    slack = 9 * (variance / DRAWS).sqrt() + 0.05 + 2 * torch.finfo(draws.dtype).eps * mean.abs()
    is_possible = draws.isfinite() & ((variance > 0) | (draws == mean))
    return ((draws.double().mean(0) - mean).abs() < slack).all() and is_possible.all()


class ExactTrials:
    """It keeps only the tensor that was assigned last."""

    def __init__(self, total_count, probs=None, logits=None, validate_args=None):
        self.assign(*(("logits", logits) if probs is None else ("probs", probs)))
        self._validate_args, self._event_shape = False, torch.Size()
        self.total_count = torch.tensor(total_count, dtype=torch.float64)

    def assign(self, name, values):
        self.name, self._param, self._batch_shape = name, values, values.shape

    def logs(self):
        """Those of the probabilities of success and of failure."""
        if self.name == "logits":
            return logsigmoid(self._param), logsigmoid(-self._param)
        return finite_log(self._param), finite_log(1 - self._param)

    logits = property(
        lambda self: torch.sub(*self.logs()), lambda self, x: self.assign("logits", x)
    )
    probs = property(lambda self: self.logs()[0].exp(), lambda self, x: self.assign("probs", x))
    is_typical = is_near_the_mean

    def expand(self, batch_shape):
        return type(self)(self.total_count.item(), **{self.name: self._param.expand(batch_shape)})

    def powers(self, *counts):
        return sum(n * log.where(n > 0, 0) for n, log in zip(counts, self.logs(), strict=True))

    def outcomes(self, random):
        return torch.randint(13, (2, *self.batch_shape), generator=random).double()


class ExactBinomial(ExactTrials, theirs.Binomial):
    @property
    def variance(self):
        return self.total_count * sum(self.logs()).exp()

    def log_prob(self, value):
        n, k = self.total_count, value.double()
        return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma() + self.powers(k, n - k)

    def entropy(self):
        scores = self.log_prob(self.enumerate_support(False))
        return -(scores.exp() * scores.masked_fill(scores.exp() == 0, 0)).sum(0)

    def divergence(self, other):
        pairs = [ExactCategorical(logits=torch.stack(x.logs(), -1)) for x in (self, other)]
        return self.total_count * pairs[0].divergence(pairs[1])


class ExactNegativeBinomial(ExactTrials, theirs.NegativeBinomial):
    def log_prob(self, value):
        r, k = self.total_count, value.double()
        return (r + k).lgamma() - r.lgamma() - (k + 1).lgamma() + self.powers(k, r)


class ExactMultinomial(theirs.Multinomial):
    def __init__(self, total_count, validate_args=None, **given):
        self.total_count, self._categorical = total_count, ExactCategorical(**given)
        self._validate_args = False
        self._batch_shape, self._event_shape = self.probs.shape[:-1], self.probs.shape[-1:]

    logits = property(
        theirs.Multinomial.logits.fget, lambda self, x: self._categorical.assign("logits", x)
    )
    probs = property(
        theirs.Multinomial.probs.fget, lambda self, x: self._categorical.assign("probs", x)
    )
    is_typical = is_near_the_mean

    def expand(self, batch_shape):
        return ExactMultinomial(self.total_count, logits=self.logits.expand(*batch_shape, -1))

    def log_prob(self, value):
        k = value.double()
        terms = k * self.logits.where(k > 0, 0) - (k + 1).lgamma()
        return (k.sum(-1) + 1).lgamma() + terms.sum(-1)

    def outcomes(self, random):
        counts = torch.randint(4, (2, *self.probs.shape), generator=random).double()
        counts[..., -1] += self.total_count - counts.sum(-1)
        return counts


class Continuous:
    """torch's own formulas, in float64."""

    is_typical = is_near_the_mean

    def outcomes(self, random):
        shares = torch.randint(1, 16, (2, *self.mean.shape), generator=random).double() / 64
        if self.event_shape:
            shares[..., 0] += 1 - shares.sum(-1)
        return shares


class ExactNormal(Continuous, theirs.Normal):
    pass


class ExactGamma(Continuous, theirs.Gamma):
    pass


class ExactBeta(Continuous, theirs.Beta):
    pass


class ExactDirichlet(Continuous, theirs.Dirichlet):
    pass


@theirs.register_kl(ExactBinomial, ExactBinomial)
@theirs.register_kl(ExactCategorical, ExactCategorical)
@theirs.register_kl(ExactPoisson, ExactPoisson)
def exact_divergence(p, q):
    return p.divergence(q)


LOGITS = Parameter((-3, 3), lambda info: [-math.inf, info.min, -1e4, -95, -60, -12, 0], -math.inf)
PROBS = Parameter(
    (0.05, 2), lambda info: [0, subnormal(info), info.tiny**0.75, info.eps / 9, 30], 0
)
RATE = Parameter(
    (0.1, 90),
    lambda info: [0, subnormal(info), 50, *(min(x, info.max / 4) for x in (1e7, 1e7 + 1000, 1e17))],
    0,
)
POSITIVE = Parameter((0.3, 9), lambda info: [1e-3, 1, 30], 2)


def trials(*logits):
    """With more extreme logits, and their probabilities."""
    chances = [1] if math.inf in logits else []
    return {
        "logits": Parameter(
            (-3, 1), lambda info: [-math.inf, -1e4, -95, -12, 0, *logits], -math.inf
        ),
        "probs": Parameter(
            (0.05, 0.7), lambda info: [0, subnormal(info), info.eps / 9, 0.5, *chances], 0
        ),
    }


def continuous(exact, name, event=(), lacks=(), **fixed):
    """torch's trigamma, in the twins' derivatives, is right to only about 1e-9."""
    kind, members = exact.__bases__[-1], ("mean", "variance", "entropy")
    classes = getattr(ours, kind.__name__), kind, exact
    return Family(*classes, {name: POSITIVE}, event, members, 1e-9, fixed, lacks)


FAMILIES = {
    "Categorical": Family(
        ours.Categorical,
        theirs.Categorical,
        ExactCategorical,
        {"logits": LOGITS, "probs": PROBS},
        (4,),
        ("entropy", "perplexity", "mode", "mean", "variance", "enumerate_support"),
    ),
    "Poisson": Family(
        ours.Poisson,
        theirs.Poisson,
        ExactPoisson,
        {"rate": RATE},
        (),
        ("mean", "mode", "stddev"),
        accuracy=1e-7,  # One rounding of count - rate, at rates near 1e17.
    ),
    "Binomial": Family(
        ours.Binomial,
        theirs.Binomial,
        ExactBinomial,
        trials(12, 60, math.inf),
        (),
        ("mean", "variance", "entropy", "enumerate_support"),
        fixed={"total_count": 12},
    ),
    "NegativeBinomial": Family(
        ours.NegativeBinomial,
        theirs.NegativeBinomial,
        ExactNegativeBinomial,
        trials(3),
        (),
        ("mean", "variance", "stddev"),
        fixed={"total_count": 2.5},
        lacks=("divergence",),
    ),
    "Multinomial": Family(
        ours.Multinomial,
        theirs.Multinomial,
        ExactMultinomial,
        {"logits": LOGITS, "probs": PROBS},
        (4,),
        ("mean", "variance"),
        fixed={"total_count": 12},
        lacks=("assignment", "divergence"),
    ),
    "Normal": continuous(ExactNormal, "scale", loc=-2.0),
    "Gamma": continuous(ExactGamma, "concentration", rate=2.0),
    "Beta": continuous(
        ExactBeta, "concentration1", (), ("assignment", "writes"), concentration0=2.0
    ),
    "Dirichlet": continuous(ExactDirichlet, "concentration", (4,)),
}
