"""Queues jobs on a GPU."""

import functools
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import graphs
from torchmx._core import compat
from torchmx._native.constants import ALL_GOOD
from torchmx._native.cuda_library import Library


def library_path() -> str | None:
    spec = importlib.util.find_spec("torchmx._native.cuda_kernels")
    return None if spec is None else spec.origin


def build_note() -> str:
    """From setup.py: what the library was built with, or why it was not."""
    note = Path(__file__).parent.parent / "_native" / "cuda_note.txt"
    return note.read_text(encoding="utf-8") if note.exists() else "the build left no record."


def why_not_built() -> str:
    return (
        f"torchmx has no CUDA kernels, since {build_note()}\n"
        "Once that is mended (docs/install.md says how to get nvcc), run this in a clone:\n"
        "    TORCHMX_CUDA=1 pip install --force-reinstall --no-deps ."
    )


_TORCH = SimpleNamespace(
    current_device=torch.cuda.current_device,
    device=torch.cuda.device,
    is_capturing=torch.cuda.is_current_stream_capturing,
    raw_stream=compat.raw_cuda_stream,
)


class Cuda:
    """The kernels of the library at `path`. `runtime` gives the current device and stream.

    Entering a device costs several microseconds, so that is done only if it is not current.
    """

    def __init__(self, path: str, runtime: Any = _TORCH) -> None:
        self._library = Library(os.fspath(path))
        self._runtime = runtime

    def can_wait(self, tensor: Tensor) -> bool:
        """Whether a result may be read on the host, which a graph being captured forbids."""
        runtime, device = self._runtime, tensor.get_device()
        if device == runtime.current_device():
            return not runtime.is_capturing()
        with runtime.device(device):
            return not runtime.is_capturing()

    def note_reads(self, *tensors: Tensor | None) -> None:
        """For the tensors of a table, which may be replaced while a graph still points to them."""
        held = [tensor for tensor in tensors if tensor is not None]
        if not self.can_wait(held[0]):
            graphs.note_captured(held)

    def queue(
        self,
        kernel: str,
        job: int,
        held: Sequence[Tensor],
        check: bool,
        of_table: Sequence[Tensor | None],
    ) -> int | None:
        """For `launch` in pyx/bindings/kernels.pyx. With `check` it waits, and only then."""
        beside, first_bad, scratch = held[0], None, None
        if of_table:
            self.note_reads(*of_table)
        if check and self.can_wait(beside):
            first_bad = beside.new_full((), ALL_GOOD, dtype=torch.int64)
        if size := self._library.scratch_size(kernel, job):
            # torch reuses it only for later work on this stream, so it can be dropped.
            scratch = beside.new_empty(size, dtype=torch.uint8)
        self._start(kernel, job, beside, first_bad, scratch)
        index = ALL_GOOD if first_bad is None else int(first_bad)
        return None if index == ALL_GOOD else index

    def _start(
        self,
        kernel: str,
        job: int,
        beside: Tensor,
        first_bad: Tensor | None,
        scratch: Tensor | None,
    ) -> None:
        runtime, device = self._runtime, beside.get_device()
        verdict = 0 if first_bad is None else first_bad.data_ptr()
        memory = 0 if scratch is None else scratch.data_ptr()
        stream = runtime.raw_stream(device)
        if device == runtime.current_device():
            return self._library.queue(kernel, job, device, stream, verdict, memory)
        with runtime.device(device):
            return self._library.queue(kernel, job, device, stream, verdict, memory)


@functools.cache
def installed() -> Cuda:
    path = library_path()
    if path is None:
        raise RuntimeError(why_not_built())
    return Cuda(path)
