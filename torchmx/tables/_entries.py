"""The immutable contents of a table, in the form that kernels probe."""

import math
import secrets
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchmx._arguments import INT64_MIN
from torchmx._dtypes import as_signed
from torchmx._ops import tables as ops
from torchmx._ops.checks import place_of, subscript
from torchmx._ops.library import runs_directly
from torchmx._ops.tables import PRESENT, SEED, SIZE

HEADER_TAGS = 2  # As in csrc/table.h.


@dataclass(frozen=True, eq=False)
class Entries:
    """These tensors are no module's buffers, so casts, averaging and DDP leave them alone."""

    key_dtype: torch.dtype
    slots: Tensor
    # The values, unless each fits in a slot.
    rows: Tensor | None
    # A zero of the values' dtype and shape.
    blank: Tensor
    count: int

    def __post_init__(self) -> None:
        # As torch._dynamo.maybe_mark_dynamic does, whose import takes seconds. Without it, every
        # size of table would be compiled anew.
        for tensor in (self.slots, self.rows):
            if tensor is not None:
                vars(tensor).update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)

    def look_up(self, keys: Tensor, default: Tensor) -> Tensor:
        if runs_directly(self.slots, keys, default):
            return ops.look_up(self.slots, keys, default, self.rows)
        values: Tensor = torch.ops.torchmx.hash_table_lookup(self.slots, keys, default, self.rows)
        return values

    def contains(self, keys: Tensor) -> Tensor:
        found: Tensor = torch.ops.torchmx.hash_table_contains(self.slots, keys)
        return found

    def size(self) -> Tensor:
        return self.slots[0, SIZE].clone()

    def export(self) -> tuple[Tensor, Tensor]:
        if self.slots.is_meta:
            keys = self.slots.new_empty(self.count, dtype=self.key_dtype)
            return keys, self.look_up(keys, self.blank)
        header, tags = self.slots[0], self.slots[1:, :4]
        in_header = header[PRESENT : PRESENT + HEADER_TAGS].nonzero().flatten()
        keys = torch.cat([in_header, tags[(tags < 0) | (tags >= HEADER_TAGS)]]) ^ header[SEED]
        flip = INT64_MIN if self.key_dtype is torch.uint64 else 0
        keys = ((keys ^ flip).sort().values ^ flip).to(self.key_dtype)
        return keys, self.look_up(keys, self.blank)

    def to(self, device: torch.device) -> "Entries":
        rows = None if self.rows is None else self.rows.to(device)
        return replace(self, slots=self.slots.to(device), rows=rows, blank=self.blank.to(device))


def build_entries(call: str, keys: Tensor, values: Tensor) -> Entries:
    """Copy keys and their values into a new table. Repeated keys must have equal values."""
    key_shape, blank = keys.shape, values.new_zeros(values.shape[keys.dim() :])
    keys, values = keys.flatten(), values.reshape(keys.numel(), *blank.shape)
    inline = blank.dim() == 0 and blank.itemsize <= ops.PAYLOAD_BYTES
    slots = _build_slots(keys, values if inline else None)
    count = len(keys) if slots.is_meta else int(slots[0, SIZE])
    if count < len(keys):
        del slots
        return build_entries(call, *_without_repeats(call, keys, values, key_shape))
    rows = None if inline else values.clone(memory_format=torch.contiguous_format)
    return Entries(keys.dtype, slots, rows, blank, count)


def _build_slots(keys: Tensor, values: Tensor | None) -> Tensor:
    # A seed from the system, so that no set of keys is slow on every table.
    slots: Tensor = torch.ops.torchmx.hash_table_build(keys, values, secrets.randbits(64) - 2**63)
    return slots


def _without_repeats(
    call: str, keys: Tensor, values: Tensor, key_shape: torch.Size
) -> tuple[Tensor, Tensor]:
    places = torch.arange(len(keys), device=keys.device)
    first = torch.ops.torchmx.hash_table_lookup(_build_slots(keys, None), keys, places[0])
    repeats = places[first != places]
    signed = as_signed(values)
    differ = ~same_values(signed[repeats], signed[first[repeats]])
    if differ.any():
        later = int(repeats[differ][0])
        earlier = int(first[later])
        where = [subscript("keys", place_of(place, key_shape)) for place in (earlier, later)]
        raise ValueError(
            f"{call}: the key {keys[later].item()} is given two values: {values[earlier].tolist()} "
            f"at {where[0]} and {values[later].tolist()} at {where[1]}."
        )
    kept = first == places
    return as_signed(keys)[kept].view(keys.dtype), signed[kept].view(values.dtype)


def same_values(a: Tensor, b: Tensor) -> Tensor:
    """For each row, whether the two are equal. NaN equals NaN, and 0.0 equals -0.0."""
    same = (a == b) | ((a != a) & (b != b))
    return same.reshape(len(a), math.prod(a.shape[1:])).all(dim=1)
