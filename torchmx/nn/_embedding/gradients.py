"""Makes a sparse gradient hold each row once.

torch's own has a row of values for every id of the batch, however often that repeats.
"""

from typing import Any

import torch
from torch import Tensor

from torchmx._ops.tables.updates import sum_rows
from torchmx._torch.compat import coo_parts
from torchmx._torch.modes import can_look, is_transformed


def summing_repeats(vectors: Tensor) -> Tensor:
    """`vectors` come straight from torch's `embedding` or `embedding_bag`, with `sparse=True`."""
    if can_look(vectors) and vectors.grad_fn is not None and not is_transformed():
        vectors.grad_fn.register_hook(_sum_repeats)
    return vectors


def _sum_repeats(gradients: tuple[Any, ...], pulls: Any) -> tuple[Any, ...] | None:
    """The weight's gradient is the first. With `create_graph` it stays as torch made it."""
    whole, *others = gradients
    if whole is None or torch.is_grad_enabled():
        return None
    indices, values = coo_parts(whole)
    rows, sums = sum_rows(indices[0], values)
    return torch.sparse_coo_tensor(rows[None], sums, whole.shape, check_invariants=False), *others
