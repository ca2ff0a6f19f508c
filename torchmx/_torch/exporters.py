"""Errors for the exporters and tracers that cannot record torchmx's kernels."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchmx._torch.compat import (
    compilation,
    in_jit_trace,
    in_symbolic_trace,
    is_exporting,
)

# For each running export, its depth in calls of portable models. The keys are weak, so that an
# export which fails inside such a call leaves no count behind.
_portable_calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def is_exporting_to_onnx() -> bool:
    # Asking would import torch.onnx, which any exporter has done already.
    return (is_dynamo_compiling() or "torch.onnx" in sys.modules) and torch.onnx.is_in_onnx_export()


def refuse_recording(call: str, recorder: str) -> NoReturn:
    raise TypeError(
        f"{call}: {recorder} cannot record this call. For tables and layers, pass "
        "torchmx.portable(model) to torch.export.export, to torch.jit.trace, or to "
        "torch.onnx.export with dynamo=True."
    )


def refuse_tracing_for_onnx(call: str) -> None:
    """A portable copy is refused too: that exporter lacks some of its ops, and rounds others."""
    if not is_dynamo_compiling() and in_jit_trace() and is_exporting_to_onnx():
        refuse_recording(call, "torch.onnx.export with dynamo=False")


def refuse_symbolic_tracing(call: str) -> None:
    """For a call that gets no proxy, whose result that tracer would take for a constant."""
    if in_symbolic_trace():
        refuse_recording(call, "torch.fx.symbolic_trace")


def call_while_tracing(function: Callable[[Any], None], argument: Any) -> None:
    """Call it now. Strict export would otherwise trace the call, and drop its effect."""
    if is_dynamo_compiling():
        from torchmx._torch.trace_time import call  # Dynamo runs an import as it traces.

        call(function, argument)
    else:
        function(argument)


def forbid_kernels_in_exports(model: nn.Module) -> None:
    """What `forward` calls is known only when it runs, so `checking_exports` looks for these."""
    if _enter_portable not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_enter_portable)
        model.register_forward_hook(_leave_portable)


def _enter_portable(*arguments: Any) -> None:
    call_while_tracing(_count_portable_calls, 1)


def _leave_portable(*arguments: Any) -> None:
    call_while_tracing(_count_portable_calls, -1)


def _count_portable_calls(change: int) -> None:
    if (export := compilation()) is not None:
        _portable_calls[export] = _portable_calls.get(export, 0) + change


def checking_exports(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an op's fake kernel, which every export of that op calls."""

    @functools.wraps(fake)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if is_exporting() and (export := compilation()) and _portable_calls.get(export):
            raise ValueError(
                f"portable: forward calls torchmx::{name}, which would not run without torchmx. "
                "Only the tables and layers that the model holds are converted. Make a table an "
                "attribute of the model, use PyTorch's own function, or call it outside the model."
            )
        if is_exporting_to_onnx():
            raise ValueError(
                f"ONNX has no operator for torchmx::{name}. Export torchmx.portable(model), in "
                "which tables and layers of integers are made of PyTorch's own ops."
            )
        return fake(*arguments, **keywords)

    return checked
