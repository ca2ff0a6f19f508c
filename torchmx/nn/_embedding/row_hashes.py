"""Hashes of an embedding's rows, by which a delta proves that the rows which it lacks are equal.

Deltas store their sums, so they never change. docs/internals/formats.md describes them.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchmx._ops.tables.strings import fingerprint
from torchmx._state.packed_module import finish_even_if_interrupted
from torchmx._state.packed_state import as_bytes
from torchmx.tables._storage.entries import hashes_of

# So many rows are hashed at a time, to need little memory.
SLAB = 2**15


def of_vectors(rows: Tensor, vectors: Tensor) -> Tensor:
    width = vectors.shape[1] * vectors.itemsize
    offsets = torch.arange(len(rows) + 1, device=rows.device) * width
    return hashes_of(torch.stack([rows, fingerprint(as_bytes(vectors), offsets)], 1))


def of_owners(rows: Tensor, is_owned: Tensor, ids: Tensor) -> Tensor:
    """`ids` own those of the rows that are owned, in order. The others have 0."""
    hashes = hashes_of(torch.stack([rows[is_owned], hashes_of(ids)], 1))
    return torch.zeros_like(rows).masked_scatter_(is_owned, hashes)


class RowHashes:
    """One for each of `size` rows, and their sum, which wraps around."""

    def __init__(self, size: int, of: Callable[[Tensor], Tensor], device: torch.device) -> None:
        with torch.inference_mode(False):
            self._hashes = torch.empty(size, dtype=torch.int64, device=device)
        for rows in self._slabs():
            self._hashes[rows] = of(rows)
        self._sum = self._hashes.sum()

    def renew(self, rows: Tensor, hashes: Tensor) -> None:
        """For distinct rows."""
        total = self._sum + (hashes - self._hashes[rows]).sum()

        def write() -> None:
            self._hashes[rows], self._sum = hashes, total

        finish_even_if_interrupted(write)

    def that_differ(self, of: Callable[[Tensor], Tensor]) -> Tensor:
        found = [rows[self._hashes[rows] != of(rows)] for rows in self._slabs()]
        return torch.cat([self._hashes[:0], *found])

    def sum_without(self, rows: Tensor) -> int:
        return int(self._sum - self._hashes[rows].sum())

    def _slabs(self) -> Iterator[Tensor]:
        size, device = len(self._hashes), self._hashes.device
        return (torch.arange(i, min(i + SLAB, size), device=device) for i in range(0, size, SLAB))
