"""Adam for the rows that a sparse gradient touches."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.tables.updates import sparse_adam_
from torchmx._torch.modes import outside_graphs
from torchmx.optim._rows import loss_of, update_rows


class SparseAdam(torch.optim.SparseAdam):
    """``torch.optim.SparseAdam``, which here updates each touched row in one fused pass.

    It has the same arguments and state, so each loads the other's ``state_dict()``. Like torch's,
    it refuses dense gradients: give the rest of the model to ``torch.optim.Adam``.

    Example:
        >>> from torchmx.nn import HashEmbedding
        >>> layer = HashEmbedding(100, 8, sparse=True)
        >>> optimizer = SparseAdam(layer.parameters(), lr=0.01)
        >>> layer([7, 10**12, 7]).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[layer.weight]["exp_avg"][:3, 0]
        tensor([0.2000, 0.1000, 0.0000])
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients, and return what ``closure`` does."""
        loss = loss_of(closure)
        self._update_all()
        return loss

    @outside_graphs
    @torch.no_grad()
    def _update_all(self) -> None:
        groups = self.param_groups
        trained = [(x, group) for group in groups for x in group["params"] if x.grad is not None]
        for weight, group in trained:
            if not weight.grad.is_sparse and group["lr"]:
                raise RuntimeError(  # It is the type of error that torch's class raises.
                    "SparseAdam does not support dense gradients, but a parameter of shape "
                    f"{tuple(weight.shape)} has one. Pass sparse=True to its layer, or give it to "
                    "torch.optim.Adam."
                )
        for weight, group in trained:
            self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state |= {"step": 0} | {x: torch.zeros_like(weight) for x in ("exp_avg", "exp_avg_sq")}
        if not gradient.is_sparse:  # `get_state_dict` has the state made by a step with lr=0.
            return
        step, (beta1, beta2) = float(state["step"]) + 1, map(float, group["betas"])
        step_size = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        settings = step_size, beta1, beta2, group["eps"], bool(group.get("maximize"))
        tensors = [weight, state["exp_avg"], state["exp_avg_sq"]]
        update_rows(sparse_adam_, tensors, gradient, *settings)
        state["step"] += 1
