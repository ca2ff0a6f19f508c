"""The shape ops. Made of torch's own, they run on any device and keep sizes symbolic."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchmx._arguments.checks import check_dense
from torchmx._ops.registration import define_composite
from torchmx._ops.routing import route
from torchmx._torch.compat import in_compiler
from torchmx._torch.modes import is_eager

_RANGES = "int? lhs_begin=0, int? lhs_end=None, int? rhs_begin=0, int? rhs_end=None"


def _span(
    call: str, side: str, shape: Sequence[int], begin: int | None, end: int | None, least: int
) -> slice:
    """The dimensions from `begin` to `end`, of which there must be `least` or more."""
    rank = len(shape)
    if not begin and end is None:
        return slice(0, rank)
    start, stop = begin or 0, rank if end is None else end
    start, stop = (index + rank if index < 0 else index for index in (start, stop))
    if not 0 <= start <= stop - least <= rank - least:
        raise ValueError(
            f"{call}: {side}_begin={begin} and {side}_end={end} must give a "
            f"{'non-empty ' if least else ''}range within the {rank} dimensions of shape "
            f"{tuple(shape)}."
        )
    return slice(start, stop)


def _as_tensor(sizes: Sequence[int], data: Tensor) -> Tensor:
    if data.is_cpu and is_eager(data):
        return torch.tensor(sizes, dtype=torch.int64)
    device = data.device
    # torch.tensor would fix symbolic sizes at their present values, and wait for a CUDA copy.
    parts = [torch.full((1,), size, dtype=torch.int64, device=device) for size in sizes]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.int64, device=device)


def _shape_of(call: str, name: str, tensor: Tensor) -> torch.Size:
    if tensor.is_nested:
        raise TypeError(f"{call}: {name} is a nested tensor, which has no one shape.")
    return tensor.shape


def _shape_array(
    data: Tensor,
    lhs_begin: int | None = 0,
    lhs_end: int | None = None,
    rhs_begin: int | None = 0,
    rhs_end: int | None = None,
) -> Tensor:
    call = "shape_array"
    shape = _shape_of(call, "data", data)
    span = _span(call, "lhs", shape, lhs_begin, lhs_end, 0)
    if (rhs_begin or rhs_end is not None) and not (is_compiling() or in_compiler()):
        warnings.warn(
            f"{call}: rhs_begin={rhs_begin} and rhs_end={rhs_end} are ignored, as there is no "
            "second tensor. They belong to reshape_like.",
            stacklevel=1,
        )
    return _as_tensor(shape[span], data)


def _size_array(data: Tensor) -> Tensor:
    return _as_tensor([data.numel()], data)


def _reshape_like(
    lhs: Tensor,
    rhs: Tensor,
    lhs_begin: int | None = 0,
    lhs_end: int | None = None,
    rhs_begin: int | None = 0,
    rhs_end: int | None = None,
) -> Tensor:
    call = "reshape_like"
    check_dense(call, "lhs", lhs)
    old, like = lhs.shape, _shape_of(call, "rhs", rhs)
    replaced = _span(call, "lhs", old, lhs_begin, lhs_end, min(len(old), 1))
    taken = _span(call, "rhs", like, rhs_begin, rhs_end, min(len(like), 1))
    new = (*old[: replaced.start], *like[taken], *old[replaced.stop :])
    before, after = math.prod(old), math.prod(new)
    # Symbolic sizes are left to reshape, which can put off its check until they are known.
    if type(before) is int and type(after) is int and before != after:
        raise ValueError(
            f"{call}: lhs has shape {tuple(old)} and {before} elements, but with dimensions "
            f"{tuple(like[taken])} of rhs it would have shape {new} and {after}."
        )
    # Always a copy, as in MXNet: ported code may write to the result.
    copy = lhs.clone(memory_format=torch.contiguous_format)
    # A direct reshape would recompile when one size starts or stops dividing another.
    return (
        copy.view(new) if type(after) is int and not is_compiling() else copy.flatten().reshape(new)
    )


define_composite(f"shape_array(Tensor data, {_RANGES}) -> Tensor", _shape_array)
define_composite("size_array(Tensor data) -> Tensor", _size_array)
define_composite(f"reshape_like(Tensor lhs, Tensor rhs, {_RANGES}) -> Tensor", _reshape_like)
shape_array = route(_shape_array, torch.ops.torchmx.shape_array)
size_array = route(_size_array, torch.ops.torchmx.size_array)
reshape_like = route(_reshape_like, torch.ops.torchmx.reshape_like)
