"""Runs kernels on tensors that torchmx._ops has checked and allocated."""

from typing import Any

from torch import Tensor

from torchmx._backend import cpu, cuda

# The tests put the emulated CUDA kernels here.
for_cpu_tensors: Any = cpu


def backend_of(tensor: Tensor) -> Any:
    return for_cpu_tensors if tensor.is_cpu else cuda.installed()
