"""The arrays in a table's stored form, which docs/internals/formats.md describes."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmx._state.packed_state import on_device, pack, unpack
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, Schema
from torchmx.tables._keys.kind import Column

# A layer's own arrays, its *extras*, have names that start so. Other tables ignore them.
EXTRA = "layer."
Contents = tuple[Pair | None, dict[str, Tensor]]


def offsets_name(name: str) -> str:
    return f"{name.removesuffix('s')}_offsets"


def arrays_of(name: str, column: Column) -> dict[str, Tensor]:
    data, offsets = columns.parts_of(column)
    return {name: data} if offsets is None else {name: data, offsets_name(name): offsets}


def to_state(
    schema: Schema,
    pair: Pair | None,
    device: torch.device,
    settings: dict[str, Any] | None = None,
    extras: Mapping[str, Tensor] | None = None,
    size: int = 0,
) -> Tensor:
    return pack(to_arrays(schema, pair, device, settings, extras), device, size)


def to_arrays(
    schema: Schema,
    pair: Pair | None,
    device: torch.device,
    settings: dict[str, Any] | None,
    extras: Mapping[str, Tensor] | None,
) -> dict[str, Tensor]:
    """`pair` is None for a table that is not initialized."""
    keys, values = pair or schema.empty(device)
    arrays = {"initialized": torch.tensor(pair is not None, device=device)}
    arrays |= arrays_of("keys", keys) | arrays_of("values", values)
    if settings:
        arrays["settings"] = on_device(json.dumps(settings).encode(), device)
    return arrays | {EXTRA + name: x for name, x in (extras or {}).items()}


def from_state(call: str, state: object, schema: Schema) -> Pair | None:
    """The keys and values, on the state's device. Repeats are for the caller to find."""
    return contents_in(call, unpack(call, state), schema)[0]


def read_state(
    call: str, state: Any, schema: Schema
) -> tuple[dict[str, Any] | None, Callable[[], Contents]]:
    """The settings, if a layer saved the state, and a function that reads the rest."""
    arrays = unpack(call, state)
    settings = object_in(call, arrays, "settings")
    return settings or None, lambda: contents_in(call, arrays, schema)


def object_in(call: str, arrays: Mapping[str, Tensor], name: str) -> dict[str, Any]:
    """The JSON object whose bytes are that array. It is empty if there is no such array."""
    try:
        found = json.loads(arrays[name].cpu().numpy().tobytes()) if name in arrays else {}
    except (ValueError, TypeError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ValueError(f"{call}: the state is damaged: its {name} are no JSON object.")
    return found


def contents_in(call: str, arrays: dict[str, Tensor], schema: Schema) -> Contents:
    extras = {name[len(EXTRA) :]: x for name, x in arrays.items() if name.startswith(EXTRA)}
    optional = {"key_offsets", "value_offsets", "settings", *(EXTRA + name for name in extras)}
    if arrays.keys() - optional != {"initialized", "keys", "values"}:
        raise ValueError(f"{call}: this is not the state of a table: it holds {list(arrays)}.")
    keys, values = keys_in(call, "keys", arrays), _column(call, "values", arrays)
    found = Schema(columns.dtype_of(keys), columns.dtype_of(values), schema.value_shape)
    if found != schema:
        raise TypeError(f"{call}: the table maps {schema}, but the state maps {found}.")
    if values.shape != (len(keys), *schema.value_shape):
        raise ValueError(
            f"{call}: keys must have shape (n,) and values (n,) + {schema.value_shape}, but they "
            f"have {tuple(keys.shape)} and {tuple(values.shape)}."
        )
    initialized = arrays["initialized"]
    if initialized.dtype is not torch.bool or initialized.dim():
        raise ValueError(f"{call}: initialized must be a 0-dim bool.")
    if not initialized and len(keys):
        raise ValueError(f"{call}: initialized is False, and there are {len(keys)} keys.")
    return (keys, values) if initialized else None, extras


def keys_in(call: str, name: str, arrays: Mapping[str, Tensor]) -> Column:
    """A flat column."""
    keys = _column(call, name, arrays)
    if len(keys.shape) not in (1, 2):
        raise ValueError(
            f"{call}: {name} must have shape (n,), or (n, d) with a key_shape, but they have "
            f"{tuple(keys.shape)}."
        )
    return columns.as_keys(keys)


def _column(call: str, name: str, arrays: Mapping[str, Tensor]) -> Column:
    if name not in arrays:
        raise ValueError(f"{call}: the state is damaged: it has no {name}.")
    data, offsets = arrays[name], arrays.get(offsets_name(name))
    column = columns.from_parts(f"{call}: {name}", data, offsets)
    if offsets is not None and not (
        offsets[0] == 0 and offsets[-1] == len(data) and (offsets[1:] >= offsets[:-1]).all()
    ):
        raise ValueError(
            f"{call}: {offsets_name(name)} is damaged: it must rise from 0 to the {len(data)} "
            f"bytes of {name}."
        )
    return column
