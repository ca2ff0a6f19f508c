"""Finds the modules that a model holds, and says which cannot be made portable."""

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchmx._ops.shards import is_sharded
from torchmx._ops.tables.sets import repeats
from torchmx._portable.constants import Constants
from torchmx._portable.modules import PORTABLE_CLASSES, Portable
from torchmx._portable.string_keys import collision_among
from torchmx._state.live_state import STATE
from torchmx.distributed import ShardedHashTable
from torchmx.nn import HashEmbeddingCollection, PoissonNoise
from torchmx.nn._embedding.features import kinds_in
from torchmx.nn._embedding.layer import HashLayer
from torchmx.nn._embedding.masks import are_first
from torchmx.nn._embedding.table import RowTable
from torchmx.tables import HashTable, LookupTable
from torchmx.tables._layer import TableLayer
from torchmx.tables._saving.stored_table import StoredTable

# A deep copy shares these with the original, or they hold no module.
_OPAQUE = (type, types.ModuleType, types.FunctionType, Tensor, int, float, str, bytes)
# What tables and layers hold for their kernels, for training and for saving.
_INTERNAL = {
    *HashTable._TRANSIENT,
    *RowTable._TRANSIENT,
    *("_initializer", "_default", "_default_off_meta"),
    *("_weight_id", "_shard"),
}


def is_convertible(module: object) -> bool:
    return isinstance(module, tuple(PORTABLE_CLASSES)) and not isinstance(module, Portable)


def modules_in(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each once, with its path. Unlike `named_modules`, it looks into plain lists and objects."""
    registered = {id(module): path for path, module in model.named_modules()}
    seen: set[int] = set()
    waiting: list[tuple[str, Any]] = [("", model)]
    while waiting:
        path, parent = waiting.pop()
        if id(parent) in seen:
            continue
        seen.add(id(parent))
        path = registered.get(id(parent), path)
        if isinstance(parent, nn.Module):
            yield path.removeprefix("."), parent
        waiting += reversed([(path + step, held) for step, held in _held_by(parent)])


def _held_by(parent: Any) -> Iterator[tuple[str, Any]]:
    form = ".{}"
    items: Iterable[tuple[Any, Any]] = getattr(parent, "__dict__", {}).items()
    if isinstance(parent, nn.Module):
        own = [(name, x) for name, x in copied_state(parent).items() if name != "_modules"]
        items = [*parent.named_children(), *own]
    elif isinstance(parent, types.MethodType):
        items = [("__self__", parent.__self__)]
    elif isinstance(parent, dict):
        form, items = "[{!r}]", parent.items()
    elif isinstance(parent, (list, tuple, set, frozenset)):
        form, items = "[{}]", enumerate(parent)
    return ((form.format(name), x) for name, x in items if not isinstance(x, _OPAQUE))


def copied_state(module: nn.Module) -> dict[str, Any]:
    """The attributes that its copy gets. A LightningModule, for one, leaves out its trainer."""
    if isinstance(module, (StoredTable, TableLayer)):
        state = nn.Module.__getstate__(module)
        state["_buffers"] = {name: x for name, x in module._buffers.items() if name != STATE}
        return {name: x for name, x in state.items() if name not in _INTERNAL}
    state = None if hasattr(module, "__deepcopy__") else module.__getstate__()
    return state if isinstance(state, dict) else vars(module)


def refuse_any(
    modules: list[tuple[str, nn.Module]], obstacle_in: Callable[[nn.Module], str | None]
) -> None:
    """Raise one error, with a line for each obstacle. A layer speaks for its table."""
    inner = {id(module.table) for _, module in modules if isinstance(module, TableLayer)}
    lines = [
        f"{path or 'the module itself'} ({type(module).__name__}): {obstacle}"
        for path, module in modules
        if id(module) not in inner and (obstacle := obstacle_in(module))
    ]
    if lines:
        raise ValueError("\n- ".join(["portable: these cannot be converted:", *lines]))


def obstacle_in(module: nn.Module, hash_strings: bool) -> str | None:
    if isinstance(module, (Portable, Constants, PoissonNoise)):  # In eval mode it adds no noise.
        return None
    if isinstance(module, ShardedHashTable):
        return (
            "its entries are spread over ranks. Load its checkpoint into a MutableHashTable, and "
            "put that in its place."
        )
    if isinstance(module, (StoredTable, TableLayer)):
        return _obstacle_in_table(module, hash_strings)
    if isinstance(module, (torch.fx.GraphModule, torch.jit.ScriptModule)):
        calls_us = "ops.torchmx." in getattr(module, "code", "")
        return "it has recorded torchmx's ops. Pass the model it was made of." if calls_us else None
    ours = [x for x in type(module).__mro__ if x.__module__.startswith("torchmx.")]
    if ours and ours[0] is not LookupTable:
        return "it draws with torchmx's kernels. Use PyTorch's samplers, or draw outside the model."
    return None


def collision_in(module: nn.Module) -> str | None:
    """For a module that has no other obstacle."""
    table: Any = module.table if isinstance(module, TableLayer) else module
    if is_convertible(module) and isinstance(module, HashEmbeddingCollection):
        return _collision_in_collection(module)
    if not is_convertible(module) or table.key_dtype is not str:
        return None
    strings = table._with_entries(lambda entries: entries.unordered()[0])
    collision = collision_among(strings, module._padding if isinstance(module, HashLayer) else None)
    return collision and f"{collision} Remove or rename such a key in the original."


def _collision_in_collection(layer: HashEmbeddingCollection) -> str | None:
    keys = layer._as_served(layer.table._store.unordered()[0])
    is_later = ~are_first(repeats(keys, None, True).firsts)
    if not is_later.any():
        return None
    number, value = keys[is_later][0, :2].tolist()
    return (
        f"two strings of feature {layer.features[number]!r} have the fingerprint {value}. Evict "
        "one of them from the original."
    )


def _has_strings(module: StoredTable | TableLayer, table: Any) -> bool:
    if not isinstance(module, HashEmbeddingCollection):
        return table.key_dtype is str
    if str in module._dtypes or not len(table):
        return str in module._dtypes
    return bool(kinds_in(table._store.unordered()[0].data, len(module.features))[:, 1].any())


def _obstacle_in_table(module: StoredTable | TableLayer, hash_strings: bool) -> str | None:
    table = module.table if isinstance(module, TableLayer) else module
    if table.value_dtype is str:
        return (
            "PyTorch's own ops cannot give strings. Have the model give integers, and turn them "
            "into strings after it."
        )
    if not hash_strings and _has_strings(module, table):
        return (
            "PyTorch's own ops cannot take strings. Pass hash_strings=True, and give the copy "
            "their fingerprints, from torchmx.fingerprint or any FarmHash library."
        )
    if table._device.type == "meta":
        return "it is on the meta device, so it has no entries. Load its state first."
    if not getattr(table, "_initialized", True):
        return "it has no entries yet. Initialize it, give it a vocabulary, or load its state."
    if any(map(is_sharded, module.parameters())):
        return "its weight is spread over ranks. Load the full state into an unsharded model."
    return None
