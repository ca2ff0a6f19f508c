"""What torch is doing with the code that calls us."""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchmx._native.direct import is_unobserved
from torchmx._torch import compat
from torchmx._torch.compat import Function


def is_eager(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors, and no compiler, mode or transform sees their ops."""
    return not is_compiling() and is_unobserved(tensors)


def is_transformed() -> bool:
    """Whether forward mode or torch.func is active, where `requires_grad` does not tell all."""
    return compat.in_torch_func() or compat.in_forward_mode()


def is_differentiated(x: Tensor) -> bool:
    """A trace is made once, and then runs with gradients and without."""
    return (x.requires_grad and torch.is_grad_enabled()) or is_transformed() or in_jit_trace()


def in_jit_trace() -> bool:
    return not is_compiling() and compat.in_jit_trace()


def needs_derivative(x: Tensor) -> bool:
    """As `is_differentiated`, but it takes the time to see that `vmap` alone asks for none."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    if not (is_transformed() and x.is_floating_point()):
        return in_jit_trace()
    if compat.in_forward_mode() or is_compiling() or compat.in_compiler():
        return True
    return any(level.requires_grad for level in levels_of(x))


def can_look(x: Tensor) -> bool:
    """Whether Python may branch on the values of `x`."""
    return not (
        is_compiling()
        or type(x) not in (Tensor, torch.nn.Parameter)
        or x.is_meta
        or compat.in_dispatch_mode()
        or compat.in_jit_trace()
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def is_cheap_to_read(x: Tensor) -> bool:
    """Whether a shortcut may branch on a reduction of `x`, with no wait for a device."""
    return x.is_cpu and can_look(x) and not is_transformed() and x.numel() > 0


def levels_of(x: Tensor) -> list[Tensor]:
    """Each transform of torch.func wraps a tensor once more, and records a graph of its own."""
    levels = [x]
    while (inner := torch.func.debug_unwrap(levels[-1], recurse=False)) is not levels[-1]:
        levels.append(inner)
    return levels


class _OutsideTransforms(torch.autograd.Function):
    """torch.func runs a Function's `forward` with its transforms set aside."""

    @staticmethod
    def forward(function: Callable[..., None], *arguments: Any) -> None:
        function(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(*arguments: Any) -> None:
        raise ValueError("vmap cannot map over the _extra_state of tables. Call them in a loop.")


def outside_transforms(function: Callable[..., Any], *arguments: Any) -> Any:
    """Under torch.func, even a new tensor is a wrapper whose memory cannot be read."""
    if not is_transformed():
        return function(*arguments)
    results = []
    _OutsideTransforms.apply(lambda *plain: results.append(function(*plain)), *arguments)
    return results[0]


def as_constant(function: Callable[[Any], int], argument: Any) -> int:
    """The integer that `function` computes from a constant, by ops that nothing records."""
    if torch.compiler.is_dynamo_compiling():
        from torchmx._torch.trace_time import digits_of  # Dynamo runs an import as it traces.

        return int(digits_of(function, argument))
    if is_eager():
        return function(argument)
    with compat.without_modes(), torch.device("cpu"):
        return cast(int, outside_transforms(function, argument))


def outside_graphs(function: Function) -> Function:
    """As `torch.compiler.disable`, which would import the compiler and so take seconds."""
    reason = "This call of torchmx's runs in Python. Make it outside the compiled function."
    # Wrapping it anew in each eager call would take as long as a small optimizer step.
    disabled = functools.cache(lambda: torch.compiler.disable(function, reason=reason))

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            return torch.compiler.disable(function, reason=reason)(*arguments, **keywords)
        if "torch._dynamo" in sys.modules:
            return disabled()(*arguments, **keywords)
        return function(*arguments, **keywords)

    return cast(Function, call)
