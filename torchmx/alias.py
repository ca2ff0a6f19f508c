"""Draws from weights that are prepared once."""

import weakref
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.convert import (
    Shape,
    as_shape,
    require_tensor,
)
from torchmx._backend import graphs
from torchmx._data import as_weights
from torchmx._native.constants import SHARE_BITS
from torchmx._ops.weights import alias
from torchmx._ops.weights.alias import CALL
from torchmx._ops.weights.alias_table import build_table
from torchmx._state.packed_module import PackedModule
from torchmx._state.packed_state import pack, unpack
from torchmx._weighted_sampler import WeightedRandomSampler

__all__ = ["AliasSampler", "WeightedRandomSampler"]

WeightedRandomSampler.__module__ = __name__  # Pickles name this module, which is public.


class AliasSampler(PackedModule):
    """Draws indices with replacement from fixed weights, in constant time for each draw.

    It holds 16 bytes a category, follows ``.to(device)``, and is saved in ``state_dict()``.

    Args:
        weights: One row of finite, non-negative numbers, at least one of them positive: a tensor,
            an array, a column or a list.

    Example:
        >>> AliasSampler([0, 0, 3]).sample(4)
        tensor([2, 2, 2, 2])
    """

    _awaits_state = False  # Whether it has left the meta device, where its table was lost.

    def __init__(self, weights: Any) -> None:
        super().__init__()
        if not isinstance(weights, Tensor):
            weights = torch.as_tensor(as_weights(CALL, "weights", weights), dtype=torch.float64)
        self._table = build_table(CALL, weights)

    def sample(
        self,
        shape: Shape = (),
        *,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        """Return int64 indices of shape ``key.shape[:-1] + shape``. CUDA is never waited for.

        Args:
            shape: The draws for each key.
            key: A key from :mod:`torchmx.random`, or a tensor of them.
            generator: Where a key comes from if none is given. The default is torch's own.
            check: As in the other samplers, but the weights were checked on construction.
        """
        if self._awaits_state:
            raise ValueError(
                f"{CALL}: it was moved from the meta device, and so has no weights. Load a state "
                "with load_state_dict, or make it anew."
            )
        if key is not None:
            require_tensor(CALL, "key", key)
        shape = as_shape(CALL, shape)
        self._check_digest()
        return alias.draw(self._table, shape, key, generator)

    forward = sample

    def extra_repr(self) -> str:
        return f"categories={len(self._table)}"

    def set_extra_state(self, state: Any) -> None:
        arrays = unpack(CALL, state)
        if list(arrays) != ["table"]:
            raise ValueError(f"{CALL}: the state must hold a table, but holds {list(arrays)}.")
        table = arrays["table"]
        alias.draw(table, [0], key=table.new_zeros(2, dtype=torch.int64))  # It checks its form.
        limits = table.new_tensor([2**SHARE_BITS, len(table) - 1])
        damaged = ((table < 0) | (table > limits)).any(-1)
        if damaged.any():
            cell = int(damaged.byte().argmax())
            raise ValueError(f"{CALL}: the saved table is damaged: cell {cell} is {table[cell]}.")
        self._put(table.to(self._device_for(table.device), copy=True))

    @property
    def _device(self) -> torch.device:
        return self._table.device

    @property
    def _revision(self) -> object:
        return weakref.ref(self._table.untyped_storage())

    def _copy_contents_of(self, other: "AliasSampler") -> None:
        self._put(other._table.to(self._device))
        self._awaits_state = other._awaits_state

    def _put(self, table: Tensor) -> None:
        graphs.keep_captured(self, lambda: [self._table])
        self._table, self._awaits_state = table, False

    def _move(self, device: torch.device) -> None:
        table = self._table
        self._table = torch.zeros_like(table, device=device) if table.is_meta else table.to(device)
        self._awaits_state |= table.is_meta

    def _packed(self) -> Tensor:
        return pack({"table": self._table}, self._device)
