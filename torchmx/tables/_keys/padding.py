"""Arranges the answers for ragged keys as a dense batch, whose short rows are padded."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._torch.compat import ragged_dim
from torchmx.tables._keys.columns import kind_for, kind_of
from torchmx.tables._keys.kind import ColumnDtype
from torchmx.tables._keys.structure import check_structure


def as_pad(call: str, pad: Any, dtype: ColumnDtype, default: Tensor) -> Tensor:
    """Convert a `pad` argument to one value in the form of `default`, the table's own."""
    kind = kind_for(dtype)
    value = kind.as_default(call, pad, dtype, default.device, "pad")
    if not kind.has_fixed_size:
        return value
    if value.shape not in ((), default.shape):
        raise ValueError(
            f"{call}: pad must be a scalar or have the shape of one value, {tuple(default.shape)}, "
            f"but has shape {tuple(value.shape)}."
        )
    return value.expand_as(default)


def padded(
    answers: Any, shape: torch.Size, starts: Tensor, lengths: Tensor, pad: Tensor, dim: int = 0
) -> Any:
    """`answers` are for keys of this `shape`, whose rows lie end to end along `dim`."""
    kind, device = kind_of(answers), answers.device
    longest = torch.cat([lengths, lengths.new_zeros(1)]).max().item()
    steps = torch.arange(longest, device=device)
    rows = (starts[:, None] + steps + 1).where(steps < lengths[:, None], 0)
    # The answers are numbered from 1, and 0 stands for the padding.
    places = torch.arange(1, math.prod(shape) + 1, device=device).view(shape).movedim(dim, 0)
    places = torch.cat([places.new_zeros(1, *places.shape[1:]), places])[rows].movedim(1, dim + 1)
    parts = [kind.column_of(pad), kind.flatten(answers, len(shape))]
    # A kind joins tensors through `out=`, which the compiler cannot trace with jagged sizes.
    is_traced = torch.compiler.is_compiling() and isinstance(answers, Tensor)
    column = torch.cat(parts) if is_traced else kind.concatenate(parts)
    return kind.unflatten(kind.take(column, places.flatten()), places.shape)


def map_padded(
    call: str, keys: Any, function: Callable[[Tensor], Any], pad: Tensor, tuples: bool = False
) -> Any:
    """As `map_stored`, but the result is dense."""
    check_structure(call, keys, tuples)
    if keys.layout is not torch.jagged:
        raise TypeError(
            f"{call}: pad is for lists and jagged tensors, but these keys are {keys.layout}. Leave "
            "it out, and call to_dense() on the result."
        )
    stored, offsets = keys.values(), keys.offsets().long()
    lengths = offsets.diff() if keys.lengths() is None else keys.lengths()
    shape = stored.shape[: stored.dim() - tuples]
    return padded(function(stored), shape, offsets[:-1], lengths, pad, ragged_dim(keys) - 1)
