"""Sparse and jagged keys, of which only the stored entries are looked up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._torch.compat import coo_parts, ragged_dim


def is_structured(keys: Any) -> bool:
    return isinstance(keys, Tensor) and (keys.layout is not torch.strided or keys.is_nested)


def stored_in(keys: Tensor) -> Tensor:
    """Coalescing would add up keys that share a place, so it is not done."""
    return coo_parts(keys)[1] if keys.layout is torch.sparse_coo else keys.values()


def check_structure(call: str, keys: Any, tuples: bool) -> None:
    if keys.layout not in (torch.sparse_coo, torch.sparse_csr, torch.jagged):
        raise TypeError(f"{call}: keys must be dense, COO, CSR or jagged, not {keys.layout} ones.")
    if tuples and not (keys.dim() - 1 - ragged_dim(keys) if keys.is_nested else keys.dense_dim()):
        raise ValueError(f"{call}: with a key_shape, the last dimension of the keys must be dense.")


def map_stored(
    call: str, keys: Any, function: Callable[[Tensor], Tensor], tuples: bool = False
) -> Tensor:
    """A tensor with the structure of `keys`, and `function` of its stored entries as its own."""
    check_structure(call, keys, tuples)
    stored = stored_in(keys)
    values = function(stored)
    if keys.layout is torch.jagged:
        return torch.nested.nested_tensor_from_jagged(
            values, keys.offsets(), keys.lengths(), jagged_dim=ragged_dim(keys)
        )
    size = keys.shape[: keys.dim() - tuples] + values.shape[stored.dim() - tuples :]
    if keys.layout is torch.sparse_csr:
        indices = (keys.crow_indices(), keys.col_indices())
        return torch.sparse_csr_tensor(*indices, values, size, check_invariants=False)
    return torch.sparse_coo_tensor(
        coo_parts(keys)[0], values, size, is_coalesced=keys.is_coalesced(), check_invariants=False
    )


def present_in(keys: Any, tuples: bool = False) -> Tensor | None:
    """Which stored entries of a jagged tensor lie in one of its rows, and not in a hole between."""
    if keys.layout is not torch.jagged:
        return None
    values, dim, starts = keys.values(), ragged_dim(keys) - 1, keys.offsets()[:-1].long()
    ends = keys.offsets()[1:].long() if keys.lengths() is None else starts + keys.lengths()
    steps = starts.new_zeros(values.shape[dim] + 1)
    steps = steps.index_add(0, starts, torch.ones_like(starts))
    inside: Tensor = steps.index_add(0, ends, torch.ones_like(ends), alpha=-1).cumsum(0)[:-1] > 0
    shape = values.shape[: values.dim() - tuples]
    return inside.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape)


def held_in(keys: Any, tuples: bool = False) -> Any:
    """A sparse or jagged tensor's entries, less those in holes. Anything else is left as it is."""
    if not is_structured(keys):
        return keys
    present, stored = present_in(keys, tuples), stored_in(keys)
    return stored if present is None else stored[present]
