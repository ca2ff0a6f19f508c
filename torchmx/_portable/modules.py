"""The portable class of each table and layer.

Each is a subclass that replaces only the calls of kernels. So arguments are read and checked by the
same code, and a user's subclass finds its `super()` in place.
"""

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from torchmx._arguments.checks import check_same_device
from torchmx._portable import deltas
from torchmx._portable.buckets import Buckets
from torchmx._portable.constants import Constants, swappable
from torchmx._portable.entries import PortableEntries, choose
from torchmx._portable.pooling import pooled
from torchmx._portable.string_keys import as_fingerprints
from torchmx._portable.words import Word
from torchmx._torch.compat import assert_in_graph
from torchmx._torch.exporters import is_exporting_to_onnx, refuse_tracing_for_onnx
from torchmx._torch.modes import can_look, outside_graphs
from torchmx.hashing import NULL_FINGERPRINT, fingerprint
from torchmx.nn import (
    HashEmbedding,
    HashEmbeddingBag,
    HashEmbeddingCollection,
    IntegerLookup,
    StringLookup,
)
from torchmx.nn._embedding import delta_form, features
from torchmx.nn._embedding.layer import HashLayer
from torchmx.nn._embedding.table import RowTable
from torchmx.nn.lookup import _Lookup
from torchmx.tables import HashTable, LookupTable, MutableHashTable, VocabularyTable
from torchmx.tables._keys import columns
from torchmx.tables._keys.convert import widens
from torchmx.tables._keys.kind import Column
from torchmx.tables._keys.queries import Queries
from torchmx.tables._saving.stored_table import StoredTable

_Module = TypeVar("_Module", bound=nn.Module)


class Portable(nn.Module):
    """Its contents are plain buffers, so it is saved, copied and moved as any module is."""

    _made_from: ClassVar[type[nn.Module] | None] = None  # If that is a user's subclass.

    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__
    __setattr__ = nn.Module.__setattr__
    _apply = nn.Module._apply
    _save_to_state_dict = nn.Module._save_to_state_dict
    _load_from_state_dict = nn.Module._load_from_state_dict
    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state
    named_modules = nn.Module.named_modules
    named_children = nn.Module.named_children

    def _fill_from(self, original: Any) -> None:
        """Called once the original's other attributes have been copied."""

    def train(self: _Module, mode: bool = True) -> _Module:
        """It stays in eval mode, since it cannot admit ids."""
        return nn.Module.train(self, False)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__}: a portable copy only looks keys up. Make this call on the "
            "original, and then call torchmx.portable again."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._made_from is None:
            return super().__reduce_ex__(protocol)
        return blank_for, (self._made_from,), self.__getstate__()  # Its class cannot be imported.


class _PortableLookupTable(Portable, LookupTable):
    _takes_fingerprints = False

    def _fill_from(self, original: Any) -> None:
        if original.key_dtype is str:
            self.key_dtype, self._takes_fingerprints = torch.int64, True

    def lookup(self, keys: Any, default_value: Any = None, pad: Any = None) -> Any:
        return super().lookup(self._checked(keys), default_value, pad)

    def contains(self, keys: Any) -> Tensor:
        return super().contains(self._checked(keys))

    def _checked(self, keys: Any) -> Any:
        return as_fingerprints(self.name, keys) if self._takes_fingerprints else keys


class _PortableTable(_PortableLookupTable, StoredTable):
    _initialized = True
    _contents: PortableEntries

    def _fill_from(self, original: StoredTable) -> None:
        super()._fill_from(original)
        keys, values = original._with_entries(lambda entries: entries.unordered())
        if isinstance(layer := original._layer and original._layer(), HashLayer):
            keys = layer._as_served(keys)
        elif self._takes_fingerprints:
            keys = fingerprint(keys)
        # An embedding's shapes stay the same as it trains, so that a server can swap constants.
        capacity = original._store.own_rows if isinstance(original, RowTable) else None
        self._contents = PortableEntries((keys, values), original._default, capacity)

    @property
    def _default(self) -> Tensor:  # type: ignore[override]
        return self._contents.default

    def initialize(self) -> None:
        """It is filled already."""

    def size(self) -> Tensor:
        return self._contents.size.clone()

    def __len__(self) -> int:
        contents = self._contents
        if torch.compiler.is_compiling():  # A graph keeps the count, which a swap would not change.
            assert_in_graph(contents.size == contents.count, "len(table) has changed. Use size().")
        return contents.count

    def export(self) -> tuple[Any, Any]:
        keys, values = self._contents.unordered()
        dtype = self._key_type
        whole = columns.kind_for(dtype).checked_queries(self.name, keys.to(self.key_dtype), dtype)
        return columns.for_users(columns.sorted_by_key((whole, values)))

    def _as_default(self, call: str, value: Any, device: torch.device) -> Tensor:
        dtype = self._contents.dtype
        if isinstance(value, Tensor) and not can_look(value) and widens(value.dtype, dtype):
            value = value.to(dtype)  # The check that it stays finite is an op of torchmx.
        return super()._as_default(call, value, device)

    def _look_up(self, keys: Column, default: Tensor | int | None) -> Tensor:
        values, found = self._look_up_and_contains(keys)
        default = values.new_full((), default) if isinstance(default, int) else default
        return values if default is None else choose(found, values, default)

    def _look_up_and_contains(self, keys: Column) -> tuple[Tensor, Tensor]:
        return self._contents.look_up(self._on_its_device(keys))

    def _contains(self, keys: Column) -> Tensor:
        return self._contents.contains(self._on_its_device(keys))

    def _where(self, found: Tensor, values: Tensor, default: Tensor) -> Tensor:
        return choose(found, values, default)

    def _on_its_device(self, keys: Column) -> Column:
        refuse_tracing_for_onnx(self.name)
        data = columns.parts_of(keys)[0]
        check_same_device(self.name, "keys", data, "the table", self._contents.keys)
        return keys


