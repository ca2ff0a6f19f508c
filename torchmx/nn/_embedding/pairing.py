"""Keeps a layer's weights with the ids that own their rows, through loads, moves and copies."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchmx._core.callers import is_copying_for_an_average, is_loading_strictly
from torchmx._core.holder import finish_even_if_interrupted, loading
from torchmx._core.modes import is_eager, outside_graphs
from torchmx.distributed._replicas import CALL
from torchmx.nn._embedding.copies import Followed, Original, Watched
from torchmx.nn._embedding.owners import check_owner, note_owner
from torchmx.nn._embedding.store import RowStore, check_rows
from torchmx.nn._rows import RowTable
from torchmx.tables._keys.columns import Pair
from torchmx.tables._layer import Settings, TableLayer
from torchmx.tables._saving.stored_table import LOADED

_Layer = TypeVar("_Layer", bound="PairedLayer")


class PairedLayer(TableLayer):
    table: RowTable
    weight: Tensor
    num_embeddings: int
    num_oov_buckets: int
    _original: Original | None = None
    # The `id` of its own weight, which `functional_call` replaces unannounced.
    _weight_id = 0

    def train(self: _Layer, mode: bool = True) -> _Layer:
        self._catch_up()  # An average may be compiled or exported next.
        return super().train(mode)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._own_weight()

    def _check_before_admitting(self) -> None:
        if not torch.compiler.is_compiling():
            self._catch_up()
            self._check_weight()
            self._peers.tries_left = 0  # Admitting compares the replicas.

    def _check_its_ids(self) -> None:
        if torch.compiler.is_compiling():
            return
        if self._original is not None:
            self._check_against_original(self._original)
        self._check_weight()
        group = self._peers.tries_left and self.table.group
        if not group or group.size() == dist.get_world_size():
            self._compare_with_other_ranks()

    def _own_weight(self) -> None:
        if not torch.compiler.is_compiling():
            weight = self._parameters.get("weight")
            self._weight_id = id(weight)
            note_owner(self, weight)

    def _check_weight(self) -> None:
        weight = self._parameters.get("weight")
        if id(weight) != self._weight_id:
            check_owner(self, weight)

    def _follow(self, store: RowStore) -> None:
        self._original = Followed(store, self.table)

    def _catch_up(self) -> None:
        if isinstance(self._original, Followed):
            self._check_against_original(self._original)

    def _check_against_original(self, original: Original) -> None:
        """A copy that follows the original's weights, as an average does, needs its ids too."""
        table = self.table
        if not is_eager(self.weight):
            return
        if table._revision is not original.own_revision or not original.check(table, self.weight):
            self._original = None

    def _settings(self) -> Settings:
        return {"num_embeddings": self.num_embeddings, "num_oov_buckets": self.num_oov_buckets}

    def _check_settings(self, saved: Settings | None) -> None:
        """They give a meaning to the rows of `weight`, so they count only where that is loaded."""

    def _check_entries(self, pair: Pair) -> None:
        way_out = (
            "To open the state even so, load this entry into a MutableHashTable(key_dtype, "
            "torch.int64, -1), remove one of the ids, and put that table's state in its place."
        )
        check_rows(*pair, self.num_embeddings, way_out)

    def _own_table(self) -> None:
        super()._own_table()
        self.table._store.layer = self.table._layer

    @outside_graphs
    def _save_to_state_dict(self, *arguments: Any) -> None:
        if self._original is not None:
            self._check_against_original(self._original)
        super()._save_to_state_dict(*arguments)

    @outside_graphs
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        original, revision = self._original, self.table._revision
        super()._apply(fn, recurse)
        self._own_weight()
        if original is not None and original.own_revision is revision:
            original.own_revision = self.table._revision  # A move changes no id.
        return self

    @outside_graphs
    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """The weights and the ids are loaded together or not at all."""
        name, errors = f"{prefix}table._extra_state", rest[-1]
        self._refuse_a_part(state, prefix, errors)
        load_weights, before = super()._load_from_state_dict, len(errors)
        if state.get(name, LOADED) is LOADED:
            return load_weights(state, prefix, *rest)
        self._own_table()
        with loading(f"{prefix}table."):
            saved = self.table._settings_in(state[name])
            if _is_weight_of(saved, state.get(f"{prefix}weight")):
                self._require_settings(saved)
            load_ids = self.table._read_state(state[name])
        store = self.table._store
        recorded = store.locked(lambda: store.entries) if store.was_lent else None

        def load() -> None:
            load_weights(state, prefix, *rest)
            if len(errors) == before:
                load_ids()

        finish_even_if_interrupted(load)
        state[name] = LOADED  # torch has made `state` for this call.
        if isinstance(self._original, Followed) and store.agrees_with(self._original.store):
            self._follow(self._original.store)  # Both have been loaded, as when training resumes.
        if recorded is not None:
            store.warn_if_renumbered(recorded)

    def _refuse_a_part(self, state: Any, prefix: str, errors: list[str]) -> None:
        """torch would load what there is, and only then raise for what is missing."""
        own: dict[str, Any] = dict(self.named_parameters(prefix[:-1]))
        own[f"{prefix}table._extra_state"] = LOADED
        given = [name for name in own if name in state]
        may_be_added = self._load_state_dict_pre_hooks or self.table._load_state_dict_pre_hooks
        if 0 < len(given) < len(own) and not may_be_added and is_loading_strictly():
            state.update({name: own[name] for name in given})
            errors.append(
                f"{CALL}: {' and '.join(given)} was not loaded, as the weights and the ids belong "
                "together. To load one without the other, pass strict=False."
            )

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        state = super().__getstate__()
        return {name: x for name, x in state.items() if name not in ("_original", "_weight_id")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._own_weight()
        store, weight = vars(self.table).pop("_copied_from", None), self._parameters.get("weight")
        if store is not None and is_copying_for_an_average():
            self._follow(store)
        elif store is not None and weight is not None and is_eager(weight):
            self._original = Watched(store, self.table, weight)


def _is_weight_of(saved: Settings | None, weight: Any) -> bool:
    """Users may have left the weights out of a state, or resized them to suit another layer."""
    if saved is None or not isinstance(weight, Tensor):
        return False
    return weight.shape[:1] == (sum(x for x in saved.values() if isinstance(x, int)),)
