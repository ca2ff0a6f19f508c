"""Turns what users pass into the types of the ops' schemas. `call` names the caller in errors."""

import contextlib
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from torchmx._arguments.dtypes import BY_NAME
from torchmx._torch.compat import is_exporting

Shape = int | Sequence[int]
Dtype = torch.dtype | np.dtype[Any] | type[np.generic] | str | None

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def is_tensor(value: Tensor | float | None) -> TypeGuard[Tensor]:
    """For a value of one of these types. `isinstance(number, Tensor)` is slow."""
    return value is not None and not isinstance(value, (float, int))


def require_tensor(call: str, name: str, value: object) -> None:
    if type(value) is not Tensor and not isinstance(value, Tensor):
        advice = " Use torchmx.random.key(seed) or keys(seeds)." if name == "key" else ""
        raise TypeError(
            f"{call}: {name} must be a tensor, but has type {type(value).__name__}.{advice}"
        )


def require_flag(call: str, name: str, value: object) -> None:
    if type(value) is bool:
        return
    if math.prod(getattr(value, "shape", ())) != 1 or value not in (True, False):
        raise TypeError(f"{call}: {name} must be True or False, but is {value!r}.")


def as_choice(call: str, name: str, value: object, choices: Sequence[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        listed = ", ".join(map(repr, choices[:-1]))
        raise ValueError(f"{call}: {name} must be {listed} or {choices[-1]!r}, but is {value!r}.")
    return value


def require_tensors(call: str, name: str, data: Tensor, key: Tensor | None) -> None:
    """For a sampler's input and key."""
    if type(data) is not Tensor:  # isinstance is slow on tensors.
        require_tensor(call, name, data)
    if key is not None and type(key) is not Tensor:
        require_tensor(call, "key", key)


def _is_symbolic(value: Any) -> bool:
    """Whether this is a traced size, whose range a comparison would narrow. Export forbids that."""
    if type(value) is not int:
        return isinstance(value, torch.SymInt)
    # Strict export shows sizes as plain ints.
    return is_exporting() and not torch.fx.experimental.symbolic_shapes.has_static_value(value)


def as_int(call: str, name: str, value: Any, largest: int = INT64_MAX) -> int:
    if type(value) is int and not is_exporting() and INT64_MIN <= value <= largest:
        return value
    if _is_symbolic(value):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, int) and hasattr(value, "__index__"):
        with contextlib.suppress(TypeError):  # Arrays have the method, whatever they hold.
            value = operator.index(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{call}: {name} must be an integer, but is {value!r}.")
    if not INT64_MIN <= value <= largest:
        raise ValueError(f"{call}: {name} is {value}, which does not fit in 64 bits.")
    return value


def as_count(call: str, name: str, value: Any, least: int = 0) -> int:
    number = as_int(call, name, value)
    if number < least:
        raise ValueError(f"{call}: {name} must be at least {least}, but is {number}.")
    return number


def as_bits(call: str, name: str, value: Any) -> int:
    """A signed or unsigned 64-bit integer, as the int64 with the same bits."""
    bits = as_int(call, name, value, 2**64 - 1)
    if _is_symbolic(bits) or bits <= INT64_MAX:
        return bits
    # Inductor's variables are int64, so index() makes a larger number a constant of the graph.
    return operator.index(bits) - 2**64


def as_shape(call: str, shape: Shape) -> list[int]:
    if isinstance(shape, (tuple, list)):
        return [as_int(call, "each entry of shape", size) for size in shape]
    return [as_int(call, "shape, if not a tuple,", shape)]


def as_dtype(call: str, dtype: Dtype) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    name: object = dtype
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        with contextlib.suppress(TypeError):  # An abstract one, such as np.floating.
            name = np.dtype(dtype).name
    if isinstance(name, str) and name.removeprefix("torch.") in BY_NAME:
        return BY_NAME[name.removeprefix("torch.")]
    raise TypeError(
        f"{call}: dtype must be a torch.dtype or its name, or a NumPy dtype, but is {dtype!r}."
    )


def as_parameter(call: str, name: str, value: Any) -> Tensor | float:
    """A tensor, or a number as a float64."""
    if type(value) is int:
        return as_int(call, name, value)
    if type(value) is float or isinstance(value, (Tensor, torch.SymInt, torch.SymFloat)):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(
            f"{call}: {name} must be a tensor or a number, but has type {type(value).__name__}."
        )
    return as_int(call, name, value) if isinstance(value, int) else float(value)


def sampler_arguments(
    call: str, name: str, data: Tensor, key: Tensor | None, shape: Shape, dtype: Dtype
) -> tuple[list[int], torch.dtype | None]:
    """`shape` and `dtype`, once `data` and `key` are known to be tensors."""
    if type(data) is not Tensor or key is not None:
        require_tensors(call, name, data, key)
    if type(shape) is tuple and not shape and dtype is None:
        return [], None
    if type(shape) is int and dtype is None:
        return [as_int(call, "shape", shape)], None
    return as_shape(call, shape), None if dtype is None else as_dtype(call, dtype)
