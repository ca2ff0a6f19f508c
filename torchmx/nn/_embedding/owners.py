"""Finds out when `functional_call` gives a `HashEmbedding` the weights of another, but not its ids.

The weights may have been detached on the way, so they are known by the address of their memory.
"""

import weakref
from typing import Any

from torch import Tensor

from torchmx._core.modes import is_eager, levels_of, outside_transforms
from torchmx.distributed._replicas import CALL

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# For each store, the revisions at which it last agreed with the owner of the weights.
_agreed: weakref.WeakKeyDictionary[Any, tuple[object, object]] = weakref.WeakKeyDictionary()


def _address_of(weight: Tensor | None) -> int:
    """It is 0 for one with no memory of its own."""
    if weight is None:
        return 0
    plain = levels_of(weight)[-1]
    return plain.data_ptr() if outside_transforms(lambda: is_eager(plain)) else 0


def note_owner(layer: Any, weight: Tensor | None) -> None:
    if address := _address_of(weight):
        _layers[address] = layer


def check_owner(layer: Any, weight: Tensor | None) -> None:
    """Raise if these are the weights of another layer, one of whose ids has no such row here."""
    address = _address_of(weight)
    owner = _layers.get(address)
    if owner is None or owner is layer or _address_of(owner._parameters.get("weight")) != address:
        return
    ours, theirs = layer.table._store, owner.table._store
    revisions = (ours.revision, theirs.revision)
    if _agreed.get(ours) != revisions:
        if not outside_transforms(ours.agrees_with, theirs):
            raise ValueError(
                f"{CALL}: it was given the weights of another {CALL}, whose rows belong to other "
                "ids. Call that layer, or first take its ids with "
                "`layer.table.load_state_dict(other.table.state_dict())`."
            )
        _agreed[ours] = revisions