class PortableHashTable(_PortableTable, HashTable):
    pass


class PortableMutableHashTable(_PortableTable, MutableHashTable):
    insert = add = remove = reserve = clear = freeze = Portable._refuse


class PortableVocabularyTable(_PortableLookupTable, VocabularyTable):
    def _fill_from(self, original: VocabularyTable) -> None:
        super()._fill_from(original)
        self._oov = Buckets(self.num_oov_buckets, original.table._device, self._takes_fingerprints)

    def _with_buckets(self, keys: Column, ids: Tensor, unknown: Tensor) -> Tensor:
        filled: Tensor = self._oov(keys, ids, unknown, self.table.size())
        return filled


class _Tripwire(Constants):
    """ONNX has no assertion, but every runtime refuses an index that is out of range."""

    zero: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("zero", torch.zeros(2, dtype=torch.int64, device=device), False)

    def forward(self, failures: Tensor) -> Tensor:
        """0, or an error unless `failures` is 0."""
        # `cumsum` keeps inductor from moving the check into a parallel loop, where an error would
        # end the process.
        return self.zero.index_select(0, (2 * failures).expand(2)).cumsum(0)[1]


class _PortableLookup(Portable, _Lookup):
    adapt = set_vocabulary = Portable._refuse

    def _fill_from(self, original: _Lookup) -> None:
        if self.num_oov_indices == 0:
            self._tripwire = _Tripwire(original.table._device)

    def _require_known(self, indices: Tensor, tokens: Column) -> Tensor:
        unknown = (indices < 0).sum()
        if can_look(unknown) and unknown:
            return super()._require_known(indices, tokens)  # Its error names the token.
        checked: Tensor = indices + self._tripwire(unknown)
        return checked


class PortableIntegerLookup(_PortableLookup, IntegerLookup):
    pass


class PortableStringLookup(_PortableLookup, StringLookup):
    """Its tokens are fingerprints, those of `get_vocabulary` too."""

    _dtype = torch.int64  # type: ignore[assignment]

    def _fill_from(self, original: _Lookup) -> None:
        super()._fill_from(original)
        self._special = fingerprint(original._special).tolist()
        self._mask = self._special[: len(original._mask)]

    def forward(self, inputs: Any, pad: Any = None) -> Any:
        return super().forward(self.table._checked(inputs), pad)

    def _oov_slots(self, tokens: Column, unknown: Tensor) -> Tensor:
        return Word(columns.parts_of(tokens)[0].long()) % self.num_oov_indices


class _PortableHashLayer(Portable, HashLayer):
    process_group = None
    evict = auto_evict = resize = stats = delta = Portable._refuse
    # What says which delta comes next. A state that is loaded into the copy brings no clock.
    _delta_settings: dict[str, Any] | None = None
    _clock: list[int] | None = None
    _last_delta = 0

    def _fill_from(self, original: HashLayer) -> None:
        has_strings, store = original.table.key_dtype is str, original.table._store
        self._oov = Buckets(self._hashed_buckets, original.table._device, has_strings)
        if has_strings and self._padding is not None:
            self._padding = int(fingerprint(original._padding))
        self.sparse = False  # With padding, a sparse gradient needs sizes that depend on the ids.
        store.changes.note_differences()
        self._delta_settings = delta_form.settings_of(original)
        self._clock, self._last_delta = store.clock, store.changes.previous

    @property
    def _hashed_buckets(self) -> int:
        return self.num_oov_buckets

    @outside_graphs
    def apply_delta(self, delta: Mapping[str, Tensor], optimizer: Any = None) -> None:
        """Take the ids and vectors of the original's next delta. Every tensor keeps its shape."""
        if optimizer is not None:
            raise TypeError(f"{type(self).__name__}: a portable copy is not trained.")
        deltas.apply(self, delta)

    def _note_ids(self, ids: Column) -> None:
        """Those of the original, or of a delta."""

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if f"{prefix}weight" in state:
            self._clock, self._last_delta = None, 0
        nn.Module._load_from_state_dict(self, state, prefix, *rest)

    def _read_ids(self, ids: Any) -> Queries:
        return super()._read_ids(self.table._checked(ids))  # type: ignore[operator]

    def _note_read(self, rows: Tensor, vectors: Tensor, are_saved: bool = False) -> Tensor:
        return vectors

    def _rows(self, ids: Column, is_forward: bool, present: Tensor | None) -> Tensor:
        own, found = self.table._look_up_and_contains(ids)
        rows: Tensor = self._oov(ids, own, ~found, self.num_embeddings)
        return rows if self._padding is None else self._without_padding(ids, rows)


