"""Converting the arguments of distributions."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchmx._arguments.dtypes import LARGEST_EXACT
from torchmx._arguments.errors import BadTypeError, BadValueError
from torchmx._torch.modes import is_cheap_to_read


def float_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.get_default_dtype()


def result_dtype(*tensors: Tensor) -> torch.dtype:
    """That of arithmetic on them, in which one with no dimension does not widen the others."""
    floats = [x for x in tensors if x.is_floating_point()]
    dtypes = [x.dtype for x in floats if x.dim()] or [x.dtype for x in floats]
    dtype = dtypes[0] if dtypes else torch.get_default_dtype()
    for other in dtypes:
        if other is not dtype:
            dtype = torch.promote_types(dtype, other)
    return dtype


def as_real(call: str, name: str, x: Any, beside: Any) -> Tensor:
    """A number becomes a float like the tensor `beside`. torch would truncate it for integers."""
    if type(x) is not Tensor and not isinstance(x, Tensor):
        if not isinstance(x, (int, float, numbers.Real)):
            raise BadValueError(f"{call}: {name} must be a tensor or a number: {type(x).__name__}.")
        like = beside if isinstance(beside, Tensor) else torch.empty(())
        number: Any = x
        x = torch.full((), number, dtype=float_dtype(like), device=like.device)
    if x.is_complex():
        raise BadTypeError(f"{call}: {name} must hold real numbers, not {x.dtype}.")
    real: Tensor = x.byte() if x.dtype is torch.bool else x
    return real


def as_count(call: str, name: str, x: Any, beside: Tensor) -> Tensor:
    """In the float dtype of `beside` if that is seen to hold it, and else in one that does."""
    dtype = float_dtype(beside)
    limit = LARGEST_EXACT.get(dtype, 0)
    if not isinstance(x, Tensor):
        if not (isinstance(x, (int, float, numbers.Real)) and limit < abs(float(x)) < 2**63):
            return as_real(call, name, x, beside)
        number: Any = x
        if number % 1:
            return torch.full((), number, dtype=torch.float64, device=beside.device)
        return torch.full((), int(number), dtype=torch.int64, device=beside.device)
    count = as_real(call, name, x, beside).to(beside.device)
    if LARGEST_EXACT.get(count.dtype, 0) <= limit:
        return count.to(dtype)
    if is_cheap_to_read(count) and count.dtype.is_signed and count.amax().item() <= limit:
        return count.to(dtype)
    return count


def as_value(call: str, distribution: Distribution, value: Any, beside: Tensor) -> Tensor:
    """Counts to score."""
    convert = as_real if isinstance(value, Tensor) else as_count
    counts = convert(call, "value", value, beside)
    if distribution._validate_args:
        distribution._validate_sample(counts)
    return counts
