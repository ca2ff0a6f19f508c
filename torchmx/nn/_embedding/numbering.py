"""Which id owns which row.

One kernel looks the ids of a call up, hashes the unknown ones and records the use of each row. If
it meets an id that may need admitting, it records nothing, and runs again once that is seen to.

Rows change owner in `commit` alone, and none gets a new owner while a gradient for it is
pending. New ids get the lowest free rows, and then the least used ones, so the numbering follows
from what is saved.
"""

import collections
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._backend import backend_of, kernels
from torchmx._ops.tables.sets import isin
from torchmx._state.packed_module import finish_even_if_interrupted
from torchmx._torch.compat import in_backward, in_function_forward, saved_tensor_hooks
from torchmx.distributed._channel import Channel
from torchmx.distributed._replicas import check_alone, of_all_ranks
from torchmx.nn._embedding import hooks
from torchmx.nn._embedding.allocator import RowAllocator
from torchmx.nn._embedding.averages import CopyLink
from torchmx.nn._embedding.changes import Changes
from torchmx.nn._embedding.history import (
    ABANDONED,
    FREE,
    LAST_STEP,
    ONE_USE,
    History,
    Policy,
    most_waiting,
)
from torchmx.nn._embedding.passes import Passes
from torchmx.nn._embedding.placement import Placement
from torchmx.nn._embedding.weights import DEFAULT_STD, Prepared, Weights
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries, first_positions, hashes_of, kept_of
from torchmx.tables._storage.store import Store


class Change(NamedTuple):
    """Some ids lose their rows, and then some get theirs. Ids are flat, widened and distinct."""

    gone: Any
    freed: Tensor
    new: Any
    taken: Tensor
    vacant: int = FREE  # The usage of the freed rows,
    usage: int = 0  # and of the taken ones.
    moves: bool = False  # Whether `gone` are among `new`.

    def to(self, device: torch.device) -> "Change":
        moved = {x: getattr(self, x).to(device) for x in ("gone", "freed", "new", "taken")}
        return self._replace(**moved)


