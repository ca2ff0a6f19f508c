"""Adds values to the totals of their keys in order, so that floats round alike on every device."""

import torch
from torch import Tensor

from torchmx._arguments.dtypes import CODES, as_signed
from torchmx._backend import backend_of, kernels
from torchmx._backend.cpu import Cpu
from torchmx._ops.tables.sets import Distinct


def check_addable(call: str, dtype: object) -> None:
    if dtype not in CODES and dtype not in (torch.complex64, torch.complex128):
        name = "str" if dtype is str else dtype
        raise TypeError(f"{call}: the table's values are {name}, which cannot be added.")


def add_in_order(totals: Tensor, values: Tensor, keys: Distinct) -> None:
    """`totals` is contiguous, with a row for each distinct key. A GPU needs their counts."""
    if not values.numel():
        return
    if values.is_complex():
        totals, values = torch.view_as_real(totals), torch.view_as_real(values.resolve_conj())
    if isinstance(backend_of(totals), Cpu):
        kernels.add_rows(totals, values, keys.inverse, None, None)
    elif values.is_floating_point():
        order, ends = keys.inverse.argsort(stable=True), keys.counts.cumsum(0)
        kernels.add_rows(totals, values, keys.inverse, order, ends)
    else:  # Integers add up alike in any order.
        as_signed(totals).index_add_(0, keys.inverse, as_signed(values))
