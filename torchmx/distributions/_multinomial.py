"""`Multinomial`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import constraints

from torchmx._arguments.errors import BadValueError
from torchmx._native.constants import FROM_LOGITS
from torchmx._ops.categories import sum_of_others
from torchmx._ops.elementwise import log_probs
from torchmx._ops.shards import replicated_beside
from torchmx._ops.weights.counts import COUNTS
from torchmx._torch import compat
from torchmx._torch.modes import is_cheap_to_read
from torchmx.distributions._arguments import as_real
from torchmx.distributions._binomials import expectation, weighted_counts
from torchmx.distributions._categorical import Categorical, entropy_of
from torchmx.distributions._drawing import Drawn, blank
from torchmx.distributions._members import WideMembers
from torchmx.distributions._probs_or_logits import as_probs, chosen_parameter, normalized

CALL = "Multinomial"
_SAMPLER = COUNTS.called(CALL, "total_count", "probs")
_SMALL_TOTAL = 200  # Past this, a sum over every count loses digits and gains no time.


def _log_orders(total: int, probs: Tensor) -> Tensor:
    """The mean logarithm of the number of orders in which a draw's counts could have come.

    That is the sum over categories of the mean of k / n log(n!) - log(k!), where k is binomial. It
    is 0 at k = 0 and k = n, so each other term has the factor p (1 - p), and none cancels.
    """
    counts, whole = range(1, total), math.lgamma(total + 1)
    factors = [math.comb(total, k) * (k / total * whole - math.lgamma(k + 1)) for k in counts]
    table = torch.tensor([factors, [k - 1 for k in counts]], dtype=probs.dtype, device=probs.device)
    factor, power = replicated_beside(table.view(2, -1, *[1] * probs.dim()), probs)
    rest = 1 - probs
    log_p, log_q = probs.clamp(min=1e-150).log(), rest.clamp(min=1e-150).log()
    # The logarithm of p^(k - 1) q^(n - k - 1). Lower ones add nothing, and are slow.
    exponents = torch.addcmul((total - 2) * log_q, power, log_p - log_q).clamp(min=-300)
    each: Tensor = probs * rest * (factor * exponents.exp()).sum(0)
    return each.sum(-1)


class _WithinTotal(constraints.multinomial):
    """torch's sums the counts in their own dtype, which may round them past the total."""

    def check(self, x: Tensor) -> Tensor:
        is_within: Tensor = x.sum(-1, dtype=torch.float64) <= self.upper_bound
        return (x.amin(-1) >= 0) & is_within


