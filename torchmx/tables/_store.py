"""The storage of a mutable table, which lives outside any compiled graph.

Slots are changed in place. Rows are only appended, and a key that is overwritten or removed leaves
its row behind until the table is compacted. A change allocates all it needs before it writes, so a
failed one leaves the table as it was.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import backend_of
from torchmx._ops.tables import INSERT, PRESENT, REHASH, REMOVE, REMOVED, SIZE
from torchmx._ops.text import IMPOSTOR
from torchmx.strings import Strings
from torchmx.tables import _columns as columns
from torchmx.tables._columns import Column, Pair, Schema
from torchmx.tables._entries import Entries, build_entries, first_positions, firsts, index_strings

# Of a bucket's four slots, how many may be taken on average. Doubling from there gives 46 bytes an
# entry.
KEYS_PER_BUCKET = 2.8
# Less waste than this is not worth a rebuild.
SLACK = 64


class Store:
    """Callers go through `run`, and pass keys and values that suit the schema."""

    entries: Entries

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.reserved = 0

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        with self.lock:
            if self.entries.slots.is_cuda:
                # Another stream's insert may free these while this one's kernels still read them.
                for tensor in self.entries.tensors():
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
            return call(*arguments)

    def look_up(self, keys: Column, default: Tensor) -> Column:
        return self.entries.look_up(keys, default)

    def contains(self, keys: Column) -> Tensor:
        return self.entries.contains(keys)

    def look_up_and_contains(self, keys: Column, default: Tensor) -> tuple[Column, Tensor]:
        return self.entries.look_up(keys, default), self.entries.contains(keys)

    def size(self) -> int:
        return self.entries.count

    def unordered(self) -> Pair:
        return self.entries.unordered()

    def load(self, schema: Schema, device: torch.device, entries: Entries | None) -> None:
        """Take over these entries, or start empty."""
        if entries is None:
            self.install(_no_entries(schema, device))
        else:
            # Moving between devices copies the slots as they are, marks of removal included.
            tags = entries.slots[1:, :4]
            self.install(entries, 0 if tags.is_meta else int((tags == REMOVED).count_nonzero()))

    def install(self, entries: Entries, removed: int = 0) -> None:
        # A removed key's slot stays taken until the slots are rehashed.
        self.entries, self._removed = entries, removed

    def clear(self) -> None:
        fresh = _no_entries(self.entries.schema, self.entries.slots.device)
        self.install(_rehashed(fresh, self.reserved))

    def reserve(self, count: int) -> None:
        if count + self._removed > _capacity(self.entries):
            self.install(_rehashed(self.entries, max(count, self.entries.count)))
        self.reserved = count

    def insert(self, keys: Column, values: Column) -> None:
        """For flat keys."""
        if not keys.shape[0]:
            return
        entries, removed = self.entries, self._removed
        if entries.rows is not None and entries.rows.shape[0] > 2 * entries.count + SLACK:
            entries, removed = self._rebuilt(entries), 0
        ids = entries.identify(keys)
        while isinstance(keys, Strings) and _collide(entries, keys, ids):
            entries, removed = self._rebuilt(entries), 0
            ids = entries.identify(keys)

        needed, room = entries.count + ids.shape[0], _capacity(entries) - removed
        if needed > room and entries.count:
            needed -= int(entries.contains(ids).count_nonzero())
        if needed > room:
            entries, removed = _rehashed(entries, max(needed, self._roomy(entries))), 0

        entries, payloads = _with_rows(entries, keys, values)
        in_place = entries.slots is self.entries.slots
        if in_place:
            self.install(entries, removed)  # Slots must never name rows that the table lacks.
        entries = _changed(entries, INSERT, ids, payloads)
        if not in_place and _capacity(entries) > 1.04 * self._roomy(entries) + SLACK:
            entries = _rehashed(entries, self._roomy(entries))  # The keys had many repeats.
        self.install(entries, removed)

    def remove(self, keys: Column) -> None:
        before = self.entries
        after = _changed(before, REMOVE, before.identify(keys), None)
        self.install(after, self._removed + before.count - after.count)
        if _capacity(after) > 4 * self._roomy(after) + SLACK:
            self.install(self._rebuilt(after))

    def admit(self, ids: Tensor, limit: int) -> None:
        """Number the new ones of a vector of ids, by first appearance, until there are `limit`."""
        self._number(self._newcomers(ids, limit))

    def _newcomers(self, ids: Tensor, limit: int) -> Tensor:
        room = limit - self.entries.count
        new = ids[~self.entries.contains(ids)] if room > 0 else ids[:0]
        return new[firsts(first_positions(new))[:room]] if len(new) else new

    def _number(self, new: Tensor) -> None:
        if len(new):
            count = self.entries.count
            self.insert(new, torch.arange(count, count + len(new), device=new.device))

    def _roomy(self, entries: Entries) -> int:
        return max(2 * entries.count, self.reserved)

    def _rebuilt(self, entries: Entries) -> Entries:
        """With a new seed and no dead rows."""
        return _rehashed(build_entries("table", *entries.unordered()), self._roomy(entries))


def _no_entries(schema: Schema, device: torch.device) -> Entries:
    return build_entries("table", *schema.empty(device))


def _capacity(entries: Entries) -> int:
    return int((entries.slots.shape[0] - 1) * KEYS_PER_BUCKET)


def _collide(entries: Entries, keys: Strings, ids: Tensor) -> bool:
    return bool((ids == IMPOSTOR).any()) or index_strings(keys, entries.seed) is None


def _with_rows(entries: Entries, keys: Column, values: Column) -> tuple[Entries, Column]:
    """Append what does not fit in slots, and return the payloads of the keys."""
    if entries.rows is None:
        return entries, values
    stored = None if entries.stored is None else Strings(columns.extended(entries.stored, keys))
    rows = columns.extended(entries.rows, values)
    payloads = torch.arange(entries.rows.shape[0], rows.shape[0], device=rows.device)
    return replace(entries, stored=stored, rows=rows), payloads


def _changed(entries: Entries, change: int, ids: Tensor, payloads: Column | None) -> Entries:
    slots = entries.slots
    backend_of(slots).change_table(change, slots, ids, payloads, entries.seed)
    count = slots[0].tolist()[SIZE]
    return entries if count == entries.count else replace(entries, count=count)


def _rehashed(entries: Entries, capacity: int) -> Entries:
    """The seed stays, so that keys keep their order and memory is walked from end to end."""
    old = entries.slots
    slots = old.new_empty((math.ceil(capacity / KEYS_PER_BUCKET) + 2, old.shape[1]))
    if not old.is_meta:
        backend_of(old).change_table(REHASH, slots, old[1:, :4], old[1:], entries.seed)
    slots[0, PRESENT:], slots[0, SIZE] = old[0, PRESENT:], old[0, SIZE]
    return replace(entries, slots=slots)
