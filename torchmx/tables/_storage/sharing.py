"""Which `HashTable`s of this process share their entries."""

import itertools
import re

import torch

from torchmx._backend import graphs
from torchmx._core.compat import mark_length_dynamic
from torchmx._native.locks import Lock
from torchmx.tables._keys.columns import Schema
from torchmx.tables._storage.entries import Entries

DEFAULT_CONTAINER = "localhost"

_handles = itertools.count(1)


def _with_dynamic_sizes(entries: Entries | None) -> Entries | None:
    """So that loading a table of another size does not compile its model again."""
    for tensor in entries.tensors() if entries else ():
        mark_length_dynamic(tensor)
    return entries


class Cell:
    """The entries of one table or of several. They are replaced whole, so readers need no lock."""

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

        self.lock.run(replace)

    def fill(self, entries: Entries) -> Entries:
        """Take these entries unless there are some already. Returns those that it then has."""

        def fill() -> Entries | None:
            if self.entries is None:
                self.entries, self.revision = _with_dynamic_sizes(entries), object()
            return self.entries

        held: Entries = self.lock.run(fill)
        return held


_lock = Lock()
_cells: dict[tuple[str, str, torch.device], Cell] = {}


def _container(call: str, container: str) -> str:
    if not isinstance(container, str) or not re.fullmatch(
        r"|[A-Za-z0-9.][A-Za-z0-9./-]*", container
    ):
        raise ValueError(
            f"{call}: container may hold letters, digits, '.', '-' and '/', and starts with "
            f"neither of the last two, but is {container!r}."
        )
    return container or DEFAULT_CONTAINER


def attach(call: str, container: str, name: str, schema: Schema, device: torch.device) -> Cell:
    """The cell of that name, or a private one for an empty name."""
    container = _container(call, container)
    if not isinstance(name, str) or name.startswith("_"):
        raise ValueError(f"{call}: a shared name is a str that does not start with '_': {name!r}.")
    if not name:
        return Cell(schema)

    def join() -> Cell:
        cell = _cells.setdefault((container, name, device), Cell(schema))
        if cell.schema != schema:
            raise TypeError(
                f"{call}: the shared table {name!r} in container {container!r} maps "
                f"{cell.schema}, but this one maps {schema}."
            )
        cell.users += 1
        return cell

    cell: Cell = _lock.run(join)
    return cell


def abandon(cell: Cell) -> None:
    """Undo `attach` for a table whose construction failed, so that it does not hold the name."""

    def leave() -> None:
        cell.users -= 1
        for place in [place for place, other in _cells.items() if other is cell and not cell.users]:
            del _cells[place]

    _lock.run(leave)


def reset_container(container: str = "") -> None:
    """Drop the shared tables of a container, which otherwise live as long as the process.

    Tables that were using them become uninitialized, and their names can be used anew.
    """
    container = _container("reset_container", container)

    def reset() -> None:
        for place in [place for place in _cells if place[0] == container]:
            _cells[place].replace(None)
            del _cells[place]

    _lock.run(reset)
