"""The ops that copy strings, and that fingerprint keys of any kind."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import check_same_device
from torchmx._backend import kernels
from torchmx._ops.registration import batch_first, define_kernel
from torchmx._ops.routing import route
from torchmx._ops.tables.slots import batch_shape, ops
from torchmx._torch.compat import is_exporting


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1, dtype=torch.int64), lengths.cumsum(0)])


def lists_begun(starts: Tensor, length: int) -> Tensor:
    """For each of `length` places, how many lists start there or before. The last one holds it."""
    openings = starts.new_zeros(length + 1).scatter_add(0, starts, torch.ones_like(starts))
    return openings.cumsum(0)[:-1]


def offsets_of_any_batch(offsets: Tensor, width: int = 1) -> Tensor:
    """The same offsets, with which an exported program takes one row of `width` items, or none.

    Export waives its assumption that a dynamic size is at least 2 only for the size of an input.
    A batch's is one less than that of its offsets, so each op that asks whether it is 0 or 1 would
    leave a guard. Ops leave none for a size that is read from a tensor, as the result's is.
    """
    if not is_exporting():
        return offsets
    from torch.fx.experimental.symbolic_shapes import has_static_value  # It is slow to import.

    if has_static_value(offsets.shape[0]):
        return offsets
    rows = (offsets.shape[0] - 2) // width + 1
    # The minimum is always `rows`, and export can tell only that it is positive.
    bound: Any = torch.full((), rows, dtype=torch.int64, device="cpu").item()
    rows = torch.sym_min(rows, torch.sym_max(bound, 1))
    return offsets.index_select(0, torch.arange(rows * width + 1, device=offsets.device))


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


def _fake_fingerprint(keys: Tensor, offsets: Tensor | None = None, tuples: bool = False) -> Tensor:
    if offsets is not None:  # One meta argument sends a call here.
        check_same_device("fingerprint", "offsets", offsets, "keys", keys)
    return keys.new_empty(batch_shape(keys, offsets, tuples), dtype=torch.int64)


def _vmap_fingerprint(
    info: Any, dims: Sequence[int | None], keys: Tensor, offsets: Any = None, tuples: bool = False
) -> tuple[Tensor, int]:
    if offsets is not None:
        raise ValueError("fingerprint: vmap cannot map over strings.")
    return ops.fingerprint(batch_first(keys, dims[0], info.batch_size), None, tuples), 0


define_kernel(
    "fingerprint(Tensor keys, Tensor? offsets=None, bool tuples=False) -> Tensor",
    kernels.fingerprint,
    _fake_fingerprint,
    _vmap_fingerprint,
)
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
fingerprint = route(kernels.fingerprint, ops.fingerprint)
_fingerprint_buckets = route(kernels.fingerprint_buckets, ops.fingerprint_buckets)
