"""How a table that owns entries is saved, loaded, copied and moved."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmx._holder import Holder
from torchmx._state import from_pickle, to_pickle
from torchmx.tables import _parts
from torchmx.tables._columns import Pair, Schema, concatenate
from torchmx.tables._entries import Entries, build_entries
from torchmx.tables._state import from_state, to_state
from torchmx.tables.base import LookupTable


class StoredTable(LookupTable, Holder):
    # The attributes that hold the entries, which a pickle replaces with their stored form.
    _HOLDERS: tuple[str, ...]

    @property
    def _schema(self) -> Schema:
        shape = () if self.value_dtype is str else tuple(self._default.shape)
        return Schema(self.key_dtype, self.value_dtype, shape)

    @property
    def _device(self) -> torch.device:
        return self._default.device

    def _with_entries(self, use: Callable[[Entries], Any]) -> Any:
        """Call `use` while the entries cannot change. If there are none yet, return None."""
        raise NotImplementedError

    def _replace_entries(self, entries: Entries | None, private: bool) -> None:
        """With `private`, in new holders that no other table has."""
        raise NotImplementedError

    def _move(self, device: torch.device) -> None:
        if self._default.is_meta:
            entries, default = None, vars(self).pop("_default_off_meta", self._default)
        else:
            entries, default = self._with_entries(lambda held: held.to(device)), self._default
        if device.type == "meta":
            self._default_off_meta = default
        self._default = default.to(device)
        self._replace_entries(entries, private=True)

    def _packed(self) -> Tensor:
        pair = None if self._default.is_meta else self._with_entries(Entries.export)
        return to_state(self._schema, pair, self._device)

    def set_extra_state(self, state: Any) -> None:
        if isinstance(state, Mapping):
            pairs = _parts.from_parts(self.name, state, self._schema, range(_parts.PARTS))
            keys, values = map(concatenate, zip(*pairs, strict=True))
            self._load((keys, values), self._device_for(keys.device))
        else:
            self._load(from_state(self.name, state, self._schema), self._device_for(state.device))

    def _load(self, pair: Pair | None, device: torch.device, private: bool = False) -> None:
        entries = pair and build_entries(self.name, pair[0].to(device), pair[1].to(device))
        if device != self._device:
            self._move(device)
        self._replace_entries(entries, private)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in super().__getstate__().items() if k not in self._HOLDERS}
        return {**state, "_default": to_pickle(self._default), "_state": to_pickle(self._packed())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_state"})
        self._default, packed = from_pickle(*state["_default"]), from_pickle(*state["_state"])
        pair = None if packed.is_meta else from_state(self.name, packed, self._schema)
        self._load(pair, self._device, private=True)
