"""Resets rows, or adds some: in the weights, their gradients and their optimizers' state."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchmx._ops.shards import is_sharded, local_part
from torchmx._ops.tables.sets import isin
from torchmx._torch.compat import coo_parts
from torchmx.random import fold_in, key
from torchmx.sampling import sample_normal

DEFAULT_STD = 0.01
# Resumed runs rely on it, so it never changes.
_SEED = 0x746D785F726F7773

# Allocating comes first. What it returns changes things, and does no harm if it is repeated.
Prepared = Callable[[], None]


class Weights:
    """All that has an entry for each row of one table. It keeps none of it alive."""

    def __init__(self) -> None:
        self._layers: list[weakref.ref[Any]] = []
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.replaced: list[weakref.ref[Tensor]] = []  # By `shard`.

    @property
    def layers(self) -> list[Any]:
        return [layer for held in self._layers if (layer := held()) is not None]

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._layers = list(map(weakref.ref, layers))

    def are_frozen(self) -> bool:
        """A computed weight, or one that `functional_call` brought, is taken to be trained."""
        for held in self._layers:
            if (layer := held()) is not None:
                weight = layer._parameters.get("weight")
                if weight is None or weight.requires_grad or not isinstance(weight, nn.Parameter):
                    return False
        return bool(self.layers)

    def parameters(self) -> list[Tensor]:
        """Each once. Under `fully_shard`, both the shard and any gathered copy."""
        held = ((x._parameters.get("weight"), x._shard) for x in self.layers)
        return list(
            {id(x): x for both in held for x in both if isinstance(x, nn.Parameter)}.values()
        )

    def check_are_parameters(self, call: str) -> None:
        if any("weight" not in layer._parameters for layer in self.layers):
            raise ValueError(
                f"{call}: its weight is computed from other parameters, so a row of it cannot "
                "start anew or be added. Remove the parametrization, or do without eviction."
            )

    def reset(self, call: str, rows: Tensor, steps: int, std: float) -> Prepared:
        """A gradient that the old owner left must not reach the next."""
        self.check_are_parameters(call)
        changes = [self.state_reset(call, x, rows) for x in self.optimizers]
        for weight in self.parameters():
            vectors = fresh_vectors(rows.to(weight.device), steps, weight.shape[1], std)
            changes.append(set_rows(call, weight, rows, vectors.to(weight.dtype)))
            if weight.grad is not None:
                changes.append(set_rows(call, weight.grad, rows, 0))
        return all_of(changes)

    def state_reset(self, call: str, optimizer: Optimizer, rows: Tensor) -> Prepared:
        self.fit_state(call, optimizer)
        return all_of(
            [
                set_rows(call, state[name], rows, initial)
                for weight in self.parameters()
                for state, name, initial in state_by_row(optimizer, weight)
            ]
        )

    def fit_state(self, call: str, optimizer: Optimizer) -> None:
        """Grow a state from before a resize, past whose end a fused step would write."""
        buckets = self.layers[0]._shared_rows if self.layers else 0
        for weight in self.parameters():
            # A pass from before the resize leaves a gradient of the old size.
            if weight.grad is not None and (size := len(weight.grad)) < len(weight):
                weight.grad = _with_rows(weight.grad, size - buckets, len(weight) - size, 0)
            for state, name, initial in state_by_row(optimizer, weight):
                size = len(state[name])
                if not buckets <= size <= len(weight):
                    raise ValueError(
                        f"{call}: the optimizer's {name} has {size} rows, but the weight has "
                        f"{len(weight)}. Load the optimizer's state that was saved with this layer."
                    )
                if size < len(weight):
                    state[name] = _with_rows(
                        state[name], size - buckets, len(weight) - size, initial
                    )

    def enlargement(self, call: str, at: int, count: int, steps: int) -> Prepared:
        """Put `count` fresh rows before row `at`. Parameters stay the same objects."""
        self.check_are_parameters(call)
        changes: list[Prepared] = []
        for weight in self.parameters():
            rows = torch.arange(at, at + count, device=weight.device)
            fresh = fresh_vectors(rows, steps, weight.shape[1], DEFAULT_STD).to(weight.dtype)
            larger = torch.cat([weight.detach()[:at], fresh, weight.detach()[at:]])
            gradient = None if weight.grad is None else _with_rows(weight.grad, at, count, 0)
            changes.append(functools.partial(_replace_data, weight, larger, gradient))
        changes += [functools.partial(self.fit_state, call, x) for x in self.optimizers]
        return all_of(changes)


def fresh_vectors(rows: Tensor, steps: int, width: int, std: float) -> Tensor:
    """In float32. Each depends on its row's number and on `steps` alone."""
    of_step = fold_in(key(_SEED, "cpu"), steps).to(rows.device, non_blocking=True)
    keys = fold_in(of_step, rows)
    vectors: Tensor = sample_normal(0.0, std, (width,), key=keys, check=False)
    return vectors


