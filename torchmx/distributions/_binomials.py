"""`Binomial` and `NegativeBinomial`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions

from torchmx._arguments.dtypes import LARGEST_EXACT, exact_range
from torchmx._arguments.errors import BadValueError
from torchmx._native.constants import FROM_LOGITS, NEGATIVE
from torchmx._ops.elementwise import BINOMIAL, GENERALIZED_NEGATIVE_BINOMIAL, log_probs
from torchmx._ops.logarithm import log
from torchmx._ops.shards import replicated_beside
from torchmx._torch import compat
from torchmx._torch.modes import is_cheap_to_read
from torchmx.distributions._arguments import as_count, as_real, result_dtype
from torchmx.distributions._divergences import divergence_of
from torchmx.distributions._drawing import blank
from torchmx.distributions._trials import Trials

_BINOMIAL = BINOMIAL.called("Binomial", "total_count", "probs")
_NEGATIVE = GENERALIZED_NEGATIVE_BINOMIAL.called("NegativeBinomial", "mean", "(1 / total_count)")
_REACH = 48  # The steps of `weighted_counts` on each side of the mean.


def weighted_counts(total: Tensor, x: Tensor, is_logits: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For the mean of a smooth function of a binomial count: counts along a new first dimension,
    their log-probabilities, and their weights. Large totals need float64.

    The counts are up to half a standard deviation apart, and each stands for those between. By
    Poisson's summation formula that is right to 1e-14, so the work does not grow with the total.
    """
    n, p = total.detach(), x.detach().sigmoid() if is_logits else x.detach()
    step = ((n * p * (1 - p)).sqrt() / 2).floor().clamp(min=1)
    first, points = ((n * p).floor() - _REACH * step).clamp(min=0), 2 * _REACH + 1
    if is_cheap_to_read(n) and n.amax() < points:
        points = int(n.amax()) + 1
    steps = replicated_beside(torch.arange(points, dtype=x.dtype, device=x.device), x)
    counts = first + step * steps.view(-1, *[1] * first.dim())
    scores = log_probs.trials(total, x, counts, FROM_LOGITS if is_logits else 0)
    return counts, scores, scores.exp() * step


def expectation(weights: Tensor, values: Tensor) -> Tensor:
    return (weights * values.masked_fill(weights == 0, 0)).sum(0)


def _inexact(what: str, dtype: torch.dtype) -> ValueError:
    return BadValueError(
        f"Binomial: {what} is past {exact_range(dtype)}. Pass parameters of a wider dtype, such as "
        "torch.float64."
    )


def _narrowed_counts(counts: Tensor, dtype: torch.dtype, check: bool) -> Tensor:
    """As draws of certain successes, so that the kernel refuses one that it would round."""
    key = torch.zeros(2, dtype=torch.int64, device=counts.device)
    try:
        return _BINOMIAL.sample((counts, 1.0), [], dtype, key, None, check)
    except ValueError:
        raise _inexact("a count", dtype) from None


