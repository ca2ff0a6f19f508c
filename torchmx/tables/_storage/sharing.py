"""Which `HashTable`s of this process share their entries."""

import itertools
import re

import torch

from torchmx._backend import graphs
from torchmx._native.locks import Lock
from torchmx._torch.compat import mark_length_dynamic
from torchmx.tables._keys.columns import Schema
from torchmx.tables._storage.entries import Entries

DEFAULT_CONTAINER = "localhost"

_handles = itertools.count(1)


def _with_dynamic_sizes(entries: Entries | None) -> Entries | None:
    """So that loading a table of another size does not compile its model again."""
    for tensor in entries.tensors() if entries else ():
        mark_length_dynamic(tensor)
    return entries


class SharedEntries:
    """The entries of one table or of several. They are replaced whole, so reads take no lock."""

    def __init__(self, schema: Schema, entries: Entries | None = None) -> None:
        self.schema, self.entries = schema, _with_dynamic_sizes(entries)
        self.handle = next(_handles)
        self.lock = Lock()
        self.users, self.revision = 0, object()

    def replace(self, entries: Entries | None) -> None:
        def replace() -> None:
            if self.entries is not None:
                graphs.keep_captured(self, self.entries.tensors)
            self.entries, self.revision = _with_dynamic_sizes(entries), object()

        self.lock.locked(replace)

    def fill(self, entries: Entries) -> Entries:
        """Take these entries unless there are some already. Returns those that it then has."""

        def fill() -> Entries | None:
            if self.entries is None:
                self.entries, self.revision = _with_dynamic_sizes(entries), object()
            return self.entries

        held: Entries = self.lock.locked(fill)
        return held


_lock = Lock()
_by_name: dict[tuple[str, str, torch.device], SharedEntries] = {}


def _container(call: str, container: str) -> str:
    if not isinstance(container, str) or not re.fullmatch(
        r"|[A-Za-z0-9.][A-Za-z0-9./-]*", container
    ):
        raise ValueError(
            f"{call}: container may hold letters, digits, '.', '-' and '/', and starts with "
            f"neither of the last two, but is {container!r}."
        )
    return container or DEFAULT_CONTAINER


def attach(
    call: str, container: str, name: str, schema: Schema, device: torch.device
) -> SharedEntries:
    """The entries of that name, or private ones for an empty name."""
    container = _container(call, container)
    if not isinstance(name, str) or name.startswith("_"):
        raise ValueError(f"{call}: a shared name is a str that does not start with '_': {name!r}.")
    if not name:
        return SharedEntries(schema)

    def join() -> SharedEntries:
        shared = _by_name.setdefault((container, name, device), SharedEntries(schema))
        if shared.schema != schema:
            raise TypeError(
                f"{call}: the shared table {name!r} in container {container!r} maps "
                f"{shared.schema}, but this one maps {schema}."
            )
        shared.users += 1
        return shared

    shared: SharedEntries = _lock.locked(join)
    return shared


def abandon(shared: SharedEntries) -> None:
    """Undo `attach` for a table whose construction failed, so that it does not hold the name."""

    def leave() -> None:
        shared.users -= 1
        for place in [
            place for place, other in _by_name.items() if other is shared and not shared.users
        ]:
            del _by_name[place]

    _lock.locked(leave)


def reset_container(container: str = "") -> None:
    """Drop the shared tables of a container, which otherwise live as long as the process.

    Tables that were using them become uninitialized, and their names can be used anew.
    """
    container = _container("reset_container", container)

    def reset() -> None:
        for place in [place for place in _by_name if place[0] == container]:
            _by_name[place].replace(None)
            del _by_name[place]

    _lock.locked(reset)
