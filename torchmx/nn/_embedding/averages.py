"""Keeps the ids of a weight average those of the layer that it averages.

An average is a deep copy, and tools move weights between the two at any time: into it at an update,
and back for validation or at the end. So each row that changes hands in the layer does so in the
average at once, and its average starts anew at the next update.

A copy is an average if `AveragedModel` holds it, or once it has been given exactly the layer's
weights, which is how Lightning's `StochasticWeightAveraging` begins. Any other is a snapshot.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._core.compat import version_of
from torchmx._ops.shards import is_sharded
from torchmx.nn._embedding.numbering import Change

# In `counts`, for a row whose owner is as old as the average.
OLD = -1


class Lineage:
    """Ties a copy of a `RowTable` to the table that it was made from, or that it averages."""

    def __init__(self, copy: Any, original: Any) -> None:
        self._copy, self.original = weakref.ref(copy), weakref.ref(original)
        self.is_average = False
        # Whether only its weights tell of its updates, and whether they still may.
        self.is_recognized, self.may_be_recognized = False, True
        self._counts: Tensor | None = None  # Of the updates since each row got its owner.
        self.note_weights()
        original._copies.add(self)

    @property
    def copy(self) -> Any:
        return self._copy()

    def note_weights(self) -> None:
        """Any earlier write to the copy's weights was no update."""
        self._versions, self._records = self._weight_versions(), self.copy._store.records

    def _weight_versions(self) -> list[int]:
        weights = self.copy._store.vectors.weights()
        return [0 if x.is_inference() else version_of(x) for x in weights]

    def catch_up(self) -> None:
        """Take the original's ids if the copy has been given its buffers or its very weights."""
        copy, original = self.copy, self.original()
        if copy is None or original is None or "meta" in (copy._device.type, original._device.type):
            return
        digest = copy._digest
        if not digest.is_intact(copy) and digest.buffer.tolist() == original._digest.of(original):
            self._restart(renumber(copy, original))
        if self._weight_versions() == self._versions:
            return
        is_unused = self._records == copy._store.records and not copy._store.vectors.optimizers
        if self.is_recognized:
            self.start_update(lambda counts: None)()
        elif self.may_be_recognized and is_unused and not self.is_average:
            pairs = _weight_pairs(copy, original)
            if pairs and all(torch.equal(own, live.to(own)) for own, live in pairs):
                renumber(copy, original)
                self.is_average = self.is_recognized = True
        self.may_be_recognized &= is_unused
        self.note_weights()

    def is_in_step(self) -> bool:
        copy, original = self.copy, self.original()
        if not self.is_average or copy is None or original is None or copy._device.type == "meta":
            return False
        return bool(copy._summary() == original._summary() and _weight_pairs(copy, original))

    def mirror(self, change: Change) -> None:
        store, rows = self.copy._store, torch.cat([change.freed, change.taken])
        store.locked(store.mirror, change)
        copy_rows(self.copy, self.original(), rows)
        self._restart(change.taken)

    def _restart(self, rows: Tensor) -> None:
        size, device = self.copy._store.own_rows, self.copy._device
        counts = torch.empty(0, dtype=torch.int32) if self._counts is None else self._counts
        with torch.inference_mode(False):
            counts = counts.to(device)
            if len(counts) < size:
                counts = torch.cat([counts, counts.new_full((size - len(counts),), OLD)])
        self._counts = counts.index_fill_(0, rows.to(device), 0)

    def start_update(self, shares_of: Callable[[Tensor], Tensor | None]) -> Callable[[], None]:
        """Work out the averages of the younger rows. The result puts them in place of torch's."""
        copy, original = self.copy, self.original()
        self._restart(renumber(copy, original))
        counts: Any = self._counts
        rows = (counts != OLD).nonzero().flatten()
        shares = shares_of(counts[rows].long()) if len(rows) else None
        is_first = counts[rows] == 0
        if shares is None:  # The age of a row matters only at its first update.
            counts[rows], rows = OLD, rows[is_first]
            shares = torch.ones(len(rows), device=rows.device)
        else:
            counts[rows] += 1
            shares = shares.masked_fill(is_first, 1)
        averages = []
        for own, live in _weight_pairs(copy, original):
            newest = live[rows.to(live.device)].to(own)
            averages.append((own, own[rows].lerp_(newest, shares[:, None].to(own))))

        def finish() -> None:
            for own, vectors in averages:
                own.index_copy_(0, rows, vectors)

        return finish


def renumber(copy: Any, original: Any) -> Tensor:
    """Give a table the ids and history of another. Returns the rows that have changed hands."""
    ids, rows = original._with_entries(lambda x: x.unordered())
    rows = rows[:0] if copy._summary() == original._summary() else other_rows(copy, ids, rows)
    copy._copy_contents_of(original)
    copy._renew_digest()
    copy_rows(copy, original, rows)
    return rows


def other_rows(table: Any, ids: Any, rows: Tensor) -> Tensor:
    """Those of the rows that the table does not give to these ids."""
    ids, rows = ids.to(table._device), rows.to(table._device)
    return rows[table._with_entries(lambda x: x.look_up(ids, rows.new_full((), -1))) != rows]


def copy_rows(copy: Any, original: Any, rows: Tensor) -> None:
    for own, live in _weight_pairs(copy, original):
        own[rows.to(own.device)] = live[rows.to(live.device)].to(own)


def _weight_pairs(copy: Any, original: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(copy._store.vectors.weights(), original._store.vectors.weights(), strict=False)
    return [
        (own.data, live.data)
        for own, live in pairs
        if own.shape == live.shape and not any(is_sharded(x) or x.is_meta for x in (own, live))
    ]
