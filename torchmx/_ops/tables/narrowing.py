"""Converts a table's values to a float dtype of smaller range, where they might become infinite."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import check_dense, place_of, subscript
from torchmx._arguments.convert import as_dtype
from torchmx._arguments.dtypes import INTEGERS, dtype_name
from torchmx._backend import backend_of
from torchmx._ops.registration import define_kernel
from torchmx._ops.routing import route


def converted(call: str, name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype is dtype:
        return values
    if _largest(values.dtype) <= _largest(dtype):
        return values.to(dtype)
    return _narrowed(values, dtype_name(dtype), call, name)


def _largest(dtype: torch.dtype) -> float:
    if dtype is torch.bool:
        return 1
    return torch.iinfo(dtype).max if dtype in INTEGERS else torch.finfo(dtype).max


def _allocate(values: Tensor, dtype: str, call: str, name: str) -> Tensor:
    check_dense(call, name, values)
    target = as_dtype(call, dtype)
    if target is None or not (
        target.is_complex or (target.is_floating_point and not values.is_complex())
    ):
        raise TypeError(f"{call}: {name} is {values.dtype}, which does not narrow to {target}.")
    return values.new_empty(values.shape, dtype=target)


def _narrow(values: Tensor, dtype: str, call: str, name: str) -> Tensor:
    out = _allocate(values, dtype, call, name).copy_(values)
    if not (out.numel() and backend_of(out).can_wait(out)):
        return out
    # Real numbers, in a dtype that every device can compare.
    parts = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values[..., None]
    parts = parts if parts.is_floating_point() and parts.itemsize > 1 else parts.float()
    largest, (low, high) = _largest(out.dtype), parts.aminmax()
    if -largest <= float(low) and float(high) <= largest:
        return out
    sizes = parts.abs().double()
    too_large = ((sizes > largest) & (sizes < math.inf)).any(-1).flatten().nonzero()
    if len(too_large):
        place = place_of(int(too_large[0]), values.shape)
        raise ValueError(
            f"{call}: the table's values are {out.dtype}, which cannot hold "
            f"{subscript(name, place)} {values[place].item()}."
        )
    return out


def _vmap(info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int | None]:
    return torch.ops.torchmx._narrow(*arguments), dims[0]


define_kernel(
    "_narrow(Tensor values, str dtype, str call, str name) -> Tensor",
    _narrow,
    _allocate,
    _vmap,
    (torch.Tag.cudagraph_unsafe,),
)
_narrowed = route(_narrow, torch.ops.torchmx._narrow)
