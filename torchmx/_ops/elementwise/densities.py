"""The log-densities, entropies and divergences of the continuous distributions.

Each function here is the `smooth` of a `Fused`, as in log_probs.py.
"""

from torch import Tensor

from torchmx._ops.elementwise.fused import Fused
from torchmx._ops.elementwise.log_probs import finite_log


def _gamma(a: Tensor, rate: Tensor, x: Tensor, options: int) -> Tensor:
    is_outside = (x < 0) | x.isinf()
    x = x.masked_fill(is_outside, 1)
    return (a * rate.log() + (a - 1) * finite_log(x) - rate * x - a.lgamma()).where(~is_outside, 0)


def _beta(a: Tensor, b: Tensor, x: Tensor, options: int) -> Tensor:
    is_outside = (x < 0) | (x > 1)
    x = x.masked_fill(is_outside, 0.5)
    powers = (a - 1) * finite_log(x) + (b - 1) * (-x.masked_fill(x == 1, 0)).log1p()
    return (powers + (a + b).lgamma() - a.lgamma() - b.lgamma()).where(~is_outside, 0)


def _gamma_entropy(a: Tensor, options: int) -> Tensor:
    return a + a.lgamma() + (1 - a) * a.digamma()


def _gamma_divergence(a: Tensor, c: Tensor, ratio: Tensor, options: int) -> Tensor:
    return (a - c) * a.digamma() - a.lgamma() + c.lgamma() - c * ratio.log() + a * (ratio - 1)


def _normal_divergence(first: Tensor, second: Tensor, apart: Tensor, options: int) -> Tensor:
    ratio = first / second
    return (ratio.square() + (apart / second).square()) / 2 - ratio.log()


gamma = Fused("gamma_log_prob", ("concentration", "rate", "value"), 3, _gamma)
beta = Fused("beta_log_prob", ("concentration1", "concentration0", "value"), 3, _beta)
gamma_entropy = Fused("gamma_entropy", ("concentration",), 1, _gamma_entropy, is_wide=True)
gamma_divergence = Fused(
    "gamma_divergence", ("first", "second", "ratio"), 3, _gamma_divergence, is_wide=True
)
normal_divergence = Fused("normal_divergence", ("first", "second", "apart"), 3, _normal_divergence)
