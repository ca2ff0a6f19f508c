"""What every table does, given its own way to find keys."""

from typing import Any

import torch
from torch import Tensor, nn

from torchmx.tables._convert import as_queries, as_values, never_stored


class LookupTable(nn.Module):
    """The base class of tables: modules that map keys to values.

    Attributes:
        key_dtype: ``torch.int32``, ``torch.int64`` or ``torch.uint64``.
        value_dtype: The dtype of the values.
        default_value: The value of absent keys, a tensor with the values' dtype and shape.
        name: A label for messages.
    """

    def __init__(
        self, key_dtype: torch.dtype, blank: Tensor, default_value: Any, name: str
    ) -> None:
        super().__init__()
        self.name = name
        self.key_dtype = key_dtype
        self.value_dtype = blank.dtype
        default = as_values(name, "default_value", default_value, blank.dtype, blank.device)
        if default.shape not in ((), blank.shape):
            raise ValueError(
                f"{name}: default_value must be a scalar or have the shape of one value, "
                f"{tuple(blank.shape)}, but has shape {tuple(default.shape)}."
            )
        self.default_value = default.expand_as(blank).clone(memory_format=torch.contiguous_format)

    def lookup(self, keys: Any, default_value: Any = None) -> Tensor:
        """Return the value stored for each key, or the default if there is none.

        Args:
            keys: An integer tensor of any shape on the table's device, or an array or list.
            default_value: In place of the table's own: a scalar, one value, or one for each key.

        Returns:
            A new tensor of shape ``keys.shape + value shape``, with no gradient.

        Example:
            >>> from torchmx import HashTable, TensorInitializer
            >>> table = HashTable(TensorInitializer([7, 9], [0, 1]), default_value=-1)
            >>> table.lookup(torch.tensor([9, 8]))
            tensor([ 1, -1])
        """
        call, own = f"{self.name}.lookup", self.default_value
        keys = as_queries(call, keys, self.key_dtype, own.device)
        default = own
        if default_value is not None:
            default = as_values(call, "default_value", default_value, own.dtype, own.device)
            if default.shape not in ((), own.shape, keys.shape + own.shape):
                raise ValueError(
                    f"{call}: default_value must have shape (), {tuple(own.shape)} or "
                    f"{tuple(keys.shape + own.shape)}, but has shape {tuple(default.shape)}."
                )
        if default.dim() <= own.dim() and never_stored(keys, self.key_dtype) is None:
            return self._look_up(keys, default if default is own else default.expand_as(own))
        found = self.contains(keys).reshape(keys.shape + (1,) * own.dim())
        return torch.where(found, self._look_up(keys, own), default)

    def forward(self, keys: Any, default_value: Any = None) -> Tensor:
        """The same as :meth:`lookup`."""
        return self.lookup(keys, default_value)

    def contains(self, keys: Any) -> Tensor:
        """Return whether each key is in the table, as a bool tensor shaped like ``keys``."""
        keys = as_queries(f"{self.name}.contains", keys, self.key_dtype, self.default_value.device)
        negative = never_stored(keys, self.key_dtype)
        return self._contains(keys) if negative is None else self._contains(keys) & ~negative

    def size(self) -> Tensor:
        """Return the number of entries, as a 0-dim int64 tensor."""
        raise NotImplementedError

    def export(self) -> tuple[Tensor, Tensor]:
        """Return all keys and their values, sorted by key."""
        raise NotImplementedError

    def __len__(self) -> int:
        return int(self.size())

    def __bool__(self) -> bool:
        # `if table:` asks whether there is a table, as it does of any other module.
        return True

    def extra_repr(self) -> str:
        return f"{len(self)} entries, {self.key_dtype} -> {self.value_dtype}"

    def _look_up(self, keys: Tensor, default: Tensor) -> Tensor:
        raise NotImplementedError

    def _contains(self, keys: Tensor) -> Tensor:
        raise NotImplementedError
