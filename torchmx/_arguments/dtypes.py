"""The dtypes that kernels read and write."""

import torch

from torchmx._native.constants import DTYPE_CODES

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
INTEGERS = SIGNED + UNSIGNED
NUMERIC = FLOATS + INTEGERS

# What the kernels call each.
CODES = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}

# The largest n such that the dtype holds every integer from 0 to n.
LARGEST_EXACT = {dtype: round(2 / torch.finfo(dtype).eps) for dtype in FLOATS} | {
    dtype: torch.iinfo(dtype).max for dtype in INTEGERS
}

WIDER_THAN_FLOAT32 = frozenset(dtype for dtype in NUMERIC if LARGEST_EXACT[dtype] > 2**24)

BY_NAME = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def exact_range(dtype: torch.dtype) -> str:
    """For the words of an error."""
    if not dtype.is_floating_point:
        return f"the range of {dtype}"
    return f"the range in which {dtype} holds every count, which ends at {LARGEST_EXACT[dtype]}"


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Half precision as float32, for arithmetic."""
    return tensor.float() if tensor.itemsize < 4 else tensor


def in_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `tensor.to(dtype)`, which takes microseconds even when it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def as_signed(tensor: torch.Tensor) -> torch.Tensor:
    """View unsigned integers as signed ones, for which torch has many more operators."""
    if tensor.dtype in UNSIGNED:
        return tensor.view(SIGNED[UNSIGNED.index(tensor.dtype)])
    return tensor
