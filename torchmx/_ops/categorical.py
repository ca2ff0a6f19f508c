"""The ops of `sample_categorical`."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchmx._arguments import is_tensor
from torchmx._backend import backend_of
from torchmx._backend.views import CategoricalJob, Key
from torchmx._ops.checks import (
    check_integers,
    check_numeric,
    check_same_device,
    check_sample_dtype,
    place_of,
    subscript,
)
from torchmx._ops.draws import key_for, may_mark, plain_call, samples_shape, with_key
from torchmx._ops.keys import keys_first
from torchmx._ops.library import batch_first, define_composite, define_kernel, runs_directly
from torchmx._ops.log_probs import chunked_log_probs, filtered_log_probs
from torchmx._ops.multinomial import check_categories, row_name
from torchmx._ops.race import MAX_CATEGORIES_LOG2, too_few
from torchmx._ops.shards import is_sharded

CALL = "sample_categorical"

# Each setting's largest value, and its range in words, in the order of csrc/categorical_rule.h.
SETTINGS = {
    "temperature": (sys.float_info.max, "finite and not negative"),
    "top_k": (math.inf, "positive, or 0 for no limit"),
    "top_p": (1.0, "between 0 and 1"),
    "min_p": (1.0, "between 0 and 1"),
}

# Only a call that runs directly passes numbers on. The ops take tensors.
Settings = Sequence[Tensor | float | None]
Drawn = tuple[Tensor, Any, Any]


def bad_setting(name: str, place: Sequence[int], value: float) -> ValueError:
    return ValueError(
        f"{CALL}: {name} must be {SETTINGS[name][1]}, but {subscript(name, place)} is {value:.7g}."
    )


def _check_logits(logits: Tensor, dtype: torch.dtype, check: bool) -> None:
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


def _check_settings(settings: Settings, logits: Tensor) -> None:
    for name, setting in zip(SETTINGS, settings, strict=True):
        if is_tensor(setting):
            _check_setting(name, setting, logits)


def _allocate(
    logits: Tensor,
    key: Tensor,
    settings: Settings,
    shape: Sequence[int],
    replacement: bool,
    get_prob: bool,
    get_cut: bool,
    check: bool,
) -> Drawn:
    """The samples and, if they are wanted, their log-probabilities and each row's cut."""
    _check_logits(logits, torch.int64, check)
    _check_settings(settings, logits)
    if get_prob and not replacement:
        raise ValueError(f"{CALL}: without replacement, log-probabilities come from the cut.")
    batch = logits.shape[:-1]
    size = samples_shape(CALL, "logits", logits, batch, key, shape)
    return (
        logits.new_empty(size=size, dtype=torch.int64),
        logits.new_empty(size=size, dtype=torch.float32) if get_prob else None,
        logits.new_empty(size=(*batch, 2), dtype=torch.float64) if get_cut else None,
    )


def _draw(
    logits: Tensor,
    key: Tensor,
    settings: Settings,
    shape: Sequence[int],
    replacement: bool,
    get_prob: bool,
    get_cut: bool,
    check: bool,
) -> Drawn:
    drawn = _allocate(logits, key, settings, shape, replacement, get_prob, get_cut, check)
    if drawn[0].numel():
        _fill(logits, key, settings, drawn, replacement, check)
    elif logits.numel() and (check or get_cut):  # Bad rows are refused even for no draws.
        return *drawn[:2], _draw(logits, key, settings, (), True, False, get_cut, check)[2]
    return drawn


def _fill(
    logits: Tensor, key: Key, settings: Settings, drawn: Drawn, replacement: bool, check: bool
) -> None:
    job = CategoricalJob(logits, key, *drawn, settings, replacement)
    bad = backend_of(logits).categorical(job, check)
    if bad is not None:
        place = place_of(bad, logits.shape[:-1])
        raise _explain(logits, settings, place, drawn[0][place].numel())


def _as_kernel(function: Callable[..., Drawn]) -> Callable[..., tuple[Tensor, ...]]:
    """In the form of the kernel op, whose results are empty where they are not wanted."""

    def run(logits: Tensor, key: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        settings, (shape, *flags) = rest[: len(SETTINGS)], rest[len(SETTINGS) :]
        drawn = function(logits, key, settings, shape or (), *flags)  # See define_sampler.
        return tuple(
            logits.new_empty((*logits.shape[:-1], 0), dtype=dtype) if result is None else result
            for result, dtype in zip(drawn, (None, torch.float32, torch.float64), strict=True)
        )

    return run


def _through_kernel_op(logits: Tensor, key: Tensor, settings: Any, *rest: Any) -> Drawn:
    detached = [None if setting is None else setting.detach() for setting in settings]
    drawn: Drawn = torch.ops.torchmx._categorical(logits.detach(), key, *detached, *rest)
    return drawn


def _explain(logits: Tensor, settings: Settings, place: tuple[int, ...], draws: int) -> ValueError:
    own = []
    for name, setting in zip(SETTINGS, settings, strict=True):
        if is_tensor(setting):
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
    key = logits.new_zeros(2, dtype=torch.int64)
    edge, last = _draw(values, key, own, (), True, False, True, False)[2].tolist()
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


def _can_fuse(logits: Tensor, replacement: bool) -> bool:
    """Whether the kernel can give log-probabilities. They are float32, with no gradient."""
    return replacement and logits.dtype is not torch.float64


def _may_differentiate(logits: Tensor, temperature: Tensor | float | None) -> bool:
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (
            torch.is_grad_enabled()
            and (logits.requires_grad or (is_tensor(temperature) and temperature.requires_grad))
        )
    )


