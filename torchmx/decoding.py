"""What a decoding loop needs beside the draw: penalties, and a way into `generate`."""

from typing import Any

import torch
from torch import Tensor

from torchmx._core.arguments import require_flag, require_tensor
from torchmx._core.checks import signed_key
from torchmx._ops.logits import penalties
from torchmx._ops.logits.filters import as_filters, as_setting
from torchmx.categorical import sample_categorical
from torchmx.random import fold_in

__all__ = ["SamplingProcessor", "penalize_"]


def penalize_(
    logits: Tensor,
    history: Tensor,
    *,
    repetition: float | Tensor = 1.0,
    frequency: float | Tensor = 0.0,
    presence: float | Tensor = 0.0,
    check: bool = True,
) -> Tensor:
    """Lower, in place, the logits of the tokens that each row's history names.

    The penalties apply in the order below. Each is a number, or a tensor that broadcasts to
    ``logits.shape[:-1]``. It has no gradient, and refuses tensors that require one.

    Args:
        logits: Floats along the last dimension. Half precision is worked in float32.
        history: Integers in shape ``logits.shape[:-1] + (t,)``, padded with negative numbers.
        repetition: As in transformers, once a token: it divides a positive logit and multiplies a
            negative one.
        frequency: Is subtracted for each time that a token occurs.
        presence: Is subtracted once.
        check: Whether a token or penalty out of range raises ``ValueError``, with nothing changed.
            If not, that row gets NaN where its history points, and CUDA is never waited for.

    Returns:
        ``logits``.

    Example:
        >>> penalize_(torch.tensor([4.0, 4.0, -4.0]), torch.tensor([2, 0, -1]), repetition=2.0)
        tensor([ 2.,  4., -8.])
    """
    call, ranges = penalties.CALL, penalties.PENALTIES
    require_tensor(call, "logits", logits)
    require_tensor(call, "history", history)
    given = {"repetition": repetition, "frequency": frequency, "presence": presence}
    chosen = tuple(as_setting(call, name, given[name], ranges[name]) for name in ranges)
    penalties.penalize(logits, history, chosen, check)
    return logits


class SamplingProcessor:
    """A logits processor that draws the next token, for ``generate(do_sample=False, ...)``.

    Put it last in transformers' ``logits_processor``. It leaves one token with a finite score,
    which greedy decoding then takes. That score is the token's log-probability.

    The filters are those of :func:`sample_categorical`. Tensors are read at each call, so an
    earlier processor may refill the ``bitmask`` in place.

    Args:
        key: One key, or one for each row. Token ``i`` of a generation uses ``fold_in(key, i)``, so
            with a key for each row a request's tokens do not depend on its batch or its padding.
            Make those of seeds with ``random.keys(seeds)``: a tensor of two seeds is one key.
            Without one, draws come from torch's default generator.
        replacement: False gives the same distribution by a slower method, in which rounding in
            the logits moves the draw to another token less often.
        check: If false, a bad row gets NaN for token 0 and raises nothing, and CUDA is never
            waited for.

    Example:
        >>> processor = SamplingProcessor(top_k=1)
        >>> processor(torch.tensor([[5, 6]]), torch.tensor([[0.0, 2.0, 1.0]]))
        tensor([[-inf, 0., -inf]])
    """

    def __init__(
        self,
        key: Tensor | None = None,
        *,
        temperature: float | Tensor = 1.0,
        top_k: int | Tensor | None = None,
        top_p: float | Tensor | None = None,
        min_p: float | Tensor | None = None,
        bitmask: Tensor | None = None,
        replacement: bool = True,
        check: bool = True,
    ) -> None:
        call = type(self).__name__
        if key is not None:
            require_tensor(call, "key", key)
            signed_key(call, key)
        as_filters(call, temperature, top_k, top_p, min_p, bitmask)
        require_flag(call, "replacement", replacement)
        require_flag(call, "check", check)
        self._key = key
        self._options: dict[str, Any] = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "bitmask": bitmask,
            "replacement": replacement,
            "check": check,
        }
        self.reset()

    def reset(self) -> None:
        """Start anew: the next call draws token 0. Call it between two generations."""
        self._prompt_length = self._drawn = 0

    def _check_call(self, length: int, scores: Tensor) -> None:
        call, expected = type(self).__name__, self._prompt_length + self._drawn
        if self._drawn and length != expected:
            raise ValueError(
                f"{call}: input_ids has {length} tokens, but had {expected - 1} at the last call, "
                "and must grow by one. Call reset() before a new generation, and give a pipeline "
                "one batch a call, with batch_size=len(prompts). Assisted decoding is not "
                "supported."
            )
        if self._key is not None and self._key.dim() > 1 and len(self._key) != len(scores):
            raise ValueError(
                f"{call}: there are {len(self._key)} keys for {len(scores)} rows of scores. With "
                "num_return_sequences=n, pass random.split(keys, n).flatten(0, 1)."
            )

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        length = input_ids.shape[-1]
        self._check_call(length, scores)
        key = None if self._key is None else fold_in(self._key, self._drawn)
        token, log_prob = sample_categorical(scores, 1, True, key=key, **self._options)
        result = torch.full_like(scores, -torch.inf)
        result.scatter_(-1, token.clamp(min=0), log_prob.to(scores.dtype))
        self._prompt_length, self._drawn = length - self._drawn, self._drawn + 1
        return result