class Numbering(Store):
    table: Callable[[], Any]  # A weak reference to the `RowTable`.
    channel: Channel | None = None  # To its replicas.
    own_rows, buckets = 0, 1  # The layer's num_embeddings and num_oov_buckets.
    # Unless it is None, gradients were on in eval mode in this step, and these hooks refuse them.
    eval_hooks: list[Any] | None = None
    # A change takes it away and puts it back when done, so an interrupted one leaves none.
    _allocator: RowAllocator | None = None
    # Whether a change was cut short, as by a fork, so that `usage` may not say which rows are free.
    _is_torn = False
    # Whether the user knows that the rows have run out.
    has_warned = False
    # Whether `commit` is finishing a change that was interrupted, and so may be partly made.
    _is_repeating = False

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        self.history = History(entries.schema, entries.slots.device)
        self.weights, self.passes, self.placement = Weights(), Passes(), Placement()
        self.changes = Changes(self)
        self.copies: weakref.WeakSet[CopyLink] = weakref.WeakSet()
        self.records = 0  # It rises whenever the history changes and the entries may not.
        # At most one, under the id of its handle. It overrules the policy of a loaded state.
        self.given_policies: collections.OrderedDict[int, Policy] = collections.OrderedDict()

    @property
    def _device(self) -> torch.device:
        return self.entries.slots.device

    @property
    def policy(self) -> Policy | None:
        return next(iter(self.given_policies.values()), self.history.policy)

    @property
    def clock(self) -> list[int]:
        return self.history.clock(self.entries.count)

    @property
    def most_waiting(self) -> int:
        return most_waiting(self.own_rows)

    @property
    def has_never_trained(self) -> bool:
        return bool(self.own_rows) and not (self.history.admitted or self.history.waiting)

    # Finding rows.

    def rows(
        self, ids: Column, min_count: int, training: bool, present: Any, learns: bool
    ) -> Tensor:
        """Only the ids that are `present` count. `learns` says whether gradients are on."""
        if in_backward():  # Activation checkpointing is repeating a call.
            rows = self.passes.repeated(_hashes(ids)) if training else None
            return self._find(ids) if rows is None else rows
        # Gradients are off in a Function, as in a reentrant checkpoint, though they will come.
        is_in_function = in_function_forward()
        if training:
            is_trained = (learns or is_in_function) and not self.weights.are_frozen()
            train = self._train if self.channel is None else self._train_with_replicas
            rows = train(ids, min_count, None if present is None else present.long(), is_trained)
            if is_in_function or saved_tensor_hooks(True) is not None:
                self.passes.remember(_hashes(ids), rows)
        else:
            rows = self._find(ids)
            if learns:
                hooks.note_gradients_in_eval_mode(self)
        if learns and is_in_function:
            self.passes.note_saved(rows)
        return rows

    def _find(self, ids: Column) -> Tensor:
        return self._launch(ids, None, None, None, False)[0]

    def _record(self, ids: Column, times: Any, learns: bool, stops: bool) -> tuple[Tensor, int]:
        """Also count each id so many `times`, or once. If it `stops`, unknown ids prevent that."""
        history = self.history
        if not learns:  # The ids that own a row are not being trained, so their use does not count.
            times = (self._find(ids) >= self.own_rows).long() * (1 if times is None else times)
        self.records += 1
        found = self._launch(ids, history.totals, history.usage, times, stops)
        history.is_in_step |= learns and not found[1]
        if self.changes.notes_uses and learns and not found[1]:
            self.changes.note_rows(found[0])
        return found

    def _launch(
        self, ids: Any, totals: Any, usage: Any, times: Any, stops: bool
    ) -> tuple[Tensor, int]:
        """The rows, and if it `stops`, how many of the ids that count are unknown."""
        entries: Any = self.entries
        data, offsets, tuples, identities = ids, None, False, ids
        if entries.stored is not None:
            (data, offsets, tuples), identities = columns.operands_of(ids), entries.identify(ids)
        return kernels.find_rows(
            entries.slots, entries.rows, data, offsets, tuples, identities, self.own_rows,
            self.buckets, totals, usage, times, self.history.steps, stops,
        )  # fmt: skip

    # Admission.

    def _train(self, ids: Column, min_count: int, times: Tensor | None, learns: bool) -> Tensor:
        slots = self.entries.slots
        if slots.is_cuda and not backend_of(slots).can_wait(slots):
            raise ValueError(
                f"{self.call}: a CUDA graph cannot admit ids. Capture it in eval mode."
            )
        is_full = self.has_warned and self.entries.count >= self.own_rows and self.policy is None
        rows, unknown = self._record(ids, times, learns, not is_full or min_count > 1)
        if not unknown:
            return rows
        self._check_alone()
        return self._admit(ids, min_count, times, rows, unknown, learns)

    def _train_with_replicas(self, ids: Column, min_count: int, times: Any, learns: bool) -> Tensor:
        """Every replica admits and records the ids of all."""

        def train() -> None:
            own = kind_of(ids).widened(columns.flat(ids))
            counts = None if times is None else times.flatten()
            # Dropping repeats saves work where nothing is waited for to learn how many are left.
            is_on_host = backend_of(self.entries.slots).is_host
            if is_on_host:
                own = own if counts is None else columns.take(own, counts.nonzero().flatten())
                found = columns.distinct(own, with_counts=True)
                own, counts = columns.take(own, found.firsts), found.counts
            elif counts is None:
                counts = self.entries.slots.new_ones(len(own))
            what = f"training with {self.own_rows} rows and min_count={min_count}, for "
            what += f"{self.entries.schema} and {self.table()._layer_settings}"
            what += ", under no_grad" * (not learns)
            joined, counts = of_all_ranks(self, what, [own, counts])
            rows, size = self._launch(joined, None, None, None, is_on_host)
            self._admit(joined, min_count, counts, rows, size if is_on_host else None, learns)

        self._together(train)
        return self._find(ids)

    def _admit(
        self, ids: Column, min_count: int, times: Any, rows: Tensor, size: int | None, learns: bool
    ) -> Tensor:
        """Given the rows of the ids before, record the call and return their rows after.

        `size` is how many of the ids that count are unknown, if the kernel has said.
        """
        history, room = self.history, self.own_rows - self.entries.count
        is_unknown = rows >= self.own_rows
        is_unknown = is_unknown if times is None else is_unknown & (times > 0)
        unknown = history.count(ids, is_unknown.flatten(), size, times, min_count)
        is_change = len(unknown.ids) and (min_count > 1 or self.policy or room > 0)
        if is_change and self.is_in_another_worker():  # Naming an id waits for the device.
            self.check_process(f"admitting the new id {columns.item(unknown.ids, 0)!r}")
        allocator, ready = self._take_allocator(), len(unknown.ready)
        free, stale = allocator.take_free_rows(
            max(min(ready, room), 0), self.entries.count, self._pending_rows
        )
        gone, freed = self._least_used(
            allocator, ready - len(free) if learns else 0, rows.flatten()
        )
        taken, new = torch.cat([free, freed]), unknown.ready
        if len(taken) < ready:
            new = columns.take(new, torch.arange(len(taken), device=taken.device))
        reset = self._reset(torch.cat([stale, freed]))
        totals, waiting = history.totals.clone(), history.waiting
        serial = 0 if waiting is None else waiting.next_serial

        def record() -> None:
            nonlocal rows
            if waiting is not None:
                if unknown.counts is not None:
                    waiting.note(unknown.ids, unknown.counts, serial, self._if_sure(unknown.unseen))
                waiting.forget(new, self._if_sure(len(taken)) if min_count > 1 else None)
                history.waiting = waiting.pruned(self.most_waiting)
            if not self._is_repeating or history.totals.equal(totals):
                rows = self._record(ids, times, learns, stops=False)[0]
            history.is_in_step |= learns

        self.commit(Change(gone, freed, new, taken), allocator, reset, record)
        if ready > len(taken) and (learns or self.policy is None):
            self._warn_once()
        return rows

    def _warn_once(self) -> None:
        was_warned, self.has_warned = self.has_warned, True
        if self.own_rows and not was_warned:
            busy = "Each was used in this step, or by a pass that awaits its gradient:"
            way_out = busy if self.policy else "Call auto_evict(), or"
            warnings.warn(
                f"{self.call}: all {self.own_rows} rows{self.placement.whose} are taken, so new "
                f"ids share the OOV rows. {way_out} {self.placement.way_to_grow}, or raise "
                "min_count.",
                stacklevel=1,
            )

    # Eviction.

    def evict(self, ids: Column, std: float) -> None:
        """In a group it is a collective, which evicts the ids of every rank."""
        self.check_process("evict")
        if self.channel is None:
            self._check_alone()
            return self._evict(ids, std)
        self._together(lambda: self._evict(of_all_ranks(self, "evicting", [ids])[0], std))

    def _evict(self, ids: Column, std: float) -> None:
        change, pending = self._removal(ids, FREE), self._pending_rows()
        if len(pending) and isin(pending, change.freed).any():  # They are reset again after that.
            change = change._replace(vacant=ABANDONED)
        self.commit(change, reset=self._reset(change.freed, std))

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
        if self.channel is None:
            self._check_alone()
        allocator = self._take_allocator()
        gone, freed = self._least_used(allocator, lacking, history.usage[:0])
        change = Change(gone, freed, columns.take(gone, freed[:0]), freed[:0])
        self.commit(change, allocator, self._reset(freed, steps=steps), count)

    def _least_used(self, allocator: RowAllocator, count: int, in_use: Tensor) -> Any:
        """Up to `count` ids and their rows, but none that is `in_use` or trained in this step."""
        if (policy := self.policy) is None or not count:
            return self.entries.schema.empty(self._device)
        busy = torch.cat([in_use, self._pending_rows()])
        return allocator.take_least_used(self.entries, count, policy.policy, busy)

    def owners_of(self, rows: Tensor) -> Any:
        """The widened ids that own these rows. The first call goes through all ids."""
        allocator = self._take_allocator()
        owners, self._allocator = allocator.owners_of(self.entries, rows), allocator
        return owners

    def _reset(self, rows: Tensor, std: float | None = None, steps: int | None = None) -> Prepared:
        """A function that gives the rows new vectors, and no gradient or optimizer state."""
        if not len(rows):
            return lambda: None
        history, weights = self.history, self.weights
        steps, std = history.steps if steps is None else steps, self._std_or(std)
        reset = weights.reset(self.call, rows, steps, std)

        def reset_and_mark() -> None:
            reset()
            if len(weights.optimizers) < history.optimizers:
                history.mark_unreset(rows)

        return reset_and_mark

    def _std_or(self, given: float | None) -> float:
        return given if given is not None else self.policy.std if self.policy else DEFAULT_STD

    def grow(self, own_rows: int) -> None:
        table, averages = self.table(), self._before_change(True)
        added, steps = own_rows - self.own_rows, self.history.steps
        enlarge = self.weights.enlargement(self.call, self.own_rows, added, steps)

        def grow() -> None:
            table._release_states()
            hooks.retire_wrappers(self)
            enlarge()
            for layer in self.weights.layers:
                layer.num_embeddings, self.has_warned = own_rows, False
                layer._own_table()

        finish_even_if_interrupted(grow)
        for average in averages:
            average.copy()._store.grow(own_rows)  # type: ignore[union-attr]

    # Changes through the table's own methods, which leave the vectors to the user.

    def insert(self, keys: Column, values: Any) -> None:
        """Rows that the user chooses."""
        keys = kind_of(keys).widened(keys)
        last = kept_of(keys, "last")
        ids, rows = columns.take(keys, last), values[last]
        way_out = "Remove one of them first."
        check_rows(self.call, ids, rows, self.own_rows, way_out)
        before = self.entries.look_up(ids, rows.new_full((), -1))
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
        self.commit(Change(*leaving, new, rows[changed], ABANDONED, usage, moves=True))

    def remove(self, keys: Column) -> None:
        self.commit(self._removal(keys, ABANDONED))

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

    # The one place where rows change owner.

    def commit(
        self,
        change: Change,
        allocator: RowAllocator | None = None,
        reset: Prepared = lambda: None,
        afterwards: Prepared = lambda: None,
    ) -> None:
        """All of it happens or none. The stages do no harm if they are repeated."""
        gone, freed, new, taken, vacant, usage, moves = change
        history, allocator = self.history, allocator or self._take_allocator()
        added = len(taken) - len(freed) * moves
        admitted = history.admitted + added
        if self.channel is not None:
            self._refuse_pending(gone, freed)
        averages = self._before_change(bool(len(freed))) if len(freed) + len(taken) else []
        self.changes.note_owners(freed, taken)

        def free() -> None:
            if not moves:
                self.locked(self.remove_counted, gone, self._if_sure(len(freed)))
            history.usage.index_fill_(0, freed, vacant)

        def take() -> None:
            self.locked(self.insert_counted, new, taken, self._if_sure(added))
            history.usage.index_fill_(0, taken, usage)
            history.admitted = admitted

        # Only `take` needs more memory. If that fails, what it follows must be sound by itself.
        taking = [take] if len(taken) else []
        stages = [*([free, reset, *taking] if len(freed) else [*taking, reset]), afterwards]
        if not len(taken):
            self._before_commit()
        revision, done, self._is_torn, self._is_repeating = self.revision, 0, True, False
        try:
            while done < len(stages):
                stages[done]()
                done += 1
        except (KeyboardInterrupt, MemoryError):
            if self.revision is not revision or not len(taken) or len(freed):
                self._is_repeating = True
                for stage in stages[done:]:
                    stage()
            raise
        allocator.note_freed(freed, vacant, are_taken_again=bool(len(taken)) and not moves)
        allocator.note_taken(self.entries, new, taken)
        self._allocator, self._is_torn = allocator, False
        for average in averages:
            average.mirror(change)
        self.table()._digest.write_if_replaced(self.table())

    def take_over(self, owned: Tensor, own: Tensor) -> None:
        """Before `overwrite`. Of the weight's rows that are `owned`, it is to number `own`."""

    def overwrite(self, change: Change, write: Prepared) -> None:
        """Make a change of another numbering's. `write` then sets vectors and their use."""
        self._refuse_pending(change.gone, change.freed)
        self._refuse_pending(change.new, change.taken)

        def write_and_record() -> None:
            write()
            self.records += 1

        self.commit(change, afterwards=write_and_record)
        allocator = self._take_allocator()
        allocator.forget_order(may_be_stale=True)
        self._allocator = allocator

    def _if_sure(self, count: int) -> int | None:
        """How many entries a stage adds or removes, unless it may have run before."""
        return None if self._is_repeating else count

    def _before_change(self, frees_rows: bool) -> list[CopyLink]:
        """Returns the averages that must make it too."""
        averages = [link for link in list(self.copies) if link.is_in_step()]
        self.table()._leave_programs(frees_rows)
        return averages

    # Replicas.

    def _check_alone(self) -> None:
        check_alone(self.call)

    def _together(self, collective: Callable[[], None]) -> None:
        assert self.channel is not None
        self.channel.run(self._device, collective)

    def _before_commit(self) -> None:
        if self.channel is not None:
            self.channel.close(self._device)

    def report(self, error: Exception) -> None:
        """In place of a collective, for which the replicas are waiting."""
        if self.channel is not None and self._device.type != "meta":
            self.channel.open()
            self.locked(self.channel.report, error, self._device)

    # Rows with a gradient on its way.

    def _pending_rows(self) -> Tensor:
        """Replicas must choose alike, and each knows only its own passes, so they refuse."""
        slots = self.entries.slots
        return self.passes.pending_rows(slots.device) if self.channel is None else slots[0, :0]

    def _refuse_pending(self, ids: Column, rows: Tensor) -> None:
        pending = self.passes.pending_rows(rows.device) if len(rows) else rows
        if len(pending) and len(places := isin(rows, pending).nonzero()):
            raise ValueError(
                f"{self.call}: row {int(rows[places[0]])} cannot change owner for id "
                f"{columns.item(ids, int(places[0]))!r} now: a forward pass has read it, and its "
                "gradient is still to come. Call backward() and step the optimizer first. For a "
                "pass with no backward pass, drop its results, or use torch.no_grad()."
            )

    # What follows from the entries and the history.

    def _take_allocator(self) -> RowAllocator:
        self._mend_usage()
        held, self._allocator = self._allocator, None
        return held or RowAllocator(self.history, self.own_rows, self._pending_rows())

    def _mend_usage(self) -> None:
        if self._is_torn:
            usage, rows = self.history.usage, self.entries.values_of(self.entries.ids())
            owned = usage[rows].clamp_(min=0)
            usage.masked_fill_(usage >= 0, ABANDONED).index_copy_(0, rows, owned)
            self._is_torn = False

    def _replace(self, entries: Entries) -> None:
        self._allocator = None
        super()._replace(entries)

    def set_sizes(self, own_rows: int, buckets: int) -> None:
        if (own_rows, buckets) != (self.own_rows, self.buckets):
            self.history.cover(own_rows)
            self.changes.lose_track()
            self._allocator, self.own_rows, self.buckets = None, own_rows, buckets

    def set_history(self, history: History) -> None:
        if self.given_policies:
            history.policy = None
        if history.unreset is not None:  # So that the next step of each resets those rows.
            self.weights.optimizers.clear()
        history.cover(self.own_rows)
        self.changes.lose_track()
        self._allocator, self.history = None, history
        self.records += 1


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