class PortableHashEmbedding(_PortableHashLayer, HashEmbedding):
    pass


class PortableHashEmbeddingBag(_PortableHashLayer, HashEmbeddingBag):
    def _pool(self, rows: Tensor, starts: Tensor, weights: Tensor | None, has_gaps: bool) -> Tensor:
        if is_exporting_to_onnx() and self.max_norm is None and self.padding_idx is None:
            return pooled(self.weight, rows, starts, weights, self.mode)
        return super()._pool(rows, starts, weights, has_gaps)


class _Kinds(Constants):
    are_strings: Tensor  # A row for each feature. A delta may bring the first ids of one.

    def __init__(self, are_strings: list[bool], device: torch.device) -> None:
        super().__init__()
        self.register_buffer("are_strings", swappable(torch.tensor(are_strings, device=device)))

    @property
    def by_feature(self) -> Tensor:
        return self.are_strings.view(len(self.are_strings), -1)


class PortableHashEmbeddingCollection(PortableHashEmbeddingBag, HashEmbeddingCollection):
    """A feature of strings takes their fingerprints, and 0 for a null."""

    _hashed_buckets = 1  # A collection picks the shared rows itself.
    _has_strings: Mapping[int, bool] = MappingProxyType({})  # For each feature that has had ids.

    def _fill_from(self, original: Any) -> None:
        super()._fill_from(original)
        self._kinds = _Kinds([x is str for x in original._dtypes], original.table._device)
        self._note_ids(original.table._store.unordered()[0])
        self._string_paddings = [
            int(fingerprint(x)) if isinstance(x, bytes) else None for x in self._paddings
        ]

    def _note_ids(self, ids: Column) -> None:
        kinds = features.kinds_in(columns.parts_of(ids)[0], len(self.features))
        self._kinds.by_feature.logical_or_(kinds[:, 1:])
        found = {i: now[1] for i, now in enumerate(kinds.tolist()) if any(now)}
        self._has_strings = {**self._has_strings, **found}

    def _check_kinds(self, given: Any) -> None:
        """Fingerprints and integers look alike."""

    def _read_feature(
        self, call: str, number: int, column: Any, device: torch.device
    ) -> features.Feature:
        dtype = self._dtypes[number] if self._width else None
        feature = features.read_feature(call, column, dtype, self._width, device)
        if feature.are_strings or self._has_strings.get(number):
            as_fingerprints(call, column)
        if self._has_strings.get(number, True) and not self._width:
            is_null = feature.ids == NULL_FINGERPRINT
            feature = feature.padded(is_null & self._kinds.by_feature[number, 0])
        if (padding := self._string_paddings[number]) is not None:
            return feature.padded(feature.ids == padding)
        if (padding := self._paddings[number]) is None:
            return feature
        return feature.padded(feature.equal_to(padding) & ~self._kinds.by_feature[number, 0])


PORTABLE_CLASSES: dict[type[nn.Module], type[Portable]] = {
    HashTable: PortableHashTable,
    MutableHashTable: PortableMutableHashTable,
    VocabularyTable: PortableVocabularyTable,
    IntegerLookup: PortableIntegerLookup,
    StringLookup: PortableStringLookup,
    HashEmbedding: PortableHashEmbedding,
    HashEmbeddingBag: PortableHashEmbeddingBag,
    HashEmbeddingCollection: PortableHashEmbeddingCollection,
}


def blank_for(original: type) -> Portable:
    """An instance of its portable class, with no attributes yet."""
    return object.__new__(_portable_class(original))


@functools.cache
def _portable_class(original: type) -> type[Portable]:
    base = next(x for x in original.__mro__ if x in PORTABLE_CLASSES)
    if original is base or original.__module__.startswith("torchmx."):
        return PORTABLE_CLASSES[base]
    # In this order, the portable class comes between the user's and ours.
    members = {"_made_from": original, "__module__": original.__module__}
    return type(f"Portable{original.__name__}", (original, PORTABLE_CLASSES[base]), members)
