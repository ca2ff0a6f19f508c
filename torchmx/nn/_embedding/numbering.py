"""What admission and eviction need to know of a table's entries, so that neither walks them all.

All of it follows from the entries and their history. So it is never saved, and after a change from
elsewhere, or an interrupted one, it is worked out afresh.
"""

from typing import Any

import torch
from torch import Tensor

from torchmx.nn._embedding.history import FREE, History
from torchmx.nn._embedding.queue import RowQueue
from torchmx.tables._peers import checksum_of
from torchmx.tables._storage.entries import Entries


class Numbering:
    def __init__(self, entries: Entries, own_rows: int) -> None:
        rows = entries.values_of(entries.ids())
        self.own_rows, self._seed = own_rows, entries.seed
        # The row after the highest that has been in use, and how many below it are free.
        self._end = int(rows.max()) + 1 if len(rows) else 0
        self._gap_count = self._end - len(rows)
        is_free = rows.new_ones(self._end, dtype=torch.bool).index_fill_(0, rows, False)
        self._gaps = RowQueue(is_free.nonzero().flatten(), max(own_rows, self._end), lambda x: x)
        self._checksum: int | None = None
        # From the first eviction: the rows in use, and for each row what the slots know its id by.
        self._owned: RowQueue | None = None
        self._identities: Tensor | None = None
        self._policy, self._left_behind = "", 0

    def tensors(self) -> list[Tensor]:
        if self._owned is None or self._identities is None:
            return self._gaps.tensors()
        return [*self._gaps.tensors(), *self._owned.tensors(), self._identities]

    def checksum(self, entries: Entries) -> int:
        if self._checksum is None:
            self._checksum = checksum_of(
                entries.keys_of(ids := entries.ids()), entries.values_of(ids)
            )
        return self._checksum

    def take_free_rows(self, count: int, device: torch.device) -> Tensor:
        """The lowest."""
        filled = min(count, self._gap_count)
        after = torch.arange(self._end, self._end + count - filled, device=device)
        self._end, self._gap_count = self._end + count - filled, self._gap_count - filled
        return torch.cat([self._gaps.take(filled), after]) if filled else after

    def take_least_used(self, entries: Entries, history: History, count: int, policy: str) -> Any:
        """The identities of their ids, and the rows."""
        # Rows that were freed by other means stay in the queue, which must not grow for ever.
        is_current = (policy, entries.seed) == (self._policy, self._seed)
        if not is_current or 2 * self._left_behind > self.own_rows:
            self._queue_all(entries, history, policy)
        assert self._owned is not None and self._identities is not None
        rows = self._owned.take(count)
        self._left_behind -= count  # `note_freed` adds them.
        return self._identities[rows], rows

    def _queue_all(self, entries: Entries, history: History, policy: str) -> None:
        ids = entries.ids()
        rows, size = entries.values_of(ids), max(self.own_rows, self._end)
        history.cover(size)
        is_free = torch.ones_like(history.usage, dtype=torch.bool).index_fill_(0, rows, False)
        history.usage.masked_fill_(is_free, FREE)
        with torch.inference_mode(False):
            self._identities = ids.new_empty(size).index_copy_(0, rows, ids)
        self._owned = RowQueue(rows, size, lambda rows: history.scores(rows, policy))
        self._policy, self._seed, self._left_behind = policy, entries.seed, 0

    def note_admitted(self, entries: Entries, ids: Any, rows: Tensor) -> None:
        if self._checksum is not None:
            self._checksum = (self._checksum + checksum_of(ids, rows)) % 2**32
        if self._owned is not None and self._identities is not None:
            self._identities[rows] = entries.identify(ids)
            self._owned.push(rows)

    def note_freed(self, entries: Entries, identities: Tensor, rows: Tensor) -> None:
        """Call it while the entries still have them."""
        if self._checksum is not None:
            self._checksum = (
                self._checksum - checksum_of(entries.keys_of(identities), rows)
            ) % 2**32
        self._gaps.push(rows)
        self._gap_count += len(rows)
        self._left_behind += len(rows)
