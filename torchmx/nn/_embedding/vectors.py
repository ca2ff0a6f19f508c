"""Changes rows of a layer's weight, with their gradients and their state in an optimizer."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchmx._core.compat import coo_parts
from torchmx._ops.shards import is_sharded, own_chunk
from torchmx._ops.tables.sets import isin
from torchmx.distributed._replicas import CALL
from torchmx.random import fold_in, key
from torchmx.sampling import sample_normal

DEFAULT_STD = 0.01
# Resumed runs rely on it, so it never changes.
_SEED = 0x746D785F726F7773


def as_std(std: Any) -> float:
    if not isinstance(std, numbers.Real) or not 0 <= float(std) < math.inf:
        raise ValueError(f"{CALL}: std must be a finite number of at least 0, but is {std!r}.")
    return float(std)


def _group_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Any] | None:
    groups = optimizer.param_groups
    return next((group for group in groups if any(x is weight for x in group["params"])), None)


def check_optimizer(optimizer: Any, weight: Tensor) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"{CALL}: optimizer must be a torch.optim.Optimizer, not {optimizer!r:.80}."
        )
    if _group_of(optimizer, weight) is None:
        raise ValueError(
            f"{CALL}: this optimizer does not train the layer's weight. Pass the one that does, "
            "made after any fully_shard."
        )


def fresh_vectors(rows: Tensor, steps: int, width: int, std: float) -> Tensor:
    """In float32. Each depends on its row's number and on `steps` alone."""
    keys = fold_in(fold_in(key(_SEED, rows.device), steps), rows)
    vectors: Tensor = sample_normal(0.0, std, (width,), key=keys, check=False)
    return vectors


def _by_row(weight: Tensor, optimizer: Any) -> list[tuple[dict[str, Any], str, float]]:
    """Where the optimizer has a tensor with an entry for each row, and that of an untrained row."""
    if optimizer is None:
        return []
    # A ZeroRedundancyOptimizer has its state in `optim`.
    state = getattr(optimizer, "optim", optimizer).state.get(weight, {})
    group = _group_of(optimizer, weight) or {}
    # Of torch's optimizers, only Adagrad and Rprop start from anything but 0.
    initial = {"sum": group.get("initial_accumulator_value", 0)}
    if "step_sizes" in group:
        initial["step_size"] = group.get("initial_lr", group["lr"])
    return [
        (state, name, float(initial.get(name, 0)))
        for name, x in state.items()
        if isinstance(x, Tensor) and x.shape[:1] == weight.shape[:1]
    ]


def renewal(weight: Tensor, optimizer: Any, std: float) -> Callable[..., Callable[[], None]]:
    """As store.py's Renewal. A gradient that the old owner left must not reach the next."""

    def prepare(rows: Tensor, steps: int) -> Callable[[], None]:
        rows = rows.to(weight.device)
        vectors = fresh_vectors(rows, steps, weight.shape[1], std).to(weight.dtype)
        others = [(x[name], initial) for x, name, initial in _by_row(weight, optimizer)]
        others += [] if weight.grad is None else [(weight.grad, 0)]
        places = [(*_own_part(x, rows)[:2], initial) for x, initial in others]
        own, own_rows, chosen, starts = _own_part(weight, rows)
        vectors = vectors[chosen].narrow(1, starts[1], own.shape[1])

        def reset() -> None:
            own.index_copy_(0, own_rows, vectors)
            for tensor, at, initial in places:
                _fill_rows(tensor, at.to(tensor.device), initial)

        return reset

    return prepare


def _own_part(tensor: Any, rows: Tensor) -> tuple[Tensor, Tensor, Any, list[int]]:
    """This rank's part, the rows that lie in it, which of `rows` those are, and where it starts."""
    starts, sizes = [0] * tensor.dim(), list(tensor.shape)
    if not is_sharded(tensor):
        return tensor.detach(), rows, slice(None), starts
    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ == "Shard":
            dim = placement.dim
            before, sizes[dim] = own_chunk(sizes[dim], mesh.size(axis), mesh.get_local_rank(axis))
            starts[dim] += before
        elif not (placement.is_replicate() or placement.is_partial()):
            raise ValueError(
                f"{CALL}: it cannot evict from a weight that is placed as {placement}."
            )
    chosen = (rows >= starts[0]) & (rows < starts[0] + sizes[0])
    return tensor.detach().to_local(), rows[chosen] - starts[0], chosen, starts


def _fill_rows(tensor: Tensor, rows: Tensor, value: float) -> None:
    if tensor.is_sparse:
        indices, values = coo_parts(tensor)
        values[isin(indices[0], rows)] = value
    else:
        tensor.index_fill_(0, rows, value)


def enlargement(
    weight: Tensor, optimizer: Any, at: int, count: int, steps: int
) -> Callable[[], None]:
    """Returns a function that puts `count` fresh rows before row `at`.

    The parameter stays the same object, which optimizers and tied modules hold.
    """
    rows = torch.arange(at, at + count, device=weight.device)
    fresh = fresh_vectors(rows, steps, weight.shape[1], DEFAULT_STD).to(weight.dtype)
    larger = torch.cat([weight.detach()[:at], fresh, weight.detach()[at:]])
    gradient = None if weight.grad is None else _with_rows(weight.grad, at, count, 0)
    states = [
        (x, name, _with_rows(x[name], at, count, initial))
        for x, name, initial in _by_row(weight, optimizer)
    ]

    def enlarge() -> None:
        # A graph that is still alive keeps the old shape for the gradient, until the dtype changes.
        other = torch.float64 if larger.dtype is torch.float32 else torch.float32
        weight.grad, weight.data = None, larger.new_empty(0, dtype=other)
        weight.data, weight.grad = larger, gradient
        for state, name, tensor in states:
            state[name] = tensor

    return enlarge


def _with_rows(tensor: Tensor, at: int, count: int, value: float) -> Tensor:
    if not tensor.is_sparse:
        new = tensor.new_full((count, *tensor.shape[1:]), value)
        return torch.cat([tensor[:at], new, tensor[at:]])
    indices, values = coo_parts(tensor)
    indices = torch.cat([indices[:1] + count * (indices[:1] >= at), indices[1:]])
    size = (len(tensor) + count, *tensor.shape[1:])
    return torch.sparse_coo_tensor(indices, values, size, check_invariants=False)
