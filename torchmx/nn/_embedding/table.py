"""The table of a `HashEmbedding`: the module through which torch's tools reach its numbering."""

import copy
import json
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.routing import route
from torchmx._ops.tables.handles import note_recorded
from torchmx._ops.tables.strings import buckets_of
from torchmx._state.packed_module import finish_even_if_interrupted
from torchmx._torch.compat import is_exporting
from torchmx._torch.exporters import refuse_symbolic_tracing
from torchmx._torch.modes import in_jit_trace
from torchmx.distributed._channel import in_order
from torchmx.nn._embedding import hooks
from torchmx.nn._embedding.averages import CopyLink, copy_rows, rows_that_differ
from torchmx.nn._embedding.changes import Changes
from torchmx.nn._embedding.history import History, history_in, most_waiting
from torchmx.nn._embedding.numbering import Numbering
from torchmx.tables._keys.columns import Pair, kind_of, operands_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries
from torchmx.tables.mutable import MutableHashTable

# The room for a string id in a state. If they are longer on average, the state is larger.
TEXT_BYTES = 48


class RowTable(MutableHashTable):
    """Maps ids to rows."""

    _TRANSIENT = (*MutableHashTable._TRANSIENT, "_link", "_recorded")
    _STORE = Numbering
    _has_rows = True
    _store: Numbering
    _link: CopyLink | None = None  # To the original, if this is a deep copy or an average.
    _recorded: tuple[Tensor, ...] = ()  # The digests that exported programs hold.
    _counts_ids = False  # Whether a layer's `min_count` makes ids wait.

    def __init__(self, key_dtype: Any = torch.int64, **options: Any) -> None:
        super().__init__(key_dtype, torch.int64, -1, **options)

    def _replace_entries(
        self, entries: Entries | None, device: torch.device, private: bool
    ) -> None:
        super()._replace_entries(entries, device, private)
        store = self._store
        store.table = weakref.ref(self)
        hooks.watch(store)
        if store.history.totals.device != device:
            store.locked(store.set_history, store.history.to(device))

    def _attach(self, layer: Any) -> None:
        """From now on the layer's weight has a row for each of this table's."""
        store = self._store
        self.name = store.call = type(layer).__name__.removeprefix("FSDP")
        store.set_sizes(layer.num_embeddings, layer.num_oov_buckets)
        self._counts_ids = layer.min_count > 1
        if layer not in store.weights.layers:
            store.weights.layers = [*store.weights.layers, layer]
            if self._link is not None:
                self._link.note_weights()

    # Exported and traced programs, which share the weights and the digest, but keep their own ids.

    def _recorded_rows(self, ids: Column) -> Tensor:
        """As `find_rows` in eval mode, but the slots become tensors of the program."""
        self._check_digest()
        note_recorded(self._store.number)
        rows: Tensor = self._store.entries.look_up(ids, self._default)
        unknown, store = rows < 0, self._store
        shared = store.own_rows + buckets_of(*operands_of(ids), unknown, store.buckets)
        return rows.where(~unknown, shared)

    def _leave_programs(self, makes_them_wrong: bool) -> None:
        """New ids do a program no harm. Once one of its own has lost its row, it must fail."""
        if self._store.was_recorded:
            self._recorded += (self._digest.buffer,)
            self._start_digest(self._device)
            self._store.was_recorded = False
        if makes_them_wrong and self._recorded:
            for digest in self._recorded:
                digest.fill_(255)
            self._recorded = ()

    # Saving and loading.

    @property
    def _state_revision(self) -> object:
        store = self._store
        return store.revision, store.records, store.policy

    def _fixed_size(self) -> int:
        """The most that the entries and `_extras` take, so that `dcp.load` fills them in place."""
        if self._layer_settings is None:
            return 0
        rows = self._layer_settings["num_embeddings"]
        id_bytes = 8 * math.prod(self.key_shape) + TEXT_BYTES * (self.key_dtype is str)
        waiting = most_waiting(rows) * self._counts_ids
        # A collection's settings grow with its features.
        named = len(json.dumps(self._layer_settings)) * ("features" in self._layer_settings)
        return int(2048 + named + rows * (id_bytes + 28) + waiting * (id_bytes + 8))

    def _extras(self, pair: Pair) -> dict[str, Tensor]:
        store = self._store
        store.changes.note_differences()  # A delta must serve whoever loads this state.
        arrays = store.history.arrays(pair[1], store.policy, len(store.weights.optimizers))
        if self._link is not None and self._link.is_recognized:
            arrays["is_average"] = torch.ones((), dtype=torch.bool, device=self._device)
        return arrays

    def _loader(
        self, pair: Pair | None, extras: Mapping[str, Tensor], device: torch.device, private: bool
    ) -> Callable[[], None]:
        put_entries = super()._loader(pair, extras, device, private)
        # A pickle brings its layer later.
        own_rows = (self._layer_settings or {}).get("num_embeddings", 0)
        history = history_in(self.name, extras, self._schema, pair, own_rows, device)

        def put() -> None:
            if "_store" in vars(self) and (self._store.was_recorded or self._recorded):
                has_ids = pair is not None and self._device.type != "meta"
                kept = len(pair[0]) - len(rows_that_differ(self, pair)) if pair and has_ids else -1
                self._leave_programs(kept != self._local_count())
            put_entries()
            self._start_from(history)
            if self._link is not None and "is_average" in extras:
                self._link.is_average = self._link.is_recognized = True

        return lambda: finish_even_if_interrupted(put)

    def _start_from(self, history: History) -> None:
        """That of a state, whose entries it has just been given."""
        self._store.locked(self._store.set_history, history)
        self._store.changes = Changes(self._store)

    def _as_weight(self, given: Tensor) -> Tensor:
        """A state's weight, in the form that the layer's takes."""
        return given

    def _has_the_entries(self, pair: Pair | None) -> bool:
        """In training, a state that was taken a few steps ago lacks the ids admitted since."""
        if pair is None or not self.training:
            return super()._has_the_entries(pair)
        return not len(rows_that_differ(self, pair))

    def set_extra_state(self, state: Any) -> None:
        """The ids alone are loaded by a user who sees to the weights as well."""
        super().set_extra_state(state)
        if self._link is not None and isinstance(state, Tensor):
            self._link.may_be_recognized = False

    # Copies and averages.

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowTable":
        """Unlike a pickle, it stays in the process group."""
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        clone._store.channel = self._store.channel and self._store.channel.fresh()
        clone._link = CopyLink(clone, self)
        return clone

    def _receive(self, state: Tensor, source: Any) -> None:
        """An average that is kept through `state_dict()` starts anew in rows with new owners."""
        if layer := self._layer and self._layer():  # The weights are written to as well.
            layer._require_settings(self._settings_in(state))
        before = self._with_entries(lambda x: x.copy(self._device))
        super()._receive(state, source)
        if isinstance(source, RowTable) and source._summary() == self._summary():
            ids, rows = self._with_entries(Entries.unordered)
            copy_rows(self, source, rows[before.look_up(ids, self._default) != rows])

    def _on_digest_written(self) -> None:
        if self._link is not None:
            self._link.catch_up()

    def _become_average(self) -> None:
        self._store.history.average_counts = None
        if self._link is not None:
            self._link.is_average = True

    def _start_average_update(self, live: Any, shares: Any) -> Callable[[], None]:
        if "meta" in (self._device.type, live._device.type):
            return lambda: None
        if self._link is None or self._link.original() is not live:
            self._link = CopyLink(self, live)
        self._link.is_average = True
        return self._link.start_update(shares)


