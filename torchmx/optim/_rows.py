"""Hands the rows of a sparse gradient to an optimizer's op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.shards import is_sharded, local_part
from torchmx._torch.compat import coo_parts


def update_rows(
    op: Callable[..., None], tensors: list[Tensor], gradient: Tensor, *settings: Any
) -> None:
    """`tensors` are a weight and its state, which `op` changes in place."""
    if is_sharded(tensors[0]):  # A sharded layer's gradient holds this rank's rows alone.
        parts = [local_part("step", x) for x in tensors]
        (indices, values), first = coo_parts(gradient), parts[0][1][0]
        op(*(own for own, _ in parts), indices[0] - first, values, *settings)
        return
    if gradient.sparse_dim() == 1 and all(x.is_contiguous() for x in tensors):
        indices, values = coo_parts(gradient)
        op(*tensors, indices[0], values, *settings)
        return
    # The kernel needs contiguous rows, so it works on a copy of what the gradient touches.
    gradient = gradient.coalesce()
    places, values = tuple(gradient.indices()), gradient.values()
    touched = [x[places].contiguous() for x in tensors]
    op(*touched, torch.arange(len(values), device=values.device), values, *settings)
    for tensor, changed in zip(tensors, touched, strict=True):
        tensor[places] = changed


def loss_of(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
