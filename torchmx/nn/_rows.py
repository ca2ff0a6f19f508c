"""The table of a `HashEmbedding`: the module through which torch's tools reach its numbering.

Pickles name it here. The rest is in _embedding/.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import unserializable_hook

from torchmx._core.compat import in_jit_trace, is_exporting
from torchmx._core.live_state import STATE
from torchmx._core.modes import outside_graphs
from torchmx._core.packed_module import finish_even_if_interrupted
from torchmx._ops.tables.handles import lend
from torchmx._ops.tables.strings import buckets_of
from torchmx.distributed._collective import CollectiveTable
from torchmx.nn._embedding.averages import Lineage, copy_rows, other_rows
from torchmx.nn._embedding.history import history_in
from torchmx.nn._embedding.numbering import Change, Numbering, Sizes
from torchmx.tables._keys.columns import Pair, kind_of, operands_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries

# All that are alive, for the hooks that every optimizer calls.
TABLES: "weakref.WeakSet[RowTable]" = weakref.WeakSet()


class RowTable(CollectiveTable):
    """Maps ids to rows."""

    _TRANSIENT = (
        *CollectiveTable._TRANSIENT,
        "_lineage",
        "_copies",
        "_recorded",
        "_reset",
        "_eval",
    )
    _STORE = Numbering
    _has_rows = True
    _store: Numbering
    _counts_ids = False  # Whether a layer's `min_count` makes ids wait.
    # If it is a deep copy or an average, its tie to the original.
    _lineage: Lineage | None = None
    # Whether gradients were on in eval mode in this step, and the hooks that refuse them.
    _eval: list[Any] | None = None

    def __init__(self, key_dtype: Any = torch.int64, **options: Any) -> None:
        super().__init__(key_dtype, torch.int64, -1, **options)

    def _replace_entries(
        self, entries: Entries | None, device: torch.device, private: bool
    ) -> None:
        is_new = "_store" not in vars(self)
        super()._replace_entries(entries, device, private)
        store = self._store
        if is_new:
            store.table = weakref.ref(self)
            self._copies: weakref.WeakSet[Lineage] = weakref.WeakSet()
            self._recorded: list[Tensor] = []  # The digests that exported programs hold.
            self._reset: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Those rid of `unreset`.
            _watch_optimizers()
            TABLES.add(self)
        if store.history.totals.device != device:
            store.locked(store.set_history, store.history.to(device))

    def _attach(self, layer: Any) -> None:
        """From now on the layer's weight has a row for each of this table's."""
        store = self._store
        self.name = store.call = type(layer).__name__.removeprefix("FSDP")
        store.own_rows, self._counts_ids = layer.num_embeddings, layer.min_count > 1
        store.history.cover(store.own_rows)
        if layer not in store.vectors.layers:
            store.vectors.layers = [*store.vectors.layers, layer]
            if self._lineage is not None:
                self._lineage.note_weights()

    # Finding rows.

    def _rows(
        self, ids: Column, sizes: Sizes, training: bool, present: Tensor | None, learns: bool
    ) -> Tensor:
        if not torch.compiler.is_compiling() and in_jit_trace():
            learns = training  # A trace is run in any grad mode.
        if present is not None and not kind_of(ids).has_fixed_size:  # Ops take text flat.
            present = present.flatten()
        arguments = (
            "_embedding_rows",
            "lookup",
            *operands_of(ids),
            *sizes,
            training,
            present,
            learns,
        )
        if not training:
            rows = self._run(*arguments)
        elif is_exporting():
            raise ValueError(
                f"{self.name}: call eval() before exporting, as training adds ids. For ONNX, "
                "export torchmx.portable(model)."
            )
        elif self._store.channel is None:
            rows = self._run(*arguments)
        else:  # The replicas compare themselves, and empty ones follow rank 0.
            rows = self._in_turn(self._run_unchecked, *arguments)
        return kind_of(ids).shaped_like(ids, rows)

    def _frozen_rows(self, ids: Column, sizes: Sizes) -> Tensor:
        """The slots become tensors of a recorded program, like the weights."""
        self._check_digest()
        lend(self._store.number)
        rows: Tensor = self._store.entries.look_up(ids, self._default)
        unknown = rows < 0
        return rows.where(~unknown, sizes[0] + buckets_of(*operands_of(ids), unknown, sizes[1]))

    def _fail_together(self, error: Exception) -> None:
        """In place of a collective, for which the other ranks are waiting."""

        def fail() -> None:
            raise error

        self._together(fail)

    # Around a change of owners.

    def _before_change(self, frees_rows: bool) -> list[Lineage]:
        """Returns the averages that must make it too."""
        copies = list(self._copies)
        for lineage in copies:
            lineage.catch_up()
        self._leave_programs(frees_rows)
        return [lineage for lineage in copies if lineage.is_in_step()]

    def _after_change(self, change: Change, averages: list[Lineage]) -> None:
        for lineage in averages:
            lineage.mirror(change)
        if self._buffers[STATE] is not self._digest.buffer:  # It may be gone before anybody asks.
            self._digest.write(self)

    def _leave_programs(self, makes_them_wrong: bool) -> None:
        """An exported or traced program shares the weights and the digest, but keeps its ids.

        New ids do it no harm. Once one of its own has lost its row, its digest must fail it.
        """
        if self._store.was_lent:
            self._recorded.append(self._digest.buffer)
            self._start_digest(self._device)
            self._store.was_lent = False
        while makes_them_wrong and self._recorded:
            self._recorded.pop().fill_(255)

    def _grow(self, own_rows: int) -> None:
        store = self._store
        copies = [x.copy for x in self._before_change(True)]
        enlarge = store.vectors.enlargement(
            self.name, store.own_rows, own_rows - store.own_rows, store.history.steps
        )

        def grow() -> None:
            self._release_states()
            enlarge()
            for layer in store.vectors.layers:
                layer.num_embeddings, store.has_warned = own_rows, False
                layer._own_table()

        finish_even_if_interrupted(grow)
        for average in copies:
            average._grow(own_rows)

    # Optimizers.

    def _before_step(self, optimizer: Optimizer) -> None:
        store, vectors, history = self._store, self._store.vectors, self._store.history
        is_in_eval_mode = self._eval is not None and not history.is_in_step
        if is_in_eval_mode and store.policy and any(x.grad is not None for x in vectors.weights()):
            raise ValueError(
                f"{self.name}: it evicts, but is being trained in eval mode, where new ids get no "
                "rows. Call train(). To train only the present ids, first call "
                "auto_evict().remove()."
            )
        for lineage in list(self._copies):
            lineage.catch_up()
        vectors.optimizers.add(optimizer)
        vectors.fit_state(self.name, optimizer)
        if history.unreset is not None and optimizer not in self._reset:
            vectors.state_renewal(self.name, optimizer, history.unreset.nonzero().flatten())()
        self._reset.add(optimizer)
        if len(self._reset) >= history.optimizers:
            history.optimizers, history.unreset = 1, None

    def _after_step(self, optimizer: Optimizer) -> None:
        self._stop_refusing_gradients()
        self._store.end_step()

    def _note_gradients_in_eval_mode(self) -> None:
        self._eval = self._eval or []
        if not self._eval and self._has_never_trained():
            table = weakref.ref(self)

            @unserializable_hook
            def refuse(gradient: Tensor) -> None:
                if (alive := table()) is not None and alive._has_never_trained():
                    alive._stop_refusing_gradients()
                    raise ValueError(
                        f"{alive.name}: it has only ever been in eval mode, so no id has a row and "
                        "all would train the OOV rows. Call train() first, or load its state. To "
                        "keep it as it is, call requires_grad_(False)."
                    )

            weights = self._store.vectors.weights()
            self._eval = [x.register_hook(refuse) for x in weights if x.requires_grad]

    def _has_never_trained(self) -> bool:
        store = self._store
        return bool(store.own_rows) and not (store.history.admitted or store.history.waiting)

    def _stop_refusing_gradients(self) -> None:
        hooks, self._eval = self._eval, None
        for hook in hooks or ():
            hook.remove()

    # Saving and loading.

    @property
    def _state_revision(self) -> object:
        store = self._store
        return store.revision, store.records, store.policy

    def _fixed_size(self) -> int:
        """Room for an id, a row and a usage for each row. Text and waiting ids have no bound."""
        settings = self._layer_settings
        if settings is None or self.key_dtype is str or self._counts_ids:
            return 0
        return 2048 + 8 * (math.prod(self.key_shape) + 2) * int(settings["num_embeddings"])

    def _extras(self, pair: Pair) -> dict[str, Tensor]:
        store = self._store
        optimizers = max(len(store.vectors.optimizers), store.history.optimizers)
        arrays = store.history.arrays(pair[1], store.policy, optimizers)
        if self._lineage is not None and self._lineage.is_recognized:
            arrays["is_average"] = torch.ones((), dtype=torch.bool, device=self._device)
        return arrays

    def _loader(
        self, pair: Pair | None, extras: Mapping[str, Tensor], device: torch.device, private: bool
    ) -> Callable[[], None]:
        put_entries = super()._loader(pair, extras, device, private)
        own_rows = self._store.own_rows if "_store" in vars(self) else 0
        if not own_rows:  # A pickle brings its layer later.
            own_rows = (self._layer_settings or {}).get("num_embeddings", 0)
        history = history_in(self.name, extras, self._schema, pair, own_rows, device)

        def put() -> None:
            if "_store" in vars(self) and (self._store.was_lent or self._recorded):
                self._leave_programs(pair is None or not self._lies_within(pair))
            put_entries()
            self._store.locked(self._store.set_history, history)
            self._reset.clear()
            if self._lineage is not None:
                is_average = "is_average" in extras
                self._lineage.is_average |= is_average
                self._lineage.is_recognized |= is_average

        return lambda: finish_even_if_interrupted(put)

    def _lies_within(self, pair: Pair) -> bool:
        """Whether each of its ids has the same row among these."""
        if self._device.type == "meta":
            return False
        return bool(len(pair[0]) - len(other_rows(self, *pair)) == self._local_count())  # type: ignore[arg-type]

    def _has_the_entries(self, pair: Pair | None) -> bool:
        """In training, a state that was taken a few steps ago lacks the ids admitted since."""
        if pair is None or not self.training:
            return super()._has_the_entries(pair)
        return not len(other_rows(self, *pair))  # type: ignore[arg-type]

    def set_extra_state(self, state: Any) -> None:
        """The ids alone are loaded by a user who sees to the weights as well."""
        super().set_extra_state(state)
        if self._lineage is not None and isinstance(state, Tensor):
            self._lineage.may_be_recognized = False

    def _receive(self, state: Tensor, source: Any) -> None:
        """An average that is kept through `state_dict()` starts anew in rows with new owners."""
        if layer := self._layer and self._layer():  # The weights are written to as well.
            layer._require_settings(self._settings_in(state))
        before = self._with_entries(lambda x: x.copy(self._device))
        super()._receive(state, source)
        if isinstance(source, RowTable) and source._summary() == self._summary():
            ids, rows = self._with_entries(lambda x: x.unordered())
            copy_rows(self, source, rows[before.look_up(ids, self._default) != rows])

    # Copies and averages.

    def __deepcopy__(self, memo: dict[int, Any]) -> CollectiveTable:
        clone: Any = super().__deepcopy__(memo)
        clone._lineage = Lineage(clone, self)
        return clone  # type: ignore[no-any-return]

    def _on_digest_written(self) -> None:
        if self._lineage is not None:
            self._lineage.catch_up()

    def _become_average(self) -> None:
        if self._lineage is not None:
            self._lineage.is_average = True

    def _start_average_update(self, live: Any, shares: Any) -> Callable[[], None]:
        if "meta" in (self._device.type, live._device.type):
            return lambda: None
        if self._lineage is None or self._lineage.original() is not live:
            self._lineage = Lineage(self, live)
        self._become_average()
        return self._lineage.start_update(shares)

    def _copy_contents_of(self, other: Any) -> None:
        theirs, device = other._store, self._device
        entries, history = theirs.locked(
            lambda: (theirs.entries.copy(device), theirs.history.to(device))
        )
        history.policy = theirs.policy
        self._leave_programs(self._summary() != other._summary())
        self._put(entries, device)
        self._store.locked(self._store.set_history, history)


@functools.cache
def _watch_optimizers() -> None:
    """A layer meets its optimizers at their steps, so that nobody has to introduce them."""
    register_optimizer_step_pre_hook(functools.partial(_at_a_step, RowTable._before_step))
    register_optimizer_step_post_hook(functools.partial(_at_a_step, RowTable._after_step))


@outside_graphs
def _at_a_step(hook: Callable[..., None], optimizer: Optimizer, *arguments: Any) -> None:
    tables = list(TABLES)
    trained = {id(x) for group in optimizer.param_groups for x in group["params"]} if tables else ()
    for table in tables:
        store = table._store
        weights = store.vectors.weights() or [
            x for y in store.vectors.layers for x in y.parameters()
        ]
        if any(id(x) in trained for x in weights):
            store.locked(hook, table, optimizer)
