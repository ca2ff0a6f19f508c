"""Log-probabilities of the sampler's own draws, where those of its kernel will not do."""

import torch
from torch import Tensor

from torchmx._native.constants import WORD_BITS
from torchmx._ops.categories import by_row
from torchmx._ops.logits.composed import cooled
from torchmx._ops.logits.filters import Filters, words_for
from torchmx._ops.logits.softmax import Temperature, needs_entropy, softmax
from torchmx._ops.schema import as_tensor
from torchmx._torch.modes import is_differentiated, is_eager

# Where a gradient is wanted, a batch of up to this many logits is copied, as torch's own ops would.
# Then it may be changed before the backward pass, as by a loop that masks each draw in place.
COPIED_LOGITS = 2**20


def _scores(logits: Tensor, temperature: Temperature, *kept: Tensor | None) -> Tensor:
    return softmax(logits, temperature, *kept, False, False, needs_entropy(temperature))[0]


def _without(
    categories: Tensor, logits: Tensor, bitmask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Logits and a bitmask that leave out these distinct and allowed categories."""
    if bitmask is None:
        if isinstance(logits.shape[-1], torch.SymInt):
            # A bitmask would bound that size, as torch asks whether it takes only one word.
            return logits.scatter(-1, categories, -torch.inf), None
        bitmask = logits.new_full((words_for(logits),), -1, dtype=torch.int32)
    bits = torch.ones_like(categories, dtype=torch.int32) << (categories % WORD_BITS).int()
    whole = bitmask.expand(*logits.shape[:-1], -1)
    return logits, whole.scatter_add(-1, categories // WORD_BITS, -bits)


def _conditional(logits: Tensor, samples: Tensor, filters: Filters, cuts: Tensor | None) -> Tensor:
    """Each draw's log-probability among the categories that the earlier draws left.

    The kernel gives the last draw's, and so the total weight that was left for it. Each earlier
    draw had that and the weights of the draws from itself on.
    """
    flat = by_row(samples, logits.dim() - 1)
    marked, indices = flat < 0, flat.clamp(min=0)
    temperature = as_tensor(filters[0], logits.device)
    left, allowed = _without(indices[..., :-1], logits, filters[-1])
    last = _scores(left, temperature, allowed, cuts, flat[..., -1:])
    drawn = logits.gather(-1, indices).double().masked_fill(marked, 0)
    # A very low logit would absorb what is added to it, so the gaps between them are narrowed.
    ordered, order = drawn.flip(-1).sort(descending=True)
    steps = cooled(ordered[..., 1:] - ordered[..., :-1], temperature)
    levels = torch.cat([torch.zeros_like(ordered[..., :1]), steps.cumsum(-1)], -1)
    levels = levels.gather(-1, order.argsort())
    totals = torch.cat(
        [levels[..., :1] - last.masked_fill(marked[..., -1:], 0), levels[..., 1:]], -1
    )
    log_probs = (levels - totals.logcumsumexp(-1)).flip(-1).to(last.dtype)
    return log_probs.masked_fill(marked, torch.nan).reshape(samples.shape)


def drawn_log_probs(
    logits: Tensor, samples: Tensor, filters: Filters, cuts: Tensor | None, replacement: bool
) -> Tensor:
    """`cuts` are those of the draw. A marked sample gives NaN."""
    if is_differentiated(logits) and is_eager(logits) and logits.numel() <= COPIED_LOGITS:
        logits = logits.clone()
    if not replacement:
        return _conditional(logits, samples, filters, cuts)
    return _scores(logits, filters[0], filters[-1], cuts, samples)
