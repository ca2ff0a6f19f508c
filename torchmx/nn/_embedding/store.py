"""The storage of a layer's table, which gives each id a row that no other id has."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from torchmx._core.checks import warn
from torchmx._core.holder import finish_even_if_interrupted
from torchmx.distributed._replicas import CALL, check_alone
from torchmx.nn._embedding.admission import AdmittingStore
from torchmx.nn._embedding.history import FREE, History, history_in
from torchmx.nn._embedding.numbering import Numbering
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._saving.state import read_state, to_state
from torchmx.tables._storage.entries import Entries, build_entries, first_positions
from torchmx.tables._storage.store import Store

# Given some rows and the count of steps, it prepares, and returns a function that resets them.
Renewal = Callable[[Tensor, int], Callable[[], None]]


def check_rows(ids: Column, rows: Any, limit: int, way_out: str) -> None:
    """For distinct ids."""
    outside = ((rows < 0) | (rows >= limit)).nonzero().flatten()
    if len(outside):
        at = int(outside[rows[outside].argmax()])
        raise ValueError(
            f"{CALL}: id {columns.item(ids, at)!r} would have row {int(rows[at])}, but with "
            f"num_embeddings={limit}, ids own only the rows from 0 to {limit - 1}."
        )
    first = first_positions(rows)
    repeats = (first != torch.arange(len(rows), device=rows.device)).nonzero().flatten()
    if len(repeats):
        at = int(repeats[0])
        raise ValueError(
            f"{CALL}: ids {columns.item(ids, int(first[at]))!r} and {columns.item(ids, at)!r} "
            f"would share row {int(rows[at])}. {way_out}"
        )


class RowStore(AdmittingStore):
    # A weak reference to the layer.
    layer: Any = None

    # Eviction.

    def evict(self, ids: Column, own_rows: int, renew: Renewal) -> None:
        """In a group it is a collective, which evicts the ids of every rank."""
        ids = kind_of(ids).widened(columns.flat(ids))
        if self.channel is None:
            check_alone()
        else:
            self._numbering = self._take_numbering(own_rows)
            (ids,) = self.together(self._of_all_ranks, "evicting", [ids])
        ids = columns.take(ids, self.entries.contains(ids).nonzero().flatten())
        identities = self.entries.identify(columns.take(ids, columns.distinct(ids).firsts))
        rows, steps = self.entries.values_of(identities), self.history.steps
        self._free(self._take_numbering(own_rows), identities, rows, steps, renew)

    def end_step(self, own_rows: int, free_rows: int, policy: str, renew: Renewal) -> None:
        """Count an optimizer step, and evict until so many rows are free. No rank needs another."""
        count, steps = self.entries.count + free_rows - own_rows, self.history.steps + 1
        if count <= 0:
            self.history.steps = steps
            return
        numbering = self._take_numbering(own_rows)
        identities, rows = numbering.take_least_used(self.entries, self.history, count, policy)
        self._free(numbering, identities, rows, steps, renew)

    def _free(
        self, numbering: Numbering, identities: Tensor, rows: Tensor, steps: int, renew: Renewal
    ) -> None:
        history, reset, before = self.history, renew(rows, steps), self.entries.count
        history.cover(numbering.own_rows)
        numbering.note_freed(self.entries, identities, rows)

        def free() -> None:
            if len(rows) and self.locked(self.size) == before:
                self._remove_identities(identities)
            history.usage[rows], history.steps = FREE, steps
            reset()

        finish_even_if_interrupted(free)
        self._numbering = numbering

    # Changes through the table's own methods.

    def insert(self, keys: Column, values: Any) -> None:
        """Rows that the user chooses. They are checked in a copy of the whole table."""
        trial = Store(self.entries.copy(self.entries.slots.device))
        trial.insert(keys, values)
        layer, history = self.layer and self.layer(), self.history
        if layer is not None:
            check_rows(*trial.unordered(), layer.num_embeddings, "Remove one of them first.")
            history.cover(layer.num_embeddings)
        rows = trial.look_up(keys, values.new_zeros(()))
        rows = rows[(rows >= 0) & (rows < len(history.usage))]
        admitted = history.admitted + trial.size() - self.entries.count
        Store.insert(self, keys, values)
        history.usage[rows], history.admitted = history.steps, admitted

    def add(self, keys: Column, values: Tensor, default: Tensor) -> None:
        raise TypeError(f"{CALL}: its table holds the numbers of rows, which cannot be added to.")

    # Saving, and comparing with other stores.

    def set_history(self, history: History) -> None:
        self._numbering, self.history = None, history

    def _digest(self) -> int:
        history = self.history
        waiting = len(history.waiting or ())
        if not (self.entries.count or waiting):
            return 0
        numbering = self._numbering = self._numbering or Numbering(self.entries, 0)
        checksum = hash((numbering.checksum(self.entries), history.steps, waiting))
        return self.entries.count << 32 | checksum % 2**32

    def _whole_state(self) -> Tensor:
        pair, device = self.entries.export(), self.entries.slots.device
        return to_state(self.entries.schema, pair, device, {}, self.history.arrays(pair[1]))

    def _load_whole_state(self, state: Tensor) -> None:
        schema = self.entries.schema
        pair, extras = read_state(CALL, state, schema)[1]()
        history = history_in(extras, schema, pair, state.device)
        self.load(build_entries(CALL, *cast(Pair, pair)))
        self.set_history(history)

    def agrees_with(self, other: Store) -> bool:
        """Whether each id of the other store has the same row in this one."""
        return other.entries.slots.is_meta or self.has_all(other.locked(other.unordered))

    def has_all(self, pair: Pair) -> bool:
        ids, rows = (column.to(self.entries.slots.device) for column in pair)
        if not isinstance(rows, Tensor) or rows.is_meta:
            return not len(rows)
        return torch.equal(self.locked(self.look_up, ids, rows.new_full((), -1)), rows)

    def warn_if_renumbered(self, before: Entries) -> None:
        """After a load. torch's caches keep a program's tensors, so its end cannot be seen."""
        earlier = RowStore(before)
        if not (self.agrees_with(earlier) or earlier.agrees_with(self)):
            self.was_lent = False
            warn(
                f"{CALL}: a program was traced or exported from this layer. It shares the weights "
                "that were just loaded, but keeps its earlier ids. If it is still in use, trace or "
                "export it again."
            )
