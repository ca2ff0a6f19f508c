"""What a layer remembers of its training, beside which id owns which row."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmx._native.constants import MOST_USES
from torchmx.distributed._replicas import CALL
from torchmx.nn._embedding.waiting import MOST_COUNT, Waiting
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, Schema
from torchmx.tables._saving.state import arrays_of, keys_in

# In `usage`, for a row that no id owns. Only the queue of rows to evict relies on it.
FREE = -1
LAST_STEP = 2**32 - 1


class History:
    def __init__(self, schema: Schema, device: torch.device) -> None:
        self.steps = self.admitted = 0
        with torch.inference_mode(False):
            # The Totals, and each row's Usage, of csrc/tables/embedding.h.
            self.totals = torch.zeros(2, dtype=torch.int64, device=device)
            self.usage = self.totals.new_empty(0)
        self.waiting: Waiting | None = None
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
            with torch.inference_mode(False):
                self.usage = torch.cat([self.usage, self.usage.new_zeros(rows - len(self.usage))])

    def start_waiting(self) -> Waiting:
        if self.waiting is None:
            self.waiting = Waiting(*self._no_entries())
        return self.waiting

    def scores(self, rows: Tensor, policy: str) -> Tensor:
        """The lowest is evicted first, and a free row has -1. A usage is `uses * 2^32 + step`."""
        usage = self.usage[rows]
        if policy == "lfu":
            return usage
        return ((usage & LAST_STEP) << 31 | usage >> 32).masked_fill_(usage == FREE, FREE)

    def to(self, device: torch.device) -> "History":
        """A copy."""
        moved = History(self._schema, device)
        if not (self.totals.is_meta or moved.totals.is_meta):
            moved.steps, moved.admitted = self.steps, self.admitted
            moved.cover(len(self.usage))
            moved.totals.copy_(self.totals)
            moved.usage.copy_(self.usage)
            if self.waiting:
                moved.waiting = Waiting(*(x.to(device) for x in self.waiting.in_order()))
        return moved

    def arrays(self, rows: Any) -> dict[str, Tensor]:
        """Its stored form, given the rows that go with the state's keys."""
        self.cover(int(rows.max()) + 1 if len(rows) else 0)
        ids, counts = self.waiting.in_order() if self.waiting else self._no_entries()
        return {
            "usage": self.usage[rows],
            "totals": rows.new_tensor([self.steps, self.admitted, self.shared]),
            **arrays_of("waiting_keys", ids),
            "waiting_counts": counts,
        }

    def _no_entries(self) -> Any:
        return self._schema.empty(self.totals.device)


def history_in(
    arrays: Mapping[str, Tensor], schema: Schema, pair: Pair | None, device: torch.device
) -> History:
    """From the arrays of a state, whose entries are `pair`. A plain table's state has none."""
    history = History(schema, device)
    rows: Any = history.usage if pair is None else pair[1].to(device)
    history.admitted = len(rows)
    if not arrays:
        return history
    ids = keys_in(CALL, "waiting_keys", arrays)
    usage = _vector(arrays, "usage", len(rows), MOST_USES << 32 | LAST_STEP).to(device)
    counts = _vector(arrays, "waiting_counts", len(ids), MOST_COUNT).to(device)
    history.steps, history.admitted, history.totals[1] = _vector(arrays, "totals", 3).tolist()
    history.cover(int(rows.max()) + 1 if len(rows) else 0)
    history.usage[rows] = usage
    if columns.dtype_of(ids) != schema.key_dtype:
        raise ValueError(f"{CALL}: the state is damaged: waiting_keys are not like its keys.")
    if len(counts):
        history.waiting = Waiting(ids.to(device), counts)
    return history


def _vector(arrays: Mapping[str, Tensor], name: str, length: int, most: int = 2**63 - 1) -> Tensor:
    x = arrays.get(name)
    if x is None or (x.dtype, x.shape) != (torch.int64, (length,)) or ((x < 0) | (x > most)).any():
        raise ValueError(
            f"{CALL}: the state is damaged: {name} must be {length} int64 from 0 to {most}."
        )
    return x
