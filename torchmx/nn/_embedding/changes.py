"""Keeps track of the rows that have changed since the last delta, with no wait for the device.

A row changes when it gets or loses an owner, when it is used, and when a sparse step updates it.
Any other write to the weight shows in its version, and the rows are then found by their hashes.
A layer that makes no deltas pays for no more than a bit or two of each row, or with dense steps
for one hash.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from torchmx import optim
from torchmx._ops.shards import held_rows, local_part
from torchmx._torch.compat import coo_parts, is_managed_by_fsdp, version_of
from torchmx.nn._embedding.history import LAST_STEP
from torchmx.nn._embedding.row_hashes import RowHashes, of_owners, of_vectors
from torchmx.nn._embedding.weights import group_of

# A subclass might do anything.
_SPARSE_OPTIMIZERS = (SGD, Adagrad, SparseAdam, optim.Adagrad, optim.SparseAdam)


class RowSet:
    """It lists its rows in a time that follows how many were added, and not how many there are."""

    def __init__(self) -> None:
        self._pieces: list[Tensor] = []
        self._count = 0
        self._mask: Tensor | None = None

    def add(self, rows: Tensor, limit: int) -> None:
        """Rows are under `limit`."""
        rows = rows.flatten()
        self._count += len(rows)
        if self._mask is None and self._count > max(limit // 16, 2**12):
            with torch.inference_mode(False):
                mask = rows.new_zeros(limit, dtype=torch.bool)
            self._mask = mask.index_fill_(0, torch.cat([rows[:0], *self._pieces]), True)
            self._pieces = []
        if self._mask is not None:
            self._mask.index_fill_(0, rows, True)
        elif len(self._pieces) >= 256:
            self._pieces = [torch.cat([*self._pieces, rows])]
        elif len(rows):
            self._pieces.append(rows.clone())  # Compiled code may reuse their memory.

    def listed(self, device: torch.device) -> Tensor:
        """Perhaps with repeats."""
        if self._mask is not None:
            return self._mask.nonzero().flatten()
        return torch.cat([torch.empty(0, dtype=torch.int64, device=device), *self._pieces])


class Changes:
    """`store` is a `Numbering`."""

    def __init__(self, store: Any) -> None:
        self._store: Callable[[], Any] = weakref.ref(store)
        self.previous = 0  # The checksum of the last delta that was made or applied.
        self.lacks_optimizer = False  # Whether steps were applied without their optimizer's state.
        # Until the first delta, used rows are found by their `usage`, so that calls cost no more.
        self.notes_uses = False
        self._vectors: RowHashes | None = None  # Of this rank's part of the weight.
        self._owners: RowHashes | None = None  # Of the numbering's rows.
        self._seen: tuple[tuple[Any, ...], int] | None = None  # The weight, and its version.
        self._begin()

    def _begin(self) -> None:
        self.start: list[int] = self._store().clock
        self._numbered, self._stepped = RowSet(), RowSet()
        # Whether any vector may have changed, and whether no hashes can say which.
        self.is_unsure = self._is_lost = False

    def restart(self, previous: int) -> None:
        """After a delta, for which `settle` has brought the hashes up to date."""
        self._begin()
        self.previous, self.notes_uses = previous, True
        self._seen = self._look()
        if (waiting := self._store().history.waiting) is not None:
            waiting.watch_changes()

    # Noting changes.

    def note_rows(self, rows: Tensor) -> None:
        """Of the numbering."""
        store = self._store()
        if not self._is_lost:
            self._numbered.add(rows, store.own_rows + store.buckets)

    def note_vectors(self, rows: Tensor) -> None:
        """Of the weight. This rank holds them all."""
        if not self._is_lost:
            part, (first, _) = local_part(self._store().call, self._weight())
            self._stepped.add(rows - first if first else rows, len(part))

    def note_delta(self, rows: Tensor) -> None:
        """Before these rising rows of the weight are overwritten, in case that is interrupted."""
        store = self._store()
        self.note_rows(store.placement.own_among(rows, store.own_rows)[1])
        self.note_vectors(held_rows(store.call, self._weight(), rows)[0])

    def note_owners(self, freed: Tensor, taken: Tensor) -> None:
        self.watch_weight()
        self.note_rows(freed)
        self.note_rows(taken)

    def lose_track(self) -> None:
        if self._seen is not None:
            self.is_unsure = self._is_lost = True
            self._vectors = self._owners = None

    def forget_numbers(self) -> None:
        """After `settle`, if the numbering gets other rows of the weight."""
        self._numbered, self._owners = RowSet(), None

    def watch_weight(self) -> None:
        """What is written to the weight before the first call of this is its initialization."""
        before, now = self._seen, self._look()
        if before is not None and now != before:
            self.is_unsure = True
            if now is None or now[0] != before[0] or self._vectors is None:
                self.lose_track()
        self._seen = now or before

    def note_differences(self) -> None:
        """Also when a state is taken, since a row that differs now may later change back."""
        self.watch_weight()
        if self.is_unsure and self._vectors is not None and self._weight() is not None:
            first = local_part(self._store().call, self._weight())[1][0]
            self.note_vectors(self._vectors.that_differ(self._vector_hashes) + first)

    def before_step(self, optimizer: Optimizer) -> None:
        self.watch_weight()
        if self._vectors is None and not self._is_lost and not self._is_sparse(optimizer):
            self._hash_vectors()

    def after_step(self, optimizer: Optimizer) -> None:
        if (weight := self._weight()) is None or self._is_lost:
            return
        gradient = weight.grad
        if gradient is not None and gradient.is_sparse and self._is_sparse(optimizer):
            self.note_vectors(coo_parts(gradient)[0][0])
            self._seen = self._look()
        elif gradient is not None:  # A fused step leaves the version as it was.
            self.is_unsure = True
            if self._vectors is None:
                self.lose_track()

    def _is_sparse(self, optimizer: Optimizer) -> bool:
        """Whether it changes nothing but the rows of the gradient, if that is sparse."""
        weight = self._weight()
        if weight is None or type(optimizer) not in _SPARSE_OPTIMIZERS:
            return False
        group = group_of(optimizer, weight) or {}
        is_asked_for = self._store().weights.layers[0].sparse
        return is_asked_for and not (group.get("momentum") or group.get("weight_decay"))

    def _weight(self) -> Any:
        """None unless the layers have one parameter, which no FSDP manages."""
        weights = self._store().weights
        found = weights.parameters()
        is_plain = len(found) == 1 and not any(map(is_managed_by_fsdp, weights.layers))
        return found[0] if is_plain and not found[0].is_meta else None

    def _look(self) -> tuple[tuple[Any, ...], int] | None:
        if (weight := self._weight()) is None:
            return None
        version = 0 if weight.is_inference() else version_of(weight)
        return (id(weight), weight.dtype, weight.device, weight.shape), version

    # Reading them. In a sharded layer these are parts of a collective.

    def settle(self, layer: Any) -> Tensor:
        """The rising rows of the weight that have changed. It brings the hashes up to date."""
        store = self._store()
        placement, device = store.placement, store.history.usage.device
        self.note_differences()
        if max(placement.of_each_rank("a delta", [self._is_lost]))[0]:
            self._vectors = self._owners = None
            self._is_lost = True
            found = torch.arange(len(layer.weight), device=device)
        else:
            numbered = self._numbered.listed(device)
            if not self.notes_uses:
                usage = store.history.usage
                was_used = (usage > 0) & (usage & LAST_STEP >= self.start[0])
                numbered = torch.cat([numbered, was_used.nonzero().flatten()])
            first = local_part(store.call, layer.weight)[1][0]
            numbered = placement.in_weight(numbered[numbered < store.own_rows])
            own = torch.cat([numbered, self._stepped.listed(device) + first]).unique()
            found = placement.joined("a delta", [own])[0].unique()
        self.renew_hashes(layer, found)
        return found

    def renew_hashes(self, layer: Any, rows: Tensor) -> None:
        store = self._store()

        def owner_hashes(own: Tensor) -> Tensor:
            is_owned = store.history.usage[own] >= 0
            ids = layer._as_served(store.owners_of(own[is_owned]))
            return of_owners(store.placement.in_weight(own), is_owned, ids)

        held, numbered = self._own_among(rows)
        if self._vectors is None:
            self._hash_vectors()
        else:
            self._vectors.renew(held, self._vector_hashes(held))
        if self._owners is None:
            self._owners = RowHashes(store.own_rows, owner_hashes, rows.device)
        else:
            self._owners.renew(numbered, owner_hashes(numbered))

    def rest(self, rows: Tensor) -> list[int]:
        """A sum of hashes over this rank's other vectors, and one over its other rows' owners."""
        assert self._vectors is not None and self._owners is not None
        held, numbered = self._own_among(rows)
        return [self._vectors.sum_without(held), self._owners.sum_without(numbered)]

    def _own_among(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Of rising rows of the weight: this rank's, in its part and in its numbering."""
        store = self._store()
        held, first = held_rows(store.call, self._weight(), rows)
        return held - first, store.placement.own_among(rows, store.own_rows)[1]

    def _hash_vectors(self) -> None:
        if (weight := self._weight()) is not None:
            size = len(local_part(self._store().call, weight)[0])
            self._vectors = RowHashes(size, self._vector_hashes, weight.device)

    def _vector_hashes(self, held: Tensor) -> Tensor:
        part, (first, _) = local_part(self._store().call, self._weight())
        return of_vectors(held + first, part.index_select(0, held))
