"""Log-probabilities of draws from weights, in torch's ops, so that all differentiation works."""

import torch
from torch import Tensor

from torchmx._arguments.dtypes import widened
from torchmx._ops.categories import by_row
from torchmx._ops.logarithm import log
from torchmx._torch.modes import is_differentiated, is_transformed


def chosen_log_probs(probs: Tensor, samples: Tensor, marked: bool) -> Tensor:
    """`marked` says whether `samples` may hold marks of bad rows."""
    indices = samples.nan_to_num(-1) if marked and samples.is_floating_point() else samples
    flat = by_row(indices.long(), probs.dim() - 1)
    if not is_differentiated(probs):
        chosen = probs.gather(-1, flat.clamp(min=0) if marked else flat)
        log_probs = (chosen.masked_fill(flat < 0, torch.nan) if marked else chosen).log()
        return log_probs if samples.dim() == probs.dim() else log_probs.view_as(samples)
    # Many draws add into one gradient, and in half precision that sum would stop growing. One draw
    # a row needs no copy of the batch.
    table = widened(probs) if samples.dim() >= probs.dim() else probs
    chosen = widened(table.gather(-1, flat.clamp(min=0) if marked else flat))
    chosen = chosen.masked_fill(flat < 0, torch.nan) if marked else chosen
    # Inside an op, torch.func cannot call the Function that caps a slope.
    log_probs = chosen.log() if is_transformed() else log(chosen, probs.dtype)
    log_probs = log_probs.to(probs.dtype)
    return log_probs if samples.dim() == probs.dim() else log_probs.view_as(samples)
