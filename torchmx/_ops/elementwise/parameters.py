"""The parameters of an elementwise distribution: tensors or numbers, which broadcast."""

from collections.abc import Sequence

from torch import Tensor

from torchmx._arguments.checks import own_place, subscript
from torchmx._ops.registration import batch_first
from torchmx._ops.schema import as_tensor

# Only a call that skips the dispatcher passes numbers on. The ops take tensors.
Parameters = tuple[Tensor | float, ...]


def as_tensors(parameters: Sequence[Tensor | float], key: Tensor) -> list[Tensor]:
    return [as_tensor(x, key.device) for x in parameters]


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
