"""What the softmax kernel gives, made of torch's own ops, so that all differentiation works on it.

It serves forward mode, torch.func and second derivatives, and takes several copies of the batch.
"""

import torch
from torch import Tensor

from torchmx._arguments.dtypes import widened
from torchmx._ops.categories import by_row
from torchmx._ops.logits.filters import unpacked

# exp(-FAR) is 0 even in float64, so a gap any lower would change no sum.
FAR = 800.0


def _dropped(logits: Tensor, bitmask: Tensor | None, cuts: Tensor | None) -> Tensor:
    values = logits.detach()
    if cuts is None:
        dropped = values.isneginf()
    else:
        edge, last = cuts[..., :1], cuts[..., 1:]
        columns = torch.arange(logits.shape[-1], device=logits.device)
        dropped = (values.double() < edge) | ((values.double() == edge) & (columns > last))
    return dropped if bitmask is None else dropped | ~unpacked(bitmask, logits.shape[-1])


def cooled(gaps: Tensor, temperature: Tensor | None, far: float = FAR) -> Tensor:
    """Gaps below a larger logit, over the temperature. They stop at `-far`, with no gradient."""
    if temperature is None:
        return gaps.masked_fill(~(gaps.detach() > -far), -far)
    # At 0 the cut leaves one category, so any divisor will do.
    divisor = temperature.masked_fill(~(temperature > 0), 1).to(gaps.dtype).unsqueeze(-1)
    divisor = divisor.clamp(min=torch.finfo(gaps.dtype).tiny)
    is_far = ~(gaps.detach() / divisor.detach() > -far)
    return (gaps.masked_fill(is_far, 0) / divisor).masked_fill(is_far, -far)


def composed_softmax(
    logits: Tensor,
    temperature: Tensor | None,
    bitmask: Tensor | None,
    cuts: Tensor | None,
    samples: Tensor | None,
    is_bad: Tensor,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies. One that has no gradient is any finite number."""
    dropped = _dropped(logits, bitmask, cuts) | is_bad.unsqueeze(-1)
    wide = widened(logits)
    top = wide.detach().masked_fill(dropped, -torch.inf).amax(-1, keepdim=True)
    gaps = (wide - top).masked_fill(dropped, -torch.inf)
    near = cooled(gaps, temperature)
    log_total = near.logsumexp(-1, keepdim=True)
    entropy = -((near - log_total).exp() * (near - log_total)).sum(-1)
    if samples is not None:
        flat = by_row(samples, logits.dim() - 1)
        indices = flat.clamp(0, logits.shape[-1] - 1)
        gaps, dropped = gaps.gather(-1, indices), dropped.gather(-1, indices) | (flat != indices)
    log_probs = cooled(gaps, temperature, torch.finfo(gaps.dtype).max / 2) - log_total
    log_probs = log_probs.masked_fill(dropped, 0)
    return log_probs if samples is None else log_probs.reshape(samples.shape), entropy
