"""The CPU kernels, in each build that this processor runs."""

import importlib
import importlib.util
import os
import pkgutil

from torch import Tensor

from torchmx._native.processor import simd_paths

AVAILABLE: list[str] = [
    name for name in simd_paths() if importlib.util.find_spec(f"torchmx._native.{name}.keys")
]
if not AVAILABLE:
    raise ImportError(
        f"torchmx was built for none of {simd_paths()}, which this processor runs. "
        "Build it without TORCHMX_BUILD_SIMD."
    )
SIMD = os.environ.get("TORCHMX_SIMD") or AVAILABLE[0]
if SIMD not in AVAILABLE:
    raise ValueError(
        f"TORCHMX_SIMD is {SIMD!r}, but this build and processor run only {AVAILABLE}."
    )


class Cpu:
    """The kernels of one SIMD path."""

    is_host = True  # Whether results can be read with no wait.

    def __init__(self, simd: str) -> None:
        package = importlib.import_module(f"torchmx._native.{simd}")
        # The address of each kernel's Entry (csrc/base/launch.h).
        self.entries: dict[str, int] = {}
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            self.entries |= importlib.import_module(module.name).ENTRIES

    def can_wait(self, tensor: Tensor) -> bool:
        return True

    def note_reads(self, *tensors: Tensor) -> None:
        """Only CUDA graphs care."""
