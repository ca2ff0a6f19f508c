"""Sampling from logits, and scoring given samples under the same filters."""

from typing import TYPE_CHECKING, Literal, TypedDict, overload

import torch
from torch import Tensor

from torchmx._arguments.convert import Dtype, Shape, require_flag, require_tensor, sampler_arguments
from torchmx._ops.logits import categorical, kept, log_probs
from torchmx._ops.logits.categorical import CALL
from torchmx._ops.logits.filters import as_filters

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "categorical_bitmask",
    "categorical_log_prob",
    "categorical_log_softmax",
    "sample_categorical",
]


class _Filters(TypedDict, total=False):
    temperature: float | Tensor
    top_k: int | Tensor | None
    top_p: float | Tensor | None
    min_p: float | Tensor | None
    bitmask: Tensor | None
    check: bool


class _Options(_Filters, total=False):
    replacement: bool
    key: Tensor | None
    generator: torch.Generator | None


@overload
def sample_categorical(
    logits: Tensor,
    shape: Shape = (),
    get_prob: Literal[False] = False,
    dtype: Dtype = None,
    **options: "Unpack[_Options]",
) -> Tensor: ...


@overload
def sample_categorical(
    logits: Tensor,
    shape: Shape = (),
    get_prob: Literal[True] = ...,
    dtype: Dtype = None,
    **options: "Unpack[_Options]",
) -> tuple[Tensor, Tensor]: ...


@overload
def sample_categorical(
    logits: Tensor,
    shape: Shape = (),
    get_prob: bool = False,
    dtype: Dtype = None,
    **options: "Unpack[_Options]",
) -> Tensor | tuple[Tensor, Tensor]: ...


