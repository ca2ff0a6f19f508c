"""MXNet's shape functions."""

from torch import Tensor

from torchmx._arguments.convert import as_int, require_tensor
from torchmx._ops import shapes
from torchmx._ops.out import as_outs, deliver
from torchmx.numpy_scope import check_legacy_shape, thread

__all__ = ["reshape_like", "shape_array", "size_array"]


def _check_input(call: str, name: str, tensor: Tensor) -> None:
    require_tensor(call, name, tensor)
    if not thread.mode.numpy_shape:
        check_legacy_shape(call, name, tensor)


def _as_ranges(call: str, *indices: int | None) -> list[int | None]:
    names = ("lhs_begin", "lhs_end", "rhs_begin", "rhs_end")
    return [
        None if index is None else as_int(call, name, index)
        for name, index in zip(names, indices, strict=True)
    ]


def shape_array(
    data: Tensor,
    lhs_begin: int | None = 0,
    lhs_end: int | None = None,
    rhs_begin: int | None = 0,
    rhs_end: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return ``data.shape[lhs_begin:lhs_end]`` as an int64 vector on the device of ``data``.

    Args:
        data: A tensor of any dtype. Its values are not read.
        lhs_begin: The first dimension. A negative index counts from the end, and one out of
            range is an error.
        lhs_end: The dimension after the last. The default is the rank.
        rhs_begin: Ignored with a warning: MXNet lists it here, but it is :func:`reshape_like`'s.
        rhs_end: Likewise.
        out: A tensor with the result's shape, dtype and device, which is filled and returned.

    Example:
        >>> import torch
        >>> shape_array(torch.empty(2, 3, 5), lhs_begin=-2)
        tensor([3, 5])
    """
    call = "shape_array"
    _check_input(call, "data", data)
    outs = () if out is None else as_outs(call, out, 1)
    ranges = _as_ranges(call, lhs_begin, lhs_end, rhs_begin, rhs_end)
    sizes = shapes.shape_array(data, *ranges)
    return deliver(call, [sizes], outs)[0] if outs else sizes


def size_array(data: Tensor) -> Tensor:
    """Return the number of elements, as an int64 tensor of shape ``(1,)`` on the same device.

    Example:
        >>> import torch
        >>> size_array(torch.empty(2, 3, 5))
        tensor([30])
    """
    _check_input("size_array", "data", data)
    return shapes.size_array(data)


def reshape_like(
    lhs: Tensor,
    rhs: Tensor,
    lhs_begin: int | None = 0,
    lhs_end: int | None = None,
    rhs_begin: int | None = 0,
    rhs_end: int | None = None,
) -> Tensor:
    """Return a copy of ``lhs`` with a range of its dimensions replaced by a range of ``rhs``'s.

    A negative index counts from the end. Each range must lie within its tensor's dimensions and,
    unless the tensor is 0-dim, hold at least one. The number of elements must not change.

    Args:
        lhs: The values, in which the result is differentiable.
        rhs: A tensor of any dtype, of which only the shape is used.
        lhs_begin: The first dimension to replace.
        lhs_end: The dimension after the last to replace. The default is the rank.
        rhs_begin: The first dimension to take.
        rhs_end: The dimension after the last to take. The default is the rank.

    Returns:
        A tensor of shape
        ``lhs.shape[:lhs_begin] + rhs.shape[rhs_begin:rhs_end] + lhs.shape[lhs_end:]``.

    Example:
        >>> import torch
        >>> reshape_like(torch.empty(30, 7), torch.empty(15, 2, 4), lhs_end=1, rhs_end=2).shape
        torch.Size([15, 2, 7])
    """
    call = "reshape_like"
    _check_input(call, "lhs", lhs)
    _check_input(call, "rhs", rhs)
    ranges = _as_ranges(call, lhs_begin, lhs_end, rhs_begin, rhs_end)
    return shapes.reshape_like(lhs, rhs, *ranges)
