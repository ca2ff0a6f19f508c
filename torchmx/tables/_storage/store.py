"""The storage of a mutable table, which lives outside any compiled graph.

Slots are changed in place. Rows are only appended, and a key that is overwritten or removed leaves
its row behind until the table is compacted.

A change happens whole or not at all, at whichever line an exception or a fork falls:

1. It allocates all that it needs, and appends rows that no slot names yet.
2. One call of a kernel changes the slots. Neither a signal handler nor a fork can divide that.
3. The counts are brought up to date. Until then they are marked unknown, and the next call would
   count afresh.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from torchmx._backend import graphs, kernels
from torchmx._native.constants import (
    INSERT,
    PRESENT,
    REHASH,
    REMOVE,
    REMOVED,
    SIZE,
    SLOTS,
)
from torchmx._native.locks import Lock
from torchmx._ops.tables import slots as table_ops
from torchmx._ops.tables.sums import add_in_order
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, Schema, kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries, build_entries, checksum_of

# Of a bucket's four slots, how many may be taken on average.
KEYS_PER_BUCKET = 2.8
SLOT_BYTES_PER_KEY = 64 / KEYS_PER_BUCKET
# Full slots are doubled. A table is compacted once it has MOST_ROOM times the memory that its
# entries need, which is 48 bytes for an int64 one. Its slots then get COMPACT_ROOM times their
# need, so that neither step is soon repeated.
GROWTH, MOST_ROOM, COMPACT_ROOM = 2, 2.1, 1.5
# Fewer wasted bytes than this are not worth compacting.
SLACK = 1024
# Updating the checksum takes at least as long as summing so many entries.
CALL_COST = 2048


class Counts(NamedTuple):
    removed: int  # A removed key's slot stays taken until the slots are rehashed.
    text: int  # The bytes of the strings that are still keys or values.


class Store(Lock):
    """Callers go through `run`, and pass keys and values that suit the schema."""

    number: int  # What its handle holds.
    call = "MutableHashTable"  # Its name in messages.

    def __init__(self, entries: Entries) -> None:
        self.entries = entries
        # With None, `entries.count` is stale too.
        self._counts: Counts | None = _counts_of(entries)
        self.reserved = 0
        self.revision = object()  # It is replaced at every change.
        # Whether a recorded program holds the slots. The next change is then made in a copy.
        self.copies_on_write = False
        self.was_recorded = False  # Whether one holds these slots or earlier ones.
        # Once the checksum is asked for, changes keep it up to date, until they have cost
        # as many keys' work as a new one would.
        self._checksum: Tensor | None = None
        self._checksum_budget = 0
        # The DataLoader worker that made it. One that a worker inherits or unpickles has None.
        self._worker = get_worker_info()

    run = Lock.locked

    def prepare(self) -> None:
        if self.entries.slots.is_cuda:
            # Another stream's insert may free these while this one's kernels still read them.
            for tensor in self.entries.tensors():
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        if self._counts is None:
            self._known_counts()

    def look_up(self, keys: Column, default: Tensor) -> Any:
        return self.entries.look_up(keys, default)

    def contains(self, keys: Column) -> Tensor:
        return self.entries.contains(keys)

    def look_up_and_contains(self, keys: Column, default: Tensor) -> tuple[Column, Tensor]:
        return self.entries.look_up_and_contains(keys, default)

    def size(self) -> int:
        return self.entries.count

    def unordered(self) -> Pair:
        return self.entries.unordered()

    def summary(self) -> tuple[int, int]:
        """The number of entries, and their checksum."""
        return self.entries.count, int(self.checksum())

    def checksum(self) -> Tensor:
        if self._checksum is None:
            self._checksum = checksum_of(*self.entries.unordered())
        self._checksum_budget = self.entries.count
        return self._checksum

    def load(self, entries: Entries) -> None:
        self._before_commit()
        self.install(entries)

    def install(self, entries: Entries, counts: Counts | None = None) -> None:
        counts = counts or _counts_of(entries)
        self._replace(entries)
        self._counts = counts

    def _replace(self, entries: Entries) -> None:
        """It leaves the counts and the checksum unknown."""
        graphs.keep_captured(self, self.entries.tensors, entries.tensors)
        self._counts, self._checksum, self.revision = None, None, object()
        self.entries = entries

    def is_in_another_worker(self) -> bool:
        """Whether this is a DataLoader worker, and the table was not made there."""
        return get_worker_info() is not self._worker

    def check_process(self, change: str) -> None:
        if self.is_in_another_worker():
            raise ValueError(
                f"{self.call}: {change} in a DataLoader worker would change the worker's copy "
                "alone, and be lost. Return the keys from the dataset, and make the change in the "
                "main process. For a table of the worker's own, make it or copy.deepcopy it there."
            )

    def _before_commit(self) -> None:
        """Called once in each change, when nothing is left to allocate and nothing has changed."""

    def clear(self) -> None:
        fresh = no_entries(self.entries.schema, self.entries.slots.device)
        self.load(_rehashed(fresh, self.reserved))

    def reserve(self, count: int) -> None:
        entries, counts = self.entries, self._known_counts()
        if count + counts.removed > _capacity(entries):
            entries, counts = _rehashed(entries, max(count, entries.count)), Counts(0, counts.text)
        self._before_commit()
        self.install(entries, counts)
        self.reserved = count
        self._compact_if_wasteful()

    def insert(self, keys: Column, values: Column) -> None:
        """For flat keys."""
        self.insert_counted(keys, values, None)

    def insert_counted(self, keys: Column, values: Column, added: int | None) -> None:
        """A caller who knows how many entries that adds spares the waits for counting them."""
        if not keys.shape[0]:
            return self._before_commit()
        entries, (removed, text) = self.entries, self._known_counts()
        ids = entries.identify(keys)
        while kind_of(keys).collide(keys, ids, entries.seed):
            entries, removed = self._compacted(entries), 0
            ids = entries.identify(keys)

        needed = entries.count + (ids.shape[0] if added is None else added)
        room = _capacity(entries) - removed
        if needed > room and entries.count and added is None:
            needed -= int(table_ops.contains(entries.slots, ids).count_nonzero())
        if needed > room:
            capacity = max(needed, GROWTH * entries.count, self.reserved)
            entries, removed = _rehashed(entries, capacity), 0
        entries, payloads = _with_rows(entries, keys, values)
        self._commit(entries, Counts(removed, text), INSERT, ids, payloads, added)

    def add(self, keys: Column, values: Tensor, default: Tensor) -> None:
        """For flat keys."""
        found = columns.distinct(keys, with_counts=True)
        keys = columns.take(keys, found.firsts)
        totals = self.entries.look_up(keys, default)
        add_in_order(totals, values, found)
        Store.insert(self, keys, totals)  # These keys are this store's, even if it is a share.

    def remove(self, keys: Column) -> None:
        self.remove_counted(keys, None)

    def remove_counted(self, keys: Column, removed: int | None) -> None:
        """As `insert_counted`."""
        ids, growth = self.entries.identify(keys), None if removed is None else -removed
        self._commit(self.entries, self._known_counts(), REMOVE, ids, None, growth)

    def _commit(
        self,
        entries: Entries,
        counts: Counts,
        change: int,
        ids: Tensor,
        payloads: Tensor | None,
        growth: int | None,
    ) -> None:
        """Change the slots of `entries`, which are the table's own or will replace them."""
        if self.copies_on_write and entries.slots is self.entries.slots:
            entries = replace(entries, slots=entries.slots.clone())
        self._checksum_budget -= 2 * ids.numel() + CALL_COST
        others = self._checksum if self._checksum_budget > 0 else None
        are_all_new, are_all_stored = growth == ids.numel(), growth == -ids.numel()
        if others is not None and not are_all_new:
            others = others - _checksum_of(entries, ids, are_all_stored)
        slots, text = entries.slots, counts.text - _text_of(entries, ids)
        self._before_commit()
        if slots is self.entries.slots:
            self._replace(entries)  # Slots must never name rows that the table lacks.
        kernels.change_table(change, slots, ids, payloads, entries.seed)
        self._replace(entries)
        self.copies_on_write = False
        with _IfMemoryAllows():
            after = _recounted(entries, growth)
            if change == REMOVE:
                counts = Counts(counts.removed + entries.count - after.count, text)
            elif after.count == entries.count + ids.shape[0]:  # No row was left behind.
                counts = Counts(counts.removed, text + _last_text(after, ids.shape[0]))
            else:
                counts = Counts(counts.removed, text + _text_of(after, ids))
            if others is not None and change != REMOVE:
                others = others + _checksum_of(after, ids, are_all_new)
            if after is not entries:
                self._replace(after)
            self._counts = counts
            self._compact_if_wasteful()
            self._checksum = others

    def rows(
        self, ids: Column, min_count: int, training: bool, present: Any, learns: bool
    ) -> Tensor:
        raise TypeError("_embedding_rows: the handle must be that of an embedding's table.")

    def _known_counts(self) -> Counts:
        if self._counts is None:
            self.install(_recounted(self.entries))
        assert self._counts is not None
        return self._counts

    def _compact_if_wasteful(self) -> None:
        entries = self.entries
        held = sum([tensor.untyped_storage().nbytes() for tensor in entries.tensors()])
        needed = entries.count * _bytes_per_entry(entries) + self._known_counts().text
        # Compacting walks the reserved slots too, so the waste must be in proportion to them.
        if held > MOST_ROOM * needed + 1.25 * self.reserved * SLOT_BYTES_PER_KEY + SLACK:
            with _IfMemoryAllows():
                self.install(self._compacted(entries))

    def _compacted(self, entries: Entries) -> Entries:
        """With no rows left behind. A table that has rows gets a new seed as well."""
        if entries.rows is not None:
            entries = build_entries("table", *entries.unordered())
        return _rehashed(entries, max(int(COMPACT_ROOM * entries.count), self.reserved))


