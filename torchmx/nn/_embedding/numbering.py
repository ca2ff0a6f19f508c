"""Which id owns which row.

One kernel looks the ids of a call up, hashes the unknown ones and records the use of each row. If
it meets an id that may need admitting, it records nothing, and runs again once that is seen to.

Rows change hands in `_commit_change` alone, and none gets a new owner while a gradient for it is
pending. New ids get the lowest free rows, and then the least used ones, so the numbering follows
from what is saved.
"""

import collections
import math
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._backend import backend_of, kernels
from torchmx._core.compat import empty_on_cpu, in_backward, in_function_forward
from torchmx._ops.tables.sets import isin
from torchmx.distributed._collective import CollectiveStore
from torchmx.distributed._replicas import check_alone, of_all_ranks
from torchmx.nn._embedding.history import ABANDONED, FREE, LAST_STEP, ONE_USE, History, Policy
from torchmx.nn._embedding.passes import Passes
from torchmx.nn._embedding.row_index import RowIndex
from torchmx.nn._embedding.vectors import DEFAULT_STD, Prepared, Vectors
from torchmx.nn._embedding.waiting import MOST_COUNT
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import (
    Entries,
    first_positions,
    hashes_of,
    kept_of,
)
from torchmx.tables._storage.store import Store

# The layer's num_embeddings, num_oov_buckets and min_count.
Sizes = tuple[int, int, int]


class Change(NamedTuple):
    """Some ids lose their rows, and then some get theirs. Ids are flat, widened and distinct."""

    gone: Any
    freed: Tensor
    new: Any
    taken: Tensor
    vacant: int = FREE  # The usage of the freed rows,
    usage: int = 0  # and of the taken ones.
    moves: bool = False  # Whether `gone` are among `new`.


