"""Records a kernel for autograd without the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

# The `setup_context` and the `backward` of a Function whose inputs are the op's.
Gradient = tuple[Callable[..., None], Callable[..., Any]]


class Kernel(torch.autograd.Function):
    """The op's inputs come first. A separate `setup_context` would cost more than a small call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        run, (save, ctx.differentiate) = inputs[-1]
        results = run(*inputs[:-1])
        save(ctx, inputs[:-1], results)
        return results

    @staticmethod
    def backward(ctx: Any, *pulls: Any) -> Any:
        return *ctx.differentiate(ctx, *pulls), None


# Takes the op's inputs, and then a pair of its kernel and its `Gradient`. `Function.apply` would
# first prepare for torch.func, which is not active here, and that takes as long as a small call.
record = super(torch.autograd.Function, Kernel).apply