def group_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Any] | None:
    groups = optimizer.param_groups
    return next((group for group in groups if any(x is weight for x in group["params"])), None)


def holder_of_state(optimizer: Any) -> Any:
    """A ZeroRedundancyOptimizer has its state in `optim`."""
    return getattr(optimizer, "optim", optimizer)


def state_by_row(optimizer: Any, weight: Tensor) -> Iterator[tuple[dict[str, Any], str, float]]:
    """Where the optimizer has an entry for each row, and that of an untrained row."""
    state = holder_of_state(optimizer).state.get(weight, {})
    for name, x in list(state.items()):
        if not (isinstance(x, Tensor) and x.dim()) or name == "col_var":  # That is Adafactor's.
            continue
        if len(x) == len(weight) or (x.dim() == 2 and x.shape[1] in (1, weight.shape[1])):
            yield state, name, initial_value(name, group_of(optimizer, weight) or {})


def initial_value(name: str, group: dict[str, Any]) -> float:
    """Of torch's optimizers, only Adagrad and Rprop start from anything but 0."""
    if name == "step_size" and "step_sizes" in group:
        return float(group.get("initial_lr", group["lr"]))
    return float(group.get("initial_accumulator_value", 0)) if name == "sum" else 0


def all_of(changes: list[Prepared]) -> Prepared:
    def change_all() -> None:
        for change in changes:
            change()

    return change_all


def set_rows(call: str, tensor: Tensor, rows: Tensor, values: Tensor | float) -> Prepared:
    """It goes through `data`, since a graph may have saved the tensor for other rows."""
    rows = rows.to(tensor.device)
    if tensor.is_sparse:
        indices, stored = coo_parts(tensor)
        chosen = isin(indices[0], rows).view(-1, *[1] * (stored.dim() - 1))
        fill: Any = stored.data.masked_fill_
        return functools.partial(fill, chosen, values)
    if is_sharded(tensor):
        own, starts = local_part(call, tensor)
        chosen = (rows >= starts[0]) & (rows < starts[0] + len(own))
        own_rows = rows[chosen] - starts[0]
        if isinstance(values, Tensor):
            values = values[chosen].narrow(1, starts[1], own.shape[1])
    else:
        own, own_rows = tensor, rows
    fill = own.data.index_copy_ if isinstance(values, Tensor) else own.data.index_fill_
    return functools.partial(fill, 0, own_rows, values)


def _replace_data(weight: Tensor, data: Tensor, gradient: Tensor | None) -> None:
    # A graph that is still alive keeps the old shape for the gradient, until the dtype changes.
    other = torch.float64 if data.dtype is torch.float32 else torch.float32
    weight.grad, weight.data = None, data.new_empty(0, dtype=other)
    weight.data, weight.grad = data, gradient


def _with_rows(tensor: Tensor, at: int, count: int, value: float) -> Tensor:
    if not tensor.is_sparse:
        new = tensor.new_full((count, *tensor.shape[1:]), value)
        return torch.cat([tensor[:at], new, tensor[at:]])
    indices, values = coo_parts(tensor)
    indices = torch.cat([indices[:1] + count * (indices[:1] >= at), indices[1:]])
    size = (len(tensor) + count, *tensor.shape[1:])
    return torch.sparse_coo_tensor(indices, values, size, check_invariants=False)
