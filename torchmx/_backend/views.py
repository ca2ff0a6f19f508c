"""Hands tensors to native code."""

from torch import Tensor

from torchmx._dtypes import CODES

MAX_DIMS = 16  # As in csrc/tensors.h.


def view_of(tensor: Tensor) -> tuple[Tensor, int]:
    """A tensor with the code of its dtype, for pyx/jobs.pxd."""
    return tensor.contiguous() if tensor.dim() > MAX_DIMS else tensor, CODES[tensor.dtype]


def packed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
