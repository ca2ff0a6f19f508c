"""What a layer remembers of its training, beside which id owns which row."""

import json
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._core.arguments import as_choice
from torchmx._core.packed_state import on_device
from torchmx._native.constants import MOST_USES
from torchmx.nn._embedding.waiting import MOST_COUNT, Waiting
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, Schema
from torchmx.tables._saving.migration import in_format_3
from torchmx.tables._saving.state import arrays_of, keys_in, object_in

# The usage of an owned row is `uses * ONE_USE + step`, and 0 if its id has never been trained.
ONE_USE, LAST_STEP = 2**32, 2**32 - 1
# That of a row with no owner. An abandoned one still has its last owner's vector.
FREE, ABANDONED = -1, -2


class Policy(NamedTuple):
    """The arguments of `auto_evict`."""

    policy: str
    free: float
    std: float


def as_policy(call: str, policy: Any, free: Any, std: Any) -> Policy:
    as_choice(call, "policy", policy, ("lru", "lfu"))
    if not isinstance(free, numbers.Real) or not 0 <= float(free) < 1:
        raise ValueError(f"{call}: free is a share, from 0 to under 1, but is {free!r}.")
    return Policy(policy, float(free), as_std(call, std))


def as_std(call: str, std: Any) -> float:
    if not isinstance(std, numbers.Real) or not 0 <= float(std) < math.inf:
        raise ValueError(f"{call}: std must be a finite number of at least 0, but is {std!r}.")
    return float(std)


class History:
    def __init__(self, schema: Schema, device: torch.device) -> None:
        # A step counts only if the layer was trained in it, which `is_in_step` says of this one.
        self.steps, self.is_in_step = 0, False
        self.admitted = 0
        with torch.inference_mode(False):
            # The Totals, and each row's Usage, of csrc/tables/embedding.h.
            self.totals = torch.zeros(2, dtype=torch.int64, device=device)
            self.usage = self.totals.new_empty(0)
        self.has_abandoned_rows = False
        self.waiting: Waiting | None = None
        self.policy: Policy | None = None
        # A resumed layer meets its optimizers at their first steps. Until it has met this many,
        # `unreset` marks the rows that have started anew, whose state in them must do so too.
        self.optimizers = 1
        self.unreset: Tensor | None = None
        self._schema = schema

    @property
    def calls(self) -> int:
        """It changes with each call that is recorded, and is not saved."""
        return int(self.totals[0])

    @property
    def shared(self) -> int:
        return 0 if self.totals.is_meta else int(self.totals[1])

    def cover(self, rows: int) -> None:
        """Make `usage` at least that long."""
        if self.usage.shape[0] < rows:
            self.usage = _lengthened(self.usage, rows, FREE)

    def mark_unreset(self, rows: Tensor) -> None:
        marks = self.usage.new_empty(0, dtype=torch.bool) if self.unreset is None else self.unreset
        if len(marks) < len(self.usage):
            marks = _lengthened(marks, len(self.usage), False)
        self.unreset = marks.index_fill_(0, rows, True)

    def start_waiting(self) -> Waiting:
        if self.waiting is None:
            self.waiting = Waiting(*self._no_entries())
        return self.waiting

    def scores(self, rows: Tensor, policy: str) -> Tensor:
        """The lowest is evicted first, and a row with no owner has a negative one."""
        usage = self.usage[rows]
        if policy == "lfu":
            return usage
        return ((usage & LAST_STEP) << 31 | usage >> 32).masked_fill_(usage < 0, FREE)

    def were_used_since(self, rows: Tensor, step: int) -> Tensor:
        usage = self.usage[rows]
        return (usage > 0) & (usage & LAST_STEP >= step)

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
        self.cover(int(rows.max()) + 1 if len(rows) else 0)
        ids, counts = self.waiting.in_order() if self.waiting else self._no_entries()
        abandoned = self.usage == ABANDONED if self.has_abandoned_rows else rows[:0]
        training = {
            "eviction": policy and policy._asdict(),
            "is_in_step": self.is_in_step,
            "optimizers": optimizers,
        }
        return {
            "usage": self.usage[rows].clamp_(min=0),
            "totals": rows.new_tensor([self.steps, self.admitted, self.shared]),
            **arrays_of("waiting_keys", ids),
            "waiting_counts": counts,
            "abandoned_rows": abandoned.nonzero().flatten(),
            "unreset_rows": (rows[:0] if self.unreset is None else self.unreset)
            .nonzero()
            .flatten(),
            "training": on_device(json.dumps(training).encode(), rows.device),
        }

    def _no_entries(self) -> Any:
        return self._schema.empty(self.totals.device)


def _lengthened(vector: Tensor, length: int, value: int) -> Tensor:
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

    def vector(name: str, length: int | None, most: int = 2**63 - 1) -> Tensor:
        x = arrays.get(name)
        is_vector = x is not None and (x.dtype, x.dim()) == (torch.int64, 1)
        if (
            x is None
            or not is_vector
            or length not in (None, len(x))
            or ((x < 0) | (x > most)).any()
        ):
            raise ValueError(
                f"{call}: the state is damaged: {name} must be {length or 'a vector of'} int64 "
                f"from 0 to {most}."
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
    history.usage[abandoned], history.has_abandoned_rows = ABANDONED, bool(len(abandoned))
    history.usage[rows] = vector("usage", len(rows), MOST_USES * ONE_USE + LAST_STEP)
    if len(unreset):
        history.mark_unreset(unreset)
    training = object_in(call, arrays, "training")
    try:
        eviction, history.is_in_step = training["eviction"], bool(training["is_in_step"])
        history.optimizers = int(training["optimizers"])
        history.policy = None if eviction is None else as_policy(call, **eviction)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{call}: the state is damaged: training is {training!r:.200}.") from error
    return history
