"""A planner for ``torch.distributed.checkpoint``. It is imported apart, as that takes seconds."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan

from torchmx._core.live_state import LiveState

__all__ = ["ResizingLoadPlanner"]


class ResizingLoadPlanner(DefaultLoadPlanner):
    """Loads tables of any size, even if their states were saved as ordinary tensors.

    That happens to a state that ``async_save`` stages for a ``storage_writer``, and in
    ``torch_save_to_dcp``. The default planner then reports a size mismatch for ``_extra_state``.
    It also loads an embedding of strings that release 0.2.0 saved, which has no ``_ids_digest``.
    """

    def create_local_plan(self) -> LoadPlan:
        metadata: Any = self.metadata
        for name, state in list(self.state_dict.items()):
            saved = metadata.state_dict_metadata.get(name)
            if saved is None and name.endswith("_ids_digest"):
                del self.state_dict[name]
            is_packed = isinstance(state, Tensor) and (state.dtype, state.dim()) == (torch.uint8, 1)
            if is_packed and name.endswith("_extra_state") and type(saved) is TensorStorageMetadata:
                if isinstance(state, LiveState):
                    state.link = None  # Its table must not take the empty bytes.
                state.set_(state.new_empty(saved.size))
        return super().create_local_plan()
