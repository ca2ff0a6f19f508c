"""Tensors that move with a model and export with it, but that no cast may change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# AOTInductor builds a shorter vector, or any single element, into its code, where no server could
# swap it. So what a delta may change is at least this long, or is held by `swappable`.
SHORTEST = 9


class Constants(nn.Module):
    """Its buffers follow `to(device)`. As for any table, `half()` and `type()` leave them alone."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(fn(torch.empty(0, device=tensor.device)).device)

        return super()._apply(moved, recurse)


def swappable(small: Tensor) -> Tensor:
    """With each element twice, in a matrix."""
    return small.reshape(-1, 1).repeat(1, 2)


def take(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]` for a vector of rows, by the op that onnxruntime runs fastest."""
    is_plain = table.dim() == 1 and table.dtype in (torch.int32, torch.int64, torch.float32)
    return table.gather(0, rows) if is_plain else table.index_select(0, rows)
