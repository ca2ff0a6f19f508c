"""Finds the lowest free rows and the least used ones, without walking them all.

All of it follows from the entries and their history. So it is never saved, and after a change from
elsewhere, or an interrupted one, it is worked out afresh.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmx._ops.tables.sets import isin
from torchmx.nn._embedding.history import ABANDONED, History
from torchmx.nn._embedding.queue import RowQueue
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries


class RowAllocator:
    def __init__(self, history: History, own_rows: int, pending: Tensor) -> None:
        self._own_rows, self._history = own_rows, history
        # Once owners have been asked for: what the slots with this seed know each row's id by.
        self._identities = history.usage.new_empty(0)
        self._seed: int | None = None
        # Whether a free row may have a gradient to come, or its last owner's vector.
        self._may_be_stale = bool(
            len(self._free_among(pending)) or (history.usage == ABANDONED).any()
        )
        self.forget_order(False)

    def forget_order(self, may_be_stale: bool) -> None:
        """After the use of rows was overwritten. It still knows their owners."""
        history = self._history
        self._may_be_stale |= may_be_stale
        # Free rows are sought in order from `_cursor` on. Those freed behind it wait in `_gaps`.
        self._cursor, self._gap_count = 0, 0
        self._gaps = RowQueue(
            history.usage[:0], self._own_rows, lambda rows: rows.where(history.usage[rows] < 0, -1)
        )
        self._owned: RowQueue | None = None  # From the first eviction, the rows in use.
        self._queued_for, self._left_behind = "", 0

    def owners_of(self, entries: Entries, rows: Tensor) -> Column:
        """Each of the rows has one."""
        if self._seed != entries.seed:
            ids = entries.ids()
            with torch.inference_mode(False):
                self._identities = ids.new_empty(len(self._history.usage))
            self._identities.index_copy_(0, entries.values_of(ids), ids)
            self._seed = entries.seed
        owners: Column = entries.keys_of(self._identities[rows])
        return owners

    def take_free_rows(
        self, count: int, owned: int, pending: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Up to `count` of the lowest, but none that is `pending`; and the abandoned among them.

        `owned` is how many rows have an owner.
        """
        usage = self._history.usage
        if not (count and self._may_be_stale):
            return self._lowest_free_rows(count, owned), usage[:0]
        spared = self._free_among(pending())
        rows = self._lowest_free_rows(count + len(spared), owned)
        if len(spared):
            is_left = isin(rows, spared)
            is_left |= (~is_left).cumsum(0) > count
            self._return_free_rows(rows[is_left])
            rows = rows[~is_left]
        return rows, rows[usage[rows] == ABANDONED]

    def _free_among(self, rows: Tensor) -> Tensor:
        """Each once. `rows` may have shared ones and padding."""
        if not len(rows):
            return rows
        usage = self._history.usage
        rows = rows[(rows >= 0) & (rows < len(usage))]
        free: Tensor = rows[usage[rows] < 0].unique()
        return free

    def _return_free_rows(self, rows: Tensor) -> None:
        gaps = rows if self._cursor == len(self._history.usage) else rows[rows < self._cursor]
        self._gaps.push(gaps)
        self._gap_count += len(gaps)

    def _lowest_free_rows(self, count: int, owned: int) -> Tensor:
        usage = self._history.usage
        # `_gap_count` is never too low, so this shows that no row from the cursor on has an owner.
        is_rest_free = self._cursor - self._gap_count == owned
        pieces = [self._gaps.take(count) if count and self._gap_count else usage[:0]]
        count -= len(pieces[0])
        self._gap_count = 0 if count else self._gap_count - len(pieces[0])
        window = count
        while count and self._cursor < self._own_rows:
            end = min(self._cursor + window, self._own_rows)
            rows = torch.arange(self._cursor, end, device=usage.device)
            rows = rows if is_rest_free else rows[usage[self._cursor : end] < 0][:count]
            pieces.append(rows)
            is_cut = len(rows) == count < end - self._cursor
            self._cursor = int(rows[-1]) + 1 if is_cut else end
            count, window = count - len(rows), 2 * window
        return torch.cat(pieces)

    def take_least_used(
        self, entries: Entries, count: int, policy: str, busy: Tensor
    ) -> tuple[Column, Tensor]:
        """Up to `count` ids and their rising rows, but none that is `busy` or used in this step."""
        # Rows that were freed by other means stay in the queue, which must not grow for ever.
        if policy != self._queued_for or 2 * self._left_behind > self._own_rows:
            history = self._history
            owned = entries.values_of(entries.ids())
            self._owned = RowQueue(owned, len(history.usage), lambda x: history.scores(x, policy))
            self._queued_for, self._left_behind = policy, 0
        assert self._owned is not None
        rows = self._owned.take(count, lambda x: self._history.were_used_in_step(x) | isin(x, busy))
        self._left_behind -= len(rows)  # `note_freed` adds them.
        return self.owners_of(entries, rows), rows

    def note_taken(self, entries: Entries, ids: Column, rows: Tensor) -> None:
        if self._seed == entries.seed:
            self._identities.index_copy_(0, rows, entries.identify(ids))
        if self._owned is not None:
            self._owned.push(rows)

    def note_freed(self, rows: Tensor, usage: int, are_taken_again: bool) -> None:
        self._left_behind += len(rows)
        if len(rows) and not are_taken_again:
            self._may_be_stale |= usage == ABANDONED
            self._return_free_rows(rows)
