"""The contents of a table, in the form that kernels probe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from torchmx._arguments.checks import place_of, subscript
from torchmx._arguments.convert import INT64_MAX, as_choice
from torchmx._arguments.dtypes import SIGNED
from torchmx._backend import backend_of, kernels
from torchmx._native.constants import HEADER_TAGS, PRESENT, SEED, SIZE, SLOTS
from torchmx._ops.tables.slots import contains, look_up, ops
from torchmx._ops.tables.strings import buckets_of, take
from torchmx._state.packed_state import as_bytes
from torchmx._torch.modes import is_eager
from torchmx.strings import Strings, strings_of
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, Schema, kind_of, parts_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._keys.strings import STRINGS

# From so many keys on, picking some out costs less than probing for all again.
MANY_KEYS = 4096


@dataclass(frozen=True, eq=False)
class Entries:
    """These tensors are no module's buffers, so casts, averaging and DDP leave them alone.

    `slots` maps integers: the keys, or the identities of keys of a hashed kind.
    """

    schema: Schema
    slots: Tensor
    # By row: the keys if their kind is hashed, and the values unless they are inline.
    stored: Column | None
    rows: Column | None
    # Copies of words of the header, which are slow to read there.
    count: int
    seed: int

    def row_columns(self) -> list[Column]:
        if self.rows is None:
            return []
        return [self.rows] if self.stored is None else [self.stored, self.rows]

    def tensors(self) -> list[Tensor]:
        tensors = [self.slots]
        for column in self.row_columns():
            tensors += [part for part in columns.parts_of(column) if part is not None]
        return tensors

    def identify(self, keys: Column) -> Tensor:
        """The integer under which the slots have each key, or would have it."""
        if self.stored is None:
            return keys  # type: ignore[return-value]
        ids = kernels.hash_table_identify(self.slots, *parts_of(keys), *parts_of(self.stored))
        return kind_of(keys).shaped_like(keys, ids)

    def look_up(self, keys: Any, default: Any) -> Any:
        """`default` is one value as a tensor, or an int if the values are int64."""
        rows: Any = self.rows
        if isinstance(rows, Strings):
            numbers = self._probe(look_up, keys, -1, None)
            return strings_of(*take(rows.data, rows.offsets, numbers, default), keys.shape)
        if self.stored is None:
            return look_up(self.slots, keys, default, rows)
        return self._probe(look_up, keys, default, rows)

    def contains(self, keys: Any) -> Tensor:
        return self._probe(contains, keys)

    def _probe(self, op: Callable[..., Tensor], keys: Any, *values: Any) -> Tensor:
        stored = self.stored
        if stored is None:
            return op(self.slots, keys, *values)
        if not isinstance(stored, Strings):
            return op(self.slots, keys.data, *values, None, stored.data)
        if type(keys) is tuple:  # Strings as `pack` gives them.
            return op(self.slots, keys[0], *values, keys[1], stored.data, stored.offsets)
        answers = op(self.slots, keys.data, *values, keys.offsets, stored.data, stored.offsets)
        return STRINGS.shaped_like(keys, answers)

    def look_up_and_contains(self, keys: Column, default: Tensor) -> tuple[Any, Tensor]:
        values = self.look_up(keys, default)
        if self.rows is not None or not values.is_cpu or values.numel() < MANY_KEYS:
            return values, self.contains(keys)
        # Only a key that gave the default can be absent.
        bits = next(dtype for dtype in SIGNED if dtype.itemsize == values.itemsize)
        found = (values.view(bits) != default.view(bits)).flatten()
        unsure = (~found).nonzero().flatten()
        found[unsure] = self.contains(columns.take(columns.flat(keys), unsure))
        return values, found.view(keys.shape)

    def size(self) -> Tensor:
        if is_eager(self.slots):
            backend_of(self.slots).note_reads(self.slots)
        return self.slots[0, SIZE].clone()

    def ids(self) -> Tensor:
        """The integers that `slots` maps, in no order."""
        if self.slots.is_meta:
            return self.slots.new_empty(self.count)
        header, tags = self.slots[0], self.slots[1:, :SLOTS]
        in_header = header[PRESENT : PRESENT + HEADER_TAGS].nonzero().flatten()
        return torch.cat([in_header, tags[(tags < 0) | (tags >= HEADER_TAGS)]]) ^ self.seed

    def keys_of(self, ids: Tensor) -> Any:
        """The widened keys that the table has under these integers."""
        return ids if self.stored is None else columns.take(self.stored, self.rows_of(ids))

    def values_of(self, ids: Tensor) -> Any:
        """The values that the table has under these integers."""
        if self.rows is not None:
            return columns.take(self.rows, self.rows_of(ids))
        dtype = cast(torch.dtype, self.schema.value_dtype)
        return look_up(self.slots, ids, ids.new_zeros((), dtype=dtype))

    def unordered(self) -> Pair:
        ids = self.ids()
        return self._narrowed(self.keys_of(ids)), self.values_of(ids)

    def export(self) -> Pair:
        if self.stored is not None and self.rows is not None and len(self.stored) == self.count:
            # Every row is in use.
            return columns.sorted_by_key((self._narrowed(self.stored), self.rows))
        return columns.sorted_by_key(self.unordered())

    def _narrowed(self, keys: Column) -> Any:
        return self.schema.key_kind.narrowed(keys, self.schema.key_dtype)

    def equals(self, other: "Entries") -> bool:
        return (self.schema, self.count) == (other.schema, other.count) and all(
            columns.same(ours, theirs).all()
            for ours, theirs in zip(self.export(), other.export(), strict=True)
        )

    def to(self, device: torch.device) -> "Entries":
        stored = None if self.stored is None else self.stored.to(device)
        rows = None if self.rows is None else self.rows.to(device)
        return replace(self, slots=self.slots.to(device), stored=stored, rows=rows)

    def copy(self, device: torch.device) -> "Entries":
        """A copy that shares no memory with this one."""
        if device != self.slots.device:
            return self.to(device)
        stored = None if self.stored is None else columns.copy(self.stored)
        rows = None if self.rows is None else columns.copy(self.rows)
        return replace(self, slots=self.slots.clone(), stored=stored, rows=rows)

    def rows_of(self, ids: Tensor) -> Tensor:
        return look_up(self.slots, ids, -1)


def build_entries(
    call: str,
    keys: Column,
    values: Column,
    where: Callable[[int], str] | None = None,
    duplicates: str = "error",
) -> Entries:
    """Copy keys and their values into a new table.

    `where` names the source of a key, given its row-major position.
    """
    schema, shape = columns.schema_of(call, keys, values), keys.shape
    keys, values = columns.flatten(keys, len(shape)), columns.flatten(values, len(shape))
    is_copied = False
    while True:
        ids, slots = index_keys(keys, values if schema.inline else None)
        count, seed = (len(keys), 0) if slots.is_meta else (int(slots[0, i]) for i in (SIZE, SEED))
        if count == len(keys):
            break
        del slots
        where = where or (lambda position: subscript("keys", place_of(position, shape)))
        kept = checked_kept_of(call, ids, (keys, values), where, duplicates)
        keys, values = columns.take_pair((keys, values), kept)
        is_copied = True
    own = (lambda column: column) if is_copied else columns.copy
    stored = own(schema.key_kind.widened(keys)) if schema.key_kind.is_hashed else None
    return Entries(schema, slots, stored, None if schema.inline else own(values), count, seed)


def checksum_of(keys: Column, values: Column) -> Tensor:
    """A sum over flat entries, which wraps around, so that their order does not matter."""
    return _mixed(_mixed(hashes_of(keys)) + hashes_of(values)).sum()


def hashes_of(column: Column) -> Tensor:
    """An int64 for each row, which is the same in every process and on every device."""
    data, offsets = columns.parts_of(column)
    if offsets is not None:
        needed = torch.ones(len(column), dtype=torch.bool, device=data.device)
        return buckets_of(data, offsets, False, needed, INT64_MAX)
    if data.dim() == 1 and data.dtype is torch.int64:
        return data
    bits = next(x for x in reversed(SIGNED) if data.itemsize % x.itemsize == 0)
    words = as_bytes(data).view(bits).view(len(data), -1 if data.numel() else 0).long()
    return _mixed(words + _mixed(torch.arange(words.shape[1], device=data.device))).sum(1)


def _mixed(words: Tensor) -> Tensor:
    words = words * 0x2545F4914F6CDD1D
    return words.bitwise_xor_(words >> 29).mul_(0x5851F42D4C957F2D)


def as_duplicates(call: str, value: Any) -> str:
    return as_choice(call, "duplicates", value, ("error", "first", "last"))


def kept_of(keys: Column, duplicates: str) -> Tensor:
    """The rising places of the first of each key, or for "last" of the last."""
    if duplicates != "last":
        return columns.distinct(keys).firsts
    backwards = torch.arange(len(keys) - 1, -1, -1, device=keys.device)
    return backwards[columns.distinct(columns.take(keys, backwards)).firsts].flip(0)


def index_keys(keys: Column, payloads: Column | None = None) -> tuple[Tensor, Tensor]:
    """The integers that stand for flat keys, and slots that map each to its payload or position."""
    if kind_of(keys).is_hashed and keys.device.type == "meta":
        keys = torch.empty(len(keys), dtype=torch.int64, device="meta")
    if isinstance(keys, Tensor):
        return keys, ops.hash_table_build(keys, payloads, kernels.new_seed())
    while (indexed := kernels.index_hashed(*columns.parts_of(keys), kernels.new_seed())) is None:
        pass  # Two keys have one hash under that seed.
    return indexed


def first_positions(keys: Column) -> Tensor:
    """For each of some flat keys, where the first one equal to it is."""
    return columns.repeats(keys).firsts


def checked_kept_of(
    call: str, ids: Column, pair: Pair, where: Callable[[int], str], duplicates: str
) -> Tensor:
    """As `kept_of`, but with "error" a key's values must be equal. `ids` stand for the keys."""
    if duplicates != "error":
        return kept_of(ids, duplicates)
    keys, values = pair
    first, places = first_positions(ids), torch.arange(len(ids), device=ids.device)
    repeats = places[first != places]
    differ = ~columns.same(columns.take(values, repeats), columns.take(values, first[repeats]))
    if differ.any():
        later = int(repeats[differ][0])
        given = [
            f"{columns.item(values, i)!r:.80} at {where(i)}" for i in (int(first[later]), later)
        ]
        key = columns.item(keys, later)
        if_empty = " If it marks a missing key, a file takes skip_missing=True." * (key == "")
        raise ValueError(
            f"{call}: the key {key!r} is given two values: "
            f"{given[0]} and {given[1]}.{if_empty} To keep one, pass duplicates='first' or 'last'."
        )
    return places[first == places]