class Binomial(Trials, distributions.Binomial):
    """:class:`torch.distributions.Binomial`, with draws and log-probabilities right at any count.

    Nothing is clamped: an impossible count has log-probability ``-inf``. ``probs`` and ``logits``
    may each be assigned or changed in place, and every member then follows the changed one.

    Example:
        >>> import torch
        >>> Binomial(10**9, torch.tensor(1e-7)).log_prob(torch.tensor(100.0))
        tensor(-3.2224)
    """

    def __init__(
        self,
        total_count: Tensor | int = 1,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._build(total_count, probs, logits, validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Binomial":
        new = blank(self, Binomial, _instance)
        self._expand_into(new, batch_shape)
        return new

    def _as_total(self, total_count: Any, param: Tensor) -> Tensor:
        return as_count("Binomial", "total_count", total_count, param)

    def _chances(self) -> tuple[Tensor, Tensor]:
        """The probabilities of success and of failure, in float64."""
        x, is_logits = self._current()
        x = x.double()
        return (x.sigmoid(), (-x).sigmoid()) if is_logits else (x, 1 - x)

    @property
    def mean(self) -> Tensor:
        return self._rounded(self._total().double() * self._chances()[0])

    @property
    def mode(self) -> Tensor:
        total = self._total().detach().double()
        mode = self._rounded(((total + 1) * self._chances()[0].detach()).floor().clamp(max=total))
        return mode.nextafter(torch.zeros_like(mode)).where(mode.double() > total, mode)

    def _variance(self) -> Tensor:
        p, q = self._chances()
        return self._total().double() * p * q

    def _entropy(self) -> Tensor:
        x, is_logits = self._current()
        total = self._total()
        is_small = is_cheap_to_read(total) and total.amax().item() <= 2 * _REACH
        dtype = torch.promote_types(x.dtype, torch.float32 if is_small else torch.float64)
        _, scores, weights = weighted_counts(total.to(dtype), x.to(dtype), is_logits)
        return expectation(weights, -scores)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        total, dtype = self._total(), self._dtype()
        if total.numel() and total.max().item() > LARGEST_EXACT[dtype]:
            raise _inexact("total_count", dtype)
        values: Tensor = super().enumerate_support(expand)
        return values

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """``key`` may have leading dimensions equal to those of ``batch_shape``."""
        x, is_logits = self._current()
        total, dtype = self._total().detach(), self._param.dtype
        options = sample_shape, key, generator, check
        if not is_logits:
            return self._draw(_BINOMIAL, (total, x.detach()), dtype, *options)
        # The rarer outcome is counted, as a probability near 1 has lost its digits.
        odds = log_probs.exact_exp(-x.abs())
        wide = dtype if total.dtype is dtype else torch.float64
        rarer = self._draw(_BINOMIAL, (total, odds / (1 + odds)), wide, *options)
        counts = (total.to(wide) - rarer).where(x > 0, rarer)
        return counts if wide is dtype else _narrowed_counts(counts, dtype, check)


def _log_chances(distribution: distributions.Binomial) -> tuple[Tensor, Tensor]:
    """Those of success and of failure, in float64."""
    if isinstance(distribution, Binomial):
        x, is_logits = distribution._current()
    else:
        x = distribution._param
        is_logits = x is not distribution.__dict__.get("probs")
        x = distribution.logits if is_logits else x
    x = x.double()
    if is_logits:
        return torch.nn.functional.logsigmoid(x), torch.nn.functional.logsigmoid(-x)
    certain = x == 1
    return log(x), (-x.masked_fill(certain, 0)).log1p().masked_fill(certain, -math.inf)


@divergence_of(Binomial, Binomial)
def _kl_binomial(p: distributions.Binomial, q: distributions.Binomial) -> Tensor:
    """torch's formula would give NaN at a probability of 0 or 1, as our logits are not clamped."""
    first, second = p.total_count.double(), q.total_count.double()
    if not compat.is_all_true(first >= second):
        raise NotImplementedError("Binomial: KL divergence from a larger total is not implemented.")
    pairs = zip(_log_chances(p), _log_chances(q), strict=True)
    success, failure = (log_probs.category_divergence(*pair, 0) for pair in pairs)
    each = success + failure
    is_infinite = (first > second) | (each.isinf() & (first > 0))
    divergence = (first * each.masked_fill(each.isinf(), 0)).masked_fill(is_infinite, math.inf)
    return divergence.to(result_dtype(p._param, q._param))


class NegativeBinomial(Trials, distributions.NegativeBinomial):
    """:class:`torch.distributions.NegativeBinomial`, with log-probabilities right at any count.

    As in torch, it counts the successes before ``total_count`` failures, and its mean is
    ``total_count * exp(logits)``. Its parameters behave as those of :class:`Binomial` do.

    Example:
        >>> import torch
        >>> NegativeBinomial(1e8, logits=torch.tensor(0.0)).log_prob(torch.tensor(1e8))
        tensor(-10.4759)
    """

    _OPTIONS = NEGATIVE

    def __init__(
        self,
        total_count: Tensor | float,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._build(total_count, probs, logits, validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "NegativeBinomial":
        new = blank(self, NegativeBinomial, _instance)
        self._expand_into(new, batch_shape)
        return new

    def _as_total(self, total_count: Any, param: Tensor) -> Tensor:
        """It is a shape and not a count, so it is rounded as in torch."""
        return as_real("NegativeBinomial", "total_count", total_count, param).to(param)

    def _odds(self) -> Tensor:
        x, is_logits = self._current()
        x = x.double()
        return x.exp() if is_logits else x / (1 - x)

    @property
    def mean(self) -> Tensor:
        return self._rounded(self._total().double() * self._odds())

    def _variance(self) -> Tensor:
        odds = self._odds()
        return self._total().double() * odds * (1 + odds)

    @property
    def mode(self) -> Tensor:
        return self._rounded(((self._total().double() - 1) * self._odds()).floor().clamp(min=0))

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """``key`` may have leading dimensions equal to those of ``batch_shape``."""
        x, is_logits = self._current()
        total, x = self._total().detach().double(), x.detach()
        # By its mean, since 1 - probs would lose a small one.
        odds = log_probs.exact_exp(x) if is_logits else x / (1 - x.double())
        parameters = total * odds, total.reciprocal().clamp(max=1e300)
        dtype = self._param.dtype
        return self._draw(_NEGATIVE, parameters, dtype, sample_shape, key, generator, check)
