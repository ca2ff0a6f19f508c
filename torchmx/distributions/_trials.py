"""The parameters of trials that succeed or fail: `total_count`, and `probs` or `logits`.

The one that was given is the *parameter*. As in torch, it is the caller's tensor and is read at
each use. The other is *derived* when it is read, and becomes the parameter if it is then changed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from torchmx._arguments.errors import BadValueError
from torchmx._native.constants import FROM_LOGITS
from torchmx._ops.elementwise import log_probs
from torchmx._ops.logarithm import log
from torchmx._ops.shards import replicated_beside
from torchmx._torch.modes import can_look
from torchmx.distributions._arguments import (
    as_real,
    as_value,
    float_dtype,
    result_dtype,
)
from torchmx.distributions._drawing import Drawn
from torchmx.distributions._members import WideMembers
from torchmx.distributions._snapshots import (
    Followed,
    Snapshot,
    expanded,
    is_comparable,
    is_leftover,
    is_unchanged,
    same_values,
    snapshot,
)
from torchmx.distributions._validation import validate_parameter


def converted(x: Tensor, is_logits: bool) -> Tensor:
    """Logits as probabilities, or the reverse, in float64. Nothing is clamped."""
    wide = x.double()
    return wide.sigmoid() if is_logits else log(wide, x.dtype) - log(1 - wide, x.dtype)


class Trials(Drawn, WideMembers):
    _OPTIONS = 0  # Those of the kernel, in csrc/elementwise/trials_formulas.h.

    total_count: Tensor
    _param: Tensor
    _from_logits: bool
    _derived: Tensor | None
    _derived_seen: Snapshot | None
    _derived_from: Snapshot | None

    def _build(self, total_count: Any, probs: Any, logits: Any, validate_args: bool | None) -> None:
        call = type(self).__name__
        if (probs is None) == (logits is None):
            raise BadValueError(f"{call}: pass either probs or logits, but not both.")
        name, given = ("logits", logits) if probs is None else ("probs", probs)
        self._must_resolve = not any(
            isinstance(x, Tensor) and x.is_floating_point() for x in (given, total_count)
        )
        given = as_real(call, name, given, total_count)
        given = given.to(float_dtype(given))
        if isinstance(probs, float) and 0 < 1 - probs <= torch.finfo(given.dtype).eps / 4:
            raise BadValueError(
                f"{call}: probs is {probs}, which {given.dtype} rounds to 1. Pass logits, or a "
                "float64 tensor."
            )
        total = self._as_total(total_count, given)
        self.total_count, param = torch.broadcast_tensors(replicated_beside(total, given), given)
        self._set(param, probs is None)
        self._batch_shape, self._event_shape = param.shape, torch.Size()
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            validate_parameter(self, "total_count", total)
            validate_parameter(self, name, given)

    def _as_total(self, total_count: Any, param: Tensor) -> Tensor:
        raise NotImplementedError

    def _set(self, param: Tensor, is_logits: bool) -> None:
        self._param, self._from_logits = param, is_logits
        self._derived = self._derived_seen = self._derived_from = None
        if not is_compiling():  # torch's `repr` looks there to learn which the parameter is.
            self.__dict__.pop("probs" if is_logits else "logits", None)
            self.__dict__["logits" if is_logits else "probs"] = param

    def _assign(self, param: Any, is_logits: bool) -> None:
        name = "logits" if is_logits else "probs"
        self._set(as_real(type(self).__name__, name, param, self._param), is_logits)

    def _look(self) -> bool:
        """Adopt the derived tensor if it was changed. False if its values cannot be seen."""
        derived = self._derived
        if derived is None:
            return True
        if not is_dynamo_compiling() and is_leftover(derived, self._param):
            self._derived = None
        elif not can_look(self._param):
            return False
        elif not is_unchanged(derived, self._derived_seen):
            former = self._param
            self._set(derived, not self._from_logits)
            # Whoever holds the former parameter may yet change it.
            self._derived, self._derived_seen = former, snapshot(former)
        return True

    def _current(self) -> tuple[Tensor, bool]:
        """The parameter as it is now, and whether it is logits."""
        looked, derived, seen = self._look(), self._derived, self._derived_seen
        if looked or derived is None or seen is None:
            return self._param, self._from_logits
        if not is_comparable(derived, seen[0]):
            return derived, not self._from_logits
        is_same = same_values(derived, seen[0]).all()
        other = converted(derived.masked_fill(is_same, 0.5), not self._from_logits)
        return self._param.double().where(is_same, other), self._from_logits

    def _read(self, is_logits: bool) -> Tensor:
        looked = self._look()
        param, old, seen = self._param, self._derived, self._derived_seen
        if is_logits == self._from_logits:
            return param
        if old is not None and looked and is_unchanged(param, self._derived_from):
            return old
        # It is kept for later calls, which may want a gradient even if this one does not.
        with torch.enable_grad():
            # The gradient of a sigmoid needs its result unchanged.
            derived = converted(param, self._from_logits).to(param.dtype).clone()
            values, mark = snapshot(derived)
            if not looked and old is not None and seen is not None:
                # One that was changed must stay so, and must go on looking changed.
                is_same = same_values(old, seen[0]).all()
                derived, values = derived.where(is_same, old), values.where(is_same, seen[0])
        self._derived, self._derived_seen = derived, (values, mark)
        self._derived_from = snapshot(param)
        return derived

    def _forget(self, is_logits: bool) -> None:
        """With torch's class, `del` is how one has the derived tensor computed anew."""
        self._look()
        if is_logits != self._from_logits:
            self._derived = None

    logits = Followed(
        lambda self: self._read(True),
        lambda self, value: self._assign(value, True),
        lambda self: self._forget(True),
    )
    probs = Followed(
        lambda self: self._read(False),
        lambda self, value: self._assign(value, False),
        lambda self: self._forget(False),
    )

    def _expand_into(self, new: "Trials", batch_shape: Sequence[int]) -> None:
        """`new` gets views, and so follows changes in place, as torch's does."""
        self._look()
        shape, param = torch.Size(batch_shape), self._param
        new.total_count = self._total().expand(shape)
        new._set(param.expand(shape), self._from_logits)
        if self._derived is not None:
            new._derived = self._derived.expand(shape)
            new._derived_seen = expanded(self._derived_seen, shape)
            new._derived_from = expanded(self._derived_from, shape)
        new._batch_shape, new._event_shape = shape, torch.Size()
        new._validate_args = self._validate_args

    def _total(self) -> Tensor:
        """A number may have been assigned."""
        total = self.total_count
        return total if isinstance(total, Tensor) else self._as_total(total, self._param)

    def _dtype(self) -> torch.dtype:
        return self._param.dtype

    def log_prob(self, value: Tensor) -> Tensor:
        x, is_logits = self._current()
        count = as_value(type(self).__name__, self, value, self._param)
        options = self._OPTIONS | (FROM_LOGITS if is_logits else 0)
        scores = log_probs.trials(self._total(), x, count, options)
        return scores.to(result_dtype(self._param, count))
