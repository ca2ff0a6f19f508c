"""Log-probabilities of draws, made of torch's own ops so that all differentiation works on them."""

from typing import Any

import torch
from torch import Tensor

from torchmx._dtypes import widened

# Where nothing is recorded, this many logits are worked at a time, to bound the temporaries.
CHUNK = 2**17


def _by_row(samples: Tensor, batch_dims: int) -> Tensor:
    """With each row's draws along one last dimension."""
    return samples.flatten(batch_dims) if samples.dim() > batch_dims else samples.unsqueeze(-1)


def chosen_log_probs(probs: Tensor, samples: Tensor, marked: bool) -> Tensor:
    """`marked` says whether `samples` may hold marks of bad rows."""
    indices = samples.nan_to_num(-1) if marked and samples.is_floating_point() else samples
    flat = _by_row(indices.long(), probs.dim() - 1)
    # Many draws add into one gradient, and a half-precision sum would stop growing.
    widen = probs.itemsize < 4 and probs.requires_grad and samples.dim() >= probs.dim()
    chosen = (probs.float() if widen else probs).gather(-1, flat.clamp(min=0) if marked else flat)
    log_probs = (chosen.masked_fill(flat < 0, torch.nan) if marked else chosen).log()
    return (log_probs.to(probs.dtype) if widen else log_probs).view_as(samples)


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
    marked: bool,
) -> Tensor:
    """`cut` is the kernel's, or None if there is no setting at all."""
    flat = _by_row(samples, logits.dim() - 1)
    scores, indices = _scores(logits, temperature, cut), flat.clamp(min=0) if marked else flat
    if replacement:
        chosen = scores.log_softmax(-1).gather(-1, indices)
    else:
        chosen = _conditional(scores, indices)
    return (chosen.masked_fill(flat < 0, torch.nan) if marked else chosen).reshape(samples.shape)


def chunked_log_probs(
    logits: Tensor,
    samples: Tensor,
    temperature: Tensor | None,
    cut: Tensor | None,
    replacement: bool,
    marked: bool,
) -> Tensor:
    """`filtered_log_probs`, halving the batch until it is one row or a CHUNK."""
    batch = logits.shape[:-1]
    if logits.numel() <= max(CHUNK, logits.shape[-1]):
        return filtered_log_probs(logits, samples, temperature, cut, replacement, marked)
    dim = next(dim for dim, size in enumerate(batch) if size > 1)
    by_row = (logits, samples, None if temperature is None else temperature.expand(batch), cut)
    halves: list[Any] = [(None, None) if x is None else x.chunk(2, dim) for x in by_row]
    parts = [
        chunked_log_probs(half, own_samples, own_temperature, own_cut, replacement, marked)
        for half, own_samples, own_temperature, own_cut in zip(*halves, strict=True)
    ]
    return torch.cat(parts, dim)