class Numbering(CollectiveStore):
    table: Callable[[], Any]  # A weak reference to the `RowTable`.
    own_rows = 0
    # A change takes it away and puts it back when done, so an interrupted one leaves none.
    _index: RowIndex | None = None
    # Whether a change was cut short, as by a fork, so that `usage` may not say which rows are free.
    _is_torn = False
    # Whether the user knows that the rows have run out.
    has_warned = False

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        self.history = History(entries.schema, entries.slots.device)
        self.vectors, self.passes = Vectors(), Passes()
        self.records = 0  # It rises whenever the history changes and the entries may not.
        # At most one, under the id of its handle. It overrules the policy of a loaded state.
        self.given_policies: collections.OrderedDict[int, Policy] = collections.OrderedDict()

    @property
    def policy(self) -> Policy | None:
        return next(iter(self.given_policies.values()), self.history.policy)

    # Finding rows.

    def rows(self, ids: Column, sizes: Sizes, training: bool, present: Any, learns: bool) -> Tensor:
        """Only the ids that are `present` count. `learns` says whether gradients are on."""
        own_rows, buckets, min_count = sizes
        if own_rows < 0 or buckets < 1 or not 1 <= min_count <= MOST_COUNT:
            raise ValueError(
                f"{self.call}: it needs num_embeddings from 0, num_oov_buckets from 1, and "
                f"min_count from 1 to {MOST_COUNT}, but they are {sizes}."
            )
        # Gradients are off in a Function, as in a reentrant checkpoint, though they will come.
        is_in_function = in_function_forward()
        if in_backward():
            rows = self.passes.repeated(_hashes(ids)) if training else None
            return self._find(ids, sizes)[0] if rows is None else rows
        is_trained = training and (learns or is_in_function) and not self.vectors.are_frozen()
        if not training:
            rows = self._find(ids, sizes)[0]
            if learns and (table := self.table()) is not None:
                table._note_gradients_in_eval_mode()
        elif self.channel is None:
            rows = self._train(ids, sizes, present, is_trained)
        else:
            self.together(self._train_on_all, ids, sizes, present, is_trained)
            rows = self._find(ids, sizes)[0]
        if training and self.passes.may_be_repeated():
            self.passes.remember(_hashes(ids), rows)
        if learns and is_in_function:
            self.passes.note_saved(rows)
        return rows

    def known_rows(self, ids: Tensor, own_rows: int, buckets: int) -> Tensor | None:
        """`rows` for int64 ids on the CPU, in training with gradients. None if one has no row."""
        history, slots, shape = self.history, self.entries.slots, ids.shape
        if self._counts is None or history.usage.numel() < own_rows or 0 in shape:
            return None
        if len(shape) == 1:
            rows: Tensor = empty_on_cpu((shape[0],), (1,), torch.int64)
        else:
            rows = ids.new_empty(size=shape)
        step = min(history.steps, LAST_STEP)
        job = slots, None, ids, None, False, ids, own_rows, buckets, rows
        if kernels.find_rows(*job, history.totals, history.usage, None, step, True) is not None:
            return None
        history.is_in_step = True
        self.records += 1
        return rows

    def _find(self, ids: Column, sizes: Sizes, *record: Any) -> tuple[Tensor, bool]:
        """The rows, and if `record` asks to stop at an unknown id, whether there was one."""
        entries = self.entries
        identities = entries.identify(ids)
        rows = entries.slots.new_empty(size=identities.shape)
        if not rows.numel():
            return rows, False
        batch = (ids, None, False) if identities is ids else columns.operands_of(ids)
        job: Any = (entries.slots, entries.rows, *batch, identities, *sizes[:2], rows, *record)
        return rows, kernels.find_rows(*job) is not None

    def _find_and_record(
        self, ids: Column, sizes: Sizes, times: Tensor | None, learns: bool, stops: bool = False
    ) -> tuple[Tensor, bool]:
        history = self.history
        history.cover(sizes[0])
        if history.usage.is_cuda and not backend_of(history.usage).can_wait(history.usage):
            raise ValueError(
                f"{self.call}: a CUDA graph cannot admit ids. Capture it in eval mode."
            )
        if not learns:  # The ids that own a row are not being trained, so their use does not count.
            times = (self._find(ids, sizes)[0] >= sizes[0]).long() * (1 if times is None else times)
        self.records += 1
        step = min(history.steps, LAST_STEP)
        rows, stopped = self._find(ids, sizes, history.totals, history.usage, times, step, stops)
        history.is_in_step |= learns and not stopped
        return rows, stopped

    # Admission.

    def admit(self, ids: Tensor, limit: int) -> None:
        self.rows(ids, (max(limit, 0), 1, 1), True, None, True)

    def _train(self, ids: Column, sizes: Sizes, present: Tensor | None, learns: bool) -> Tensor:
        check_alone(self.call)
        times = None if present is None else present.long()
        is_full = self.entries.count >= sizes[0] and self.policy is None
        is_settled = self.has_warned and sizes[2] == 1 and is_full
        rows, met_unknown = self._find_and_record(ids, sizes, times, learns, not is_settled)
        if not met_unknown:
            return rows
        times = None if times is None else times.flatten()
        return self._admit(columns.flat(ids), sizes, times, rows.flatten(), learns).view(ids.shape)

    def _train_on_all(self, ids: Column, sizes: Sizes, present: Any, learns: bool) -> None:
        ids = kind_of(ids).widened(columns.flat(ids))
        if present is not None:
            ids = columns.take(ids, present.flatten().nonzero().flatten())
        found = columns.distinct(ids, with_counts=True)
        what = f"training with {sizes[0]} rows and min_count={sizes[2]}, for {self.entries.schema}"
        own = [columns.take(ids, found.firsts), found.counts]
        ids, times = of_all_ranks(self.table(), what + ", under no_grad" * (not learns), own)
        self._admit(ids, sizes, times, self._find(ids, sizes)[0], learns)

    def _admit(self, ids: Column, sizes: Sizes, times: Any, rows: Tensor, learns: bool) -> Tensor:
        """For flat ids, given their rows before. Records the call, and returns their rows after."""
        ids, history, own_rows = kind_of(ids).widened(ids), self.history, sizes[0]
        unknown, counts, ready = self._newcomers(ids, sizes, times, rows)
        if len(unknown) and (sizes[2] > 1 or self.policy or self.entries.count < own_rows):
            self.check_process(f"admitting the new id {columns.item(unknown, 0)!r}")
        index = self._take_index(own_rows)
        room = min(len(ready), max(own_rows - self.entries.count, 0))
        free = index.take_free_rows(room, self._pending_free_rows() if room else rows[:0])
        lacking = len(ready) - len(free) if learns else 0
        gone, freed = self._least_used(index, lacking, history.steps, rows)
        taken = torch.cat([free, freed])
        new = columns.take(unknown, ready[: len(taken)])
        is_abandoned = history.usage[free] == ABANDONED if history.has_abandoned_rows else None
        renew = self._renewal(
            freed if is_abandoned is None else torch.cat([free[is_abandoned], freed])
        )
        calls, waiting, results = history.calls, history.waiting, [rows]
        serial = 0 if waiting is None else waiting.next_serial

        def count() -> None:
            if waiting is not None:
                waits = torch.full_like(counts, sizes[2] > 1, dtype=torch.bool)
                others = waits.index_fill_(0, ready[: len(taken)], False).nonzero().flatten()
                waiting.update(columns.take(unknown, others), counts[others], serial, new)
                history.waiting = waiting.pruned(own_rows)

        def record() -> None:
            if history.calls == calls:
                results[0] = self._find_and_record(ids, sizes, times, learns)[0]
            history.is_in_step |= learns

        self._commit_change(index, Change(gone, freed, new, taken), renew, [count, record])
        if len(ready) > len(taken) and (learns or self.policy is None):
            self._warn_once(own_rows)
        return results[0]

    def _newcomers(
        self, ids: Column, sizes: Sizes, times: Tensor | None, rows: Tensor
    ) -> tuple[Any, Tensor, Tensor]:
        """The distinct ids with no row, how often each has been seen, and which often enough."""
        own_rows, _, min_count = sizes
        is_unknown = rows >= own_rows if times is None else (rows >= own_rows) & (times > 0)
        places = is_unknown.nonzero().flatten()
        found = columns.distinct(columns.take(ids, places), with_counts=min_count > 1)
        unknown = columns.take(ids, places[found.firsts])
        if min_count == 1:
            return (
                unknown,
                torch.ones_like(found.firsts),
                torch.arange(len(unknown), device=rows.device),
            )
        seen = found.counts
        if times is not None:
            seen = torch.zeros_like(seen).index_add_(0, found.inverse, times[is_unknown])
        seen = (seen + self.history.start_waiting().counts_of(unknown)).clamp_(max=min_count)
        return unknown, seen, (seen == min_count).nonzero().flatten()

    def _warn_once(self, own_rows: int) -> None:
        was_warned, self.has_warned = self.has_warned, True
        if own_rows and not was_warned:
            busy = "Each was used in this step, or by a pass that awaits its gradient:"
            way_out = busy if self.policy else "Call auto_evict(), or"
            warnings.warn(
                f"{self.call}: all {own_rows} rows are taken, so new ids share the OOV rows. "
                f"{way_out} call resize(), or raise min_count.",
                stacklevel=1,
            )

    # Eviction.

    def evict(self, ids: Column, std: float) -> None:
        """In a group it is a collective, which evicts the ids of every rank."""
        self.check_process("evict")
        if self.channel is None:
            check_alone(self.call)
            return self._evict(ids, std)
        self.together(lambda: self._evict(of_all_ranks(self.table(), "evicting", [ids])[0], std))

    def _evict(self, ids: Column, std: float) -> None:
        change = self._removal(ids, FREE)
        if self._have_pending_gradients(change.freed):  # They start anew once more, after those.
            change = change._replace(vacant=ABANDONED)
        self._commit_change(self._take_index(), change, self._renewal(change.freed, std))

    def end_step(self) -> None:
        """Count an optimizer step, and free the share of rows that the policy asks for."""
        history, policy = self.history, self.policy
        self.passes.end_step()
        if policy:
            self.passes.release_eval_passes(self.call)
        if not history.is_in_step:
            return
        steps = history.steps + 1

        def count() -> None:
            history.steps, history.is_in_step = steps, False
            self.records += 1

        # Rounding first keeps 0.05 of 100 rows at 5.
        wanted = math.ceil(round(policy.free * self.own_rows, 6)) if policy else 0
        lacking = wanted - (self.own_rows - self.entries.count)
        if lacking <= 0 or history.admitted <= self.own_rows:  # So far all ids have fitted.
            return count()
        index = self._take_index()
        gone, freed = self._least_used(index, lacking, history.steps, None)
        change = Change(gone, freed, columns.take(gone, freed[:0]), freed[:0])
        self._commit_change(index, change, self._renewal(freed, steps=steps), [count])

    def _least_used(
        self, index: RowIndex, count: int, step: int, in_use: Any
    ) -> tuple[Any, Tensor]:
        """Up to `count` ids and their rows, of which none is `in_use` or was trained in `step`."""
        policy, device = self.policy, self.entries.slots.device
        if policy is None or not count:
            return self.entries.schema.empty(device)  # type: ignore[return-value]
        busy = self._pending_rows() if in_use is None else torch.cat([in_use, self._pending_rows()])

        def must_stay(rows: Tensor) -> Tensor:
            return self.history.were_used_since(rows, step) | isin(rows, busy)

        return index.take_least_used(self.entries, count, policy.policy, must_stay)

    def _renewal(
        self, rows: Tensor, std: float | None = None, steps: int | None = None
    ) -> Prepared:
        if not len(rows):
            return lambda: None
        history, vectors = self.history, self.vectors
        if std is None:
            std = self.policy.std if self.policy else DEFAULT_STD
        renew = vectors.renewal(self.call, rows, history.steps if steps is None else steps, std)

        def renew_and_mark() -> None:
            renew()
            if len(vectors.optimizers) < history.optimizers or history.unreset is not None:
                history.mark_unreset(rows)

        return renew_and_mark

    # Changes through the table's own methods, which leave the vectors to the user.

    def insert(self, keys: Column, values: Any) -> None:
        """Rows that the user chooses."""
        keys = kind_of(keys).widened(keys)
        last = kept_of(keys, "last")
        ids, rows = columns.take(keys, last), values[last]
        way_out = "Remove one of them first."
        check_rows(self.call, ids, rows, self.own_rows, way_out)
        before = self.entries.look_up(ids, rows.new_full((), -1))
        self.history.cover(self.own_rows)
        self._mend_usage()
        if bool(((self.history.usage[rows] >= 0) & ~isin(rows, before)).any()):
            owned = self.entries.values_of(identities := self.entries.ids())  # To name the owner.
            stay = ~isin(owned, before)
            owners = columns.concatenate([self.entries.keys_of(identities[stay]), ids])
            check_rows(self.call, owners, torch.cat([owned[stay], rows]), self.own_rows, way_out)
        changed = (before != rows).nonzero().flatten()
        moved, new = changed[before[changed] >= 0], columns.take(ids, changed)
        self._refuse_pending(new, rows[changed])
        usage = ONE_USE + min(self.history.steps, LAST_STEP)
        leaving = columns.take(ids, moved), before[moved]
        change = Change(*leaving, new, rows[changed], ABANDONED, usage, moves=True)
        self._commit_change(self._take_index(), change)

    def remove(self, keys: Column) -> None:
        self._commit_change(self._take_index(), self._removal(keys, ABANDONED))

    def clear(self) -> None:
        self.remove(self.unordered()[0])

    def add(self, keys: Column, values: Tensor, default: Tensor) -> None:
        raise TypeError(
            f"{self.call}: its table holds the numbers of rows, which cannot be added to."
        )

    def _removal(self, ids: Column, vacant: int) -> Change:
        ids = kind_of(ids).widened(columns.flat(ids))
        ids = columns.take(ids, self.entries.contains(ids).nonzero().flatten())
        ids = columns.take(ids, columns.distinct(ids).firsts)
        rows = self.entries.look_up(ids, self.entries.slots.new_full((), -1))
        return Change(ids, rows, columns.take(ids, rows[:0]), rows[:0], vacant)

    def mirror(self, change: Change) -> None:
        """Make the change that another numbering has made, which was equal to this one."""
        parts: Any = change[:4]
        moved = [part.to(self.entries.slots.device) for part in parts]
        self._commit_change(self._take_index(), Change._make([*moved, *change[4:]]))

    # The one place where rows change hands.

    def _commit_change(
        self,
        index: RowIndex,
        change: Change,
        renew: Prepared = lambda: None,
        afterwards: Sequence[Prepared] = (),
    ) -> None:
        """All of it happens or none. The stages do no harm if they are repeated."""
        gone, freed, new, taken, vacant, usage, moves = change
        history, table = self.history, self.table()
        admitted = history.admitted + len(taken) - len(freed) * moves
        if self.channel is not None:
            self._refuse_pending(gone, freed)
        averages = table._before_change(bool(len(freed))) if len(freed) + len(taken) else []

        def free() -> None:
            if not moves:
                self.locked(Store.remove, self, gone)
            history.usage[freed] = vacant
            history.has_abandoned_rows |= vacant == ABANDONED

        def take() -> None:
            self.locked(Store.insert, self, new, taken)
            history.usage[taken], history.admitted = usage, admitted

        # Only `take` needs more memory. If that fails, what it follows must be sound by itself.
        taking = [take] if len(taken) else []
        stages = [*([free, renew, *taking] if len(freed) else [*taking, renew]), *afterwards]
        if not len(taken):
            self._before_commit()
        revision, done, self._is_torn = self.revision, 0, True
        try:
            while done < len(stages):
                stages[done]()
                done += 1
        except (KeyboardInterrupt, MemoryError):
            if self.revision is not revision or not len(taken) or len(freed):
                for stage in stages[done:]:
                    stage()
            raise
        index.note_freed(freed, are_taken_again=bool(len(taken)) and not moves)
        index.note_taken(self.entries, new, taken)
        self._index, self._is_torn = index, False
        if len(freed) + len(taken):
            table._after_change(change, averages)

    # Rows with a gradient on its way.

    def _pending_rows(self) -> Tensor:
        """Replicas must choose alike, and each knows only its own passes, so they refuse."""
        slots = self.entries.slots
        return self.passes.pending_rows(slots.device) if self.channel is None else slots[0, :0]

    def _have_pending_gradients(self, rows: Tensor) -> bool:
        pending = self._pending_rows()
        return bool(len(pending) and isin(pending, rows).any())

    def _pending_free_rows(self) -> Tensor:
        usage = self.history.usage
        rows = self._pending_rows() if self.history.has_abandoned_rows else usage[:0]
        if not len(rows):
            return rows
        rows = rows[(rows >= 0) & (rows < len(usage))]
        free: Tensor = rows[usage[rows] < 0].unique()
        return free

    def _refuse_pending(self, ids: Column, rows: Tensor) -> None:
        pending = self.passes.pending_rows(rows.device) if len(rows) else rows
        if len(pending) and len(places := isin(rows, pending).nonzero()):
            raise ValueError(
                f"{self.call}: row {int(rows[places[0]])} cannot change hands for id "
                f"{columns.item(ids, int(places[0]))!r} now: a forward pass has read it, and its "
                "gradient is still to come. Call backward() and step the optimizer first. For a "
                "pass with no backward pass, drop its results, or use torch.no_grad()."
            )

    def _take_index(self, own_rows: int | None = None) -> RowIndex:
        own_rows = self.own_rows if own_rows is None else own_rows
        self._mend_usage()
        index, self._index = self._index, None
        return index if index and index.own_rows == own_rows else RowIndex(self.history, own_rows)

    def _mend_usage(self) -> None:
        if self._is_torn:
            usage, rows = self.history.usage, self.entries.values_of(self.entries.ids())
            owned = usage[rows].clamp_(min=0)
            usage.masked_fill_(usage >= 0, ABANDONED).index_copy_(0, rows, owned)
            self.history.has_abandoned_rows, self._is_torn = True, False

    def _replace(self, entries: Entries) -> None:
        self._index = None
        super()._replace(entries)

    # Loading, and comparing with other numberings.

    def set_history(self, history: History) -> None:
        if self.given_policies:
            history.policy = None
        history.cover(self.own_rows)
        self._index, self.history = None, history
        self.records += 1

    def fingerprint(self) -> int:
        """The number of ids times 2^32, plus a hash of what replicas share. 0 if no id was seen."""
        waiting = len(self.history.waiting or ())
        if not (self.entries.count or waiting):
            return 0
        shared = self.summary(), self.history.steps, waiting, self.policy
        return self.entries.count << 32 | zlib.crc32(repr(shared).encode())


def _hashes(ids: Column) -> Tensor:
    return hashes_of(columns.flat(ids)).view(ids.shape)


def check_rows(call: str, ids: Column, rows: Any, limit: int, way_out: str) -> None:
    """For distinct ids."""
    outside = ((rows < 0) | (rows >= limit)).nonzero().flatten()
    if len(outside):
        at = int(outside[rows[outside].argmax()])
        raise ValueError(
            f"{call}: id {columns.item(ids, at)!r} would have row {int(rows[at])}, but with "
            f"num_embeddings={limit}, ids own only the rows from 0 to {limit - 1}."
        )
    first = first_positions(rows)
    repeats = (first != torch.arange(len(rows), device=rows.device)).nonzero().flatten()
    if len(repeats):
        at = int(repeats[0])
        raise ValueError(
            f"{call}: ids {columns.item(ids, int(first[at]))!r} and {columns.item(ids, at)!r} "
            f"would share row {int(rows[at])}. {way_out}"
        )
