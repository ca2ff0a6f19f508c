"""Where a table's entries come from."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Schema, as_column, kind_of, schema_of, unpickled
from torchmx.tables._keys.kind import Column
from torchmx.tables._keys.tuples import as_key_shape, key_type
from torchmx.tables._storage.entries import Entries, as_duplicates, build_entries


class Initializer:
    """What a table asks of its initializer."""

    @property
    def _schema(self) -> Schema:
        raise NotImplementedError

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu")

    def _read(self, call: str) -> Entries:
        raise NotImplementedError

    def _without_gaps(self) -> "Initializer":
        """One that gives a placeholder to each line number that its options leave with no key."""
        return self


class TensorInitializer(Initializer):
    """Keys and their values, given as tensors, :class:`Strings`, arrays, columns or lists.

    The table is made on the device of ``keys``, or of ``values`` if the keys are on the CPU.

    Args:
        keys: Integers or strings of any shape, or with no ``values`` a mapping from keys to values.
            Integers narrower than 32 bits are widened.
        values: A string for each key, or values of any dtype in shape ``keys.shape + value shape``.
        value_dtype: The default is that of ``values``, or for Python's floats torch's default.
            Floats may be rounded to it, and any other loss is an error.
        duplicates: For a key that is given different values: ``"error"``, or whether the
            ``"first"`` or the ``"last"`` is kept.
        key_shape: With ``(d,)``, each row of ``d`` integers along the last dimension is one key.
    """

    duplicates = "error"
    key_shape: tuple[int, ...] = ()

    def __init__(
        self,
        keys: Any,
        values: Any = None,
        *,
        value_dtype: Any = None,
        duplicates: str = "error",
        key_shape: Sequence[int] = (),
    ) -> None:
        call = "TensorInitializer"
        self.duplicates = as_duplicates(call, duplicates)
        self.key_shape = as_key_shape(call, key_shape)
        if (values is None) != isinstance(keys, Mapping):
            raise TypeError(
                f"{call}: pass keys and values, or a mapping alone. For a pandas Series that maps "
                "its index, pass series.index and series."
            )
        if values is None:
            keys, values = list(keys.keys()), list(keys.values())
        keys = as_column(call, "keys", keys, as_keys=True)
        keys = kind_of(keys).as_stored_keys(call, keys)
        if self.key_shape and isinstance(keys, torch.Tensor) and keys.shape == (0,):
            keys = keys.view(0, *self.key_shape)
        whole_keys = self._whole(keys)
        if value_dtype is None:
            values = as_column(call, "values", values)
        else:
            dtype = columns.as_column_dtype(call, "value_dtype", value_dtype)
            place = values.device if isinstance(values, torch.Tensor) else keys.device
            values = columns.kind_for(dtype).as_values(call, values, dtype, place, casts=True)
        schema_of(call, whole_keys, values)
        device = values.device if keys.device.type == "cpu" else keys.device
        self.keys, self.values = keys.to(device), values.to(device)

    def _whole(self, keys: Column) -> Any:
        dtype = key_type("TensorInitializer", columns.dtype_of(keys), self.key_shape)
        return columns.kind_for(dtype).checked_queries("TensorInitializer", keys, dtype)

    @property
    def _schema(self) -> Schema:
        return schema_of("TensorInitializer", self._whole(self.keys), self.values)

    @property
    def _device(self) -> torch.device:
        device: torch.device = self.keys.device
        return device

    def _read(self, call: str) -> Entries:
        return build_entries(call, self._whole(self.keys), self.values, None, self.duplicates)

    def __getstate__(self) -> list[Any]:
        state = [kind_of(x).to_pickle(x) for x in (self.keys, self.values)]
        if self.key_shape:
            return [*state, self.duplicates, self.key_shape]
        return state if self.duplicates == "error" else [*state, self.duplicates]

    def __setstate__(self, state: list[Any]) -> None:
        self.keys, self.values = map(unpickled, state[:2])
        self.duplicates = state[2] if len(state) > 2 else "error"
        self.key_shape = state[3] if len(state) > 3 else ()
