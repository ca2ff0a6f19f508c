"""What a layer remembers of its training, beside which id owns which row."""

import json
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._arguments.convert import as_choice
from torchmx._arguments.dtypes import dtype_name
from torchmx._native.constants import MOST_USES
from torchmx._state.packed_state import on_device
from torchmx.nn._embedding.masks import are_first, picked_first, places_in, sizes_of
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, Schema
from torchmx.tables._keys.kind import Column
from torchmx.tables._saving.migration import in_format_3
from torchmx.tables._saving.state import arrays_of, keys_in, object_in
from torchmx.tables._storage.entries import build_entries
from torchmx.tables._storage.store import Store

# The usage of an owned row is `uses * ONE_USE + step`, and 0 if its id has never been trained.
ONE_USE, LAST_STEP = 2**32, 2**32 - 1
# That of a row with no owner. An abandoned one still has its last owner's vector.
FREE, ABANDONED = -1, -2
# In `average_counts`, for a row whose owner is as old as the average.
OLD = -1
# A waiting id's value is its count, and above that a serial number for when it was last seen.
COUNT_BITS = 21
MOST_COUNT, _MOST_SERIAL = 2 ** (COUNT_BITS - 1), 2 ** (62 - COUNT_BITS)


class Policy(NamedTuple):
    """The arguments of `auto_evict`."""

    policy: str
    free: float
    std: float


class Unknown(NamedTuple):
    """The distinct ids of a call that have no row."""

    ids: Any
    ready: Any  # Those that have been seen often enough to get one.
    # If ids wait for rows: how often each has now been seen, and how many were not waiting yet.
    counts: Tensor | None
    unseen: int


def as_policy(call: str, policy: Any, free: Any, std: Any) -> Policy:
    as_choice(call, "policy", policy, ("lru", "lfu"))
    if not isinstance(free, numbers.Real) or not 0 <= float(free) < 1:
        raise ValueError(f"{call}: free is a share, from 0 to under 1, but is {free!r}.")
    return Policy(policy, float(free), as_std(call, std))


def as_std(call: str, std: Any) -> float:
    if not isinstance(std, numbers.Real) or not 0 <= float(std) < math.inf:
        raise ValueError(f"{call}: std must be a finite number of at least 0, but is {std!r}.")
    return float(std)


def most_waiting(own_rows: int) -> int:
    return 2 * max(own_rows, 1024)


class Waiting:
    """How often each id that has no row has been seen."""

    def __init__(self, ids: Column, counts: Tensor) -> None:
        """For distinct ids, the one seen longest ago first."""
        serials = torch.arange(len(counts), device=counts.device)
        self._store = Store(build_entries("waiting_keys", ids, serials << COUNT_BITS | counts))
        self.next_serial = len(counts)
        # The ids that were noted or forgotten since the last delta, unless they are too many.
        self.changed: list[Column] | None = None
        self._changed_count = 0

    def __len__(self) -> int:
        count: int = self._store.locked(self._store.size)
        return count

    def in_order(self) -> tuple[Any, Tensor]:
        """What the constructor takes."""
        ids, values = self._store.locked(self._store.unordered)
        values, order = values.sort()
        return columns.take(ids, order), values % 2**COUNT_BITS

    def counts_of(self, ids: Column) -> Tensor:
        """-1 for an id that is not waiting."""
        values: Tensor = self._store.locked(self._store.look_up, ids, -1)
        return values.fmod_(2**COUNT_BITS)

    def note(self, ids: Column, counts: Tensor, serial: int, added: int | None) -> None:
        """Repeating it with the same `serial`, which was `next_serial`, changes nothing more."""
        self._note_changed(ids)
        self.next_serial = serial + len(counts)
        serials = torch.arange(serial, self.next_serial, device=counts.device)
        self._store.locked(self._store.insert_counted, ids, serials << COUNT_BITS | counts, added)

    def forget(self, ids: Column, removed: int | None) -> None:
        if len(ids):
            self._note_changed(ids)
            self._store.locked(self._store.remove_counted, ids, removed)

    def watch_changes(self) -> None:
        self.changed, self._changed_count = [self._store.entries.schema.empty(self._device)[0]], 0

    def changes(self) -> tuple[Any, Tensor]:
        """As `in_order`, for the ids in `changed`. Those that wait no more have a count of -1."""
        ids = columns.concatenate(self.changed or [])
        ids = columns.take(ids, columns.distinct(ids).firsts)
        values, order = self._store.locked(self._store.look_up, ids, -1).sort(stable=True)
        return columns.take(ids, order), values.fmod_(2**COUNT_BITS)

    @property
    def _device(self) -> torch.device:
        return self._store.entries.slots.device

    def _note_changed(self, ids: Column) -> None:
        if self.changed is not None:
            self.changed.append(ids)
            self._changed_count += len(ids) + 32  # A tensor takes as much memory as so many ids.
            if self._changed_count > max(self._store.entries.count, 2**14):
                self.changed = None

    def pruned(self, most: int) -> "Waiting":
        """Past that many ids, the half that was seen longest ago is forgotten."""
        kept = most // 2
        if len(self) <= 2 * kept and self.next_serial < _MOST_SERIAL:
            return self
        ids, counts = self.in_order()
        first = max(len(counts) - kept, 0) if len(counts) > 2 * kept else 0
        recent = torch.arange(first, len(counts), device=counts.device)
        return Waiting(columns.take(ids, recent), counts[recent])


