"""Hands tensors to native code."""

from torch import Tensor

from torchmx._dtypes import CODES

MAX_DIMS = 16  # As in csrc/tensors.h.


def backed(tensor: Tensor) -> Tensor:
    """Refuse a tensor whose storage was freed or shrunk under it, as FSDP does to parameters."""
    if tensor.is_contiguous():
        extent = tensor.numel()
    else:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        extent = 1 + sum((size - 1) * stride for size, stride in steps)
    needed = (tensor.storage_offset() + extent) * tensor.itemsize
    if extent and (tensor.untyped_storage().nbytes() < needed or not tensor.data_ptr()):
        raise ValueError(
            f"torchmx: a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, "
            "but its storage has been freed or resized."
        )
    return tensor


def packed(tensor: Tensor) -> Tensor:
    return backed(tensor).contiguous()


def view_of(tensor: Tensor) -> tuple[Tensor, int]:
    """An input with any strides, for `set_strided` in pyx/jobs.pxd."""
    return packed(tensor) if tensor.dim() > MAX_DIMS else backed(tensor), CODES[tensor.dtype]
