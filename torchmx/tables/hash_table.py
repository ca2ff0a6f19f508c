"""The immutable table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx.tables._entries import build_entries
from torchmx.tables._state import FIELDS, from_bytes, from_state, to_bytes, to_state
from torchmx.tables.base import LookupTable
from torchmx.tables.initializers import TensorInitializer


class HashTable(LookupTable):
    """An immutable map from integer keys to values, which compiles, exports and is checkpointed.

    Args:
        initializer: The entries, which are copied. A repeated key needs equal values.
        default_value: The value of absent keys: a scalar, or a tensor shaped like one value.
        name: A label for messages.

    Example:
        >>> table = HashTable(TensorInitializer([10**12, -5], [[1, 2], [3, 4]]), default_value=0)
        >>> table(torch.tensor([-5, 6]))
        tensor([[3, 4],
                [0, 0]])
    """

    def __init__(
        self, initializer: TensorInitializer, default_value: Any, *, name: str = "HashTable"
    ) -> None:
        if not isinstance(initializer, TensorInitializer):
            raise TypeError(
                f"{name}: initializer must be a TensorInitializer, "
                f"but is a {type(initializer).__name__}."
            )
        entries = build_entries(name, initializer.keys, initializer.values)
        super().__init__(entries.key_dtype, entries.blank, default_value, name)
        self._entries = entries

    def size(self) -> Tensor:
        return self._entries.size()

    def export(self) -> tuple[Tensor, Tensor]:
        return self._entries.export()

    def __len__(self) -> int:
        return self._entries.count

    def _look_up(self, keys: Tensor, default: Tensor) -> Tensor:
        return self._entries.look_up(keys, default)

    def _contains(self, keys: Tensor) -> Tensor:
        return self._entries.contains(keys)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HashTable":
        # Only the device that `fn` chooses is taken over: a cast would corrupt keys and values.
        here = self.default_value.device
        device = fn(torch.empty(0, device=here)).device
        if device != here:
            self._entries, self.default_value = (
                self._entries.to(device),
                self.default_value.to(device),
            )
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + k: v for k, v in to_state(*self.export()).items()})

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
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        rest = {prefix + k: v for k, v in state.items() if k not in FIELDS}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        missing = [prefix + field for field in FIELDS if field not in state]
        missing_keys += missing
        if not missing:
            self._load(f"{self.name}: loading {prefix.rstrip('.') or 'its state'}", state)

    def _load(self, call: str, state: dict[str, Any]) -> None:
        keys, values = from_state(call, state, self.key_dtype, self.default_value)
        device = self.default_value.device
        self._entries = build_entries(call, keys.to(device), values.to(device))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        del state["_entries"]
        tensors = {**to_state(*self.export()), "default_value": state.pop("default_value")}
        return {**state, "_tensors": {name: to_bytes(value) for name, value in tensors.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_tensors"})
        tensors = {name: from_bytes(*packed) for name, packed in state["_tensors"].items()}
        self.default_value = tensors["default_value"]
        self._load(f"{self.name}: unpickling", tensors)