def no_entries(schema: Schema, device: torch.device) -> Entries:
    return build_entries("table", *schema.empty(device))


class _IfMemoryAllows:
    """For tidying after a change that has succeeded. Any other error, as of a device, is raised."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        # torch's CPU allocator raises a plain RuntimeError.
        is_of_the_cpu = kind is RuntimeError and "DefaultCPUAllocator" in str(error)
        return is_of_the_cpu or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def _recounted(entries: Entries, growth: int | None = None) -> Entries:
    count = kernels.size_of_table(entries.slots) if growth is None else entries.count + growth
    return entries if count == entries.count else replace(entries, count=count)


def _counts_of(entries: Entries) -> Counts:
    if entries.slots.is_meta:
        return Counts(0, 0)
    removed = int((entries.slots[1:, :SLOTS] == REMOVED).count_nonzero())
    return Counts(removed, _text_of(entries, entries.ids()) if _texts_in(entries) else 0)


def _checksum_of(entries: Entries, ids: Tensor, are_entries: bool) -> Tensor:
    """The share of the entries with these identities, which may each be known to have its own."""
    ids = ids.flatten().long()
    if not are_entries:
        ids = ids[table_ops.contains(entries.slots, ids)]
        ids = ids[columns.distinct(ids).firsts]
    return checksum_of(entries._narrowed(entries.keys_of(ids)), entries.values_of(ids))


def _texts_in(entries: Entries) -> list[Column]:
    return [column for column in entries.row_columns() if not kind_of(column).has_fixed_size]


def _text_of(entries: Entries, ids: Tensor) -> int:
    """The bytes of the strings in the rows of these keys, each counted once."""
    texts = None if entries.rows is None else _texts_in(entries)
    if not texts:
        return 0
    rows = entries.rows_of(ids)
    rows = rows[rows >= 0]
    if not len(rows):
        return 0
    rows = rows[columns.distinct(rows).firsts]
    return sum(kind_of(text).text_bytes(text, rows) for text in texts)


def _last_text(entries: Entries, count: int) -> int:
    """The bytes of the strings in the last `count` rows."""
    return sum(kind_of(column).last_text_bytes(column, count) for column in entries.row_columns())


def _bytes_per_entry(entries: Entries) -> float:
    """In a table with no room to spare, less the bytes of its strings."""
    return SLOT_BYTES_PER_KEY + sum(map(columns.row_bytes, entries.row_columns()))


def _capacity(entries: Entries) -> int:
    return int((entries.slots.shape[0] - 1) * KEYS_PER_BUCKET)


def _with_rows(entries: Entries, keys: Column, values: Column) -> tuple[Entries, Tensor]:
    """Append what does not fit in slots, and return the payloads of the keys."""
    if entries.rows is None:
        return entries, cast(Tensor, values)
    stored = None if entries.stored is None else kind_of(keys).extended(entries.stored, keys)
    rows = kind_of(values).extended(entries.rows, values)
    payloads = torch.arange(entries.rows.shape[0], rows.shape[0], device=rows.device)
    return replace(entries, stored=stored, rows=rows), payloads


def _rehashed(entries: Entries, capacity: int) -> Entries:
    """The seed stays, so that keys keep their order and memory is walked from end to end."""
    old = entries.slots
    slots = old.new_empty((math.ceil(capacity / KEYS_PER_BUCKET) + 2, old.shape[1]))
    if not old.is_meta:
        kernels.change_table(REHASH, slots, old[1:, :SLOTS], old[1:], entries.seed)
    slots[0, PRESENT:], slots[0, SIZE] = old[0, PRESENT:], old[0, SIZE]
    return replace(entries, slots=slots)
