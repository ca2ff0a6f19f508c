"""Which kernels a tensor goes to."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from torch import Tensor

from torchmx._backend import cpu, cuda

Backend = cpu.Cpu | cuda.Cuda

# Dispatch keys. Vendors' plug-ins, such as Ascend's, use the last.
OTHER_DEVICES = ("MPS", "XPU", "HPU", "MTIA", "PrivateUse1")

for_cpu_tensors: Backend = cpu.Cpu(cpu.SIMD)


def backend_of(tensor: Tensor) -> Backend:
    if tensor.is_cpu:
        return for_cpu_tensors
    return cuda.installed() if tensor.is_cuda else refuse(tensor)


def refuse(*arguments: object, **keywords: object) -> NoReturn:
    """Every op's kernel for `OTHER_DEVICES`."""
    tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
    device = next((x.device for x in tensors if not (x.is_cpu or x.is_cuda)), "this device")
    raise NotImplementedError(
        f"{cuda.SERVED}, but none for {device}. Keep its tables and inputs on the CPU, and "
        "move the results. torchmx.portable gives a copy of a table that is made of torch's ops."
    )


@contextlib.contextmanager
def cpu_tensors_on(backend: Backend) -> Iterator[None]:
    """For checks, which try each SIMD path in turn, and CUDA's kernels with no GPU."""
    global for_cpu_tensors
    before, for_cpu_tensors = for_cpu_tensors, backend
    try:
        yield
    finally:
        for_cpu_tensors = before
