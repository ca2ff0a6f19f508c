"""Keeps the ids of a weight average those of the layer that it averages.

An average is a deep copy, and tools move weights between the two at any time: into it at an update,
and back for validation or at the end. So each row that changes owner in the layer does so in the
average at once, and its average starts anew at the next update.

A copy is an average if `AveragedModel` holds it, or once it has been given exactly the layer's
weights, which is how Lightning's `StochasticWeightAveraging` begins. Any other is a snapshot.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.shards import is_sharded
from torchmx._torch.compat import version_of
from torchmx.nn._embedding.history import OLD
from torchmx.tables._storage.entries import Entries


class CopyLink:
    """Ties a copy of a `RowTable` to the table that it was made from, or that it averages."""

    def __init__(self, copy: Any, original: Any) -> None:
        self.copy, self.original = weakref.ref(copy), weakref.ref(original)
        self.is_average = False
        # Whether only its weights tell of its updates, and whether they still may.
        self.is_recognized, self.may_be_recognized = False, True
        self.note_weights()
        original._store.copies.add(self)

    def note_weights(self) -> None:
        """Any earlier write to the copy's weights was no update."""
        copy: Any = self.copy()
        self._versions, self._calls = _versions_of(copy), copy._store.history.calls

    def catch_up(self) -> None:
        """Take the original's ids if the copy has been given its buffers or its very weights."""
        copy, original = self.copy(), self.original()
        if copy is None or original is None or "meta" in (copy._device.type, original._device.type):
            return
        digest = copy._digest
        if not digest.is_intact(copy) and digest.buffer.tolist() == original._digest.of(original):
            _renumber(copy, original)
        if _versions_of(copy) == self._versions:
            return
        is_trained = copy._store.history.calls != self._calls or copy._store.weights.optimizers
        self.may_be_recognized &= not is_trained
        if self.is_recognized:
            self.start_update(lambda counts: None)()
        elif self.may_be_recognized and not self.is_average:
            pairs = _weight_pairs(copy, original)
            if pairs and all(torch.equal(own, live.to(own)) for own, live in pairs):
                _renumber(copy, original)
                copy._store.history.average_counts = None  # This was every row's first update.
                self.is_average = self.is_recognized = True
        self.note_weights()

    def is_in_step(self) -> bool:
        """Whether it is an average that has the original's ids."""
        self.catch_up()
        copy, original = self.copy(), self.original()
        if not self.is_average or copy is None or original is None or copy._device.type == "meta":
            return False
        return bool(copy._summary() == original._summary() and _weight_pairs(copy, original))

    def mirror(self, change: Any) -> None:
        """Make the `Change` that the original has made."""
        copy: Any = self.copy()
        store = copy._store
        store.locked(store.commit, change.to(copy._device))
        copy_rows(copy, self.original(), torch.cat([change.freed, change.taken]))
        store.history.restart_averages(change.taken)

    def start_update(self, shares_of: Callable[[Tensor], Tensor | None]) -> Callable[[], None]:
        """Work out the averages of the younger rows. The result puts them in place of torch's."""
        copy, original = self.copy(), self.original()
        counts = _renumber(copy, original)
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


def _versions_of(table: Any) -> list[int]:
    return [0 if x.is_inference() else version_of(x) for x in table._store.weights.parameters()]


def _renumber(copy: Any, original: Any) -> Tensor:
    """Give a table the ids and history of another. Returns its `average_counts`."""
    own, theirs, device = copy._store, original._store, copy._device
    rows = copy._default.new_empty(0)
    if copy._summary() != original._summary():
        rows = rows_that_differ(copy, original._with_entries(Entries.unordered))
        copy._leave_programs(True)
        copy._copy_contents_of(original)
    history = theirs.locked(lambda: theirs.history.to(device))
    history.policy, history.average_counts = theirs.policy, own.history.average_counts
    own.locked(own.set_history, history)
    copy._renew_digest()
    copy_rows(copy, original, rows)
    counts: Tensor = history.restart_averages(rows)
    return counts


def rows_that_differ(table: Any, pair: Any) -> Tensor:
    """Of these ids and their rows, the rows that the table does not give to those ids."""
    ids, rows = (column.to(table._device) for column in pair)
    found: Tensor = rows[table._with_entries(lambda x: x.look_up(ids, table._default)) != rows]
    return found


def copy_rows(copy: Any, original: Any, rows: Tensor) -> None:
    for own, live in _weight_pairs(copy, original):
        own[rows.to(own.device)] = live[rows.to(live.device)].to(own)


def _weight_pairs(copy: Any, original: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(*(x._store.weights.parameters() for x in (copy, original)), strict=False)
    return [
        (own.data, live.data)
        for own, live in pairs
        if own.shape == live.shape and not any(is_sharded(x) or x.is_meta for x in (own, live))
    ]
