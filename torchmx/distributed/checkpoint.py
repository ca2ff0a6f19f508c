"""A planner for ``torch.distributed.checkpoint``. It is imported apart, as that takes seconds."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from torchmx._state.live_state import STATE, LiveState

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
        for name, state in self.state_dict.items():
            saved = metadata.state_dict_metadata.get(name)
            is_packed = isinstance(state, Tensor) and (state.dtype, state.dim()) == (torch.uint8, 1)
            if is_packed and name.endswith(STATE) and type(saved) is TensorStorageMetadata:
                if isinstance(state, LiveState) and state.module() is not None:
                    self._targets[name] = state.detach()
                    state.link = None  # Its table must not take the empty bytes.
                state.set_(state.new_empty(saved.size))
        return super().create_local_plan()

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        """A table takes its state at once, as the weights do."""
        if (target := self._targets.get(read_item.dest_index.fqn)) is not None:
            target.copy_(tensor)
