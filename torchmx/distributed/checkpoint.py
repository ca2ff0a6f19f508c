"""A planner for ``torch.distributed.checkpoint``. It is imported apart, as that takes seconds."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan

__all__ = ["ResizingLoadPlanner"]


class ResizingLoadPlanner(DefaultLoadPlanner):
    """Loads tables of any size, even if their states were saved as ordinary tensors.

    That happens when a state is copied on its way to the checkpoint, as by ``async_save`` with a
    ``storage_writer``. The default planner then reports a size mismatch for ``_extra_state``.
    """

    def create_local_plan(self) -> LoadPlan:
        metadata: Any = self.metadata
        for name, state in self.state_dict.items():
            saved = metadata.state_dict_metadata.get(name)
            is_packed = type(state) is Tensor and (state.dtype, state.dim()) == (torch.uint8, 1)
            if is_packed and name.endswith("_extra_state") and type(saved) is TensorStorageMetadata:
                state.set_(state.new_empty(saved.size))
        return super().create_local_plan()
