"""What mutable tables share whose calls are collectives."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from torchmx.distributed._channel import Channel
from torchmx.tables._storage.store import Store
from torchmx.tables.mutable import MutableHashTable

# Every collective table passes it to _keep_order, which keeps all their calls in order.
with torch.inference_mode(False):
    _TURN = torch.zeros((), dtype=torch.int64, device="cpu")


class CollectiveStore(Store):
    channel: Channel | None = None

    def together(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Run a collective. If it fails on one rank, it raises on all."""
        return self.locked(self._attend, call, arguments)

    def _attend(self, call: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        channel, device = self.channel, self.entries.slots.device
        assert channel is not None
        if device.type != "meta":  # A table on that device sends nothing.
            channel.open()
        try:
            result = call(*arguments)
            channel.close(device)
            return result
        except Exception as error:
            channel.report(error, device)
            raise
        finally:
            channel.awaited = False

    def _before_commit(self) -> None:
        if self.channel is not None:
            self.channel.close(self.entries.slots.device)


class CollectiveTable(MutableHashTable):
    """A deep copy stays in the group. A pickle cannot hold one."""

    _store: CollectiveStore

    def _together(self, call: Callable[..., Any], *arguments: Any) -> Any:
        if self._store.channel is None or torch.compiler.is_compiling():
            return self._in_turn(call, *arguments)
        return self._store.together(call, *arguments)

    def _in_turn(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """For a call that is a collective by itself."""
        if self._store.channel is None or not torch.compiler.is_compiling():
            return call(*arguments)
        # Ranks with other batch sizes compile other graphs, which must not reorder two tables.
        torch.ops.torchmx._keep_order(self._handle, _TURN)
        result = call(*arguments)
        torch.ops.torchmx._keep_order(self._handle, _TURN)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "CollectiveTable":
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(MutableHashTable.__getstate__(self), memo))
        channel = self._store.channel
        clone._store.channel = channel and channel.fresh()
        return clone
