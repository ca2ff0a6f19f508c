"""Errors of the replacements for torch's functions and classes.

Each is a `ValueError` or a `TypeError`, as all our errors are. It is also of the kind that torch
raises for the same mistake, so that a handler written for torch's version still catches it.
"""

from torch import Tensor


class BadValueError(ValueError, RuntimeError):
    """A bad value or shape, for which torch raises `RuntimeError`."""


class BadTypeError(TypeError, NotImplementedError):
    """A bad type, dtype or layout, for which torch raises `RuntimeError` or this subclass of it."""


class BadDataError(ValueError, TypeError):
    """A null or a list out of place, which is as much a wrong type as a wrong value."""


class NotATensorError(BadTypeError, AttributeError):
    """A parameter that is no tensor. torch's distributions fail as they call a method of it."""


def as_torchs(error: Exception) -> Exception:
    """The same error, of the kind that a replacement raises."""
    return (BadValueError if isinstance(error, ValueError) else BadTypeError)(str(error))


def require_parameter(call: str, name: str, value: object) -> None:
    if type(value) is not Tensor and not isinstance(value, Tensor):  # isinstance is slow.
        raise NotATensorError(
            f"{call}: {name} must be a tensor, but has type {type(value).__name__}."
        )
