"""Log-probabilities of draws from logits, made of torch's own ops so that every kind of
differentiation works on them."""

import torch
from torch import Tensor

from torchmx._dtypes import widened


def _scores(logits: Tensor, temperature: Tensor | None, cut: Tensor | None) -> Tensor:
    """The logits over the temperature, up to a constant, and -inf outside the cut."""
    scores = widened(logits)
    if cut is None:
        return scores
    edge, last = cut[..., :1], cut[..., 1:]
    columns = torch.arange(logits.shape[-1], device=logits.device)
    values = scores.detach().double()
    dropped = (values < edge) | ((values == edge) & (columns > last))
    if temperature is not None:
        # At 0 the cut leaves one category, so any divisor will do.
        divisor = (
            temperature.double().masked_fill(temperature == 0, 1).to(scores.dtype).unsqueeze(-1)
        )
        divisor = divisor.clamp(min=torch.finfo(scores.dtype).tiny)
        # An infinite score would make the temperature's gradient NaN.
        scores = (scores - scores.detach().amax(-1, keepdim=True)).masked_fill(dropped, 0) / divisor
    return scores.masked_fill(dropped, -torch.inf)


def _conditional(scores: Tensor, indices: Tensor) -> Tensor:
    """Each draw's log-probability among the categories that the earlier draws left."""
    # A finite floor keeps the gradient finite when nothing is left over.
    floor = torch.finfo(scores.dtype).min
    others = scores.clamp(min=floor).scatter(-1, indices, floor)
    top = others.detach().amax(-1, keepdim=True)
    rest = (others - top).logsumexp(-1, keepdim=True).double() + top.double()
    rest = rest.masked_fill(top == floor, torch.finfo(torch.float64).min)
    chosen = scores.gather(-1, indices).double()
    left = torch.cat([rest, chosen.flip(-1)], -1).logcumsumexp(-1)[..., 1:].flip(-1)
    return (chosen - left).to(scores.dtype)


def filtered_log_probs(
    logits: Tensor,
    samples: Tensor,
    temperature: Tensor | None,
    cut: Tensor | None,
    replacement: bool,
) -> Tensor:
    """`cut` is the kernel's, or None if there is no setting at all."""
    batch_dims = logits.dim() - 1
    flat = samples.flatten(batch_dims) if samples.dim() > batch_dims else samples.unsqueeze(-1)
    scores, indices = _scores(logits, temperature, cut), flat.clamp(min=0)
    if replacement:
        chosen = scores.log_softmax(-1).gather(-1, indices)
    else:
        chosen = _conditional(scores, indices)
    return chosen.masked_fill(flat < 0, torch.nan).reshape(samples.shape)
