"""The parameters of an elementwise distribution: tensors or numbers, which broadcast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._core.arguments import is_tensor
from torchmx._core.checks import check_numeric, check_same_device, subscript
from torchmx._core.errors import BadValueError
from torchmx._ops.registration import batch_first

# Only a call that skips the dispatcher passes numbers on. The ops take tensors.
Parameters = tuple[Tensor | float, ...]
Shapes = Sequence[Sequence[int]]


def check_each(call: str, names: Sequence[str], parameters: Sequence[Tensor | float]) -> None:
    named = [(name, x) for name, x in zip(names, parameters, strict=True) if is_tensor(x)]
    for name, x in named:
        check_numeric(call, name, x)
        check_same_device(call, name, x, *named[0])


def broadcast(call: str, named: Sequence[tuple[str, Tensor]], shapes: Shapes) -> Sequence[int]:
    """`shapes` are those of the named tensors, or their leading dimensions."""
    shapes = [shape for shape in shapes if len(shape)]
    if len(shapes) < 2:
        return shapes[0] if shapes else ()
    is_static = all(type(size) is int for shape in shapes for size in shape)
    if is_static and len(set(shapes)) == 1:
        return shapes[0]
    batch = []
    for back in range(max(map(len, shapes)), 0, -1):
        sizes = {
            shape[-back] for shape in shapes if back <= len(shape) and type(shape[-back]) is int
        }
        if len(sizes - {1}) > 1:
            found = " and ".join(f"{name} has shape {tuple(x.shape)}" for name, x in named)
            has_rows = any(x.shape not in shapes for _, x in named if x.dim())
            what = "parameters, less the categories," if has_rows else "parameters"
            raise BadValueError(f"{call}: the {what} must broadcast, but {found}.")
        batch.append(min(sizes - {1}, default=1))
    # torch's function takes longer than a small call, but only it follows symbolic sizes.
    return tuple(batch) if is_static else tuple(torch.broadcast_shapes(*shapes))


def batch_shape(
    call: str,
    names: Sequence[str],
    parameters: Sequence[Tensor | float],
    key: Tensor | None,
    row_dims: int,
) -> Sequence[int]:
    """That to which they broadcast, less the last `row_dims` dimensions of the last.

    If that has no dimension, it is the batch shape of the keys.
    """
    named = [(name, x) for name, x in zip(names, parameters, strict=True) if is_tensor(x)]
    shapes = [x.shape for _, x in named]
    if row_dims:
        shapes[-1] = shapes[-1][:-row_dims]
    batch = broadcast(call, named, shapes)
    return batch if len(batch) or key is None else key.shape[:-1]


def beside(parameters: Sequence[Tensor | float], key: Tensor | None) -> Tensor:
    """A tensor on the result's device: that of the parameters, the key's, or torch's default."""
    tensors = [x for x in parameters if is_tensor(x)]
    return tensors[0] if tensors else torch.empty(()) if key is None else key


def on_one_device(parameters: Sequence[Any]) -> tuple[Any, ...]:
    """As in torch's own ops, a 0-dim tensor on the CPU may go with tensors elsewhere."""
    devices = [x.device for x in parameters if is_tensor(x) and not x.is_cpu]
    return tuple(
        x.to(devices[0]) if devices and is_tensor(x) and x.is_cpu and not x.dim() else x
        for x in parameters
    )


def as_tensors(parameters: Sequence[Tensor | float], key: Tensor | None) -> list[Tensor]:
    if all(isinstance(x, Tensor) for x in parameters):
        return list(parameters)  # type: ignore[arg-type]
    devices = [x.device for x in (*parameters, key) if isinstance(x, Tensor)]
    # torch.full would make a compiled function recompile for each new float.
    one = torch.ones((), dtype=torch.float64, device=devices[0] if devices else None)
    return [x if isinstance(x, Tensor) else one * x for x in parameters]


def mapped_first(
    parameters: Sequence[Tensor],
    dims: Sequence[int | None],
    size: int,
    row_dims: int = 0,
    keys: Tensor | None = None,
) -> list[Tensor]:
    """For vmap: each with the mapped dimension in front of the whole batch, as `keys` have it."""
    moved = [batch_first(x, dim, size) for x, dim in zip(parameters, dims, strict=False)]
    ranks = [x.dim() for x in moved[:-1]] + [moved[-1].dim() - row_dims]
    # If no parameter has a batch, it is that of the keys.
    lead = keys.shape[:-1] if keys is not None and max(ranks) == 1 else ()
    rank = max(*ranks, len(lead))
    moved = [x[(slice(None), *[None] * (rank - own))] for x, own in zip(moved, ranks, strict=True)]
    return [x.expand(*lead, *x.shape[rank:]) for x in moved] if lead else moved


def own_place(shape: Sequence[int], place: Sequence[int]) -> tuple[int, ...]:
    """A place in the batch, as one in a parameter of this shape."""
    indices = place[len(place) - len(shape) :]
    return tuple(i % size for i, size in zip(indices, shape, strict=True))


def at(
    names: Sequence[str], parameters: Parameters, place: Sequence[int]
) -> tuple[list[float], str]:
    """Their values at a place in the batch, and those in words."""
    values, labels = [], []
    for name, x in zip(names, parameters, strict=True):
        own = own_place(x.shape if isinstance(x, Tensor) else (), place)
        values.append(x[own].item() if isinstance(x, Tensor) else x)
        labels.append(subscript(name, own))
    shown = [str(value) if type(value) is int else f"{value:.7g}" for value in values]
    # Seven digits must not hide the fault: an order, a fraction, or a step past a limit.
    hidden = [float(x).is_integer() and float(x) != y for x, y in zip(shown, values, strict=True)]
    if len(set(shown)) < len(set(values)) or (any(hidden) and max(map(abs, values)) < 1e16):
        shown = [repr(value) for value in values]
    return values, " and ".join(f"{label} is {x}" for label, x in zip(labels, shown, strict=True))
