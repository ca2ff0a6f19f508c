"""Applies a delta to a portable layer in place, in a time that follows the delta's size."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmx._arguments.dtypes import dtype_name
from torchmx._ops.tables.sets import isin
from torchmx._portable import perfect_hash
from torchmx._portable.entries import PortableEntries
from torchmx._portable.string_keys import collision_among
from torchmx._state.packed_module import finish_even_if_interrupted
from torchmx._torch.compat import version_of
from torchmx.nn._embedding import delta_form
from torchmx.nn._embedding.row_hashes import RowHashes, of_owners, of_vectors
from torchmx.nn._embedding.weights import Prepared
from torchmx.strings import Strings
from torchmx.tables._keys import columns

NONE = -1


class _Index:
    """What follows from a layer's tensors, and takes a pass over them to work out."""

    def __init__(self, layer: Any) -> None:
        entries: PortableEntries = layer.table._contents
        self._entries, self._weight = entries, layer.weight
        size, device = layer.num_embeddings, layer.weight.device
        owners = entries.values[:-1].cpu().numpy()
        self._is_taken = owners >= 0
        slots = np.flatnonzero(self._is_taken)
        self._slots = np.full(size, NONE)  # Of each row.
        self._slots[owners[slots]] = slots
        # The rows of a group of perfect_hash.py are a chain: its first, and each one's next.
        self._first, self._next = np.full(len(entries.salts), NONE), np.full(size, NONE)
        self._chain(owners[slots], self._groups_of(entries.keys[self._on_device(slots)])[1])
        self.vectors = RowHashes(len(layer.weight), self.vector_hashes, device)
        self.owners = RowHashes(size, self.owner_hashes, device)
        self.versions: object = None

    def vector_hashes(self, rows: Tensor) -> Tensor:
        return of_vectors(rows, self._weight.detach()[rows])

    def owner_hashes(self, rows: Tensor) -> Tensor:
        slots = self._on_device(self._slots[rows.cpu().numpy()])
        return of_owners(rows, slots >= 0, self._entries.keys[slots[slots >= 0]])

    def is_owned(self, rows: Tensor) -> Tensor:
        return self._on_device(self._slots[rows.cpu().numpy()] >= 0)

    def change(self, freed: Tensor, keys: Tensor, taken: Tensor) -> Prepared | None:
        """Place anew the groups that lose or gain a key. If that fails, the index is spoilt."""
        entries, gone, new = self._entries, freed.cpu().numpy(), taken.cpu().numpy()
        touched = torch.cat([entries.keys[self._on_device(self._slots[gone])], keys])
        groups = np.unique(self._groups_of(touched)[1])
        members = self._members_of(groups)
        left, staying = self._slots[members], np.setdiff1d(members, gone, assume_unique=True)
        rows = np.concatenate([staying, new])
        keys = torch.cat([entries.keys[self._on_device(self._slots[staying])], keys])
        folded, own = self._groups_of(keys)
        self._is_taken[left] = False
        placed = perfect_hash.place_groups(
            folded, groups.searchsorted(own), len(groups), self._is_taken
        )
        if placed is None:
            return None
        self._slots[gone], self._slots[rows], self._first[groups] = NONE, placed.slots, NONE
        self._chain(rows, own)
        groups_, salts, left_, slots, rows_ = map(
            self._on_device, (groups, placed.salts, left, placed.slots, rows)
        )

        def write() -> None:
            entries.salts[groups_], entries.values[left_] = salts, NONE
            entries.keys[slots], entries.values[slots] = keys, rows_

        return write

    def _groups_of(self, keys: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The integer that each key is placed by, and its group."""
        folded = self._entries.folded(keys).cpu().numpy()
        return folded, folded % len(self._first)

    def _chain(self, rows: np.ndarray, groups: np.ndarray) -> None:
        """For all the rows of some groups."""
        order = groups.argsort()
        rows, groups = rows[order], groups[order]
        is_first = np.diff(groups, prepend=NONE) != 0
        self._first[groups[is_first]] = rows[is_first]
        self._next[rows] = np.where(np.roll(is_first, -1), NONE, np.roll(rows, -1))

    def _members_of(self, groups: np.ndarray) -> np.ndarray:
        found, rows = [groups[:0]], self._first[groups]
        while len(rows := rows[rows != NONE]):
            found.append(rows)
            rows = self._next[rows]
        return np.concatenate(found)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._weight.device)


_INDEXES: weakref.WeakKeyDictionary[Any, _Index] = weakref.WeakKeyDictionary()


def _versions_of(layer: Any) -> list[Any]:
    tensors = layer.weight, *layer.table.buffers()
    return [(id(x), x.data_ptr(), x.is_inference() or version_of(x)) for x in tensors]


def apply(layer: Any, given: Any) -> None:
    call, entries, weight = type(layer).__name__, layer.table._contents, layer.weight
    if layer._delta_settings is None:
        raise ValueError(f"{call}: an earlier release made this copy. Call torchmx.portable again.")
    delta = delta_form.opened(call, given, weight.device)
    dtype = dtype_name(weight.dtype)
    delta_form.check_settings(call, delta, layer._delta_settings | {"dtype": dtype})
    delta_form.check_order(call, delta, layer._last_delta, layer._clock)
    index = _INDEXES.get(layer)
    if index is None or index.versions != _versions_of(layer):
        index = _INDEXES[layer] = _Index(layer)
        index.versions = _versions_of(layer)
    own, wanted = delta.rows[delta.rows < layer.num_embeddings], delta.rows[delta.usage >= 0]
    keys = layer._as_served(delta.keys)
    found = entries.look_up(columns.as_keys(keys))[0]
    rest = [index.vectors.sum_without(delta.rows), index.owners.sum_without(own)]
    delta_form.check_contents(call, delta, rest, layer._clock, int((found < 0).sum()))
    _refuse_collisions(call, layer, delta.keys, keys, found[(found >= 0) & ~isin(found, own)])

    is_new = found != wanted
    freed = own[index.is_owned(own) & ~isin(own, wanted[~is_new])]
    keys, taken = keys[is_new], wanted[is_new]
    count = entries.count + len(taken) - len(freed)
    index.versions = None
    in_place = index.change(freed, keys, taken)
    write_entries = in_place or _placed_afresh(entries, freed, keys, taken)

    def write() -> None:
        write_entries()
        weight.index_copy_(0, delta.rows, delta.vectors)
        entries.size.fill_(count)
        entries.count, layer._clock, layer._last_delta = count, delta.header.end, delta.checksum
        layer._note_ids(delta.keys)

    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        finish_even_if_interrupted(write)
    if in_place is not None:
        index.vectors.renew(delta.rows, index.vector_hashes(delta.rows))
        index.owners.renew(own, index.owner_hashes(own))
        index.versions = _versions_of(layer)


def _refuse_collisions(call: str, layer: Any, ids: Any, keys: Tensor, elsewhere: Tensor) -> None:
    """`elsewhere` has the rows of those of the keys that the layer has and will keep."""
    problem = collision_among(ids, None) if isinstance(ids, Strings) else None
    is_repeated = len(columns.distinct(columns.as_keys(keys)).firsts) < len(keys)
    is_padding = isinstance(ids, Strings) and layer._padding is not None and layer._padding in keys
    if problem or is_repeated or is_padding or len(elsewhere):
        raise ValueError(
            f"{call}: the delta cannot be served: "
            f"{problem or 'one of its strings has the fingerprint of another.'} Evict such an id "
            "from the original, and call torchmx.portable again."
        )


def _placed_afresh(
    entries: PortableEntries, freed: Tensor, keys: Tensor, taken: Tensor
) -> Prepared:
    """Under another seed, for keys that crowd into few groups. It goes through all of them."""
    old, rows = entries.unordered()
    stays = ~isin(rows, freed)
    pair = columns.as_keys(torch.cat([old[stays], keys])), torch.cat([rows[stays], taken])
    fresh = PortableEntries(pair, entries.default, entries.capacity, entries.sizes).state_dict()

    def write() -> None:
        entries.load_state_dict(fresh)

    return write
