"""Builds the table that the alias kernel draws from."""

import torch
from torch import Tensor

from torchmx._arguments.checks import check_numeric
from torchmx._native.constants import SHARE_BITS
from torchmx._ops.categories import bad_weights
from torchmx._ops.weights import alias


def _as_doubles(weights: Tensor) -> Tensor:
    """The weights, times a power of two. Subnormal ones are read from their bits, since a thread
    under `torch.set_flush_denormal` would take them for zeros."""
    if not weights.is_floating_point():
        return weights.double()
    info = torch.finfo(weights.dtype)
    signed = {2: torch.int16, 4: torch.int32, 8: torch.int64}[weights.itemsize]
    bits = weights.view(signed)
    is_subnormal = (bits > 0) & (bits < round(1 / info.eps))
    if not is_subnormal.any():
        return weights.double()
    scale = 2.0**200 if weights.max() < 2.0**-500 else 1.0
    return (bits.double() * (info.tiny * scale * info.eps)).where(
        is_subnormal, weights.double() * scale
    )


def _masses(weights: Tensor, bits: int) -> Tensor:
    """Integers in proportion to the weights, that sum to 2^bits for each of them."""
    scaled = weights / weights.max() * 2.0**bits
    # The total is summed as two integers, so that it is the same on any device and thread count.
    total = int(scaled.long().sum()) + int((scaled.frac() * 2.0**bits).long().sum()) / 2**bits
    masses: Tensor = (scaled * ((len(weights) << 2 * bits) / 2**bits / total)).long()
    masses[masses.argmax()] += (len(weights) << bits) - masses.sum()
    return masses


def build_table(call: str, weights: Tensor) -> Tensor:
    """Each cell's share for its own category, and its alias.

    Light categories, in order, fill their cells from the heavy ones, in order. A heavy one that has
    given too much fills its own cell from the next. Running sums say at once who meets whom
    (Hübschle-Schneider and Sanders, 2019).
    """
    check_numeric(call, "weights", weights)
    if weights.dim() != 1 or not 0 < len(weights) <= 2**alias.MAX_CATEGORIES_LOG2:
        raise ValueError(
            f"{call}: weights must be one row of 1 to 2^32 numbers, but its shape is "
            f"{tuple(weights.shape)}."
        )
    weights = _as_doubles(weights.detach())
    if error := bad_weights(call, "weights", weights, ()):
        raise error
    bits = SHARE_BITS - (len(weights) - 1).bit_length()
    cell, shares = 1 << bits, _masses(weights, bits)
    aliases = torch.arange(len(weights), device=weights.device)
    light, heavy = aliases[shares < cell], aliases[shares > cell]
    lacks = cell - shares[light]
    lacking, spare = lacks.cumsum(0), (shares[heavy] - cell).cumsum(0)
    aliases[light] = heavy[torch.searchsorted(spare, lacking - lacks, right=True)]
    aliases[heavy[:-1]] = heavy[1:]
    shares[heavy] = cell - (lacking[torch.searchsorted(lacking, spare)] - spare)
    return torch.stack([shares << (SHARE_BITS - bits), aliases], -1)
