"""A formula with a second formula for its gradient, and torch's ops for all other derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import on_one_device
from torchmx._ops.elementwise.formula import Formula, skipping
from torchmx._ops.shards import LocalRows, is_sharded
from torchmx._torch.modes import is_transformed, needs_derivative


class Fused:
    """Calling this with the formula's inputs and its options gives its result.

    Args:
        name: That of the formula. Its gradient's is `name_gradient`.
        inputs: Their names.
        pulled: How many of them, from the first, have their gradient in that formula.
        smooth: Takes the inputs in float64 and the options. It gives a finite tensor with the same
            derivatives as the result, made by torch's ops.
        is_wide: As for `Formula`.
    """

    def __init__(
        self,
        name: str,
        inputs: tuple[str, ...],
        pulled: int,
        smooth: Callable[..., Tensor],
        *,
        is_wide: bool = False,
    ) -> None:
        self._name, self._pulled, self._smooth = name, pulled, smooth
        self.formula = Formula(name, inputs, is_wide=is_wide, gradient=(self.save, self.backward))
        self._gradient = Formula(
            f"{name}_gradient", (*inputs, "by_result"), pulled, is_wide=is_wide
        )
        self._kernel: Callable[..., Tensor] = self.formula.kernel.call

    def __call__(self, *arguments: Any) -> Tensor:
        *inputs, options = on_one_device(arguments)
        if sharded := [x for x in inputs if is_sharded(x)]:
            size = torch.broadcast_shapes(*(x.shape for x in inputs))
            rows = LocalRows(self._name, sharded[0].expand(size), len(size))
            return rows.whole(self(*(rows.of_broadcast(x) for x in inputs), options))
        if not is_transformed():
            return self._kernel(*inputs, options)
        result = self._kernel(*(x.detach() for x in inputs), options)
        if not any(needs_derivative(x) for x in inputs):
            return result
        smooth = self._composed(inputs, options)
        return result + (smooth - smooth.detach()).to(result.dtype)

    def _composed(self, inputs: Sequence[Tensor], options: int) -> Tensor:
        return self._smooth(*(x.double() for x in inputs), options)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Tensor | None) -> None:
        ctx.options = inputs[-1]
        ctx.save_for_backward(*inputs[:-1])

    def _composed_gradients(
        self, inputs: Sequence[Tensor], wanted: Sequence[bool], options: int, pull: Tensor
    ) -> list[Tensor | None]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that an input that depends on another adds nothing to that one's gradient.
            views = [x.view_as(x) if own else x for x, own in zip(inputs, wanted, strict=True)]
            smooth = self._composed(views, options).expand(pull.shape)
        chosen = [x for x, own in zip(views, wanted, strict=True) if own]
        found = iter(
            torch.autograd.grad(
                smooth, chosen, pull.double(), create_graph=again, allow_unused=True
            )
        )
        return [next(found) if own else None for own in wanted]

    def backward(self, ctx: Any, pull: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors  # A checkpoint gives them only once.
        wanted = ctx.needs_input_grad[: len(inputs)]
        if torch.is_grad_enabled() or is_transformed() or any(wanted[self._pulled :]):
            return *self._composed_gradients(inputs, wanted, ctx.options, pull), None
        skipped = skipping(wanted[: self._pulled])
        # Never directly: `is_grads_batched` passes tensors that only the dispatcher can tell apart.
        pulls = self._gradient.kernel.op(*inputs, pull, ctx.options | skipped)
        gradients: list[Tensor | None] = [None] * (len(inputs) + 1)
        for i, each in enumerate([pulls] if self._pulled == 1 else pulls):
            if wanted[i]:
                gradients[i] = each  # Autograd sums it to the input's shape, and then rounds it.
        return tuple(gradients)
