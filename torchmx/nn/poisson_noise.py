"""Photon noise as a layer."""

import contextlib
import math
import numbers

import torch
from torch import Tensor, nn

from torchmx._arguments.checks import check_numeric, place_of, subscript
from torchmx._arguments.convert import require_flag, require_tensors
from torchmx._arguments.dtypes import widened
from torchmx._arguments.keys import key_for
from torchmx._ops.elementwise import POISSON
from torchmx._torch.modes import can_look, is_eager, is_transformed

CALL = "PoissonNoise"
_SAMPLER = POISSON.called(CALL, "(x * peak)")
# A larger input is worked in slabs of this many elements, so that only the result takes memory.
# Each slab on a GPU costs a wait.
_CPU_SLAB, _GPU_SLAB = 2**19, 2**25


def as_peak(peak: object) -> float:
    if not isinstance(peak, numbers.Real):
        raise TypeError(
            f"{CALL}: peak must be a number, but is {peak!r}. For one for each image, call the "
            "layer with a tensor as peak=."
        )
    if not 0 < float(peak) < math.inf:
        raise ValueError(f"{CALL}: peak must be positive and finite, but is {peak}.")
    return float(peak)


def _aligned(peak: Tensor, x: Tensor) -> Tensor:
    """Peaks that broadcast to `x`. Where they cannot be looked at, a bad one makes a bad rate."""
    check_numeric(CALL, "peak", peak)
    sizes = zip(peak.shape, x.shape, strict=False)
    if peak.dim() > x.dim() or not all(own == size or own == 1 for own, size in sizes):
        raise ValueError(
            f"{CALL}: peak has shape {tuple(peak.shape)}, but its dimensions must be the leading "
            f"ones of x, {tuple(x.shape)}."
        )
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    peak = peak.detach().to(x.device, dtype)
    good = (peak > 0) & peak.isfinite()
    if can_look(peak) and not is_transformed() and not good.all():
        place = place_of(int(good.byte().argmin()), peak.shape)
        found = f"{subscript('peak', place)} is {peak[tuple(place)].item():.7g}"
        raise ValueError(f"{CALL}: peak must be positive and finite, but {found}.")
    return peak.where(good, math.nan).view((*peak.shape, *[1] * (x.dim() - peak.dim())))


def _divided(counts: Tensor, peak: Tensor | float) -> Tensor:
    """The correctly rounded quotient, which is the same on every device."""
    # CUDA divides by a Python number by multiplying with its reciprocal.
    divisor = peak if isinstance(peak, Tensor) else counts.new_full((), peak)
    if torch.compiler.is_compiling() and not counts.is_cpu:
        # Triton's float32 division is approximate. A float64 quotient rounds to the exact one.
        return (counts.double() / divisor.double()).to(counts.dtype)
    return counts / divisor


def _noisy(
    x: Tensor, peak: Tensor | float, clamp: bool, key: Tensor | None, is_slab: bool
) -> Tensor:
    """In float32 at least."""
    rates = (widened(x) if x.is_floating_point() else x.float()) * peak
    if is_slab:
        counts = _SAMPLER.kernel(rates, key, [], rates.dtype, True)
    else:
        counts = _SAMPLER.sample((rates,), [], rates.dtype, key, None, True)
    noisy = _divided(counts, peak)
    return noisy.clamp(max=1) if clamp else noisy


def _fill(
    out: Tensor, x: Tensor, peak: Tensor | float, clamp: bool, key: Tensor, before: int, slab: int
) -> None:
    """`before` counts the draws that one key has made already, as in csrc/base/philox.h."""
    inner = x.numel() // len(x)
    step = slab // inner
    for start in range(0, len(x), step or 1):
        rows = slice(start, start + step) if step else start
        peaks = peak[rows] if isinstance(peak, Tensor) else peak
        keys, done = (key[rows], 0) if key.dim() > 1 else (key, before + start * inner)
        if not step:
            _fill(out[rows], x[rows], peaks, clamp, keys, done, slab)
            continue
        placed = torch.cat([keys, keys.new_tensor([done])]) if done else keys
        out[rows] = _noisy(x[rows], peaks, clamp, placed, True)


