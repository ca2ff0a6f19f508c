"""The kernel op behind `sample_categorical`: its checks, its results and its errors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._core.checks import place_of
from torchmx._ops.categories import exceeds_categories, row_name, too_few
from torchmx._ops.draws import samples_shape
from torchmx._ops.keys import keys_first
from torchmx._ops.logits.filters import (
    OWN_DIMS,
    SETTINGS,
    Filters,
    bad_row,
    check_filters,
    check_logits,
    filters_at,
    mapped_first,
    unpacked,
)
from torchmx._ops.logits.kept import find_cuts, kept_bitmask
from torchmx._ops.registration import batch_first, define_kernel

CALL = "sample_categorical"


class Wanted(NamedTuple):
    """The flags of the kernel op, in its order."""

    replacement: bool = True
    log_probs: bool = False
    cuts: bool = False
    check: bool = False


class Drawn(NamedTuple):
    samples: Tensor
    log_probs: Any  # A tensor, if it is wanted.
    cuts: Any  # The same. A row's cut says which categories the settings keep.


def _allocate(
    call: str, logits: Tensor, key: Tensor, filters: Filters, shape: Sequence[int], wanted: Wanted
) -> Drawn:
    check_logits(call, logits)
    check_filters(call, filters, logits)
    if wanted.log_probs and not wanted.replacement:
        raise ValueError(f"{call}: without replacement, log-probabilities come from the cut.")
    batch = logits.shape[:-1]
    size = samples_shape(call, "logits", logits, batch, key, shape)
    return Drawn(
        logits.new_empty(size=size, dtype=torch.int64),
        logits.new_empty(size=size, dtype=torch.float32) if wanted.log_probs else None,
        logits.new_empty(size=(*batch, 2), dtype=torch.float64) if wanted.cuts else None,
    )


def draw(
    call: str, logits: Tensor, key: Tensor, filters: Filters, shape: Sequence[int], wanted: Wanted
) -> Drawn:
    if wanted.check and not wanted.replacement and exceeds_categories(logits, shape):
        _allocate(call, logits, key, filters, (), wanted)
        raise explain(call, logits, filters, 0, math.prod(shape))
    drawn = _allocate(call, logits, key, filters, shape, wanted)
    if drawn.samples.numel():
        bad = kernels.categorical(logits, filters, key, *drawn, wanted.replacement, wanted.check)
        if bad is not None:
            raise explain(call, logits, filters, bad, math.prod(shape))
    elif wanted.check or wanted.cuts:
        cuts = find_cuts(call, logits, filters, wanted.check)  # Bad rows are refused even so.
        return drawn._replace(cuts=cuts if wanted.cuts else None)
    return drawn


def _split(rest: Sequence[Any]) -> tuple[Filters, Sequence[Any]]:
    """The filters among the op's arguments after the key, and the others.

    The bitmask came later, so it is last, and a call may leave it out.
    """
    end = len(SETTINGS) + 1 + len(Wanted._fields)
    bitmask = rest[end] if len(rest) > end else None
    return (*rest[: len(SETTINGS)], bitmask), rest[len(SETTINGS) : end]


def _as_kernel(function: Callable[..., Drawn]) -> Callable[..., tuple[Tensor, ...]]:
    """In the form of the kernel op, whose results are empty where they are not wanted."""

    def run(logits: Tensor, key: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        filters, (shape, *flags) = _split(rest)
        # AOTInductor passes an empty list as None.
        drawn = function(CALL, logits, key, filters, shape or (), Wanted(*flags))
        return tuple(
            logits.new_empty((*logits.shape[:-1], 0), dtype=dtype) if result is None else result
            for result, dtype in zip(drawn, (None, torch.float32, torch.float64), strict=True)
        )

    return run


def explain(call: str, logits: Tensor, filters: Filters, index: int, draws: int) -> ValueError:
    """What is wrong with the row at that index."""
    place = place_of(index, logits.shape[:-1])
    if error := bad_row(call, logits, filters, place):
        return error
    values = logits[place]
    kept = int(unpacked(kept_bitmask(values, filters_at(filters, place), False), len(values)).sum())
    return too_few(call, draws, row_name("logits", place), f"{kept} left after masks and filters")


def _vmap(
    info: Any, dims: Sequence[int | None], logits: Tensor, key: Tensor, *rest: Any
) -> tuple[Drawn, tuple[int, ...]]:
    logits = batch_first(logits, dims[0], info.batch_size)
    key = keys_first(CALL, key, dims[1], info.batch_size)
    filters, others = _split(rest)
    *settings, bitmask = mapped_first(filters, _split(dims[2:])[0], OWN_DIMS, logits)
    return torch.ops.torchmx._categorical(logits, key, *settings, *others, bitmask), (0, 0, 0)


define_kernel(
    "_categorical(Tensor logits, Tensor key, Tensor? temperature, Tensor? top_k, Tensor? top_p, "
    "Tensor? min_p, SymInt[] shape, bool replacement, bool get_prob, bool get_cut, bool check, "
    "Tensor? bitmask=None) -> (Tensor, Tensor, Tensor)",
    _as_kernel(draw),
    _as_kernel(_allocate),
    _vmap,
)
