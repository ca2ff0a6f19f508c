"""What every function that draws from an elementwise sampler does with its arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmx._arguments.convert import (
    INT64_MAX,
    INT64_MIN,
    Dtype,
    Shape,
    as_dtype,
    as_parameter,
    as_shape,
    is_tensor,
    require_tensor,
)
from torchmx._ops.elementwise.out import fill
from torchmx._ops.elementwise.sampler import Sampler
from torchmx._ops.out import as_outs
from torchmx._torch.compat import is_exporting
from torchmx.numpy_scope import check_legacy_shape, thread


def _legacy_shape(
    sampler: Sampler, parameters: Sequence[Tensor | float], shape: Sequence[int], key: Tensor | None
) -> Sequence[int]:
    pairs = zip(sampler.names, parameters, strict=True)
    tensors = {name: x for name, x in pairs if isinstance(x, Tensor)}
    for name, tensor in tensors.items():
        check_legacy_shape(sampler.call, name, tensor)
    return shape if tensors or shape or (key is not None and key.dim() > 1) else [1]


def _as_parameters(sampler: Sampler, given: Sequence[object]) -> tuple[Tensor | float, ...]:
    pairs = zip(sampler.names, given, strict=True)
    return tuple(as_parameter(sampler.call, name, x) for name, x in pairs)


def sample_elements(
    sampler: Sampler,
    parameters: tuple[Tensor | float, ...],
    shape: Shape,
    dtype: Dtype,
    out: Tensor | None,
    key: Tensor | None,
    generator: torch.Generator | None,
    check: bool,
    follows_numpy_scope: bool = True,
) -> Tensor:
    for parameter in parameters:
        if type(parameter) is int:
            if not is_exporting() and INT64_MIN <= parameter <= INT64_MAX:
                continue
        elif type(parameter) is Tensor or type(parameter) is float:
            continue
        parameters = _as_parameters(sampler, parameters)
        break
    if key is not None and type(key) is not Tensor:
        require_tensor(sampler.call, "key", key)
    # Skipped for the defaults: a Python call is a measurable part of a small draw.
    if type(shape) is not tuple or shape or dtype is not None:
        shape, dtype = as_shape(sampler.call, shape), as_dtype(sampler.call, dtype)
    if out is not None:
        if type(out) is not Tensor:
            (out,) = as_outs(sampler.call, out, 1)
        for parameter in parameters:  # `any` would take a tenth of a small draw.
            if is_tensor(parameter) and parameter.ndim:
                break
        else:
            shape = shape or [*out.shape][0 if key is None else max(key.dim() - 1, 0) :]
    if follows_numpy_scope and not thread.mode.numpy_shape:
        shape = _legacy_shape(sampler, parameters, shape, key)
    if out is None:
        return sampler.sample(parameters, shape, dtype, key, generator, check)
    return fill(sampler, parameters, shape, dtype or out.dtype, key, generator, check, out)
