"""Picks out elements by masks, with one wait for the device where indexing would have one each."""

import torch
from torch import Tensor


def sizes_of(*masks: Tensor) -> list[int]:
    """How many elements each picks. They are vectors of one length."""
    return torch.stack([mask.count_nonzero() for mask in masks]).tolist()


def places_in(mask: Tensor, size: int) -> Tensor:
    """Of the `size` elements that a vector picks. It does not wait."""
    return torch.nonzero_static(mask, size=size).view(size)


def picked(vector: Tensor, mask: Tensor, size: int) -> Tensor:
    return vector.index_select(0, places_in(mask, size))


def picked_first(mask: Tensor) -> Tensor:
    """The rising places that it picks, and then all others, so that none need be counted."""
    return mask.byte().argsort(descending=True, stable=True)


def are_first(firsts: Tensor) -> Tensor:
    """Given where the first key equal to each is."""
    return firsts == torch.arange(firsts.shape[0], device=firsts.device)