# `Numbering.rows`, called directly or as an op. `parts` shows `route` the tensors within the ids.


def _call_numbering(
    table: RowTable,
    ids: Column,
    parts: Any,
    min_count: int,
    training: bool,
    present: Any,
    learns: bool,
) -> Tensor:
    store = table._store
    if not (table._digest.is_intact(table) or (training and store.channel)):
        table._check_digest()  # Replicas do that together.
    if not training:
        refuse_symbolic_tracing(table.name)
    rows: Tensor = store.locked(store.rows, ids, min_count, training, present, learns)
    return rows


def _call_op(table: RowTable, ids: Column, parts: Any, *options: Any) -> Tensor:
    min_count, training, present, learns = options
    if training and is_exporting():
        raise ValueError(
            f"{table.name}: call eval() before exporting, as training adds ids. For ONNX, export "
            "torchmx.portable(model)."
        )
    if present is not None and not kind_of(ids).has_fixed_size:  # Ops take text flat.
        present = present.flatten()
    learns = training if in_jit_trace() else learns  # A trace is run in any grad mode.
    call = "_embedding_rows", "lookup", *operands_of(ids), min_count, training, present, learns
    is_collective = training and table._store.channel is not None
    rows = in_order(table, table._run_unchecked, *call) if is_collective else table._run(*call)
    return kind_of(ids).shaped_like(ids, rows)


find_rows = route(_call_numbering, _call_op)
