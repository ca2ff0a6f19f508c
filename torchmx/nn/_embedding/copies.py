"""Keeps a deep copy of a `HashEmbedding` that gets its original's weights from lacking its ids."""

import torch
from torch import Tensor

from torchmx._core.checks import warn
from torchmx.distributed._replicas import CALL
from torchmx.nn._embedding.numbering import Numbering
from torchmx.nn._embedding.store import RowStore
from torchmx.nn._rows import RowTable


class Original:
    """What a copy remembers of its making. That counts until something else changes its ids."""

    def __init__(self, store: RowStore, table: RowTable) -> None:
        self.store, self.own_revision = store, table._revision

    def check(self, table: RowTable, weight: Tensor) -> bool:
        """Called before the copy is used or saved. Returns whether to go on checking."""
        raise NotImplementedError


class Followed(Original):
    """The copy is known to be an average, so it takes over the ids that the original admits.

    Their rows were free at its last update, so they hold the average of those rows as they were.
    """

    _seen: object = None

    def check(self, table: RowTable, weight: Tensor) -> bool:
        store, revision = self.store, self.store.revision
        if revision is not self._seen and not store.entries.slots.is_meta:
            # If rows have changed hands, the average belongs to the ids that it has.
            if store.entries.count > len(table) and store.agrees_with(table._store):
                table._copy_store(store)
                self.own_revision = table._revision
            self._seen = revision
        return True


class Watched(Original):
    """The copy may be a snapshot or an average. A change to a row that no id has suggests which."""

    def __init__(self, store: RowStore, table: RowTable, weight: Tensor) -> None:
        super().__init__(store, table)
        free_row = Numbering(table._store.entries, 0).take_free_rows(1, table._device)
        self._free_row = free_row.cpu().clamp(max=len(weight) - 1)
        self._admitted = store.history.admitted
        self._vector = weight.detach()[self._free_row]

    def check(self, table: RowTable, weight: Tensor) -> bool:
        if self.store.history.admitted == self._admitted:
            return True
        vector = weight.detach()[self._free_row]
        if torch.equal(vector, self._vector.to(vector)):
            return True
        warn(
            f"{CALL}: this copy's weights have changed, but it lacks the ids that its "
            "original has admitted since it was made. If it follows the original's "
            "weights, call `copy.table.load_state_dict(original.table.state_dict())` "
            "before using or saving it."
        )
        return False
