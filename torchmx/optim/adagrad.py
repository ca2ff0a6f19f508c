"""Adagrad with a fused update for sparse gradients, and with an accumulator for each row."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad as torchs_adagrad
from torch.optim.optimizer import ParamsT

from torchmx._arguments.dtypes import FLOATS, widened
from torchmx._ops.tables.updates import adagrad_
from torchmx._torch.modes import outside_graphs
from torchmx.optim._rows import loss_of, update_rows

Group = dict[str, Any]
_SETTINGS = ("lr", "weight_decay", "lr_decay", "eps", "maximize")
_METHODS = ("foreach", "differentiable", "fused")


class Adagrad(torch.optim.Adagrad):
    """``torch.optim.Adagrad``, which here updates each row of a sparse gradient in one fused pass.

    It has the same arguments and state, so each loads the other's ``state_dict()``. Parameters
    with dense gradients go to torch's own code. As there, ``weight_decay`` is for those alone.

    Args:
        rowwise: Keep one accumulator for each row, of its mean squared gradient. It holds for
            every parameter of a group, so set it in the embeddings' group to spare the other
            layers. torch's class cannot use such a state, but this one converts torch's.

    Example:
        >>> from torchmx.nn import HashEmbedding
        >>> layer, head = HashEmbedding(100, 8, sparse=True), torch.nn.Linear(8, 1)
        >>> groups = [{"params": layer.weight, "rowwise": True}, {"params": head.parameters()}]
        >>> optimizer = Adagrad(groups, lr=0.1)
        >>> head(layer([7, 10**12, 7])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[layer.weight]["sum"].shape
        torch.Size([101, 1])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rowwise: bool = False,
    ) -> None:
        # Given the parameters, torch's class would allocate the sums that `rowwise` is to spare.
        no_parameters: list[Group] = [{"params": []}]
        super().__init__(
            no_parameters,
            lr,
            lr_decay,
            weight_decay,
            initial_accumulator_value,
            eps,
            foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        torch.optim.Optimizer.__init__(self, params, {**self.defaults, "rowwise": rowwise})

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, and make their state."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if group.get("rowwise") and (
            group["differentiable"] or any(x.is_complex() for x in group["params"])
        ):
            self.param_groups.pop()
            raise ValueError(
                "Adagrad: rowwise does not go with differentiable=True or with complex "
                "parameters. Put those in a group with rowwise=False."
            )
        for weight in group["params"]:
            self._state_of(weight, group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A group from torch's class does not say `rowwise`, and keeps the setting that it had."""
        before = vars(self).get("param_groups", ())
        super().__setstate__(state)
        for group, old in zip(self.param_groups, before, strict=False):
            group.setdefault("rowwise", old["rowwise"])
            for weight in group["params"] if group["rowwise"] else ():
                if (own := self.state.get(weight)) and math.prod(own["sum"].shape[1:]) > 1:
                    own["sum"] = _row_means(own["sum"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients, and return what ``closure`` does."""
        loss = loss_of(closure)
        self._update_all()
        return loss

    @outside_graphs
    def _update_all(self) -> None:
        trained = [
            (group, [x for x in group["params"] if x.grad is not None])
            for group in self.param_groups
        ]
        for group, weights in trained:
            if group["weight_decay"] and any(x.grad.is_sparse for x in weights):
                raise RuntimeError(  # It is the type of error that torch's class raises.
                    "Adagrad: weight_decay option is not compatible with sparse gradients. Put the "
                    "embeddings in a parameter group with weight_decay=0."
                )
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            for group, weights in trained:
                self._update_by_torch([x for x in weights if not _is_ours(x, group)], group)
                for weight in weights:
                    if _is_ours(weight, group):
                        self._update(weight, weight.grad, group)

    def _state_of(self, weight: Tensor, group: Group) -> dict[str, Any]:
        """torch's class makes it, for a stand-in that has the shape of the sum."""
        if not self.state[weight]:
            like = weight.detach()
            for dim in range(1, weight.dim() if group["rowwise"] else 0):
                like = like.narrow(dim, 0, min(weight.shape[dim], 1))
            initial = self.defaults["initial_accumulator_value"]
            maker = torch.optim.Adagrad(
                [{"params": like, "fused": group["fused"]}], initial_accumulator_value=initial
            )
            self.state[weight] = maker.state[like]
        state: dict[str, Any] = self.state[weight]
        return state

    def _update_by_torch(self, weights: list[Any], group: Group) -> None:
        if not weights:
            return
        states = [self._state_of(x, group) for x in weights]
        torchs_adagrad(
            weights,
            [x.grad for x in weights],
            [x["sum"] for x in states],
            [x["step"] for x in states],
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            has_sparse_grad=any(x.grad.is_sparse for x in weights),
            has_complex=any(x.is_complex() for x in weights),
            **{name: group[name] for name in _SETTINGS + _METHODS},
        )

    def _update(self, weight: Tensor, gradient: Tensor, group: Group) -> None:
        # With `fused=True`, GradScaler leaves it to the optimizer to skip a step or to unscale.
        if getattr(self, "found_inf", False):
            return
        if (scale := getattr(self, "grad_scale", None)) is not None:
            gradient.div_(scale.to(gradient.device))
        state = self._state_of(weight, group)
        lr = float(group["lr"]) / (1 + float(state["step"]) * group["lr_decay"])
        if gradient.is_sparse and (gradient.sparse_dim() == 1 or not group["rowwise"]):
            settings = lr, group["eps"], bool(group["maximize"])
            update_rows(adagrad_, [weight, state["sum"]], gradient, *settings)
        else:
            _update_every_row(weight, state["sum"], gradient.to_dense(), lr, group)
        state["step"] += 1


def _is_ours(weight: Any, group: Group) -> bool:
    """Whether torch's code would update it slowly, or cannot."""
    if group["rowwise"] and weight.dim() > 1:
        return True
    has_kernel = weight.dtype in FLOATS and (weight.is_cpu or weight.is_cuda)
    return bool(weight.grad.is_sparse and has_kernel and not group["differentiable"])


def _row_means(tensor: Tensor) -> Tensor:
    return tensor.mean(tuple(range(1, tensor.dim())), keepdim=True)


def _update_every_row(
    weight: Tensor, sums: Tensor, gradient: Tensor, lr: float, group: Group
) -> None:
    """Row-wise, for a dense gradient. It is made of torch's ops, which can update a DTensor."""
    gradient = widened(-gradient if group["maximize"] else gradient)
    if group["weight_decay"]:
        gradient = gradient.add(weight, alpha=group["weight_decay"])
    totals = sums + _row_means(gradient.square())
    sums.copy_(totals)
    weight.addcdiv_(gradient, totals.sqrt_().add_(group["eps"]), value=-lr)
