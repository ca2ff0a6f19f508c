"""Keeps a layer's weight with its ids, when either is assigned, swapped or loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.shards import is_sharded
from torchmx._state.live_state import STATE, LiveState, as_plain
from torchmx._state.packed_module import finish_even_if_interrupted, loading
from torchmx._torch.modes import is_eager, levels_of, outside_transforms
from torchmx.nn._embedding.hooks import STORES
from torchmx.tables._saving.stored_table import LOADED


def _owner_of(weight: object) -> Any:
    layers = (layer for store in list(STORES) for layer in store.weights.layers)
    return next((x for x in layers if x._weight_id == id(weight) and weight is not None), None)


def share_ids(layer: Any, weight: object) -> None:
    """Before a layer is assigned a weight. If that is another layer's, they share its table too."""
    owner, table = _owner_of(weight), layer.table
    if owner is None or owner.table is table:
        return
    if len(table) and table._summary() != owner.table._summary():
        raise ValueError(
            f"{table.name}: the weight is that of a layer with other ids, and this one's "
            f"{len(table)} would get their vectors. Tie layers before they have ids, or first set "
            "`layer.table = other.table`."
        )
    layer.table = owner.table


def check_table(layer: Any, table: Any) -> None:
    """Before a layer is assigned a table."""
    for other in table._store.weights.layers[:1]:
        own, theirs = (
            (x.num_embeddings, x._shared_rows, x.table._key_type) for x in (layer, other)
        )
        if own != theirs:
            raise ValueError(
                f"{type(layer).__name__}: layers that share a weight or a table need the same "
                f"num_embeddings, num_oov_buckets and keys, but have {own} and {theirs}."
            )


def check_weight(layer: Any) -> None:
    """For a weight that is not the layer's own: a computed one, or that of `functional_call`."""
    weight, table = layer._parameters.get("weight"), layer.table
    if torch.compiler.is_compiling():
        return
    if weight is None:
        shared = layer.weight[layer.num_embeddings :]
        if is_eager(shared) and shared.isnan().any():
            raise ValueError(
                f"{table.name}: its OOV rows start at zero, of which weight_norm makes NaN. Call "
                "nn.init.normal_(layer.weight) before the weight is parametrized."
            )
        layer._weight_id = id(None)  # Once is enough.
    elif (owner := _owner_of(levels_of(weight)[-1])) is not None and not outside_transforms(
        lambda: owner.table._summary() == table._summary()
    ):
        raise ValueError(
            f"{table.name}: it was given the weights of another layer, whose rows belong to other "
            "ids. Call that layer, or first load its state_dict() into this one."
        )


def load(
    layer: Any,
    load_weights: Callable[[], None],
    state: Any,
    prefix: str,
    assigns: bool,
    errors: Any,
) -> None:
    """Load the weights and the ids together, or neither. torch has made `state` for this call."""
    name, table, weight = f"{prefix}table.{STATE}", layer.table, f"{prefix}weight"
    _refuse_a_part(layer, state, prefix, errors)
    if state.get(name, LOADED) is LOADED:
        return load_weights()
    layer._own_table()
    with loading(f"{prefix}table."):
        given = as_plain(state[name])
        if is_sharded(given) and not layer._is_spread:
            raise ValueError(
                f"{table.name}: this state is one rank's share of a sharded layer. Save that with "
                "torch.distributed.checkpoint, and load the checkpoint."
            )
        saved = table._settings_in(given) or {}
        # Users may have left the weights out of a state, or resized them to suit another layer.
        groups = len(features) if isinstance(features := saved.get("features"), list) else 1
        sizes = [saved.get("num_embeddings"), *[saved.get("num_oov_buckets")] * groups]
        rows = sum(x for x in sizes if isinstance(x, int))
        if isinstance(state.get(weight), Tensor) and state[weight].shape[:1] == (rows,):
            layer._require_settings(saved)
        load_ids = table._read_state(given)
    if isinstance(state.get(weight), Tensor):
        state[weight] = table._as_weight(state[weight])
    source = state[name].module() if isinstance(state[name], LiveState) else None
    if assigns and weight in state and source not in (None, table):
        state[weight] = state[weight].detach().clone()  # Two numberings must not share memory.
    before = len(errors)

    def load_both() -> None:
        load_weights()
        if len(errors) == before:
            load_ids()

    finish_even_if_interrupted(load_both)
    state[name] = LOADED
    table._store.changes.watch_weight()
    if table._link is not None:
        table._link.note_weights()


def _refuse_a_part(layer: Any, state: Any, prefix: str, errors: list[str]) -> None:
    """torch would load what there is, and raise afterwards, or with strict=False not at all."""
    named, table = layer.named_parameters(prefix[:-1], remove_duplicate=False), layer.table
    own: dict[str, Any] = {f"{prefix}table.{STATE}": LOADED}
    # The weight itself, or what its parametrization computes it from.
    names = f"{prefix}weight.", f"{prefix}parametrizations.weight."
    own |= {name: x for name, x in named if f"{name}.".startswith(names)}
    given = [name for name in own if name in state]
    may_be_added = layer._load_state_dict_pre_hooks or table._load_state_dict_pre_hooks
    is_shared = len(table._store.weights.layers) > 1  # Files hold what is shared once.
    if 0 < len(given) < len(own) and not (may_be_added or is_shared):
        state.update({name: own[name] for name in given})
        errors.append(
            f"{table.name}: {' and '.join(given)} was not loaded, as the weights and the ids "
            "belong together. Leave out both, or load one by hand, with "
            "`layer.table.load_state_dict(...)` or `layer.weight.data.copy_(...)`."
        )
