"""The stored form of a table, which docs/tables.md describes. Every release must read it."""

import multiprocessing.context
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmx.tables import _columns as columns
from torchmx.tables._columns import Column, Schema
from torchmx.tables._entries import Entries, build_entries

FORMAT_VERSION = 1
OFFSETS = {"keys": "key_offsets", "values": "value_offsets"}


def fields_of(schema: Schema) -> list[str]:
    texts = [OFFSETS[name] for name, dtype in zip(OFFSETS, schema, strict=False) if dtype is str]
    return ["format_version", "initialized", "keys", "values", *texts]


def to_state(schema: Schema, entries: Entries | None, device: torch.device) -> dict[str, Tensor]:
    state = {
        "format_version": torch.tensor(FORMAT_VERSION, device=device),
        "initialized": torch.tensor(entries is not None, device=device),
    }
    nothing = (columns.empty(schema.key_dtype, (), device), columns.empty(*schema[1:], device))
    for name, column in zip(OFFSETS, nothing if entries is None else entries.export(), strict=True):
        state[name], offsets = columns.parts_of(column)
        if offsets is not None:
            state[OFFSETS[name]] = offsets
    return state


def from_state(
    call: str, state: Mapping[str, Any], schema: Schema, device: torch.device
) -> Entries | None:
    """The entries, or None for a table that was saved before it was initialized."""
    fields = fields_of(schema)
    for field in fields:
        tensor = state[field]
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_meta:
            raise TypeError(f"{call}: {field} must be a dense tensor with data, not {tensor!r}.")
    version, initialized = state["format_version"].tolist(), state["initialized"].tolist()
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{call}: format_version is {version}, but this release reads "
            f"{FORMAT_VERSION}. If a later release saved it, upgrade torchmx."
        )
    tensors = {field: state[field].detach().to(device) for field in fields}
    keys, values = (_column(call, name, tensors) for name in OFFSETS)
    found = Schema(columns.dtype_of(keys), columns.dtype_of(values), schema.value_shape)
    if found != schema:
        raise TypeError(f"{call}: the table maps {schema}, but the state maps {found}.")
    if len(keys.shape) != 1 or values.shape != (len(keys), *schema.value_shape):
        raise ValueError(
            f"{call}: keys must have shape (n,) and values (n,) + {schema.value_shape}, but they "
            f"have {tuple(keys.shape)} and {tuple(values.shape)}."
        )
    if initialized is False and not len(keys):
        return None
    if initialized is not True:
        raise ValueError(f"{call}: initialized is {initialized}, and there are {len(keys)} keys.")
    return build_entries(call, keys, values)


def _column(call: str, name: str, tensors: dict[str, Tensor]) -> Column:
    data, offsets = tensors[name], tensors.get(OFFSETS[name])
    column = columns.from_parts(f"{call}: {name}", data, offsets)
    if offsets is not None and not (
        offsets[0] == 0 and offsets[-1] == len(data) and (offsets[1:] >= offsets[:-1]).all()
    ):
        raise ValueError(
            f"{call}: {OFFSETS[name]} is damaged: it must rise from 0 to the {len(data)} bytes "
            f"of {name}."
        )
    return column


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
