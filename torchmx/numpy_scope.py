"""MXNet's switch between NumPy's shape rules and its own legacy ones."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

__all__ = ["NumpyScope"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Mode:
    def __init__(self) -> None:
        self.numpy_shape = True
        # (numpy_shape, outer) as they were when the innermost open scope began. It is kept here
        # and not on the scope, so that one scope can be entered twice, and by several threads.
        self.outer: Any = None


class _Thread(threading.local):
    def __init__(self) -> None:
        # torch.compile would not guard a default set on this class, and would drop a compiled
        # function's writes to this object. So the mode is a plain object, made here.
        self.mode = _Mode()


thread = _Thread()


def check_legacy_shape(call: str, name: str, tensor: Tensor) -> None:
    if tensor.dim() == 0 or tensor.numel() == 0:
        raise ValueError(
            f"{call}: {name} has shape {tuple(tensor.shape)}, but MXNet's legacy shape mode has no "
            "0-dim or zero-size tensors. Call it inside NumpyScope.enableNumpyShape()."
        )


def _as_flag(call: str, name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{call}: {name} must be True or False, but is {value!r}.")
    return value


def _require_function(call: str, body: object) -> None:
    if not callable(body):
        raise TypeError(f"{call}: body must be a function, but has type {type(body).__name__}.")


class NumpyScope:
    """A context manager and decorator that sets this thread's shape mode, and then restores it.

    Every thread starts with NumPy's rules, which are PyTorch's too. Under MXNet's legacy rules
    ``sample_poisson``, ``sample_multinomial`` and the shape functions refuse 0-dim and zero-size
    inputs, and a result that would be 0-dim has shape ``(1,)``. Calls to ``torch.ops`` ignore the
    mode.

    Args:
        isCompatible: True for NumPy's rules, False for the legacy ones. It is an attribute too.

    Example:
        >>> import torch, torchmx
        >>> with NumpyScope.disableNumpyShape():
        ...     torchmx.sample_multinomial(torch.tensor([0.0, 1.0]))
        tensor([1], dtype=torch.int32)
    """

    def __init__(self, isCompatible: bool) -> None:
        self.isCompatible = _as_flag("NumpyScope", "isCompatible", isCompatible)

    @staticmethod
    def isNumpyShape() -> bool:
        """Return whether this thread follows NumPy's rules."""
        return thread.mode.numpy_shape

    @staticmethod
    def setNumpyShape(flag: bool) -> bool:
        """Set the mode of this thread, and return the previous one."""
        previous = thread.mode.numpy_shape
        thread.mode.numpy_shape = _as_flag("NumpyScope.setNumpyShape", "flag", flag)
        return previous

    @staticmethod
    def enableNumpyShape() -> "NumpyScope":
        """Return a scope with NumPy's rules. Nothing changes until it is entered."""
        return NumpyScope(True)

    @staticmethod
    def disableNumpyShape() -> "NumpyScope":
        """Return a scope with the legacy rules. Nothing changes until it is entered."""
        return NumpyScope(False)

    def withScope(self, body: Callable[[], _Result]) -> _Result:
        """Call ``body`` inside the scope, and return its result."""
        _require_function("NumpyScope.withScope", body)
        # torch.compile can enter only a context manager that was made in the code it traces.
        with NumpyScope(self.isCompatible):
            return body()

    def __call__(self, body: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """Return a function that calls ``body`` inside the scope."""
        _require_function("NumpyScope", body)

        @functools.wraps(body)
        def scoped(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            return self.withScope(lambda: body(*args, **kwargs))

        return scoped

    def __enter__(self) -> "NumpyScope":
        thread.mode.outer = (NumpyScope.setNumpyShape(self.isCompatible), thread.mode.outer)
        return self

    def __exit__(self, *exception: object) -> None:
        thread.mode.numpy_shape, thread.mode.outer = thread.mode.outer

    def __repr__(self) -> str:
        return f"NumpyScope(isCompatible={self.isCompatible})"