def add_noise(x: Tensor, peak: Tensor | float, clamp: bool, key: Tensor | None) -> Tensor:
    """A tensor of peaks must broadcast to `x`."""
    dtype = x.dtype if x.is_floating_point() else torch.float32
    slab = _CPU_SLAB if x.is_cpu else _GPU_SLAB
    tensors = [y for y in (x, peak, key) if isinstance(y, Tensor)]
    if is_eager(*tensors) and not is_transformed() and x.numel() > slab:
        key = key_for(CALL, x.device, key, None)
        if key.shape[:-1] == x.shape[: key.dim() - 1]:
            # A clone brings the gradient.
            out = x.clone() if x.requires_grad else torch.empty_like(x, dtype=dtype)
            peaks = peak.expand(x.shape) if isinstance(peak, Tensor) else peak
            with contextlib.suppress(ValueError):  # The code below names the place.
                _fill(out.detach(), x.detach(), peaks, clamp, key, 0, slab)
                return out
    x = x.to(dtype)
    try:
        noisy = _noisy(x.detach(), peak, clamp, key, False)
    except ValueError as error:
        if not (can_look(x) and not is_transformed() and (x < 0).any()):
            raise
        advice = "Add noise before normalizing, and clamp after a bicubic resize."
        raise type(error)(f"{error} {advice}") from None
    # The first term is zero. It brings the gradient and the memory format.
    return (x - x.detach()) + noisy.to(dtype)


class PoissonNoise(nn.Module):
    """``Poisson(x * peak) / peak`` in training mode, and ``x`` itself in eval mode.

    The result has the memory format of ``x``, such as ``channels_last``, and its dtype. The
    noise for a key does not depend on that format. Integers are refused, since they do not say
    which value is white: divide a uint8 image by 255.

    The gradient passes straight through, unchanged. Without ``clamp`` that is the mean's.

    Args:
        peak: The mean number of photons at an intensity of 1. Fewer give more noise.
        clamp: Whether results stop at 1, as those of a saturated sensor do.

    Example:
        >>> import torch, torchmx
        >>> PoissonNoise(peak=4)(torch.tensor([0.0, 1.0]), key=torchmx.random.key(0))
        tensor([0.0000, 1.2500])
    """

    peak: float
    clamp: bool = False  # For pickles of release 0.1.0.

    def __init__(self, peak: float = 1.0, clamp: bool = False) -> None:
        super().__init__()
        require_flag(CALL, "clamp", clamp)
        self.peak, self.clamp = as_peak(peak), bool(clamp)

    def forward(
        self, x: Tensor, key: Tensor | None = None, *, peak: Tensor | float | None = None
    ) -> Tensor:
        """``x`` holds floats, none negative. ``key`` and ``peak`` may be given for each image."""
        if not self.training:
            return x
        require_tensors(CALL, "x", x, key)
        check_numeric(CALL, "x", x)
        if not x.is_floating_point():
            raise TypeError(
                f"{CALL}: x must hold floats, with 1 for white, but holds {x.dtype}. Pass x / 255 "
                "for a uint8 image, or x.float() for counts of photons. "
                "torchmx.transforms.PoissonNoise takes uint8 images as they are."
            )
        if key is not None and (key.is_floating_point() or not key.dim() or key.shape[-1] != 2):
            raise (TypeError if key.is_floating_point() else ValueError)(
                f"{CALL}: the second argument is a key from torchmx.random, not {key.dtype} of "
                f"shape {tuple(key.shape)}. Pass peaks as peak=. In torchvision's Compose, use "
                "torchmx.transforms.PoissonNoise."
            )
        if peak is None:
            return add_noise(x, self.peak, self.clamp, key)
        peak = _aligned(peak, x) if isinstance(peak, Tensor) else as_peak(peak)
        return add_noise(x, peak, self.clamp, key)

    def extra_repr(self) -> str:
        return f"peak={self.peak}" + ", clamp=True" * self.clamp
