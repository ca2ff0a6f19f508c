"""A planner for ``torch.distributed.checkpoint``. It is imported apart, as that takes seconds."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from torchmx._ops.shards import is_sharded, own_chunk
from torchmx._state.live_state import STATE, LiveState
from torchmx.distributed._layers.chunks import state_of

__all__ = ["ResizingLoadPlanner"]


class ResizingLoadPlanner(DefaultLoadPlanner):
    """Loads tables of any size, even if their states were saved as ordinary tensors.

    That happens to a state that ``async_save`` stages for a ``storage_writer``, in
    ``torch_save_to_dcp``, and to an embedding of long strings. The default planner then reports a
    size mismatch for ``_extra_state``.
    """

    def create_local_plan(self) -> LoadPlan:
        metadata: Any = self.metadata
        self._targets: dict[str, Tensor] = {}
        for name, state in list(self.state_dict.items()):
            saved = metadata.state_dict_metadata.get(name)
            is_packed = isinstance(state, Tensor) and (state.dtype, state.dim()) == (torch.uint8, 1)
            if is_packed and name.endswith(STATE) and type(saved) is TensorStorageMetadata:
                if is_sharded(state):
                    self._resize_sharded(name, state, saved.size[0])
                    continue
                if isinstance(state, LiveState) and state.module() is not None:
                    self._targets[name] = state.detach()
                    state.link = None  # Its table must not take the empty bytes.
                state.set_(state.new_empty(saved.size))
        return super().create_local_plan()

    def _resize_sharded(self, name: str, state: Any, size: int) -> None:
        """A DTensor cannot change its size, so the entry is replaced, as that of a table is."""
        if size == len(state):
            return
        mesh = state.device_mesh
        own = torch.empty(own_chunk(size, mesh.size(), mesh.get_local_rank())[1], dtype=state.dtype)
        *path, last = self.mappings[name]
        root: Any = self.original_state_dict
        holder = functools.reduce(operator.getitem, path, root)
        holder[last] = self.state_dict[name] = state_of(own, mesh, size)
        state.to_local().zero_()  # Until `load_state_dict`, its layer must refuse to be called.

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        """A table takes its state at once, as the weights do."""
        if (target := self._targets.get(read_item.dest_index.fqn)) is not None:
            target.copy_(tensor)
