"""Noticing that a tensor which a distribution handed out has been changed.

It can be changed through `.data` or NumPy, which no version counter sees. So it is copied as it is
handed out, and compared with that *snapshot* before each use.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.distributions.utils import lazy_property

from torchmx._torch import compat
from torchmx._torch.compat import FakeTensor
from torchmx._torch.modes import is_transformed, levels_of

# A tensor's values, and its place in autograd's graph. Plain tuples need no class to be unpickled.
Snapshot = tuple[Tensor, tuple[bool, int]]


def _graph_mark(x: Tensor) -> tuple[bool, int]:
    """Adding a bias of zeros changes no value, and yet the bias must get its gradient."""
    # Elsewhere the version says nothing that the values do not, and pickling changes it.
    if is_compiling() or not (x.grad_fn is not None or is_transformed()):
        return x.requires_grad, 0
    innermost = levels_of(x)[-1]
    return x.requires_grad, 0 if innermost.is_inference() else compat.version_of(innermost)


def snapshot(x: Tensor) -> Snapshot:
    if is_dynamo_compiling():
        # Inductor may give a clone the memory of its source, if the graph returns both.
        return x.detach().neg().neg(), _graph_mark(x)
    values = x.detach().clone()
    if type(values) is FakeTensor and type(x) is Tensor:  # `x` will outlive this export.
        with compat.without_modes():
            values = x.detach().clone()
    return values, _graph_mark(x)


def is_comparable(x: Tensor, then: Tensor) -> bool:
    return x.shape == then.shape and x.dtype is then.dtype and x.device == then.device


def same_values(x: Tensor, then: Tensor) -> Tensor:
    return (x == then) | (x.isnan() & then.isnan())


def _is_in_words(x: Tensor) -> bool:
    return x.is_contiguous() and x.nbytes % 8 == 0 and x.storage_offset() == 0


def is_unchanged(x: Tensor, seen: Snapshot | None) -> bool:
    if seen is None or _graph_mark(x) != seen[1] or not is_comparable(x, seen[0]):
        return False
    then = seen[0]
    if compat.in_torch_func():  # vmap has no rule for torch.equal.
        return bool(compat.is_all_true(same_values(x, then)))
    if 0 in x.stride() and x.stride() == then.stride():  # Expanded rows are compared once.
        once = [1 if step == 0 else size for size, step in zip(x.shape, x.stride(), strict=True)]
        x, then = (y.detach()[tuple(map(slice, once))] for y in (x, then))
    if x.numel() > 2**13 and _is_in_words(x) and _is_in_words(then):
        # Eight bytes at a time is three times as quick.
        return torch.equal(*(y.detach().view(-1).view(torch.int64) for y in (x, then)))
    return torch.equal(x, then) or bool(same_values(x, then).all())


def is_leftover(derived: Tensor, param: Tensor) -> bool:
    """Whether an earlier export left a fake tensor in a real distribution that a module holds."""
    if not isinstance(derived, FakeTensor) or isinstance(param, FakeTensor):
        return False
    return derived.fake_mode is not compat.active_fake_mode()


def expanded(seen: Snapshot | None, shape: Sequence[int]) -> Snapshot | None:
    return None if seen is None else (seen[0].expand(shape), seen[1])


class Followed(property, lazy_property):  # type: ignore[type-arg,misc]
    """A property that torch's validation leaves unread, as it does a lazy one."""

    def __set__(self, owner: Any, value: Tensor) -> None:
        """Dynamo in torch 2.11 skips a setter unless this method is in Python."""
        self.fset(owner, value)  # type: ignore[misc]
