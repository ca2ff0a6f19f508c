"""The logarithm of probabilities, with a gradient that is finite at 0 and near it.

Its slope is 1 / p, which is past the range of float16 for any p under 1.5e-5, and one infinite
gradient turns a whole row into NaN in the backward pass of a softmax. So it follows the rule of
`pulled` in csrc/elementwise/formula.h: where the gradient overflows, such a slope counts as the
largest number. Its product with the incoming gradient is never capped, as GradScaler must see that.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchmx._torch import compat
from torchmx._torch.modes import in_jit_trace, is_cheap_to_read, is_differentiated


class _CappedLog(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(probs: Tensor, dtype: torch.dtype) -> Tensor:
        return probs.log()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, torch.dtype], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.dtype = inputs[1]

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor, None]:
        (probs,), largest = ctx.saved_tensors, torch.finfo(ctx.dtype).max
        gradient = pull / probs
        is_capped = (gradient.abs() > largest) & (probs * largest < 1)
        return (pull * largest).where(is_capped, gradient), None


def _may_cap() -> bool:
    """A Function has no place in a stored program, nor under torch.func in a compiled one."""
    if compat.in_forward_mode() or in_jit_trace() or compat.is_exporting():
        return False
    return not (is_compiling() and compat.in_torch_func())


def _log_with_zeros(probs: Tensor) -> Tensor:
    """torch's own is ten times slower at 0, and a mask of bools would cost half of that."""
    sign = probs.sign()
    return torch.threshold(probs, 0, 1).log_().addcdiv_(sign - 1, sign)


def log(probs: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """It is -inf at 0, with no gradient. `dtype` is that of the leaf, if it is narrower."""
    if not is_differentiated(probs):
        is_worth_a_look = is_cheap_to_read(probs) and probs.numel() > 2000
        return _log_with_zeros(probs) if is_worth_a_look and probs.amin() == 0 else probs.log()
    dtype = dtype or probs.dtype
    if is_cheap_to_read(probs) and probs.detach().amin().item() * torch.finfo(dtype).max >= 1:
        return probs.log()
    zero = probs == 0
    positive = probs.masked_fill(zero, 1)
    logs: Tensor = _CappedLog.apply(positive, dtype) if _may_cap() else positive.log()
    return logs.masked_fill(zero, -math.inf)
