"""The ops of `sample_categorical`."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchmx._backend import backend_of
from torchmx._backend.views import CategoricalJob
from torchmx._ops.checks import (
    check_integers,
    check_numeric,
    check_same_device,
    check_sample_dtype,
    place_of,
    subscript,
)
from torchmx._ops.draws import key_for, samples_shape
from torchmx._ops.keys import keys_first
from torchmx._ops.library import batch_first, define_composite, define_kernel
from torchmx._ops.log_probs import filtered_log_probs
from torchmx._ops.multinomial import check_categories, row_name
from torchmx._ops.race import MAX_CATEGORIES_LOG2, too_few

CALL = "sample_categorical"

# Each setting's largest value, and its range in words, in the order of csrc/categorical_rule.h.
SETTINGS = {
    "temperature": (sys.float_info.max, "finite and not negative"),
    "top_k": (math.inf, "positive, or 0 for no limit"),
    "top_p": (1.0, "between 0 and 1"),
    "min_p": (1.0, "between 0 and 1"),
}

Settings = Sequence[Tensor | None]
Drawn = tuple[Tensor, Tensor, Tensor]


def bad_setting(name: str, place: Sequence[int], value: float) -> ValueError:
    return ValueError(
        f"{CALL}: {name} must be {SETTINGS[name][1]}, but {subscript(name, place)} is {value:.7g}."
    )


def check_logits(logits: Tensor, dtype: torch.dtype, check: bool) -> None:
    check_numeric(CALL, "logits", logits)
    if not logits.is_floating_point():
        raise TypeError(f"{CALL}: logits must hold floats, not {logits.dtype}.")
    check_sample_dtype(CALL, dtype, check)
    check_categories(CALL, "logits", logits, dtype, MAX_CATEGORIES_LOG2)


def _check_setting(name: str, setting: Tensor, logits: Tensor) -> None:
    (check_integers if name == "top_k" else check_numeric)(CALL, name, setting)
    check_same_device(CALL, name, setting, "logits", logits)
    batch = logits.shape[:-1]
    pairs = zip(reversed(setting.shape), reversed(batch), strict=False)
    if setting.dim() > len(batch) or any(size != rows and size != 1 for size, rows in pairs):
        raise ValueError(
            f"{CALL}: {name} has shape {tuple(setting.shape)}, which does not broadcast to the "
            f"batch shape of logits, {tuple(batch)}."
        )


def _allocate(
    logits: Tensor,
    key: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    shape: Sequence[int],
    replacement: bool,
    get_prob: bool,
    get_cut: bool,
    check: bool,
) -> Drawn:
    """The samples, their log-probabilities and each row's cut. What is not wanted is empty."""
    check_logits(logits, torch.int64, check)
    for name, setting in zip(SETTINGS, (temperature, top_k, top_p, min_p), strict=True):
        if setting is not None:
            _check_setting(name, setting, logits)
    if get_prob and not replacement:
        raise ValueError(f"{CALL}: without replacement, log-probabilities come from the cut.")
    batch = logits.shape[:-1]
    size = samples_shape(CALL, "logits", logits, batch, key, shape or ())  # See define_sampler.
    return (
        logits.new_empty(size, dtype=torch.int64),
        logits.new_empty(size if get_prob else (*batch, 0), dtype=torch.float32),
        logits.new_empty((*batch, 2 if get_cut else 0), dtype=torch.float64),
    )


def draw(logits: Tensor, key: Tensor, *rest: Any) -> Drawn:
    """Takes the arguments of `_allocate`."""
    samples, log_probs, cuts = _allocate(logits, key, *rest)
    *settings, _, replacement, get_prob, get_cut, check = rest
    batch = logits.shape[:-1]
    if samples.numel():
        by_row = [None if setting is None else setting.expand(batch) for setting in settings]
        wanted = (log_probs if get_prob else None, cuts if get_cut else None)
        job = CategoricalJob(logits, key, samples, by_row, *wanted, replacement)
        bad = backend_of(logits).categorical(job, check)
        if bad is not None:
            place = place_of(bad, batch)
            raise _explain(logits, key, settings, place, samples[place].numel())
    elif logits.numel() and (check or get_cut):  # Bad rows are refused even for no draws.
        cuts = draw(logits, key, *settings, (), True, False, get_cut, check)[2]
    return samples, log_probs, cuts


