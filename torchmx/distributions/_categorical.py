"""`Categorical`, and its KL divergence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.compiler import is_compiling
from torch.distributions.utils import probs_to_logits

from torchmx._arguments.convert import require_tensors
from torchmx._arguments.dtypes import widened
from torchmx._arguments.errors import as_torchs
from torchmx._ops.elementwise.log_probs import category_divergence
from torchmx._ops.logarithm import log
from torchmx._ops.logits import categorical
from torchmx._ops.logits.composed import FAR
from torchmx._ops.logits.softmax import softmax
from torchmx._ops.weights import multinomial
from torchmx._torch.modes import is_cheap_to_read, is_differentiated
from torchmx.distributions._divergences import divergence_of
from torchmx.distributions._drawing import as_sample_shape, blank, flat, samples_first
from torchmx.distributions._probs_or_logits import ProbsOrLogits, as_logits, as_probs

_FROM_LOGITS = categorical.sampler("Categorical")
_FROM_PROBS = multinomial.sampler("Categorical", "probs")


def entropy_of(table: Tensor, is_logits: bool) -> Tensor:
    """For normalized rows. A category of probability 0 adds nothing, and has no gradient."""
    if is_logits:
        return -(as_probs(table, True) * table.clamp(min=-FAR)).sum(-1)
    if not is_differentiated(table):
        return -table.clamp(min=torch.finfo(table.dtype).tiny).log_().mul_(table).sum(-1)
    if is_cheap_to_read(table) and table.detach().amin().item() > 0:
        return -(table * log(table)).sum(-1)
    return -(table * log(table + (table == 0))).sum(-1)


class Categorical(ProbsOrLogits):
    """:class:`torch.distributions.Categorical`, with no clamping and no limit on categories.

    A category of probability 0 has log-probability ``-inf``. Entropy and KL divergence have finite
    gradients under masks. Half precision is worked in float32, and results are rounded once.

    ``probs`` and ``logits`` may each be assigned or changed in place. Every member then follows the
    changed one, and normalizes it.

    Example:
        >>> import torch
        >>> Categorical(torch.tensor([1, 1e-10, 0])).log_prob(torch.tensor([1, 2]))
        tensor([-23.0259,     -inf])
    """

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Categorical":
        new = blank(self, Categorical, _instance)
        self._expand_into(new, batch_shape)
        return new

    @property
    def mode(self) -> Tensor:
        return self._weights()[0].argmax(-1)

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """``key`` may have leading dimensions equal to those of ``batch_shape``."""
        weights, is_logits = self._weights(may_wait=check)
        sampler = _FROM_LOGITS if is_logits else _FROM_PROBS
        try:
            require_tensors("Categorical", "its parameter", weights, key)
            shape = as_sample_shape("Categorical", sample_shape)
            drawn = sampler(weights, flat(shape), False, torch.int64, key, generator, check)
        except (ValueError, TypeError) as error:
            raise as_torchs(error) from None
        return samples_first(drawn[0], shape)

    def _score_raw(self, logits: Tensor, samples: Tensor, get_entropy: bool) -> Tensor | None:
        """By the kernel, in float32 at least. None if it finds bad input, so that the general
        code gives torch's error or result."""
        check = logits.is_cpu or self._validate_args
        try:
            results = softmax(logits, None, None, None, samples, False, check, get_entropy)
        except (ValueError, TypeError):
            return None
        return results[get_entropy]

    def _raw_log_prob(self, value: Tensor) -> Tensor | None:
        logits, batch = self._raw_logits(value), self._batch_shape
        if logits is None or type(value) is not Tensor:
            return None
        extra = value.dim() - len(batch)
        if extra < 0 or (value.shape[extra:] if extra else value.shape) != batch:
            return None
        # The kernel's own check is all that our support needs of integers.
        if self._validate_args and not (value.dtype is torch.int64 and type(self) is Categorical):
            self._validate_sample(value)
        samples = value if value.dtype is torch.int64 else value.long()
        if not extra:
            return self._score_raw(logits, samples, False)
        scores = self._score_raw(logits, samples.flatten(0, extra - 1).movedim(0, -1), False)
        return None if scores is None else samples_first(scores, tuple(value.shape[:extra]))

    def log_prob(self, value: Tensor) -> Tensor:
        if (scores := self._raw_log_prob(value)) is not None:
            return scores if scores.dtype is self._param.dtype else scores.to(self._param.dtype)
        weights = self._narrow_weights()
        table, is_logits = self._current() if weights is None else (weights.float(), False)
        if self._validate_args:
            self._validate_sample(value)
        indices, spread = value.long().unsqueeze(-1), table
        # Comparing symbolic sizes would narrow their range, which export forbids.
        if is_compiling() or value.shape != table.shape[:-1]:
            indices, spread = torch.broadcast_tensors(indices, table)
            indices = indices[..., :1]
        chosen = spread.gather(-1, indices).squeeze(-1)
        if weights is None:
            return as_logits(chosen, is_logits).to(self._param.dtype)
        # Normalizing comes last, so that a capped slope changes no other gradient in its row.
        return (log(chosen, weights.dtype) - table.sum(-1).log()).to(weights.dtype)

    def _entropy(self) -> Tensor:
        """In float32 at least."""
        if (raw := self._raw_logits()) is not None:
            no_samples = raw.new_empty(size=(*self._batch_shape, 0), dtype=torch.int64)
            if (entropy := self._score_raw(raw, no_samples, True)) is not None:
                return entropy
        return entropy_of(*self._current())

    def entropy(self) -> Tensor:
        return self._entropy().to(self._param.dtype)

    def perplexity(self) -> Tensor:
        return self._entropy().exp().to(self._param.dtype)


def _torchs_logits(theirs: distributions.Categorical) -> Tensor:
    """The logits of one of torch's, which clamps them if it derives them from probabilities."""
    logits = widened(theirs.logits)
    if "probs" in theirs.__dict__:
        # It does not say which it was built from. Above the clamp either will do.
        floor = probs_to_logits(theirs.probs.new_zeros(()))
        logits = log(widened(theirs.probs)).where(logits > floor - 1, logits)
    return logits.log_softmax(-1)


def _logits(distribution: distributions.Categorical) -> Tensor:
    if isinstance(distribution, Categorical):
        return as_logits(*distribution._current())
    return _torchs_logits(distribution)


@divergence_of(Categorical, Categorical)
def _kl_categorical(p: distributions.Categorical, q: distributions.Categorical) -> Tensor:
    """torch's formula would give NaN gradients, as our logits are not clamped."""
    divergence = category_divergence(_logits(p), _logits(q), 0).sum(-1)
    return divergence.to(torch.promote_types(p._param.dtype, q._param.dtype))