class Multinomial(Drawn, WideMembers, distributions.Multinomial):
    """:class:`torch.distributions.Multinomial`, with a total for each row if you wish.

    A draw takes a time that does not grow with the total, and log-probabilities are right at any
    count. ``probs`` and ``logits`` may be changed in place, as those of :class:`Categorical` may.
    Without ``total_count``, a draw has a total of 1, and ``log_prob`` takes that of its counts.

    Example:
        >>> import torch
        >>> Multinomial(torch.tensor([3, 5]), torch.ones(4)).sample().sum(-1)
        tensor([3., 5.])
    """

    total_count: Any
    _categorical: Categorical
    _scores_any_total = True  # Older pickles do not say whether a total of 1 was given.

    def __init__(
        self,
        total_count: Tensor | int | None = None,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if validate_args is not None:
            self._validate_args = validate_args
        chosen_parameter(CALL, probs, logits)  # So that an error names this class.
        categorical = Categorical(probs, logits, self._validate_args)
        self.total_count = 1 if total_count is None else total_count
        self._categorical, self._scores_any_total = categorical, total_count is None
        total, batch = self._total(), categorical.batch_shape
        if total.dim():
            batch = torch.broadcast_shapes(total.shape, batch)
        self._batch_shape, self._event_shape = batch, categorical.param_shape[-1:]
        is_count = constraints.nonnegative_integer.check
        if self._validate_args and not compat.is_all_true(is_count(total)):
            raise BadValueError(f"{CALL}: a total must be a whole number from 0: {total_count}")

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Multinomial":
        new, total = blank(self, Multinomial, _instance), self.total_count
        new.total_count = total.expand(batch_shape) if isinstance(total, Tensor) else total
        new._categorical = self._categorical.expand(batch_shape)
        new._batch_shape, new._event_shape = torch.Size(batch_shape), self._event_shape
        new._validate_args, new._scores_any_total = self._validate_args, self._scores_any_total
        return new

    def _total(self) -> Tensor:
        like = self._categorical._param.new_empty(size=(), dtype=torch.float64)
        return as_real(CALL, "total_count", self.total_count, like).to(like.device)

    def _has_total(self) -> bool:
        """One may have been assigned."""
        return not (
            self._scores_any_total and type(self.total_count) is int and self.total_count == 1
        )

    def _dtype(self) -> torch.dtype:
        return self._categorical._param.dtype

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return _WithinTotal(self.total_count if self._has_total() else math.inf)

    def _in_float64(self) -> tuple[Tensor, bool]:
        """The categories, normalized again from the values as given, and if they are logits."""
        categorical = self._categorical
        if categorical._is_raw and not categorical._param.requires_grad:
            is_logits = categorical._from_logits
            return normalized(categorical._param.double(), is_logits), is_logits
        x, is_logits = categorical._current()
        if x.dtype is torch.float64:
            return x, is_logits
        weights, from_logits = categorical._weights(may_wait=False)
        exact = normalized(weights.detach().double(), from_logits)
        if from_logits != is_logits:
            exact = exact.log() if is_logits else exact.exp()
        return exact + (x - x.detach()).nan_to_num(0).double(), is_logits

    def _probs(self) -> Tensor:
        return as_probs(*self._in_float64())

    @property
    def mean(self) -> Tensor:
        return self._rounded(self._total().double().unsqueeze(-1) * self._probs())

    def _variance(self) -> Tensor:
        probs = self._probs()
        return self._total().double().unsqueeze(-1) * probs * sum_of_others(probs)

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """``key`` may have leading dimensions equal to those of ``batch_shape``."""
        weights, is_logits = self._categorical._weights(may_wait=False)
        dtype = self._categorical._param.dtype
        if is_logits:
            weights = log_probs.exact_exp(weights.double() - weights.amax(-1, keepdim=True))
        parameters = self._total().detach(), weights
        return self._draw(_SAMPLER, parameters, dtype, sample_shape, key, generator, check)

    def _needs_float64(self, sums: Tensor) -> bool:
        """Rounding the probabilities to float32 moves a score by about 3e-7 sqrt(total), and the
        size of a score grows with the number of categories."""
        limit = 100 * self._event_shape[0] ** 2
        if self._has_total() and not isinstance(self.total_count, Tensor):
            return bool(self.total_count > limit)
        return not is_cheap_to_read(sums) or bool(sums.amax() > limit)

    def log_prob(self, value: Tensor) -> Tensor:
        counts, dtype = as_real(CALL, "value", value, self._categorical._param), self._dtype()
        if counts.is_floating_point():
            dtype = torch.promote_types(dtype, counts.dtype)
        sums = counts.sum(-1, dtype=torch.float64)
        is_possible = sums == self._total() if self._has_total() else None
        if self._validate_args:
            if is_possible is not None and not compat.is_all_true(is_possible):
                raise BadValueError(
                    f"{CALL}: a value must be within the support, and so sum to total_count, "
                    f"{self.total_count}, but the sums are {sums}. Give each row its own total, "
                    "or leave total_count out. Large counts need int64 or float64."
                )
            self._validate_sample(counts)
        x, is_logits = (
            self._in_float64() if self._needs_float64(sums) else self._categorical._current()
        )
        # Independent Poisson counts, given their sum, are multinomial. Any total rate would do, and
        # one near the sum keeps each term small.
        rate = sums.detach().to(torch.promote_types(dtype, x.dtype))
        each = log_probs.category(x, rate.unsqueeze(-1), counts, FROM_LOGITS if is_logits else 0)
        scores = each.sum(-1) - log_probs.poisson(rate, sums, 0)
        return (scores if is_possible is None else scores.where(is_possible, -math.inf)).to(dtype)

    def _entropy(self) -> Tensor:
        if type(self.total_count) is int and 0 < self.total_count <= _SMALL_TOTAL:
            # That of the draws in their order, less that of the order.
            (x, is_logits), n = self._in_float64(), self.total_count
            ordered = n * entropy_of(x, is_logits)
            return ordered if n == 1 else ordered - _log_orders(n, as_probs(x, is_logits))
        probs, total = self._probs(), self._total().double()
        totals = total.unsqueeze(-1)
        counts, _, weights = weighted_counts(totals, probs, False)  # Each count is binomial.
        each = expectation(weights, log_probs.category(probs, totals, counts, 0))
        return log_probs.poisson(total, total, 0) - each.sum(-1)