def _explain(
    logits: Tensor, key: Tensor, settings: Settings, place: tuple[int, ...], draws: int
) -> ValueError:
    own: list[Tensor | None] = []
    for name, setting in zip(SETTINGS, settings, strict=True):
        if setting is not None:
            indices = place[len(place) - setting.dim() :]
            at = tuple(i % size for i, size in zip(indices, setting.shape, strict=True))
            setting = setting[at]
            if not 0 <= setting.item() <= SETTINGS[name][0]:
                return bad_setting(name, at, setting.item())
        own.append(setting)
    values = logits[place].detach()
    row = row_name("logits", place)
    invalid = ~(values < math.inf)
    if invalid.any():
        column = int(invalid.byte().argmax())
        return ValueError(
            f"{CALL}: a logit must be finite or -inf, but "
            f"{subscript('logits', (*place, column))} is {values[column].item()}."
        )
    if values.isneginf().all():
        return ValueError(f"{CALL}: {row} is fully masked: all {len(values)} are -inf.")
    edge, last = draw(values, key.new_zeros(2), *own, (), True, False, True, False)[2].tolist()
    ties = values[: int(min(last, len(values))) + 1].double() == edge
    kept = int((values.double() > edge).sum() + ties.sum())
    return too_few(CALL, draws, row, f"{kept} left after masks and filters")


def _vmap(
    info: Any, dims: Sequence[int | None], logits: Tensor, key: Tensor, *rest: Any
) -> tuple[Drawn, tuple[int, ...]]:
    logits = batch_first(logits, dims[0], info.batch_size)
    key = keys_first(CALL, key, dims[1], info.batch_size)
    settings = []
    for setting, dim in zip(rest[: len(SETTINGS)], dims[2:], strict=False):
        if setting is not None:
            setting = batch_first(setting, dim, info.batch_size)
            while setting.dim() < logits.dim() - 1:
                setting = setting.unsqueeze(1)
        settings.append(setting)
    return torch.ops.torchmx._categorical(logits, key, *settings, *rest[len(SETTINGS) :]), (0, 0, 0)


def _may_differentiate(logits: Tensor, temperature: Tensor | None) -> bool:
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (
            torch.is_grad_enabled()
            and (logits.requires_grad or (temperature is not None and temperature.requires_grad))
        )
    )


def sample(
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
    directly: bool = False,
) -> list[Tensor]:
    dtype = dtype or torch.int64
    check_logits(logits, dtype, check)
    key = key_for(CALL, logits, key, generator)
    settings = [
        x if x is None else (x.to(logits.device) if x.is_cpu else x)
        for x in (temperature, top_k, top_p, min_p)
    ]
    # The kernel's own log-probabilities are float32 and have no gradient.
    fused = get_prob and replacement and logits.dtype is not torch.float64
    composed = get_prob and (not fused or _may_differentiate(logits, temperature))
    inputs = [logits, key, *settings]
    if not directly:
        inputs = [x if x is None else x.detach() for x in inputs]
    kernel: Any = draw if directly else torch.ops.torchmx._categorical
    samples, log_probs, cuts = kernel(*inputs, shape, replacement, fused, composed, check)
    if composed:
        filtered = any(setting is not None for setting in settings)
        cut = cuts if filtered else None
        smooth = filtered_log_probs(logits, samples, settings[0], cut, replacement)
        # Keeping the kernel's values makes them the same with and without a gradient.
        log_probs = log_probs + (smooth - smooth.detach()) if fused else smooth
    if dtype.is_floating_point:
        samples = samples.to(dtype).masked_fill(samples < 0, torch.nan)
    elif dtype is not torch.int64:
        samples = samples.to(dtype)
    return [samples, log_probs] if get_prob else [samples]


define_kernel(
    "_categorical(Tensor logits, Tensor key, Tensor? temperature, Tensor? top_k, Tensor? top_p, "
    "Tensor? min_p, SymInt[] shape, bool replacement, bool get_prob, bool get_cut, bool check) "
    "-> (Tensor, Tensor, Tensor)",
    draw,
    _allocate,
    _vmap,
)
define_composite(
    "sample_categorical(Tensor logits, SymInt[] shape=[], bool get_prob=False, "
    "ScalarType? dtype=None, *, Tensor? temperature=None, Tensor? top_k=None, Tensor? top_p=None, "
    "Tensor? min_p=None, bool replacement=True, Tensor? key=None, Generator? generator=None, "
    "bool check=True) -> Tensor[]",
    sample,
)
