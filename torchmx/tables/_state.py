"""The stored form of a table, which docs/tables.md describes. Every release must read it."""

import multiprocessing.context
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

FORMAT_VERSION = 1
FIELDS = ("format_version", "keys", "values")


def to_state(keys: Tensor, values: Tensor) -> dict[str, Tensor]:
    version = torch.tensor(FORMAT_VERSION, device=keys.device)
    return {"format_version": version, "keys": keys, "values": values}


def from_state(
    call: str, state: Mapping[str, Any], key_dtype: torch.dtype, blank: Tensor
) -> tuple[Tensor, Tensor]:
    """The keys and values, if they suit a table whose values are like `blank`."""
    for field in FIELDS:
        tensor = state[field]
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_meta:
            raise TypeError(f"{call}: {field} must be a dense tensor with data, not {tensor!r}.")
    version, keys, values = (state[field].detach() for field in FIELDS)
    if version.tolist() != FORMAT_VERSION:
        raise ValueError(
            f"{call}: format_version is {version.tolist()}, but this release reads "
            f"{FORMAT_VERSION}. If a later release saved it, upgrade torchmx."
        )
    if keys.dtype != key_dtype or values.dtype != blank.dtype:
        raise TypeError(
            f"{call}: the table maps {key_dtype} to {blank.dtype}, but the state maps "
            f"{keys.dtype} to {values.dtype}."
        )
    if keys.dim() != 1 or values.shape != (len(keys), *blank.shape):
        raise ValueError(
            f"{call}: keys must have shape (n,) and values (n,) + {tuple(blank.shape)}, but they "
            f"have {tuple(keys.shape)} and {tuple(values.shape)}."
        )
    return keys, values


def to_bytes(tensor: Tensor) -> tuple[Tensor, torch.dtype, tuple[int, ...]]:
    """For pickles: plain `pickle` cannot read back tensors of torch's newer dtypes, like uint64."""
    flat = tensor.new_empty(tensor.numel()).copy_(tensor.flatten())
    launch = multiprocessing.context.get_spawning_popen()
    if launch is not None:
        # A spawned process gets a tensor by its file descriptor, which closes with the tensor.
        weakref.finalize(launch, lambda kept_alive: None, flat)
    return flat.view(torch.uint8), tensor.dtype, tuple(tensor.shape)


def from_bytes(data: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return data.view(dtype).view(shape)