def _as_tensor(setting: Tensor | float | None, logits: Tensor) -> Tensor | None:
    if setting is None or isinstance(setting, Tensor):
        return setting
    dtype = torch.float64 if isinstance(setting, (float, torch.SymFloat)) else torch.int64
    # torch.full would make a compiled function recompile for each new float.
    tensor: Tensor = torch.ones((), dtype=dtype, device=logits.device) * setting
    return tensor


def _beside(settings: Settings, logits: Tensor) -> list[Any]:
    return [x.to(logits.device) if is_tensor(x) and x.is_cpu else x for x in settings]


def _results(
    kernel: Callable[..., Drawn],
    logits: Tensor,
    key: Tensor,
    settings: Settings,
    shape: Sequence[int],
    get_prob: bool,
    dtype: torch.dtype,
    replacement: bool,
    check: bool,
) -> list[Tensor]:
    fused = get_prob and _can_fuse(logits, replacement)
    recorded = get_prob and _may_differentiate(logits, settings[0])
    composed = recorded or (get_prob and not fused)
    cut = composed and any(setting is not None for setting in settings)
    samples, log_probs, cuts = kernel(logits, key, settings, shape, replacement, fused, cut, check)
    if composed:
        chunked = kernel is _draw and logits.is_cpu and not recorded
        smooth = (chunked_log_probs if chunked else filtered_log_probs)(
            logits,
            samples,
            _as_tensor(settings[0], logits),
            cuts if cut else None,
            replacement,
            may_mark(logits, check),
        )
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
) -> list[Tensor]:
    options = (shape, get_prob, dtype or torch.int64, replacement, check)
    _check_logits(logits, options[2], check)
    settings = _beside((temperature, top_k, top_p, min_p), logits)
    _check_settings(settings, logits)

    def body(logits: Tensor, key: Tensor, *settings: Tensor | None) -> list[Tensor]:
        return _results(_through_kernel_op, logits, key, settings, *options)

    return with_key(CALL, "logits", logits, logits.dim() - 1, key, generator, body, settings)


def sample(
    logits: Tensor,
    shape: Sequence[int],
    get_prob: bool,
    dtype: torch.dtype,
    key: Tensor | None,
    generator: torch.Generator | None,
    check: bool,
    settings: Settings = (None, None, None, None),
    replacement: bool = True,
) -> list[Tensor]:
    """The op, by the quickest route. Settings that are numbers must be in range."""
    _check_logits(logits, dtype, check)
    tensors = [x for x in settings if x is not None and is_tensor(x)]
    # With no tensors to check and nothing to convert or compose, the kernel is all that remains.
    bare = not tensors and dtype is torch.int64
    if get_prob:
        bare = bare and _can_fuse(logits, replacement) and not _may_differentiate(logits, None)
    if bare and (plain := plain_call(logits, True, shape, dtype, key, generator)):
        log_probs = torch.empty_like(plain[1], dtype=torch.float32) if get_prob else None
        _fill(logits, plain[0], settings, (plain[1], log_probs, None), replacement, check)
        return [plain[1]] if log_probs is None else [plain[1], log_probs]
    if runs_directly(logits, key, *tensors):
        key, settings = key_for(CALL, logits, key, generator), _beside(settings, logits)
        return _results(_draw, logits, key, settings, shape, get_prob, dtype, replacement, check)
    options: dict[str, Any] = {
        name: _as_tensor(setting, logits) for name, setting in zip(SETTINGS, settings, strict=True)
    }
    options.update(replacement=replacement, key=key, generator=generator, check=check)
    op: Any = _sample_categorical if is_sharded(logits) else torch.ops.torchmx.sample_categorical
    results: list[Tensor] = op(logits, shape, get_prob, dtype, **options)
    return results


define_kernel(
    "_categorical(Tensor logits, Tensor key, Tensor? temperature, Tensor? top_k, Tensor? top_p, "
    "Tensor? min_p, SymInt[] shape, bool replacement, bool get_prob, bool get_cut, bool check) "
    "-> (Tensor, Tensor, Tensor)",
    _as_kernel(_draw),
    _as_kernel(_allocate),
    _vmap,
)
define_composite(
    "sample_categorical(Tensor logits, SymInt[] shape=[], bool get_prob=False, "
    "ScalarType? dtype=None, *, Tensor? temperature=None, Tensor? top_k=None, Tensor? top_p=None, "
    "Tensor? min_p=None, bool replacement=True, Tensor? key=None, Generator? generator=None, "
    "bool check=True) -> Tensor[]",
    _sample_categorical,
)
