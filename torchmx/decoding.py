"""What a decoding loop needs beside the draw: penalties, and a way into `generate`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._arguments.convert import INT64_MIN, require_flag, require_tensor
from torchmx._arguments.keys import signed_key
from torchmx._ops.logits import penalties
from torchmx._ops.logits.filters import as_filters, as_setting
from torchmx._torch.modes import can_look
from torchmx.categorical import sample_categorical
from torchmx.random import fold_in

__all__ = ["SamplingProcessor", "penalize_"]

_UNKNOWN = INT64_MIN  # The padding token, until a row has been padded.
_WAY_OUT = (
    "Call reset() before a new generation, and give a pipeline one batch a call, with "
    "batch_size=len(prompts). Beam search and assisted decoding are not supported."
)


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
    chosen = [as_setting(call, name, given[name], ranges[name]) for name in ranges]
    penalties.penalize(logits, history, *chosen, check)
    return logits


class _Step(NamedTuple):
    """What a processor keeps of its last call, on the device of the scores."""

    ids: Tensor
    token: Tensor
    pad: Tensor
    is_broken: Tensor


def _expose_beam_search(result: Tensor, ids: Tensor, scores: Tensor, token: Tensor) -> None:
    """Gives a second token a score that only beam search takes, which the next call then sees.

    Beam search starts from copies of a prompt, passes log-probabilities, and subtracts 1e9 from
    all copies but the first. With one finite score a row, each beam would follow its own draws
    and look like a row of a batch. With this one, the second beam branches off the first.
    """
    may_be_beam = (ids[:-1] == ids[1:]).all(-1) & (scores[:-1].detach().logsumexp(-1) < 1e-3)
    first, second, width = token[:-1], token[1:], scores.shape[-1]
    unused = (first + 1 + ((first + 1) % width == second)) % width
    score = torch.where(may_be_beam, -1e6, -torch.inf).to(result.dtype)
    result[:-1].scatter_(-1, unused, score[:, None])


class SamplingProcessor:
    """A logits processor that draws the next token, for ``generate(do_sample=False, ...)``.

    Put it last in transformers' ``logits_processor``. It leaves one token that greedy decoding
    or sampling can take. That token's score is its log-probability.

    Each call must continue the last one's rows by the tokens drawn, or by padding in rows that have
    finished. Beam search, assisted decoding and a new prompt before :meth:`reset` raise
    ``ValueError``.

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
            waited for. There, a row that does not continue the last call's is a bad row too.

    Example:
        >>> processor = SamplingProcessor(top_k=1)
        >>> processor(torch.tensor([[5, 6]]), torch.tensor([[0.0, 2.0, 1.0]]))
        tensor([[-inf, 0., -inf]])
    """

    _last: _Step | None = None  # Pickles of release 0.2.0 have none.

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
        self._last = None

    def _check_shapes(self, ids: Tensor, scores: Tensor) -> None:
        call, length = type(self).__name__, ids.shape[-1]
        if self._drawn and length != (expected := self._prompt_length + self._drawn):
            raise ValueError(
                f"{call}: input_ids has {length} tokens, but had {expected - 1} at the last call, "
                f"and must grow by one. {_WAY_OUT}"
            )
        if self._last is not None and ids.shape[:-1] != self._last.ids.shape[:-1]:
            raise ValueError(
                f"{call}: input_ids has shape {tuple(ids.shape)}, but had "
                f"{tuple(self._last.ids.shape)} at the last call, and must keep its rows. "
                + _WAY_OUT
            )
        if ids.shape[:-1] != scores.shape[:-1]:
            raise ValueError(
                f"{call}: input_ids must have a row for each row of scores, but their shapes are "
                f"{tuple(ids.shape)} and {tuple(scores.shape)}."
            )
        if self._key is not None and self._key.dim() > 1 and len(self._key) != len(scores):
            raise ValueError(
                f"{call}: there are {len(self._key)} keys for {len(scores)} rows of scores. With "
                "num_return_sequences=n, pass random.split(keys, n).flatten(0, 1). Beam search is "
                "not supported."
            )

    def _check_rows(self, ids: Tensor, last: _Step) -> tuple[Tensor, Tensor]:
        """Returns the rows that have broken off so far, and the padding token as far as known."""
        token = ids[..., -1]
        is_other = token != last.token
        # transformers gives finished rows one padding token in place of the draw. No row has
        # finished before its first token, and the generation ends when all have.
        pad = torch.cat([token.where(is_other, _UNKNOWN).flatten(), last.pad[None]]).amax()
        pad = pad.where(last.pad == _UNKNOWN, last.pad)
        is_padded = (token == pad) & ~is_other.all() & (self._drawn > 1)
        is_broken = (ids[..., :-1] != last.ids).any(-1) | (is_other & ~is_padded) | last.is_broken
        if (self._options["check"] or ids.is_cpu) and can_look(ids) and is_broken.any():
            raise ValueError(
                f"{type(self).__name__}: row {int(is_broken.byte().argmax())} of input_ids is not "
                f"that of the last call followed by the token that was drawn for it. {_WAY_OUT}"
            )
        return is_broken, pad

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._check_shapes(input_ids, scores)
        # A copy, since the caller may write the next tokens into the same memory.
        ids = input_ids.to(scores.device, torch.int64, non_blocking=scores.is_cuda, copy=True)
        if self._last is None:
            is_broken = ids.new_zeros(ids.shape[:-1], dtype=torch.bool)
            pad = ids.new_full((), _UNKNOWN)
        else:
            is_broken, pad = self._check_rows(ids, self._last)
        key = None if self._key is None else fold_in(self._key, self._drawn)
        token, log_prob = sample_categorical(scores, 1, True, key=key, **self._options)
        token = token.clamp(min=0).masked_fill(is_broken[..., None], 0)
        log_prob = log_prob.masked_fill(is_broken[..., None], torch.nan)
        result = torch.full_like(scores, -torch.inf)
        if not self._drawn and scores.dim() == 2:
            _expose_beam_search(result, ids, scores, token)
        result.scatter_(-1, token, log_prob.to(scores.dtype))
        self._last = _Step(ids, token[..., 0], pad, is_broken)
        self._prompt_length, self._drawn = ids.shape[-1] - self._drawn, self._drawn + 1
        return result
