"""The table that is spread over ranks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchmx._state.live_state import STATE
from torchmx._torch.modes import outside_graphs
from torchmx.distributed import _checkpoint
from torchmx.distributed._channel import Channel, in_order
from torchmx.distributed._shards import ShardedStore
from torchmx.tables.mutable import MutableHashTable


class ShardedHashTable(MutableHashTable):
    """A ``MutableHashTable`` whose keys each live on one rank of a group.

    Its methods, ``len``, ``state_dict`` and ``load_state_dict`` are collectives: every rank makes
    the same calls in the same order, each with its own keys, or with none. If one rank's input is
    bad, all raise and nothing changes. Where ranks insert one key, the highest rank wins.
    ``export`` and ``freeze`` give every rank the whole table.

    Save it with ``torch.distributed.checkpoint``. It loads at any world size.

    Args:
        key_dtype: ``torch.int32``, ``torch.int64``, ``torch.uint64`` or ``str``.
        value_dtype: Any ``torch.dtype``, or ``str``.
        default_value: The value of absent keys. Its shape is that of every value.
        group: The ranks that share the table. The default is all of them.
        device: One that the group's backend can send from. The default is torch's if the backend
            can, and otherwise the group's own: this rank's GPU, for NCCL.
        key_shape: With ``(d,)``, each row of ``d`` integers along the last dimension is one key.
    """

    _NAME = "ShardedHashTable"
    _STORE = ShardedStore
    _store: ShardedStore

    def __init__(
        self,
        key_dtype: Any,
        value_dtype: Any,
        default_value: Any,
        *,
        group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        key_shape: Sequence[int] = (),
    ) -> None:
        channel = Channel(self._NAME, group)
        device = channel.default_device() if device is None else device
        super().__init__(key_dtype, value_dtype, default_value, device=device, key_shape=key_shape)
        self._store.channel = channel

    @property
    def group(self) -> "dist.ProcessGroup | None":
        """As given."""
        return self._store.channel.group

    def local_size(self) -> Tensor:
        """Return the number of entries on this rank, as a 0-dim tensor. It is no collective."""
        return self._store.entries.size()

    def lookup(self, keys: Any, default_value: Any = None, pad: Any = None) -> Any:
        return self._together(super().lookup, keys, default_value, pad)

    def contains(self, keys: Any) -> Tensor:
        found: Tensor = self._together(super().contains, keys)
        return found

    def insert(self, keys: Any, values: Any) -> None:
        """Store ``values``. Of equal keys, the last one on the highest rank wins."""
        self._together(super().insert, keys, values)

    def add(self, keys: Any, values: Any) -> None:
        """Add ``values``, in rank order. A new key starts from its owner's default."""
        self._together(super().add, keys, values)

    def remove(self, keys: Any) -> None:
        self._together(super().remove, keys)

    def reserve(self, n: int) -> None:
        """Make room for ``n`` entries over all ranks, and keep it. The largest ``n`` counts."""
        self._together(super().reserve, n)

    def clear(self) -> None:
        self._together(super().clear)

    def size(self) -> Tensor:
        size: Tensor = self._together(super().size)
        return size

    def _together(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """In eager code, reading the arguments is part of the collective."""
        if torch.compiler.is_compiling():
            return in_order(self, call, *arguments)
        return self._store.run(call, *arguments)

    # Each rank has other entries, so there is no digest to compare, and its state is no tensor.

    def _start_digest(self, device: torch.device) -> None:
        super()._start_digest(device)
        del self._buffers[STATE]

    def _skip(self) -> None:
        pass

    _update_digest = _renew_digest = _check_digest = _skip
    _save_to_state_dict = nn.Module._save_to_state_dict

    @outside_graphs
    def get_extra_state(self) -> Any:
        return self._store.run(_checkpoint.save, self._store)

    def set_extra_state(self, state: Any) -> None:
        if self._default.is_meta:
            raise ValueError(f"{self.name}: call to_empty(device=...) before loading.")
        self._store.run(_checkpoint.load, self.name, self._store, state)

    @outside_graphs
    def extra_repr(self) -> str:
        channel, count = self._store.channel, self._local_count()
        return f"{count} entries on rank {channel.rank} of {channel.size}, {self._mapping()}"

    def __len__(self) -> int:
        return int(self.size())

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedHashTable":
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        clone._store.channel = self._store.channel.fresh()
        return clone

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            f"{self.name}: a pickle would hold only this rank's entries. Save its state with "
            "torch.distributed.checkpoint, or pickle its freeze()."
        )