class History:
    def __init__(self, schema: Schema, device: torch.device) -> None:
        # A step counts only if the layer was trained in it, which `is_in_step` says of this one.
        self.steps, self.is_in_step = 0, False
        self.admitted = 0
        with torch.inference_mode(False):
            # The Totals, and each row's Usage, of csrc/tables/embedding.h.
            self.totals = torch.zeros(2, dtype=torch.int64, device=device)
            self.usage = self.totals.new_empty(0)
        self.waiting: Waiting | None = None
        self.policy: Policy | None = None
        # A resumed layer meets its optimizers at their first steps. Until it has met this many,
        # `unreset` marks the rows that have started anew, whose state in them must do so too.
        self.optimizers = 1
        self.unreset: Tensor | None = None
        # In a weight average, the updates since each row got its owner.
        self.average_counts: Tensor | None = None
        self._schema = schema

    @property
    def calls(self) -> int:
        """It changes with each call that is recorded, and is not saved."""
        return 0 if self.totals.is_meta else int(self.totals[0])

    @property
    def shared(self) -> int:
        return 0 if self.totals.is_meta else int(self.totals[1])

    def clock(self, owned: int) -> list[int]:
        """The steps, admissions, evictions and shared lookups so far. None of them ever falls."""
        admitted = max(self.admitted, owned)
        return [self.steps, admitted, admitted - owned, self.shared]

    def cover(self, rows: int) -> None:
        """Make `usage` at least that long."""
        self.usage = _lengthened(self.usage, rows, FREE)

    def mark_unreset(self, rows: Tensor) -> None:
        self.unreset = self._by_row(self.unreset, False, torch.bool).index_fill_(0, rows, True)

    def restart_averages(self, rows: Tensor) -> Tensor:
        counts = self.average_counts = self._by_row(self.average_counts, OLD, torch.int32)
        return counts.index_fill_(0, rows.to(counts.device), 0)

    def _by_row(self, vector: Tensor | None, fill: int, dtype: torch.dtype) -> Tensor:
        vector = self.usage.new_empty(0, dtype=dtype) if vector is None else vector
        return _lengthened(vector, len(self.usage), fill)

    def count(
        self, ids: Column, is_unknown: Tensor, size: int | None, times: Any, min_count: int
    ) -> Unknown:
        """`size` is how many are unknown, if that has been read. It waits for the device once."""
        places = picked_first(is_unknown) if size is None else places_in(is_unknown, size)
        ids = columns.take(columns.flat(ids), places)
        ids = columns.kind_of(ids).widened(ids)
        firsts, seen = columns.repeats(ids, with_counts=times is None and min_count > 1)
        is_first = are_first(firsts) if size is not None else are_first(firsts) & is_unknown[places]
        if min_count == 1:
            ids = columns.take(ids, is_first.nonzero().flatten())
            return Unknown(ids, ids, None, 0)
        if times is not None:
            seen = torch.zeros_like(firsts).index_add_(0, firsts, times.flatten()[places])
        if self.waiting is None:
            self.waiting = Waiting(*self._no_entries())
        before = self.waiting.counts_of(ids)
        counts = (seen + before.clamp(min=0)).clamp_(max=min_count)
        is_ready = is_first & (counts == min_count)
        size, ready, unseen = sizes_of(is_first, is_ready, is_first & (before < 0))
        places = places_in(is_first, size)
        ready_ids = columns.take(ids, places_in(is_ready, ready))
        return Unknown(columns.take(ids, places), ready_ids, counts[places], unseen)

    def scores(self, rows: Tensor, policy: str) -> Tensor:
        """The lowest is evicted first, and a row with no owner has a negative one."""
        usage = self.usage.index_select(0, rows)
        if policy == "lfu":
            return usage
        return ((usage & LAST_STEP) << 31 | usage >> 32).masked_fill_(usage < 0, FREE)

    def were_used_in_step(self, rows: Tensor) -> Tensor:
        usage = self.usage.index_select(0, rows)
        return (usage > 0) & (usage & LAST_STEP >= self.steps)

    def to(self, device: torch.device) -> "History":
        """A copy."""
        moved = History(self._schema, device)
        moved.policy = self.policy
        if not (self.totals.is_meta or moved.totals.is_meta):
            with torch.inference_mode(False):
                tensors = {k: x for k, x in vars(self).items() if isinstance(x, Tensor)}
                vars(moved).update(
                    vars(self), **{k: x.to(device, copy=True) for k, x in tensors.items()}
                )
            if self.waiting is not None:
                moved.waiting = Waiting(*(x.to(device) for x in self.waiting.in_order()))
        return moved

    def arrays(self, rows: Any, policy: Policy | None, optimizers: int) -> dict[str, Tensor]:
        """Its stored form, given the rows that go with the state's keys."""
        ids, counts = self.waiting.in_order() if self.waiting else self._no_entries()
        unreset = rows[:0] if self.unreset is None else self.unreset
        training = {
            "eviction": policy and policy._asdict(),
            "is_in_step": self.is_in_step,
            "optimizers": max(optimizers, self.optimizers),
        }
        arrays = {
            "usage": self.usage[rows].clamp_(min=0),
            "totals": rows.new_tensor([self.steps, self.admitted, self.shared]),
            **arrays_of("waiting_keys", ids),
            "waiting_counts": counts,
            "abandoned_rows": (self.usage == ABANDONED).nonzero().flatten(),
            "unreset_rows": unreset.nonzero().flatten(),
            "training": on_device(json.dumps(training).encode(), rows.device),
        }
        if self.average_counts is not None:
            arrays["average_counts"] = self._by_row(self.average_counts, OLD, torch.int32)[rows]
        return arrays

    def _no_entries(self) -> Any:
        return self._schema.empty(self.totals.device)


