"""The parameter of a distribution over categories, which may be assigned or changed in place.

A distribution is built from `probs` or from `logits`. That one is its *parameter*, and the other is
*derived* from it when it is first read. Either can then be changed behind our back, which
_snapshots.py notices. A distribution whose tensors nobody has read pays nothing for this.

Values that eager code passes in are only copied. They stay *raw*, not normalized, until a member
needs that, and until then the kernels work on that one copy.

Eager code looks at the outcome of a comparison, and takes the short way if nothing has changed.
Compiled code cannot branch on values, so it selects the changed rows with `torch.where`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.compiler import is_compiling, is_dynamo_compiling

from torchmx._arguments.dtypes import widened
from torchmx._arguments.errors import BadTypeError, BadValueError, require_parameter
from torchmx._ops.logarithm import log
from torchmx._ops.logits.drawn import COPIED_LOGITS
from torchmx._torch import compat
from torchmx._torch.modes import can_look, is_differentiated, is_eager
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

CALL = "Categorical"
_TORCH_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


def _where_changed(x: Tensor, then: Tensor, changed: Tensor, unchanged: Tensor) -> Tensor:
    """Rows of `changed` where `x` has changed, and of `unchanged` elsewhere."""
    if not is_comparable(x, then):
        return changed
    return unchanged.where(same_values(x, then).all(-1, keepdim=True), changed)


def _along_rows(softmax: Callable[[Tensor, int], Tensor], x: Tensor) -> Tensor:
    """torch is several times slower on rows shorter than a vector than on as many columns."""
    if is_eager(x) and x.is_cpu and x.shape[-1] < _TORCH_LANES and x.numel() > 1000:
        return softmax(x.movedim(-1, 0), 0).movedim(0, -1).contiguous()
    return softmax(x, -1)


def as_probs(x: Tensor, is_logits: bool) -> Tensor:
    """For normalized rows. `exp` would be many times slower where it underflows."""
    return _along_rows(torch.softmax, x) if is_logits else x


def normalized(x: Tensor, is_logits: bool) -> Tensor:
    """In float32 at least."""
    wide = widened(x)
    return _along_rows(torch.log_softmax, wide) if is_logits else wide / wide.sum(-1, keepdim=True)


def _is_narrow(x: Tensor) -> bool:
    """Whether the slope 1 / p of an ordinary probability can overflow its dtype."""
    return x.dtype is torch.float16


def _may_stay_raw(given: Tensor, is_logits: bool) -> bool:
    """A result from raw logits has no gradient with respect to the normalized ones. That is given
    up only where the memory matters."""
    if not is_eager(given):
        return False
    if not given.requires_grad:
        return True
    return is_logits and (given.numel() > COPIED_LOGITS or not torch.is_grad_enabled())


def _are_surely_valid(given: Tensor, is_logits: bool) -> bool:
    """A quick test that each row can be normalized."""
    if not given.numel():
        return False
    if is_logits:  # The second test allows for masks.
        return math.isfinite(given.sum().item()) or math.isfinite(
            widened(given.amax(-1)).sum().item()
        )
    least, most = widened(given).sum(-1).aminmax()
    return given.amin().item() >= 0 and least.item() > 0 and math.isfinite(most.item())


def as_logits(x: Tensor, is_logits: bool) -> Tensor:
    return x if is_logits else log(x)


def _converted(weights: Tensor, is_logits: bool, to_logits: bool) -> Tensor:
    """For drawing, so there is no gradient and no need to normalize."""
    if is_logits == to_logits:
        return weights
    return widened(weights).log() if to_logits else widened(weights).softmax(-1)


class ProbsOrLogits(distributions.Categorical):
    """torch's class, with `probs` and `logits` that follow each other. Subclasses add the rest."""

    _param: Tensor
    _from_logits: bool
    # Draws use the values as given, since normalizing rounds differently on each device. This and
    # `_wide`, the parameter before it was rounded to half precision, are None after an assignment.
    _given: Tensor | None
    _wide: Tensor | None

    # Pickles of release 0.1.0 have none of the rest, and get these defaults.
    _param_seen: Snapshot | None = None
    _derived: Tensor | None = None
    _derived_seen: Snapshot | None = None
    _derived_from: Snapshot | None = None
    # Whether the two have changed places. Draws keep to one kernel, as compiled code must.
    _swapped = False
    _is_raw = False

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = chosen_parameter(CALL, probs, logits)
        self._from_logits = probs is None
        self._is_raw = _may_stay_raw(given, probs is None)
        if self._is_raw:
            self._param, self._wide = given.clone(), None
            self._given = self._param.detach() if given.requires_grad else self._param
        else:
            wide, is_scored = (
                self._set_normalized(given),
                not self._from_logits and _is_narrow(given),
            )
            self._given = (given if is_scored else given.detach()).clone()
        self._param_seen = self._derived = None
        self._swapped = False
        self._num_events = given.shape[-1]
        self._unlist()
        distributions.Distribution.__init__(self, given.shape[:-1], validate_args=validate_args)
        self._list()
        if self._validate_args and not (
            self._is_raw and _are_surely_valid(self._given, self._from_logits)
        ):
            # Probabilities that were rounded to half precision would fail this.
            validate_parameter(self, name, self._own_normalized(False) if self._is_raw else wide)

    def _set_normalized(self, given: Tensor) -> Tensor:
        """Returns the parameter before it is rounded to half precision."""
        wide = normalized(given, self._from_logits)
        if wide.dtype is not given.dtype:
            self._param = wide.to(given.dtype)
        elif self._from_logits and is_differentiated(given):
            self._param = wide.clone()  # The gradient of log_softmax needs its result unchanged.
        else:
            self._param = wide
        self._wide, self._is_raw = wide if given.itemsize < 4 else None, False
        return wide

    def _normalize_raw(self) -> None:
        """As the constructor would have, whatever modes are active now."""
        if not self._is_raw:
            return
        if is_dynamo_compiling():
            with torch.enable_grad():
                self._set_normalized(self._param)
            return
        param = self._param
        if is_eager(param) and torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            self._set_normalized(param)  # Entering those contexts would take longer than this does.
        else:
            with compat.without_modes(), torch.inference_mode(False), torch.enable_grad():
                self._set_normalized(param)
        self._list()

    def _raw_logits(self, *others: Tensor) -> Tensor | None:
        """None unless the kernels may be called directly on them, and on these."""
        usable = self._is_raw and self._from_logits and is_eager(self._param, *others)
        return self._param if usable else None

    def _unlist(self) -> None:
        if not is_compiling():
            self.__dict__.pop("logits", None)
            self.__dict__.pop("probs", None)

    def _list(self) -> None:
        """torch's `repr`, among others, looks in `__dict__` to learn which the parameter is."""
        if not is_compiling():
            self.__dict__["logits" if self._from_logits else "probs"] = self._param

    def _adopt(self, param: Tensor, is_logits: bool) -> None:
        self._param, self._from_logits = param, is_logits
        self._given = self._wide = self._param_seen = self._derived_from = None
        self._is_raw = False
        self._batch_shape, self._num_events = param.shape[:-1], param.shape[-1]
        self._unlist()
        self._list()

    def _assign(self, name: str, param: Tensor) -> None:
        require_parameter(CALL, name, param)
        _check_parameter(CALL, name, param)
        self._adopt(param, name == "logits")
        self._derived = self._derived_seen = None
        self._swapped = False

    def _is_held(self) -> bool:
        """Whether anyone else may hold the parameter."""
        return self._given is None or self._param_seen is not None

    def _hand_out(self) -> Tensor:
        self._normalize_raw()
        if not self._is_held():
            self._param_seen = self._derived_from = snapshot(self._param)
        return self._param

    def _masked_derived(self, derived: Tensor, then: Tensor, looked: bool = False) -> Tensor:
        """If both tensors were changed, the derived one counts, less what the parameter masked."""
        if not (self._is_held() and derived.shape == then.shape == self._param.shape):
            return derived
        own, other = (-math.inf, 0.0) if self._from_logits else (0.0, -math.inf)
        masked = (self._param == own) & (then != other) & (derived != other)
        if looked and compat.is_all_true(~masked):
            return derived
        if not looked or derived.is_inference() or 0 in derived.stride():
            return derived.masked_fill(masked, other)
        # In place, so that whoever holds the tensor can change it again.
        with torch.set_grad_enabled(not derived.is_leaf):
            return derived.masked_fill_(masked, other)

    def _settle(self) -> None:
        """Make the derived tensor the parameter, if it was changed."""
        derived, seen = self._derived, self._derived_seen
        if derived is None or seen is None or is_unchanged(derived, seen):
            return
        former = self._param
        with torch.enable_grad():
            self._adopt(self._masked_derived(derived, seen[0], True), not self._from_logits)
        # Whoever holds the former parameter may yet change it.
        self._derived, self._derived_seen = former, snapshot(former)
        self._swapped = not self._swapped

    def _look(self, allowed: bool = True) -> bool:
        """Settle if the values can be seen, and say whether they can."""
        derived = self._derived
        if derived is not None and not is_dynamo_compiling() and is_leftover(derived, self._param):
            self._derived = self._derived_seen = None
        if not (allowed and can_look(self._param)):
            return False
        self._settle()
        return True

    def _own_normalized(self, looked: bool) -> Tensor:
        if self._is_raw and not is_eager(self._param):  # A traced result must not be kept.
            return normalized(self._param, self._from_logits)
        self._normalize_raw()
        param, seen = self._param, self._param_seen
        # Old pickles have `_wide` in any dtype.
        wide = self._wide if param.itemsize < 4 else None
        if not self._is_held() or (looked and is_unchanged(param, seen)):
            return param if wide is None else wide
        if wide is None or seen is None:
            return normalized(param, self._from_logits)
        # Unchanged rows keep their float32 values, but the gradient goes to the parameter.
        live = param.float()
        values = _where_changed(param, seen[0], live, wide).detach()
        return normalized(values + (live - live.detach()).nan_to_num(0), self._from_logits)

    def _current(self) -> tuple[Tensor, bool]:
        """The distribution as it is now, normalized in float32 at least, and if that is logits."""
        if self._derived is None and not self._is_held():
            return self._own_normalized(False), self._from_logits
        looked = self._look()
        own, derived, seen = self._own_normalized(looked), self._derived, self._derived_seen
        if looked or derived is None or seen is None:
            return own, self._from_logits
        is_logits = not self._from_logits
        other = normalized(self._masked_derived(derived, seen[0]), is_logits)
        pair = as_logits(other, is_logits), as_logits(own, self._from_logits)
        return _where_changed(derived, seen[0], *pair), True

    def _weights(self, may_wait: bool = True) -> tuple[Tensor, bool]:
        """What to draw from, and whether that is logits. It is not normalized."""
        if self._given is not None and self._param_seen is None and self._derived is None:
            return self._given, self._from_logits
        looked = self._look(may_wait or self._param.is_cpu)
        param, weights, seen = self._param, self._given, self._param_seen
        if weights is None:
            weights = param.detach()
        elif seen is not None and not (looked and is_unchanged(param, seen)):
            weights = _where_changed(param, seen[0], param.detach(), weights)
        to_logits = self._from_logits != self._swapped
        weights = _converted(weights, self._from_logits, to_logits)
        derived, seen = self._derived, self._derived_seen
        if looked or derived is None or seen is None:
            return weights, to_logits
        other = self._masked_derived(derived.detach(), seen[0])
        other = _converted(other, not self._from_logits, to_logits)
        return _where_changed(derived, seen[0], other, weights), to_logits

    def _narrow_weights(self) -> Tensor | None:
        """The probabilities as given, in autograd's graph, if they are float16 and unchanged."""
        if self._from_logits or not _is_narrow(self._param):
            return None
        weights = self._weights()[0]
        return weights if weights is self._given else None

    def _read(self, is_logits: bool) -> Tensor:
        looked = self._look()
        if is_logits == self._from_logits:
            return self._hand_out()
        old, seen, param = self._derived, self._derived_seen, self._param
        if old is not None and (
            not self._is_held() or (looked and is_unchanged(param, self._derived_from))
        ):
            return old
        # It is kept for later calls, which may want a gradient even if this one does not.
        with torch.enable_grad():
            own = self._own_normalized(looked)
            wide = log(own) if is_logits else as_probs(own, True)
            # The gradient of softmax needs its result unchanged.
            derived = wide.to(param.dtype, copy=not is_logits and is_differentiated(wide))
            values, mark = snapshot(derived)
            if not looked and old is not None and seen is not None:
                # Rows that were changed must stay so, and must go on looking changed.
                derived = _where_changed(old, seen[0], old, derived)
                values = _where_changed(old, seen[0], seen[0], values)
        self._derived, self._derived_seen = derived, (values, mark)
        self._derived_from = snapshot(param) if self._is_held() else None
        return derived

    def _forget(self, is_logits: bool) -> None:
        """With torch's class, `del` is how one has the derived tensor computed anew."""
        self._look()
        if is_logits != self._from_logits:
            self._derived = None

    logits = Followed(
        lambda self: self._read(True),
        lambda self, value: self._assign("logits", value),
        lambda self: self._forget(True),
    )
    probs = Followed(
        lambda self: self._read(False),
        lambda self, value: self._assign("probs", value),
        lambda self: self._forget(False),
    )

    def __copy__(self) -> "ProbsOrLogits":
        self._hand_out()  # The copy shares the parameter, so each must see the other's changes.
        new = self.__new__(type(self))
        new.__dict__.update(self.__dict__)
        return new

    def _expand_into(self, new: Any, batch_shape: Sequence[int]) -> None:
        """`new` gets views, and so follows changes in place, as torch's does."""
        self._look()
        shape = (*batch_shape, self._num_events)
        param = self._hand_out()
        new._adopt(param.expand(shape), self._from_logits)
        new._given, new._wide, new._derived = (
            None if x is None else x.expand(shape) for x in (self._given, self._wide, self._derived)
        )
        new._param_seen = expanded(self._param_seen, shape)
        new._derived_seen = expanded(self._derived_seen, shape)
        new._derived_from = expanded(self._derived_from, shape)
        new._swapped = self._swapped
        distributions.Distribution.__init__(new, new._batch_shape, validate_args=False)
        new._validate_args = self._validate_args


def chosen_parameter(call: str, probs: Tensor | None, logits: Tensor | None) -> tuple[str, Tensor]:
    """The name of the one that was given, and that one as floats."""
    name, given = ("logits", logits) if probs is None else ("probs", probs)
    if given is None or (probs is not None and logits is not None):
        raise BadValueError(f"{call}: pass either probs or logits, but not both.")
    require_parameter(call, name, given)
    if not (given.is_floating_point() or given.is_complex()):
        given = given.to(torch.get_default_dtype())
    _check_parameter(call, name, given)
    return name, given


def _check_parameter(call: str, name: str, param: Tensor) -> None:
    if param.dim() == 0:
        raise BadValueError(f"{call}: {name} must have a dimension of categories.")
    if not param.is_floating_point():
        raise BadTypeError(f"{call}: {name} must hold floats, not {param.dtype}.")
