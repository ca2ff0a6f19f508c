"""The ops that copy strings, and that fingerprint keys of any kind."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._ops.registration import batch_first, define_kernel
from torchmx._ops.routing import route
from torchmx._ops.tables.slots import ops


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1, dtype=torch.int64), lengths.cumsum(0)])


def fake_strings(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The data and offsets of `count` strings, whose lengths depend on values."""
    size = torch.library.get_ctx().new_dynamic_size()
    return like.new_empty(size, dtype=torch.uint8), like.new_empty(count + 1, dtype=torch.int64)


def buckets_of(
    keys: Tensor, offsets: Tensor | None, tuples: bool, needed: Tensor, buckets: int
) -> Tensor:
    """TensorFlow's bucket for each needed key, and 0 for the others."""
    if buckets == 1:
        return torch.zeros_like(needed, dtype=torch.int64)
    return _fingerprint_buckets(keys, offsets, needed, buckets, tuples)


def _vmap_buckets(
    info: Any, dims: Sequence[int | None], keys: Tensor, offsets: Any, needed: Tensor, *rest: Any
) -> tuple[Tensor, int]:
    if offsets is not None:
        raise ValueError("fingerprint_buckets: vmap cannot map over strings.")
    keys = batch_first(keys, dims[0], info.batch_size)
    needed = batch_first(needed, dims[2], info.batch_size)
    return ops.fingerprint_buckets(keys, None, needed, *rest), 0


define_kernel(
    "fingerprint_buckets(Tensor keys, Tensor? offsets, Tensor needed, int buckets, "
    "bool tuples=False) -> Tensor",
    kernels.fingerprint_buckets,
    lambda keys, offsets, needed, *rest: needed.new_empty(needed.shape, dtype=torch.int64),
    _vmap_buckets,
)
define_kernel(
    "take_strings(Tensor data, Tensor offsets, Tensor rows, Tensor default) -> (Tensor, Tensor)",
    kernels.take_strings,
    lambda data, offsets, rows, default: fake_strings(rows.numel(), data),
    None,
)
take = route(kernels.take_strings, ops.take_strings)
_fingerprint_buckets = route(kernels.fingerprint_buckets, ops.fingerprint_buckets)