def _lengthened(vector: Tensor, length: int, value: int) -> Tensor:
    if vector.shape[0] >= length:
        return vector
    with torch.inference_mode(False):
        return torch.cat([vector, vector.new_full((length - len(vector),), value)])


def history_in(
    call: str,
    arrays: Mapping[str, Tensor],
    schema: Schema,
    pair: Pair | None,
    own_rows: int,
    device: torch.device,
) -> History:
    """From the arrays of a state of any format, whose entries are `pair`."""
    history = History(schema, device)
    rows: Any = history.usage if pair is None else pair[1].to(device)
    history.cover(max(own_rows, int(rows.max()) + 1 if len(rows) else 0))
    arrays = in_format_3(arrays, schema, len(rows))

    def vector(
        name: str,
        length: int | None,
        most: int = 2**63 - 1,
        dtype: Any = torch.int64,
        least: int = 0,
    ) -> Tensor:
        x = arrays.get(name, history.totals[0])
        is_vector = (x.dtype, x.dim()) == (dtype, 1) and length in (None, len(x))
        if not is_vector or ((x < least) | (x > most)).any():
            raise ValueError(
                f"{call}: the state is damaged: {name} must be {length or 'a vector of'} "
                f"{dtype_name(dtype)} from {least} to {most}."
            )
        return x.to(device)

    ids = keys_in(call, "waiting_keys", arrays)
    if columns.dtype_of(ids) != schema.key_dtype:
        raise ValueError(f"{call}: the state is damaged: waiting_keys are not like its keys.")
    if len(counts := vector("waiting_counts", len(ids), MOST_COUNT)):
        history.waiting = Waiting(ids.to(device), counts)
    history.steps, history.admitted, history.totals[1] = vector("totals", 3).tolist()
    # The ids of a larger layer may be loaded by hand, so its free rows may lie outside this one.
    abandoned, unreset = (
        x[x < len(history.usage)]
        for x in (vector(f"{y}_rows", None) for y in ("abandoned", "unreset"))
    )
    history.usage[abandoned] = ABANDONED
    history.usage[rows] = vector("usage", len(rows), MOST_USES * ONE_USE + LAST_STEP)
    if len(unreset):
        history.mark_unreset(unreset)
    if "average_counts" in arrays:
        counts = vector("average_counts", len(rows), 2**31 - 1, torch.int32, OLD)
        history.restart_averages(rows)[rows] = counts
    training = object_in(call, arrays, "training")
    try:
        eviction, history.is_in_step = training["eviction"], bool(training["is_in_step"])
        history.optimizers = int(training["optimizers"])
        history.policy = None if eviction is None else as_policy(call, **eviction)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{call}: the state is damaged: training is {training!r:.200}.") from error
    return history
