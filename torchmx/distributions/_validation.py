"""Validation as torch's classes do it. Theirs runs only if a quicker test is in doubt."""

import functools
from math import inf, nan
from typing import Any, cast

from torch import Size, Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.constraints import Constraint

from torchmx._arguments.errors import BadValueError
from torchmx._native.intervals import lies_between
from torchmx._torch import compat
from torchmx._torch.modes import is_eager

# The lowest and the highest number, one that is excluded, and whether they must be whole.
Bounds = tuple[float, float, float, bool]
_COUNTS: Bounds = 0, inf, inf, True
_NO_EVENT = Size()


@functools.lru_cache(64)
def _bounds_of(constraint: Any) -> Bounds | None:
    if type(constraint) is constraints.independent:
        return _bounds_of(constraint.base_constraint)
    if constraint is constraints.real:
        return -inf, inf, nan, False
    if constraint is constraints.nonnegative_integer:
        return _COUNTS
    low, high = getattr(constraint, "lower_bound", None), getattr(constraint, "upper_bound", inf)
    excluded = {
        constraints.greater_than: low,
        constraints.greater_than_eq: nan,
        constraints.interval: nan,
        constraints.half_open_interval: high,
    }.get(type(constraint))
    if not all(isinstance(x, (int, float)) for x in (low, high, excluded)):
        return None
    return cast(Bounds, (low, high, excluded, False))


def is_within(x: Tensor, bounds: Bounds | None) -> bool:
    return bounds is not None and lies_between(x, *bounds)


def _surely_meets(x: Tensor, constraint: Any) -> bool:
    if type(constraint) is not constraints.integer_interval:
        return is_within(x, _bounds_of(constraint))
    is_counts = type(constraint.lower_bound) is int and constraint.lower_bound == 0
    return is_counts and is_within(x, _COUNTS) and bool((x <= constraint.upper_bound).all())


def validate_parameter(distribution: Distribution, name: str, x: Tensor) -> None:
    """As torch's constructor does, but of a tensor that is not yet broadcast or rounded."""
    constraint: Constraint | None = distribution.arg_constraints.get(name)
    if constraint is None or (is_eager(x) and _surely_meets(x, constraint)):
        return
    if not compat.is_all_true(constraint.check(x)):
        raise BadValueError(
            f"Expected parameter {name} (Tensor of shape {tuple(x.shape)}) of distribution "
            f"{distribution!r} to satisfy the constraint {constraint!r}, but found invalid values:"
            f"\n{x}"
        )


def set_up(distribution: Distribution, validate_args: bool | None, **parameters: Any) -> bool:
    """Do the work of torch's constructor and return True, if the parameters are float tensors of
    one shape that are seen to be valid. A subclass may need the constructors that this skips."""
    shape = None
    for x in parameters.values():
        if not (isinstance(x, Tensor) and is_eager(x) and x.dtype.is_floating_point):
            return False
        if shape is not None and x.shape != shape:
            return False
        shape = x.shape
    if distribution._validate_args if validate_args is None else validate_args:
        for name, constraint in distribution.arg_constraints.items():
            if not is_within(parameters[name], _bounds_of(constraint)):
                return False
    vars(distribution).update(parameters, _batch_shape=shape, _event_shape=_NO_EVENT)
    if validate_args is not None:
        distribution._validate_args = validate_args
    return True


def set_up_dirichlet(distribution: Distribution, validate_args: bool | None, rows: Any) -> bool:
    if not (set_up(distribution, validate_args, concentration=rows) and rows.dim()):
        return False
    distribution._batch_shape, distribution._event_shape = rows.shape[:-1], rows.shape[-1:]
    return True


class Validated(Distribution):
    def _validate_sample(self, value: Tensor) -> None:
        if isinstance(value, Tensor) and is_eager(value) and not self._event_shape:
            sizes = zip(reversed(value.shape), reversed(self._batch_shape), strict=False)
            fits = value.shape == self._batch_shape or all(x == y or 1 in (x, y) for x, y in sizes)
            if fits and _surely_meets(value, self.support):
                return
        super()._validate_sample(value)
