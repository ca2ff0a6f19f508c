"""How a call finds its rows, and in training gives rows to new ids.

One kernel looks the ids up, hashes the unknown ones and records the use of each row. If it meets an
id that may need admitting, it records nothing, and runs again once that has been seen to.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from torchmx._backend import backend_of, kernels
from torchmx._core.checks import warn
from torchmx._core.compat import in_backward
from torchmx.distributed._replicas import CALL, ReplicatedStore, check_alone
from torchmx.nn._embedding.history import LAST_STEP, History
from torchmx.nn._embedding.numbering import Numbering
from torchmx.nn._embedding.waiting import MOST_COUNT
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries
from torchmx.tables._storage.store import Store

# The layer's num_embeddings, num_oov_buckets and min_count.
Sizes = tuple[int, int, int]


class _Newcomers(NamedTuple):
    """The distinct ids of a call that have no row, by first appearance."""

    admitted: Any
    waiting: Any
    counts: Tensor  # Of those that go on waiting.
    lack_room: bool


class AdmittingStore(ReplicatedStore):
    """New ids get the lowest free rows, so the numbering follows from what is saved."""

    # A change takes it away and puts it back when done, so that an interrupted one leaves none.
    _numbering: Numbering | None = None
    # Whether the user knows that the rows have run out.
    has_warned = False

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        self.history = History(entries.schema, entries.slots.device)
        # The DataLoader worker that made it. One that a worker inherits or unpickles has None.
        self._worker = get_worker_info()

    def _replace(self, entries: Entries) -> None:
        self._numbering = None
        super()._replace(entries)

    def _take_numbering(self, own_rows: int) -> Numbering:
        numbering, self._numbering = self._numbering, None
        if numbering is None or numbering.own_rows != own_rows:
            return Numbering(self.entries, own_rows)
        return numbering

    def admit(self, ids: Tensor, limit: int) -> None:
        self.rows(ids, (max(limit, 0), 1, 1), True, None)

    def rows(self, ids: Column, sizes: Sizes, training: bool, present: Tensor | None) -> Tensor:
        """Only the ids that are `present` count."""
        own_rows, buckets, min_count = sizes
        if own_rows < 0 or buckets < 1 or not 1 <= min_count <= MOST_COUNT:
            raise ValueError(
                f"{CALL}: it needs num_embeddings from 0, num_oov_buckets from 1, and min_count "
                f"from 1 to {MOST_COUNT}, but they are {sizes}."
            )
        if not training or in_backward():
            return self._find(ids, sizes)
        if self.channel is not None:
            self.together(self._train_on_all, ids, sizes, present)
            return self._find(ids, sizes)
        check_alone()
        times = None if present is None else present.long()
        is_settled = self.has_warned and min_count == 1 and self.entries.count >= own_rows
        rows, met_unknown = self._find_and_record(ids, sizes, times, not is_settled)
        if met_unknown:
            flat_times = None if times is None else times.flatten()
            return self._admit(columns.flat(ids), sizes, flat_times, rows.flatten()).view(ids.shape)
        return rows

    def _find(self, ids: Column, sizes: Sizes) -> Tensor:
        return self._launch(ids, sizes)[0]

    def _find_and_record(
        self, ids: Column, sizes: Sizes, times: Tensor | None, stops_at_unknown: bool = False
    ) -> tuple[Tensor, bool]:
        history = self.history
        history.cover(sizes[0])
        if history.usage.is_cuda and not backend_of(history.usage).can_wait(history.usage):
            raise ValueError(f"{CALL}: a CUDA graph cannot admit ids. Capture it in eval mode.")
        step = min(history.steps, LAST_STEP)
        return self._launch(
            ids, sizes, history.totals, history.usage, times, step, stops_at_unknown
        )

    def _launch(self, ids: Column, sizes: Sizes, *record: Any) -> tuple[Tensor, bool]:
        entries = self.entries
        identities = entries.identify(ids)
        rows = entries.slots.new_empty(size=identities.shape)
        if not rows.numel():
            return rows, False
        batch = (ids, None, False) if identities is ids else columns.operands_of(ids)
        job: Any = (entries.slots, entries.rows, *batch, identities, *sizes[:2], rows, *record)
        return rows, kernels.find_rows(*job) is not None

    def _train_on_all(self, ids: Column, sizes: Sizes, present: Tensor | None) -> None:
        ids = kind_of(ids).widened(columns.flat(ids))
        if present is not None:
            ids = columns.take(ids, present.flatten().nonzero().flatten())
        found = columns.distinct(ids, with_counts=True)
        what = f"training with {sizes[0]} rows and min_count={sizes[2]}, for {self.entries.schema}"
        self._numbering = self._take_numbering(sizes[0])
        ids, times = self._of_all_ranks(what, [columns.take(ids, found.firsts), found.counts])
        self._admit(ids, sizes, times, self._find(ids, sizes))

    def _newcomers(
        self, ids: Column, sizes: Sizes, times: Tensor | None, rows: Tensor
    ) -> _Newcomers:
        own_rows, _, min_count = sizes
        is_unknown = rows >= own_rows if times is None else (rows >= own_rows) & (times > 0)
        places = is_unknown.nonzero().flatten()
        found = columns.distinct(columns.take(ids, places), with_counts=min_count > 1)
        places, room = places[found.firsts], max(own_rows - self.entries.count, 0)
        if min_count == 1:
            admitted, none = columns.take(ids, places[:room]), places[:0]
            return _Newcomers(admitted, columns.take(ids, none), none, len(places) > room)
        new, seen = columns.take(ids, places), found.counts
        if times is not None:
            seen = torch.zeros_like(seen).index_add_(0, found.inverse, times[is_unknown])
        seen = (seen + self.history.start_waiting().counts_of(new)).clamp_(max=min_count)
        ready = (seen == min_count).nonzero().flatten()
        waits = torch.ones_like(seen, dtype=torch.bool).index_fill_(0, ready[:room], False)
        others = waits.nonzero().flatten()
        admitted, waiting = columns.take(new, ready[:room]), columns.take(new, others)
        return _Newcomers(admitted, waiting, seen[others], len(ready) > room)

    def _admit(self, ids: Column, sizes: Sizes, times: Tensor | None, rows: Tensor) -> Tensor:
        """For flat ids, given their rows before. Records the call, and returns their rows after."""
        ids, history = kind_of(ids).widened(ids), self.history
        new = self._newcomers(ids, sizes, times, rows)
        self._check_not_in_a_worker(new)
        numbering, count = self._take_numbering(sizes[0]), len(new.admitted)
        free = numbering.take_free_rows(count, rows.device)
        history.cover(sizes[0])
        history.usage[free] = 0
        calls, admitted, waiting = history.calls, history.admitted + count, history.waiting
        serial, results = 0 if waiting is None else waiting.next_serial, [rows]

        def record() -> None:
            history.admitted = admitted
            if waiting is not None:
                waiting.update(new.waiting, new.counts, serial, new.admitted)
                history.waiting = waiting.pruned(sizes[0])
            if history.calls == calls:
                results[0] = self._find_and_record(ids, sizes, times)[0]

        self._insert_and_then(new.admitted, free, record)
        if count:
            numbering.note_admitted(self.entries, new.admitted, free)
        self._numbering = numbering
        if new.lack_room:
            self._warn_once(sizes[0])
        return results[0]

    def _insert_and_then(self, ids: Column, rows: Tensor, rest: Callable[[], None]) -> None:
        """Both happen or neither does. `rest` does no harm if it is repeated."""
        after = self.entries.count + len(rows)
        if not len(rows):
            self._before_commit()
        try:
            Store.insert(self, ids, rows)
            rest()
        except (KeyboardInterrupt, MemoryError):
            if self.locked(self.size) == after:
                rest()
            raise

    def _check_not_in_a_worker(self, new: _Newcomers) -> None:
        changed = new.admitted if len(new.admitted) else new.waiting
        if len(changed) and get_worker_info() is not self._worker:
            raise ValueError(
                f"{CALL}: id {columns.item(changed, 0)!r} is new, and a DataLoader worker would "
                "give it a row in its own copy of the layer alone. Return the raw ids, and call "
                "the layer in the main process; or admit the ids there first; or call eval() to "
                "admit none."
            )

    def _warn_once(self, own_rows: int) -> None:
        was_warned, self.has_warned = self.has_warned, True
        if own_rows and not was_warned:
            warn(
                f"{CALL}: all {own_rows} rows are taken, so new ids share the OOV rows. To make "
                "room, call auto_evict(optimizer), with a larger `free` if it is on already, or "
                "call resize(), or raise min_count."
            )
