"""Hands tensors to native code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchmx._dtypes import CODES

MAX_DIMS = 16  # As in csrc/tensors.h.

# The data and offsets of strings.
Pair = tuple[Tensor, Tensor]


def view_of(tensor: Tensor) -> tuple[Tensor, int]:
    """A tensor with the code of its dtype, for pyx/jobs.pxd."""
    return tensor.contiguous() if tensor.dim() > MAX_DIMS else tensor, CODES[tensor.dtype]


def packed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def packed_pair(strings: Pair | None) -> Pair | None:
    return None if strings is None else (strings[0].contiguous(), strings[1].contiguous())


def either_view(keys: Tensor | Pair) -> tuple[Pair | None, tuple[Tensor, int] | None]:
    return (None, view_of(keys)) if isinstance(keys, Tensor) else (packed_pair(keys), None)


class CategoricalJob(NamedTuple):
    """As in csrc/categorical_rule.h. Each setting has the batch's shape, or is None."""

    logits: Tensor
    key: Tensor
    out: Tensor
    settings: Sequence[Tensor | None] = (None,) * 4
    log_probs: Tensor | None = None
    cuts: Tensor | None = None
    replacement: bool = False
    weighted: bool = False

    def arguments(self) -> tuple[Any, ...]:
        settings = [None if setting is None else view_of(setting) for setting in self.settings]
        inputs = (view_of(self.logits), settings, packed(self.key))
        outputs = (view_of(self.out), self.log_probs, self.cuts)
        return *inputs, *outputs, self.replacement, self.weighted