def sample_categorical(
    logits: Tensor,
    shape: Shape = (),
    get_prob: bool = False,
    dtype: Dtype = None,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    bitmask: Tensor | None = None,
    replacement: bool = True,
    key: Tensor | None = None,
    generator: torch.Generator | None = None,
    check: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draw category indices from each row of ``logits``, with no softmax tensor and no sort.

    The bitmask applies first, and then the four settings in the order below, as in Hugging Face
    transformers. Each setting is a number, or a tensor that broadcasts to ``logits.shape[:-1]``.

    Args:
        logits: Floats along the last dimension, with any strides. ``-inf`` masks a category.
        shape: The draws for each row, appended to ``logits.shape[:-1]``.
        get_prob: Whether to return each draw's log-probability under the filtered distribution
            too, differentiable in ``logits``. It is float64 for float64 logits, else float32.
        dtype: A dtype that holds every index, or its name. The default is int64.
        temperature: Divides the logits. 0 takes the first of the largest.
        top_k: Keeps the ``top_k`` largest and any ties with the last of them. 0 or -1 keeps
            all.
        top_p: Keeps the fewest largest whose probability comes to ``top_p``, and at least one.
            Ties go to the lower index.
        min_p: Keeps those at least ``min_p`` times as likely as the likeliest.
        bitmask: int32 in shape ``logits.shape[:-1] + (ceil(n / 32),)``, whose leading dimensions
            broadcast. Category ``j`` is allowed if bit ``j % 32`` of word ``j // 32`` is 1.
        replacement: If false, a row's draws are distinct and in the order of drawing, and each
            log-probability is conditional on the draws before it.
        key: A key from :mod:`torchmx.random`, or one for each leading index of the batch.
        generator: Where a key comes from if none is given. The default is torch's own.
        check: Whether a bad row raises ``ValueError``: one with NaN or ``+inf``, a setting out of
            range, or too few categories left. If not, its samples are -1 or NaN, its
            log-probabilities NaN, and CUDA is never waited for.

    Returns:
        Indices of shape ``logits.shape[:-1] + shape``; with ``get_prob``, those and their
        log-probabilities.

    Example:
        >>> logits = torch.tensor([[0.0, 9.0, 1.0], [2.0, -torch.inf, 1.0]])
        >>> sample_categorical(logits, get_prob=True, top_p=0.5)
        (tensor([1, 0]), tensor([0., 0.]))
    """
    shape, dtype = sampler_arguments(CALL, "logits", logits, key, shape, dtype)
    if replacement is not True:
        require_flag(CALL, "replacement", replacement)
    t, k, p, m, bitmask = as_filters(CALL, temperature, top_k, top_p, min_p, bitmask)
    results = categorical.sample(
        logits, shape, get_prob, dtype, t, k, p, m, replacement, key, generator, check, bitmask
    )
    return (results[0], results[1]) if get_prob else results[0]


@overload
def categorical_log_prob(
    logits: Tensor,
    samples: Tensor,
    *,
    get_entropy: Literal[False] = False,
    **filters: "Unpack[_Filters]",
) -> Tensor: ...


@overload
def categorical_log_prob(
    logits: Tensor, samples: Tensor, *, get_entropy: Literal[True], **filters: "Unpack[_Filters]"
) -> tuple[Tensor, Tensor]: ...


@overload
def categorical_log_prob(
    logits: Tensor, samples: Tensor, *, get_entropy: bool, **filters: "Unpack[_Filters]"
) -> Tensor | tuple[Tensor, Tensor]: ...


def categorical_log_prob(
    logits: Tensor,
    samples: Tensor,
    *,
    get_entropy: bool = False,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    bitmask: Tensor | None = None,
    check: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """The log-probabilities of given samples, under the filters of :func:`sample_categorical`.

    Results are differentiable in ``logits`` and ``temperature``, with the kept set held fixed. The
    backward pass allocates the gradient and nothing else of that size.

    Args:
        logits: Floats along the last dimension, with any strides.
        samples: Integers in shape ``logits.shape[:-1]``, with any further dimensions. -100 is
            padding, and gives 0. One outside the kept set gives ``-inf``. Neither has a gradient.
        get_entropy: Whether to return each row's entropy too. Padding does not affect it.
        check: Whether a bad row or a sample out of range raises ``ValueError``. If not, its
            results are NaN and have no gradient, and CUDA is never waited for.

    Returns:
        Log-probabilities in the shape of ``samples``; with ``get_entropy``, those and entropies in
        shape ``logits.shape[:-1]``. They are float64 for float64 logits, else float32.

    Example:
        >>> categorical_log_prob(torch.tensor([1.0, 1.0, 0.0]), torch.tensor([0, 2, -100]), top_k=2)
        tensor([-0.6931,    -inf,  0.0000])
    """
    call = "categorical_log_prob"
    if type(logits) is not Tensor or type(samples) is not Tensor or type(get_entropy) is not bool:
        require_tensor(call, "logits", logits)
        require_tensor(call, "samples", samples)
        require_flag(call, "get_entropy", get_entropy)
    filters = as_filters(call, temperature, top_k, top_p, min_p, bitmask)
    results = log_probs.log_prob(logits, samples, get_entropy, *filters, check)
    return (results[0], results[1]) if get_entropy else results[0]


def categorical_log_softmax(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    bitmask: Tensor | None = None,
    check: bool = True,
) -> Tensor:
    """Every category's log-probability under the filters, and ``-inf`` outside the kept set.

    It is :func:`categorical_log_prob` of each category in turn, in the shape of ``logits``.

    Example:
        >>> categorical_log_softmax(torch.tensor([1.0, 1.0, 0.0]), top_k=2).exp()
        tensor([0.5000, 0.5000, 0.0000])
    """
    call = "categorical_log_softmax"
    require_tensor(call, "logits", logits)
    filters = as_filters(call, temperature, top_k, top_p, min_p, bitmask)
    return log_probs.log_softmax(logits, *filters, check)


def categorical_bitmask(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    bitmask: Tensor | None = None,
    check: bool = True,
) -> Tensor:
    """The categories that the filters of :func:`sample_categorical` keep, as a ``bitmask``.

    To score samples later under the same kept set, pass it with the new logits, the same
    ``temperature`` and no other filter. With ``check=False``, a bad row keeps nothing.

    Booleans in place of ``logits`` are packed as they are. Each row needs one that is true.

    Returns:
        int32 in shape ``logits.shape[:-1] + (ceil(n / 32),)``. Bits past ``n`` are 0.

    Example:
        >>> bin(categorical_bitmask(torch.tensor([1.0, 0.0, 3.0, 2.0]), top_k=2))
        '0b1100'
    """
    require_tensor(kept.CALL, "logits", logits)
    if logits.dtype is torch.bool:
        logits = torch.where(logits, 0.0, -torch.inf)
    filters = as_filters(kept.CALL, temperature, top_k, top_p, min_p, bitmask)
    return kept.categorical_bitmask(logits, *filters, check)
