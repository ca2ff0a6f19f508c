"""The ops of sparse training: one sums the gradients of equal rows, and two update those rows.

Each takes a sparse gradient as its parts: a vector of `rows`, and as many rows of `gradients`.
"""

import torch
from torch import Tensor

from torchmx._arguments.checks import check_dense, check_same_device
from torchmx._arguments.dtypes import FLOATS, widened
from torchmx._backend import backend_of, kernels
from torchmx._ops.registration import define_kernel
from torchmx._ops.routing import route
from torchmx._ops.tables.sets import distinct
from torchmx._ops.tables.slots import ops
from torchmx._ops.tables.sums import add_in_order


def _summed(call: str, rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """In order of first appearance. If no row repeats, the results are the arguments.

    Sums are in float32 at least: in bfloat16, a total stops growing at 256 equal terms.
    """
    check_dense(call, "rows", rows)
    check_dense(call, "gradients", gradients)
    check_same_device(call, "gradients", gradients, "rows", rows)
    if rows.dtype is not torch.int64 or gradients.dtype not in FLOATS:
        raise TypeError(
            f"{call}: rows must be int64 and gradients a float of 16 to 64 bits, but they are "
            f"{rows.dtype} and {gradients.dtype}."
        )
    if rows.dim() != 1 or gradients.shape[:1] != rows.shape:
        raise ValueError(
            f"{call}: rows must be a vector with an entry for each row of gradients, but their "
            f"shapes are {tuple(rows.shape)} and {tuple(gradients.shape)}."
        )
    found = distinct(rows, None, False, with_counts=not backend_of(rows).is_host)
    if found.sizes[0] == rows.shape[0]:
        return rows, gradients
    terms = widened(gradients.detach())
    sums = terms.new_zeros(found.sizes[0], *terms.shape[1:])
    add_in_order(sums, terms, found)
    return rows.index_select(0, found.firsts), sums


def _sum_rows(rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    own, sums = _summed("_sum_rows", rows, gradients)
    if own is rows:  # An op may not return its arguments.
        own, sums = (x.detach().clone(memory_format=torch.contiguous_format) for x in (own, sums))
    return own, sums.to(gradients.dtype)


def _fake_sums(rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    size = torch.library.get_ctx().new_dynamic_size()
    return rows.new_empty(size), gradients.new_empty(size, *gradients.shape[1:])


def _adagrad(
    weight: Tensor,
    sum: Tensor,
    rows: Tensor,
    gradients: Tensor,
    lr: float,
    eps: float,
    maximize: bool,
) -> None:
    """If `sum` has one number for each row, that accumulates the row's mean square."""
    rows, sums = _summed("Adagrad", rows, gradients)
    kernels.update_rows("Adagrad", weight, sum, None, rows, sums, lr, eps, (0, 0), maximize)


def _adam(
    weight: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rows: Tensor,
    gradients: Tensor,
    step_size: float,
    beta1: float,
    beta2: float,
    eps: float,
    maximize: bool,
) -> None:
    rows, sums = _summed("SparseAdam", rows, gradients)
    settings = step_size, eps, (beta1, beta2), maximize
    kernels.update_rows("SparseAdam", weight, exp_avg_sq, exp_avg, rows, sums, *settings)


# They wait for the device, to learn how many rows are distinct.
_WAITS = (torch.Tag.cudagraph_unsafe,)
define_kernel(
    "_sum_rows(Tensor rows, Tensor gradients) -> (Tensor, Tensor)",
    _sum_rows,
    _fake_sums,
    None,
    (torch.Tag.dynamic_output_shape, *_WAITS),
)
define_kernel(
    "_adagrad_(Tensor(a!) weight, Tensor(b!) sum, Tensor rows, Tensor gradients, float lr, "
    "float eps, bool maximize) -> ()",
    _adagrad,
    lambda *arguments: None,
    None,
    _WAITS,
)
define_kernel(
    "_sparse_adam_(Tensor(a!) weight, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, Tensor rows, "
    "Tensor gradients, float step_size, float beta1, float beta2, float eps, bool maximize) -> ()",
    _adam,
    lambda *arguments: None,
    None,
    _WAITS,
)
sum_rows = route(_sum_rows, ops._sum_rows)
adagrad_ = route(_adagrad, ops._adagrad_)
sparse_adam_ = route(_adam, ops._sparse_adam_)
