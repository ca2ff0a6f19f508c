"""How a table that owns entries is saved, loaded, copied and moved."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx.tables._columns import Schema
from torchmx.tables._entries import Entries
from torchmx.tables._state import fields_of, from_bytes, from_state, to_bytes, to_state
from torchmx.tables.base import LookupTable


class StoredTable(LookupTable):
    # The attributes that hold the entries, which a pickle replaces with their stored form.
    _HOLDERS: tuple[str, ...]

    @property
    def _schema(self) -> Schema:
        shape = () if self.value_dtype is str else tuple(self._default.shape)
        return Schema(self.key_dtype, self.value_dtype, shape)

    def _with_entries(self, use: Callable[[Entries | None], Any]) -> Any:
        """Call `use` while the entries, None if there are none yet, cannot change."""
        raise NotImplementedError

    def _replace_entries(self, entries: Entries | None, private: bool) -> None:
        """With `private`, in new holders that no other table has."""
        raise NotImplementedError

    def _state(self) -> dict[str, Tensor]:
        device = self._default.device
        state: dict[str, Tensor] = self._with_entries(lambda e: to_state(self._schema, e, device))
        return state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StoredTable":
        # Only the device that `fn` chooses is taken over: a cast would corrupt keys and values.
        device = fn(torch.empty(0, device=self._default.device)).device
        if device == self._default.device:
            return self
        if self._default.is_meta:
            # As by `to_empty`: there are no entries until some are loaded.
            entries, default = None, vars(self).pop("_default_off_meta", self._default)
        else:
            entries = self._with_entries(lambda e: None if e is None else e.to(device))
            default = self._default
        if device.type == "meta":
            self._default_off_meta = default
        self._default = default.to(device)
        self._replace_entries(entries, private=True)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._state().items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        fields = fields_of(self._schema)
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        rest = {prefix + k: v for k, v in state.items() if k not in fields}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        missing = [prefix + field for field in fields if field not in state]
        missing_keys += missing
        if not missing:
            call = f"{self.name}: loading {prefix.rstrip('.') or 'its state'}"
            assign = self._default.is_meta and local_metadata.get("assign_to_params_buffers")
            device = getattr(state["keys"], "device", None) if assign else None
            entries = from_state(call, state, self._schema, device or self._default.device)
            if assign:
                self.to_empty(device=device)
            self._replace_entries(entries, private=False)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in super().__getstate__().items() if k not in self._HOLDERS}
        tensors = {**self._state(), "default_value": state.pop("_default")}
        return {**state, "_tensors": {name: to_bytes(value) for name, value in tensors.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_tensors"})
        tensors = {name: from_bytes(*packed) for name, packed in state["_tensors"].items()}
        self._default = tensors["default_value"]
        entries = from_state(
            f"{self.name}: unpickling", tensors, self._schema, self._default.device
        )
        self._replace_entries(entries, private=True)
