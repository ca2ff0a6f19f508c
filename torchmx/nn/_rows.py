"""The table of a `HashEmbedding`. Pickles name it here; the rest is in _embedding/."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchmx._core.compat import is_exporting
from torchmx._core.holder import finish_even_if_interrupted
from torchmx._ops.tables.handles import lend
from torchmx._ops.tables.strings import buckets_of
from torchmx.distributed._channel import Channel
from torchmx.distributed._collective import CollectiveTable
from torchmx.distributed._replicas import CALL
from torchmx.nn._embedding.admission import Sizes
from torchmx.nn._embedding.history import history_in
from torchmx.nn._embedding.store import RowStore
from torchmx.tables._keys.columns import Pair, kind_of, operands_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries


class RowTable(CollectiveTable):
    """Maps ids to rows."""

    _HOLDERS = (*CollectiveTable._HOLDERS, "_copied_from")
    _STORE = RowStore
    _store: RowStore

    def __init__(self, key_dtype: Any = torch.int64, **options: Any) -> None:
        super().__init__(key_dtype, torch.int64, -1, **options)

    def _rows(self, ids: Column, sizes: Sizes, training: bool, present: Tensor | None) -> Tensor:
        arguments = ("hash_table_rows", "lookup", *operands_of(ids), *sizes, training)
        if present is not None and not kind_of(ids).has_fixed_size:  # Ops take text flat.
            present = present.flatten()
        if not training:
            rows = self._run(*arguments, None)
        elif is_exporting():
            raise ValueError(
                f"{CALL}: call eval() before exporting, as training adds ids. For ONNX, export "
                "torchmx.portable(model)."
            )
        else:
            rows = self._in_turn(self._run, *arguments, present)
        return kind_of(ids).shaped_like(ids, rows)

    def _frozen_rows(self, ids: Column, sizes: Sizes) -> Tensor:
        """The slots become tensors of a recorded program, like the weights."""
        lend(self._store.number)
        rows: Tensor = self._store.entries.look_up(ids, self._default)
        unknown = rows < 0
        return rows.where(~unknown, sizes[0] + buckets_of(*operands_of(ids), unknown, sizes[1]))

    def fail_together(self, error: Exception) -> None:
        """In place of a collective, for which the other ranks are waiting."""

        def fail() -> None:
            raise error

        self._together(fail)

    def _extras(self, pair: Pair) -> dict[str, Tensor]:
        return self._store.history.arrays(pair[1])

    def _loader(
        self, pair: Pair | None, extras: Mapping[str, Tensor], device: torch.device, private: bool
    ) -> Callable[[], None]:
        put_entries = super()._loader(pair, extras, device, private)
        history = history_in(extras, self._schema, pair, device)

        def put() -> None:
            put_entries()
            self._store.locked(self._store.set_history, history)

        return lambda: finish_even_if_interrupted(put)

    def _replace_entries(
        self, entries: Entries | None, device: torch.device, private: bool
    ) -> None:
        super()._replace_entries(entries, device, private)
        if self._store.history.totals.device != device:
            self._store.locked(self._store.set_history, self._store.history.to(device))

    def _has_the_entries(self, pair: Pair | None) -> bool:
        """In training, a state that was taken a few steps ago lacks the ids admitted since."""
        if pair is None or not self.training:
            return super()._has_the_entries(pair)
        return self._store.has_all(pair)

    def _copy_contents_of(self, other: Any) -> None:
        if not (isinstance(other, RowTable) and other._schema == self._schema):
            return super()._copy_contents_of(other)
        if not (self._default.is_meta or other._default.is_meta):
            self._copy_store(other._store)
        if layer := self._layer and self._layer():
            layer._follow(other._store)

    def _copy_store(self, store: RowStore) -> None:
        device = self._device
        entries, history = store.locked(
            lambda: (store.entries.copy(device), store.history.to(device))
        )
        self._put(entries, device)
        self._store.locked(self._store.set_history, history)

    def __deepcopy__(self, memo: dict[int, Any]) -> CollectiveTable:
        clone = super().__deepcopy__(memo)
        vars(clone)["_copied_from"] = self._store  # For the layer's copy to take.
        return clone

    @property
    def group(self) -> "dist.ProcessGroup | None":
        return None if self._store.channel is None else self._store.channel.group

    def join(self, group: "dist.ProcessGroup | None") -> None:
        self._store.channel = None if group is None else Channel(CALL, group)
