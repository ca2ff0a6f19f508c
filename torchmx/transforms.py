"""Transforms for ``torchvision.transforms.v2``. Only this module needs torchvision."""

from collections.abc import Sequence
from typing import Any

import PIL.Image
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from torchmx._arguments.convert import require_flag
from torchmx._torch.modes import can_look, is_transformed
from torchmx.nn.poisson_noise import CALL, add_noise, as_peak

__all__ = ["PoissonNoise"]


def _is_image(part: Any) -> bool:
    if isinstance(part, tv_tensors.TVTensor):
        return isinstance(part, (tv_tensors.Image, tv_tensors.Video))
    return isinstance(part, (Tensor, PIL.Image.Image))


def _checked_for_clamping(image: Tensor) -> Tensor:
    """Values a little over 1 come from resizing. Those over 2 mean another scale, as 0 to 255."""
    if not can_look(image) or is_transformed():
        return image.masked_fill(image > 2, torch.nan)  # The sampler refuses NaN.
    if image.numel() and (largest := image.detach().max()) > 2:
        raise ValueError(
            f"{CALL}: a float image must hold intensities from 0 to 1, but this one reaches "
            f"{largest.item():.7g}, and clamping would turn it white. Pass scale=True to "
            "v2.ToDtype, or clamp=False here."
        )
    return image


class PoissonNoise(v2.Transform):  # type: ignore[misc]
    """Photon noise on images and videos. Labels, boxes and masks pass unchanged.

    Float images hold intensities from 0 to 1, so put this before ``Normalize``. Those of uint8, and
    PIL's of mode L or RGB, have 255 for 1 and keep their type. The noise follows torch's seed.

    Args:
        peak: The mean number of photons at an intensity of 1. From a pair ``(low, high)``, one is
            drawn uniformly for each call.
        clamp: Whether results stop at 1. Only float images can do without that. With it, a float
            image with a value over 2 is an error.
    """

    def __init__(self, peak: float | Sequence[float], clamp: bool = True) -> None:
        super().__init__()
        require_flag(CALL, "clamp", clamp)
        ends = [as_peak(x) for x in (peak if isinstance(peak, (tuple, list)) else (peak, peak))]
        if len(ends) != 2 or ends[0] > ends[1]:
            raise ValueError(f"{CALL}: peak must be a number or (low, high), but is {peak}.")
        self.peak, self.clamp = tuple(ends), bool(clamp)

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        if not any(map(_is_image, flat_inputs)):
            raise TypeError(f"{CALL}: it was given no image. For an array, put v2.ToImage() first.")
        low, high = self.peak
        return {"peak": low if low == high else low + (high - low) * torch.rand(()).item()}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if isinstance(inpt, PIL.Image.Image):
            if inpt.mode not in ("L", "RGB"):
                raise TypeError(f"{CALL}: a PIL image must have mode L or RGB, not {inpt.mode}.")
            noisy = self._noisy(v2.functional.pil_to_tensor(inpt), params["peak"])
            return v2.functional.to_pil_image(noisy, inpt.mode)
        if isinstance(inpt, (tv_tensors.Image, tv_tensors.Video)):
            noisy = self._noisy(inpt.as_subclass(Tensor), params["peak"])
            return tv_tensors.wrap(noisy, like=inpt)
        return self._noisy(inpt, params["peak"]) if _is_image(inpt) else inpt

    def _noisy(self, image: Tensor, peak: float) -> Tensor:
        if image.is_floating_point():
            image = _checked_for_clamping(image) if self.clamp else image
            return add_noise(image, peak, self.clamp, None)
        if image.dtype is not torch.uint8:
            raise TypeError(f"{CALL}: an image must hold floats or uint8, not {image.dtype}.")
        if not self.clamp:
            raise ValueError(f"{CALL}: clamp=False needs float images. Put v2.ToDtype first.")
        return add_noise(image, peak / 255, False, None).round_().clamp_(max=255).byte()
