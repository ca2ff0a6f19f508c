"""The public op of `sample_categorical`, which adds log-probabilities to the kernel's draws."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchmx._backend import plain
from torchmx._core.checks import check_sample_dtype
from torchmx._core.modes import is_differentiated
from torchmx._ops.draws import key_for, with_key
from torchmx._ops.logits.drawn import drawn_log_probs
from torchmx._ops.logits.filters import (
    NO_FILTERS,
    OWN_DIMS,
    Filters,
    as_keywords,
    beside,
    check_filters,
    check_logits,
    detached,
    may_cut,
)
from torchmx._ops.logits.kernel import CALL, Drawn, Wanted, draw, explain
from torchmx._ops.logits.softmax import may_differentiate
from torchmx._ops.registration import define_composite
from torchmx._ops.routing import route


def _through_kernel_op(
    logits: Tensor, key: Tensor, filters: Filters, shape: Sequence[int], wanted: Wanted
) -> Drawn:
    *settings, bitmask = detached(filters, logits)
    op = torch.ops.torchmx._categorical
    return Drawn(*op(logits.detach(), key, *settings, shape, *wanted, bitmask))


def _check(call: str, logits: Tensor, dtype: torch.dtype, check: bool) -> None:
    check_sample_dtype(call, dtype, check)
    check_logits(call, logits, dtype)


def _can_fuse(logits: Tensor, replacement: bool) -> bool:
    """Whether the kernel can give log-probabilities. They are float32, with no gradient."""
    return replacement and logits.dtype is not torch.float64


def _results(
    kernel: Callable[..., Drawn],
    logits: Tensor,
    key: Tensor,
    filters: Filters,
    shape: Sequence[int],
    get_prob: bool,
    dtype: torch.dtype,
    replacement: bool,
    check: bool,
) -> list[Tensor]:
    fused = get_prob and _can_fuse(logits, replacement)
    scored = get_prob and (not fused or may_differentiate(logits, filters[0]))
    cut = scored and may_cut(filters)
    wanted = Wanted(replacement=replacement, log_probs=fused, cuts=cut, check=check)
    samples, log_probs, cuts = kernel(logits, key, filters, shape, wanted)
    if scored:
        smooth = drawn_log_probs(logits, samples, filters, cuts if cut else None, replacement)
        # Keeping the kernel's values makes them the same with and without a gradient.
        log_probs = log_probs + (smooth - smooth.detach()) if fused else smooth
    if dtype.is_floating_point:
        samples = samples.to(dtype).masked_fill(samples < 0, torch.nan)
    elif dtype is not torch.int64:
        samples = samples.to(dtype)
    return [samples, log_probs] if get_prob else [samples]


def _sample_categorical(
    logits: Tensor,
    shape: Sequence[int] = (),
    get_prob: bool = False,
    dtype: torch.dtype | None = None,
    *,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    replacement: bool = True,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
    bitmask: Tensor | None = None,
) -> list[Tensor]:
    options = (shape, get_prob, dtype or torch.int64, replacement, check)
    _check(CALL, logits, options[2], check)
    filters = beside((temperature, top_k, top_p, min_p, bitmask), logits)
    check_filters(CALL, filters, logits)

    def body(logits: Tensor, key: Tensor, *filters: Tensor | None) -> list[Tensor]:
        return _results(_through_kernel_op, logits, key, filters, *options)

    dims = logits.dim() - 1
    return with_key(CALL, "logits", logits, dims, key, generator, body, filters, OWN_DIMS)


def _sample_directly(
    call: str,
    logits: Tensor,
    shape: Sequence[int],
    get_prob: bool,
    dtype: torch.dtype,
    key: Tensor | None,
    generator: torch.Generator | None,
    check: bool,
    filters: Filters = NO_FILTERS,
    replacement: bool = True,
) -> list[Tensor]:
    """Settings that are numbers must be in range."""
    _check(call, logits, dtype, check)
    key, filters = key_for(call, logits, key, generator), beside(filters, logits)
    return _results(
        partial(draw, call), logits, key, filters, shape, get_prob, dtype, replacement, check
    )


def _sample_through_op(
    logits: Tensor,
    shape: Sequence[int],
    get_prob: bool,
    dtype: torch.dtype,
    key: Tensor | None,
    generator: torch.Generator | None,
    check: bool,
    filters: Filters = NO_FILTERS,
    replacement: bool = True,
) -> list[Tensor]:
    options = as_keywords(filters, logits)
    options.update(replacement=replacement, key=key, generator=generator, check=check)
    return _op(logits, shape, get_prob, dtype, **options)


def sampler(call: str) -> Callable[..., list[Tensor]]:
    """Its errors have this name, unless they come from inside an op."""
    directly = plain.logits(
        partial(_sample_directly, call), is_differentiated, partial(explain, call)
    )
    return route(directly, _sample_through_op)


sample = sampler(CALL)
_op = define_composite(
    "sample_categorical(Tensor logits, SymInt[] shape=[], bool get_prob=False, "
    "ScalarType? dtype=None, *, Tensor? temperature=None, Tensor? top_k=None, Tensor? top_p=None, "
    "Tensor? min_p=None, bool replacement=True, Tensor? key=None, Generator? generator=None, "
    "bool check=True, Tensor? bitmask=None) -> Tensor[]",
    _sample_categorical,
)
