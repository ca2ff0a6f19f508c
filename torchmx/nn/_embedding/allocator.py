"""Finds the lowest free rows and the least used ones, without walking them all.

All of it follows from the entries and their history. So it is never saved, and after a change from
elsewhere, or an interrupted one, it is worked out afresh.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmx._ops.tables.sets import isin
from torchmx.nn._embedding.history import History
from torchmx.nn._embedding.queue import RowQueue
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries


class RowAllocator:
    def __init__(self, history: History, own_rows: int) -> None:
        self._own_rows, self._history = own_rows, history
        # Free rows are sought in order from `_cursor` on. Those freed behind it wait in `_gaps`.
        self._cursor, self._gap_count = 0, 0
        self._gaps = RowQueue(
            history.usage[:0], own_rows, lambda rows: rows.where(history.usage[rows] < 0, -1)
        )
        # From the first eviction: the rows in use, and for each row what the slots know its id by.
        self._owned: RowQueue | None = None
        self._identities = history.usage.new_empty(0)
        self._queued_for, self._left_behind = ("", 0), 0

    def take_free_rows(self, count: int, pending: Callable[[], Tensor]) -> Tensor:
        """Up to `count` of the lowest, but none that is `pending`."""
        usage = self._history.usage
        spared = pending() if count else usage[:0]
        if len(spared):
            spared = spared[(spared >= 0) & (spared < len(usage))]
            spared = spared[usage[spared] < 0].unique()
        rows = self._lowest_free_rows(count + len(spared))
        if not len(spared):
            return rows
        is_left = isin(rows, spared)
        is_left |= (~is_left).cumsum(0) > count
        self._return_free_rows(rows[is_left])
        return rows[~is_left]

    def _return_free_rows(self, rows: Tensor) -> None:
        gaps = rows[rows < self._cursor]
        self._gaps.push(gaps)
        self._gap_count += len(gaps)

    def _lowest_free_rows(self, count: int) -> Tensor:
        usage = self._history.usage
        pieces = [self._gaps.take(count) if count and self._gap_count else usage[:0]]
        count -= len(pieces[0])
        self._gap_count = 0 if count else self._gap_count - len(pieces[0])
        window = count
        while count and self._cursor < self._own_rows:
            end = min(self._cursor + window, self._own_rows)
            rows = (usage[self._cursor : end] < 0).nonzero().flatten()[:count] + self._cursor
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
        if (policy, entries.seed) != self._queued_for or 2 * self._left_behind > self._own_rows:
            self._queue_all(entries, policy)
        assert self._owned is not None
        chosen: list[Tensor] = []
        kept, asked = [], count
        while count:
            rows = self._owned.take(asked)
            is_exhausted = len(rows) < asked
            if chosen:  # A row that left the queue and came back is in it twice.
                rows = rows[~isin(rows, torch.cat(chosen))]
            stays = self._history.were_used_in_step(rows) | isin(rows, busy)
            free_to_go = rows[~stays]
            if len(free_to_go) > count:
                free_to_go = free_to_go[
                    self._history.scores(free_to_go, policy).argsort(stable=True)
                ]
            chosen.append(free_to_go[:count])
            kept += [rows[stays], free_to_go[count:]]
            count, asked = 0 if is_exhausted else count - len(chosen[-1]), 2 * asked
        self._owned.push(torch.cat(kept))
        rows = torch.cat(chosen).sort().values
        self._left_behind -= len(rows)  # `note_freed` adds them.
        return entries.keys_of(self._identities[rows]), rows

    def _queue_all(self, entries: Entries, policy: str) -> None:
        ids, history = entries.ids(), self._history
        rows = entries.values_of(ids)
        with torch.inference_mode(False):
            self._identities = ids.new_empty(len(history.usage)).index_copy_(0, rows, ids)
        self._owned = RowQueue(rows, len(history.usage), lambda x: history.scores(x, policy))
        self._queued_for, self._left_behind = (policy, entries.seed), 0

    def note_taken(self, entries: Entries, ids: Column, rows: Tensor) -> None:
        if self._owned is not None:
            self._identities[rows] = entries.identify(ids)
            self._owned.push(rows)

    def note_freed(self, rows: Tensor, are_taken_again: bool) -> None:
        self._left_behind += len(rows)
        if len(rows) and not are_taken_again:
            self._return_free_rows(rows)
