"""How an op finds a mutable table, whose storage lives outside any compiled graph.

A handle is a tensor that holds a number, under which this process has registered the storage.
"""

import secrets
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from torchmx._torch.exporters import call_while_tracing


class Storage(Protocol):
    """What the ops need of the `Store` in torchmx/tables/_storage/store.py."""

    number: int
    copies_on_write: bool
    was_recorded: bool

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call that no other thread's can overlap."""


_stores: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()


def new_handle(store: Storage) -> Tensor:
    """It is on the CPU, so that reading it never waits, and random, so that it fails elsewhere."""
    number = store.number = secrets.randbits(62)
    _stores[number] = store
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def note_recorded(number: int) -> None:
    """Tell the store of that number that a recorded program now holds its slots."""
    call_while_tracing(_mark_recorded, number)


def _mark_recorded(number: int) -> None:
    _stores[number].copies_on_write = _stores[number].was_recorded = True


def store_of(call: str, handle: Tensor) -> Storage:
    well_formed = handle.dtype is torch.int64 and handle.dim() == 0
    store = _stores.get(int(handle)) if well_formed else None
    if store is None:
        raise ValueError(
            f"{call}: handle is not that of a live table in this process. Pass the handle of a "
            "MutableHashTable, and keep that table. A traced program cannot hold one: trace its "
            "freeze(), or a HashEmbedding in eval mode."
        )
    return store
