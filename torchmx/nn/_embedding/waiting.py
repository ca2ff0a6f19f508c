"""How often each id that has no row has been seen."""

from typing import Any

import torch
from torch import Tensor

from torchmx.tables._keys import columns
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import build_entries
from torchmx.tables._storage.store import Store

# An id's value is its count, and above that a serial number that tells when it was last seen.
COUNT_BITS = 21
MOST_COUNT = 2 ** (COUNT_BITS - 1)
_MOST_SERIAL = 2 ** (62 - COUNT_BITS)
# Counts are kept for at least so many ids, however small the layer is.
FEWEST_KEPT = 1024


class Waiting:
    def __init__(self, ids: Column, counts: Tensor) -> None:
        """For distinct ids, the one seen longest ago first."""
        serials = torch.arange(len(counts), device=counts.device)
        self._store = Store(build_entries("waiting_keys", ids, serials << COUNT_BITS | counts))
        self.next_serial = len(counts)

    def __len__(self) -> int:
        count: int = self._store.locked(self._store.size)
        return count

    def in_order(self) -> tuple[Any, Tensor]:
        """What the constructor takes."""
        ids, values = self._store.locked(self._store.unordered)
        values, order = values.sort()
        return columns.take(ids, order), values % 2**COUNT_BITS

    def counts_of(self, ids: Column) -> Tensor:
        none = torch.zeros((), dtype=torch.int64, device=ids.device)
        counts: Tensor = self._store.locked(self._store.look_up, ids, none) % 2**COUNT_BITS
        return counts

    def update(self, ids: Column, counts: Tensor, serial: int, admitted: Column) -> None:
        """Repeating it with the same `serial`, which was `next_serial`, changes nothing more."""
        self.next_serial = serial + len(counts)
        serials = torch.arange(serial, self.next_serial, device=counts.device)
        self._store.locked(self._store.insert, ids, serials << COUNT_BITS | counts)
        if len(admitted):
            self._store.locked(self._store.remove, admitted)

    def pruned(self, own_rows: int) -> "Waiting":
        """At twice as many ids as must be kept, those seen longest ago are forgotten."""
        kept = max(own_rows, FEWEST_KEPT)
        if len(self) <= 2 * kept and self.next_serial < _MOST_SERIAL:
            return self
        ids, counts = self.in_order()
        first = max(len(counts) - kept, 0) if len(counts) > 2 * kept else 0
        recent = torch.arange(first, len(counts), device=counts.device)
        return Waiting(columns.take(ids, recent), counts[recent])
