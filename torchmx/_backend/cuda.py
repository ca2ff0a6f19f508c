"""Finds the CUDA library, or says why there is none."""

import functools
import importlib.util
from pathlib import Path
from types import SimpleNamespace

import torch

from torchmx._native.cuda_library import Cuda as Cuda
from torchmx._torch import compat

SERVED = "torchmx has kernels for the CPU and for NVIDIA GPUs"

# What `Cuda` asks of torch. All but `device` and `raw_stream` are about the current device.
TORCH = SimpleNamespace(
    current_device=compat.current_cuda_device,
    device=torch.cuda.device,
    empty=compat.empty_on_cuda,
    is_capturing=torch.cuda.is_current_stream_capturing,
    raw_stream=compat.raw_cuda_stream,
)


def library_path() -> str | None:
    spec = importlib.util.find_spec("torchmx._native.cuda_kernels")
    return None if spec is None else spec.origin


def build_note() -> str:
    """From setup.py: what the library was built with, or why it was not."""
    note = Path(__file__).parent.parent / "_native" / "cuda_note.txt"
    return note.read_text(encoding="utf-8") if note.exists() else "the build left no record."


def why_unusable() -> str | None:
    """What keeps torchmx from serving the devices that this torch calls cuda, if anything does."""
    if torch.version.hip:
        return f"{SERVED}, but this torch is built for AMD's ROCm. Use torchmx on CPU tensors."
    if library_path() is None:
        return (
            f"torchmx has no CUDA kernels, since {build_note()}\n"
            "Once that is mended (docs/install.md says how to get nvcc), run this in a clone:\n"
            "    TORCHMX_CUDA=1 pip install --force-reinstall --no-deps ."
        )
    return None


@functools.cache
def installed() -> Cuda:
    if reason := why_unusable():
        raise RuntimeError(reason)
    return Cuda(str(library_path()), TORCH)
