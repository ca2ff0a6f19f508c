"""The ops of `sample_categorical`. The public one adds log-probabilities to the kernel's draws."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import check_index_dtype, check_sample_dtype, place_of
from torchmx._backend import kernels
from torchmx._ops.categories import Caller, row_name, too_few
from torchmx._ops.keys import keys_first
from torchmx._ops.logits.drawn import drawn_log_probs
from torchmx._ops.logits.filters import (
    OWN_DIMS,
    Filters,
    bad_row,
    filters_at,
    mapped_first,
    may_cut,
    on_device_of,
    unpacked,
)
from torchmx._ops.logits.kept import categorical_bitmask
from torchmx._ops.logits.softmax import may_differentiate
from torchmx._ops.registration import KernelOp, PublicOp, batch_first
from torchmx._ops.routing import route
from torchmx._ops.shards import on_local_rows

CALL = "sample_categorical"


def _explain(
    caller: Caller, logits: Tensor, filters: Filters, index: int, shape: Sequence[int] | None
) -> ValueError:
    place = place_of(index, logits.shape[:-1])
    if error := bad_row(caller.call, logits, filters, place):
        return error
    row, own = logits[place], filters_at(filters, place)
    kept = int(unpacked(categorical_bitmask(row, *own, False), len(row)).sum())
    left = f"{kept} left after masks and filters"
    return too_few(caller.call, math.prod(shape or ()), row_name("logits", place), left)


def _fake(logits: Tensor, key: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A result that is not wanted has no element."""
    shape, _, get_prob, get_cut = rest[4:8]
    batch = logits.shape[:-1]
    size = (*batch, *(shape or ()))
    return (
        logits.new_empty(size, dtype=torch.int64),
        logits.new_empty(size if get_prob else (*batch, 0), dtype=torch.float32),
        logits.new_empty((*batch, 2 if get_cut else 0), dtype=torch.float64),
    )


def _vmap(
    info: Any, dims: Sequence[int | None], logits: Tensor, key: Tensor, *rest: Any
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    logits = batch_first(logits, dims[0], info.batch_size)
    key = keys_first(CALL, key, dims[1], info.batch_size)
    # The bitmask is last, and a call may leave it out.
    filters = mapped_first((*rest[:4], *rest[9:]), (*dims[2:6], *dims[11:]), OWN_DIMS, logits)
    return _kernel.op(logits, key, *filters[:4], *rest[4:9], *filters[4:]), (0, 0, 0)


_kernel = KernelOp(
    "_categorical(Tensor logits, Tensor key, Tensor? temperature, Tensor? top_k, Tensor? top_p, "
    "Tensor? min_p, SymInt[] shape, bool replacement, bool get_prob, bool get_cut, bool check, "
    "Tensor? bitmask=None) -> (Tensor, Tensor, Tensor)",
    kernels.categorical,
    Caller(CALL, "logits", _explain),
    _fake,
    _vmap,
)


def _sample(
    call: str,
    kernel: Callable[..., tuple[Tensor, Tensor, Tensor]],
    logits: Tensor,
    shape: Sequence[int],
    get_prob: bool,
    dtype: torch.dtype | None,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
    replacement: bool,
    key: Tensor | None,
    generator: torch.Generator | None,
    check: bool,
    bitmask: Tensor | None,
) -> list[Tensor]:
    filters = on_device_of(logits, (temperature, top_k, top_p, min_p, bitmask))
    dtype = dtype or torch.int64
    if dtype is not torch.int64:
        check_sample_dtype(call, dtype, check)
        check_index_dtype(call, "logits", math.prod(logits.shape[-1:]), dtype)
    # The kernel's log-probabilities are float32, and have no gradient.
    fused = get_prob and replacement and logits.dtype is not torch.float64
    scored = get_prob and (not fused or may_differentiate(logits, temperature))
    cut = scored and may_cut(filters)
    samples, log_probs, cuts = kernel(
        logits,
        (key, generator),
        *filters[:4],
        shape,
        replacement,
        fused,
        cut,
        check,
        filters[4],
        True,
    )
    if scored:
        smooth = drawn_log_probs(logits, samples, filters, cuts if cut else None, replacement)
        # Keeping the kernel's values makes them the same with and without a gradient.
        log_probs = log_probs + (smooth - smooth.detach()) if fused else smooth
    if dtype.is_floating_point:
        samples = samples.to(dtype).masked_fill(samples < 0, torch.nan)
    elif dtype is not torch.int64:
        samples = samples.to(dtype)
    return [samples, log_probs] if get_prob else [samples]


def _eager(call: str) -> Callable[..., list[Tensor]]:
    caller = Caller(call, "logits", _explain)
    return MethodType(
        kernels.sample_categorical, (caller, partial(_sample, call, _kernel.eager(caller)))
    )


_op = PublicOp(
    "sample_categorical(Tensor logits, SymInt[] shape=[], bool get_prob=False, "
    "ScalarType? dtype=None, *, Tensor? temperature=None, Tensor? top_k=None, Tensor? top_p=None, "
    "Tensor? min_p=None, bool replacement=True, Tensor? key=None, Generator? generator=None, "
    "bool check=True, Tensor? bitmask=None) -> Tensor[]",
    partial(_sample, CALL, _kernel.call),
    on_local_rows,
    _eager(CALL),
)
sample: Callable[..., list[Tensor]] = _op.call


def sampler(call: str) -> Callable[..., list[Tensor]]:
    """For logits with no filter, as `multinomial.sampler`. Its errors have this name."""
    routed = route(_eager(call), _op.dispatch)

    def draw(logits: Tensor, shape: Any, get_prob: bool, dtype: Any, *rest: Any) -> list[Tensor]:
        return routed(logits, shape, get_prob, dtype, None, None, None, None, True, *rest, None)

    return draw
