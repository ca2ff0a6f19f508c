"""How a table that owns entries is saved, loaded, copied and moved."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmx._state.live_state import as_plain
from torchmx._state.packed_module import PackedModule, finish_even_if_interrupted
from torchmx._state.packed_state import from_pickle, to_pickle
from torchmx._torch.modes import outside_graphs
from torchmx.tables._keys.columns import Pair, Schema, concatenate, kind_for
from torchmx.tables._saving import sharded_state
from torchmx.tables._saving.state import Contents, read_state, to_state
from torchmx.tables._storage.entries import Entries, build_entries, checksum_of
from torchmx.tables.base import LookupTable

# A layer puts this in place of a state that it has loaded into its table itself.
LOADED = object()


class StoredTable(LookupTable, PackedModule):
    # A subclass adds the attributes that hold its entries, which a pickle has in stored form.
    _TRANSIENT: tuple[str, ...] = (*PackedModule._TRANSIENT, "_layer")
    # A weak reference to the `TableLayer` that owns the table, if one does.
    _layer: Any = None
    _layer_settings: dict[str, Any] | None = None
    # While the table is on the meta device, the default value that it had before.
    _default_off_meta: Tensor | None = None

    @property
    def _name(self) -> str:
        return self.name

    @property
    def _schema(self) -> Schema:
        shape = kind_for(self.value_dtype).value_shape(self._default)
        return Schema(self._key_type, self.value_dtype, shape)

    @property
    def _device(self) -> torch.device:
        return self._default.device

    def _with_entries(self, use: Callable[[Entries], Any]) -> Any:
        """Call `use` while the entries cannot change. If there are none yet, return None."""
        raise NotImplementedError

    def _replace_entries(
        self, entries: Entries | None, device: torch.device, private: bool
    ) -> None:
        """With `private`, in new storage that no other table has."""
        raise NotImplementedError

    def _move(self, device: torch.device) -> None:
        entries = None if self._default.is_meta else self._with_entries(lambda x: x.to(device))
        self._put(entries, device, private=True)

    @outside_graphs
    def _put(self, entries: Entries | None, device: torch.device, private: bool = False) -> None:
        """Replace the entries with these, which are on `device`. The default value follows."""
        if device == self._device:
            return self._replace_entries(entries, device, private)
        default = self._default if self._default_off_meta is None else self._default_off_meta
        kept = default if device.type == "meta" else None
        defaults = {"_default": default.to(device), "_default_off_meta": kept}

        def move() -> None:
            self._replace_entries(entries, device, private=True)
            vars(self).update(defaults)

        finish_even_if_interrupted(move)

    def _copy_contents_of(self, other: "StoredTable") -> None:
        if other._schema == self._schema and not (self._default.is_meta or other._default.is_meta):
            self._put(other._with_entries(lambda x: x.copy(self._device)), self._device)

    def _packed(self) -> Tensor:
        def contents(entries: Entries) -> Contents:
            pair = entries.export()
            return pair, self._extras(pair)

        found = None if self._default.is_meta else self._with_entries(contents)
        pair, extras = found or (None, {})
        settings, size = self._layer_settings, self._fixed_size()
        return to_state(self._schema, pair, self._device, settings, extras, size)

    def _is_saved_alone(self, prefix: str) -> bool:
        layer = self._layer and self._layer()
        has_only_the_table = (
            layer is not None and not layer._parameters and len(layer._modules) == 1
        )
        return not prefix or (has_only_the_table and prefix == "table.")

    def _summary(self) -> tuple[int, int]:
        found = self._with_entries(lambda x: (x.count, int(checksum_of(*x.unordered()))))
        return found or (0, 0)

    def _extras(self, pair: Pair) -> dict[str, Tensor]:
        """What is saved beside these entries."""
        return {}

    def _loader(
        self, pair: Pair | None, extras: Mapping[str, Tensor], device: torch.device, private: bool
    ) -> Callable[[], None]:
        """Build the entries of a state. Returns a function that puts them in the table."""
        entries = self._built(pair, device)
        return lambda: self._put(entries, device, private)

    def set_extra_state(self, state: Any) -> None:
        if state is not LOADED:
            self._read_state(state)()

    def _read_state(self, state: Any) -> Callable[[], None]:
        """Check a state, and return its `_loader`."""
        extras: dict[str, Tensor] = {}
        layer, state = self._layer and self._layer(), as_plain(state)
        if isinstance(state, Mapping):
            pairs = sharded_state.from_parts(
                self.name, state, self._schema, range(sharded_state.PARTS)
            )
            keys, values = map(concatenate, zip(*pairs, strict=True))
            pair: Pair | None = (keys, values)
            device = self._device_for(keys.device)
        else:
            settings, read = read_state(self.name, state, self._schema)
            if layer is not None:
                layer._check_settings(settings)
            (pair, extras), device = read(), self._device_for(state.device)
        if layer is not None and pair is not None:
            layer._check_entries(pair)
        return self._loader(pair, extras, device, private=False)

    def _matches_state(self, state: Tensor) -> bool:
        settings, read = read_state(self.name, state, self._schema)
        layer = self._layer and self._layer()
        if layer is not None:
            layer._require_settings(settings)
        return self._has_the_entries(read()[0])

    def _has_the_entries(self, pair: Pair | None) -> bool:
        given = self._built(pair, self._device)
        if given is None:
            return self._with_entries(lambda own: own) is None
        return bool(self._with_entries(given.equals))

    def _settings_in(self, state: Any) -> dict[str, Any] | None:
        return None if isinstance(state, Mapping) else read_state(self.name, state, self._schema)[0]

    def _built(self, pair: Pair | None, device: torch.device) -> Entries | None:
        return pair and build_entries(self.name, pair[0].to(device), pair[1].to(device))

    @outside_graphs
    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {**state, "_default": to_pickle(self._default), "_state": to_pickle(self._packed())}

    @outside_graphs
    def __setstate__(self, state: dict[str, Any]) -> None:
        own = {name: value for name, value in state.items() if name != "_state"}
        super().__setstate__({**own, "_default": from_pickle(*state["_default"])})
        packed = from_pickle(*state["_state"])
        contents = (
            (None, {}) if packed.is_meta else read_state(self.name, packed, self._schema)[1]()
        )
        self._loader(*contents, self._device, private=True)()
