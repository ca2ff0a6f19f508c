"""The filters that every op on logits takes: their ranges, errors and rules for vmap."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import own_place, subscript
from torchmx._arguments.convert import as_int, is_tensor, require_tensor
from torchmx._arguments.errors import BadValueError
from torchmx._native.constants import SETTING_PLACES, WORD_BITS
from torchmx._ops.categories import row_name
from torchmx._ops.registration import batch_first

# A setting's lowest value, its highest, and its range in words.
Range = tuple[float, float, str]

_RANGES: dict[str, Range] = {
    "temperature": (0, sys.float_info.max, "finite and not negative"),
    "top_k": (-1, math.inf, "positive, or 0 or -1 for no limit"),
    "top_p": (0, 1, "between 0 and 1"),
    "min_p": (0, 1, "between 0 and 1"),
}
SETTINGS = {name: _RANGES[name] for name in sorted(SETTING_PLACES, key=SETTING_PLACES.__getitem__)}
NAMES = (*SETTINGS, "bitmask")

# In the order of NAMES, with None for one that does nothing. The ops take tensors; only a call that
# runs directly passes numbers on.
Filters = tuple[Any, ...]
NO_FILTERS: Filters = (None,) * len(NAMES)
# How many dimensions each has beyond those of the batch.
OWN_DIMS = (*(0 for _ in SETTINGS), 1)

SCHEMA = (
    "Tensor? temperature=None, Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None, "
    "Tensor? bitmask=None"
)


def _bad_setting(
    call: str, name: str, limits: Range, place: Sequence[int], value: float
) -> ValueError:
    shown = value if isinstance(value, int) else f"{value:.7g}"
    return BadValueError(
        f"{call}: {name} must be {limits[2]}, but {subscript(name, place)} is {shown}."
    )


def as_setting(call: str, name: str, value: Any, limits: Range) -> Tensor | float:
    """A tensor, or a number that is in range."""
    if type(value) is float and name != "top_k" and limits[0] <= value <= limits[1]:
        return value
    if type(value) is not float and isinstance(value, Tensor):
        return value
    if name == "top_k":
        value = as_int(call, name, value)
    elif isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{call}: {name} must be a number or a tensor, but is {value!r}.")
    elif not isinstance(value, (float, int, numbers.Rational)):
        value = float(value)  # NumPy would compare in the scalar's dtype, and the bound overflow.
    if not limits[0] <= value <= limits[1]:
        raise _bad_setting(call, name, limits, (), value)
    number: float = value if name == "top_k" or isinstance(value, float) else float(value)
    return number


def _as_filter(call: str, name: str, value: Any, neutral: float) -> Tensor | float | None:
    if value is None:
        return None
    setting = as_setting(call, name, value, SETTINGS[name])
    return setting if is_tensor(setting) or (setting != neutral and setting >= 0) else None


def as_filters(
    call: str, temperature: Any, top_k: Any, top_p: Any, min_p: Any, bitmask: Any
) -> Filters:
    """From what a user passed."""
    if (
        type(temperature) is float
        and temperature == 1
        and top_k is top_p is min_p is bitmask is None
    ):
        return NO_FILTERS
    if bitmask is not None:
        require_tensor(call, "bitmask", bitmask)
    return (
        _as_filter(call, "temperature", temperature, 1),
        _as_filter(call, "top_k", top_k, 0),
        _as_filter(call, "top_p", top_p, 1),
        _as_filter(call, "min_p", min_p, 0),
        bitmask,
    )


def on_device_of(logits: Tensor, filters: Filters) -> Filters:
    """Settings that are on the CPU may go with logits elsewhere."""
    if logits.is_cpu:
        return filters
    return tuple(x.to(logits.device) if is_tensor(x) and x.is_cpu else x for x in filters)


def may_cut(filters: Filters) -> bool:
    """Whether the settings may drop a category. A temperature of 0 does."""
    temperature, top_k, top_p, min_p, _ = filters
    if not (top_k is top_p is min_p is None):
        return True
    return temperature is not None and (is_tensor(temperature) or temperature == 0)


def words_for(logits: Tensor) -> int:
    """The length of a row's bitmask."""
    return (logits.shape[-1] + WORD_BITS - 1) // WORD_BITS


def filters_at(filters: Filters, place: Sequence[int]) -> Filters:
    """Those of one row."""
    return tuple(
        x[own_place(x.shape[: x.dim() - dims], place)] if is_tensor(x) else x
        for x, dims in zip(filters, OWN_DIMS, strict=True)
    )


def bad_settings(
    call: str, ranges: dict[str, Range], settings: Sequence[Any], place: Sequence[int]
) -> ValueError | None:
    """What is wrong with the settings of the row at `place`, if anything."""
    for (name, limits), setting in zip(ranges.items(), settings, strict=False):
        if is_tensor(setting):
            at = own_place(setting.shape, place)
            if not limits[0] <= setting[at].item() <= limits[1]:
                return _bad_setting(call, name, limits, at, setting[at].item())
    return None


def unpacked(bitmask: Tensor, categories: int) -> Tensor:
    """A bool for each category."""
    columns = torch.arange(categories, device=bitmask.device)
    return (bitmask.index_select(-1, columns // WORD_BITS) >> (columns % WORD_BITS).int()) & 1 == 1


def bad_row(
    call: str, logits: Tensor, filters: Filters, place: tuple[int, ...]
) -> ValueError | None:
    """What is wrong with a row, if it has no distribution."""
    if error := bad_settings(call, SETTINGS, filters, place):
        return error
    values, row, bitmask = logits[place].detach(), row_name("logits", place), filters[-1]
    reason = f"all {len(values)} are -inf"
    if bitmask is not None:
        at = own_place(bitmask.shape[:-1], place)
        allowed = unpacked(bitmask[at], len(values))
        values, count = values.masked_fill(~allowed, -math.inf), int(allowed.sum())
        reason = f"{subscript('bitmask', at)} allows " + (
            f"{count} of its {len(values)} categories, whose logits are -inf"
            if count
            else "no category. For a finished or padded row, set its words to -1, which allows all"
        )
    invalid = ~(values < math.inf)
    if invalid.any():
        column = int(invalid.byte().argmax())
        return BadValueError(
            f"{call}: a logit must be finite or -inf, but "
            f"{subscript('logits', (*place, column))} is {values[column].item()}."
        )
    if values.isneginf().all():
        return BadValueError(f"{call}: {row} is fully masked: {reason}.")
    return None


def mapped_first(
    tensors: Sequence[Tensor | None],
    dims: Sequence[int | None],
    own_dims: Sequence[int],
    logits: Tensor,
) -> list[Tensor | None]:
    """For vmap rules: tensors that broadcast to the batch of `logits`, which is mapped in front."""
    results = []
    for tensor, dim, own in zip(tensors, dims, own_dims, strict=False):
        if tensor is not None:
            tensor = batch_first(tensor, dim, logits.shape[0])
            while own < tensor.dim() < logits.dim() - 1 + own:
                tensor = tensor.unsqueeze(1)
        results.append(tensor)
    return results
