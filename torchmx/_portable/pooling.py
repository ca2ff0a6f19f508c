"""Pools bags of vectors for ONNX.

The exporter would make `embedding_bag` a loop with a turn for each bag, which is slow, rounds
float64 to float32, and fails if there is no bag.
"""

import math

import torch
from torch import Tensor

from torchmx._arguments.dtypes import widened
from torchmx._ops.tables.strings import lists_begun
from torchmx.nn._embedding.layer import NO_ROW


def pooled(
    table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None, mode: str
) -> Tensor:
    """As `embedding_bag`, adding in the same order. `NO_ROW` is left out of its bag."""
    # Bags are counted from 1 here, and bag 0 takes what is left out.
    bags = lists_begun(starts, rows.shape[0]) * (rows != NO_ROW)
    sizes = rows.new_zeros(starts.shape[0] + 1).scatter_add(0, bags, torch.ones_like(bags))[:, None]
    vectors = widened(table.index_select(0, rows.clamp(min=0)))
    if weights is not None:
        vectors = vectors * widened(weights)[:, None]
    places, shape = bags[:, None].expand_as(vectors), (sizes.shape[0], table.shape[1])
    if mode == "max":
        largest = vectors.new_full(shape, -math.inf).scatter_reduce(0, places, vectors, "amax")
        result = largest.masked_fill(sizes == 0, 0)
    else:
        result = vectors.new_zeros(shape).scatter_add(0, places, vectors)
    if mode == "mean":
        result = result / sizes.clamp(min=1)
    return result[1:].to(table.dtype)
