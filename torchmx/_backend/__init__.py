"""Runs kernels on tensors that torchmx._ops has checked and allocated."""

from types import ModuleType

from torch import Tensor

from torchmx._backend import cpu


def backend_of(tensor: Tensor) -> ModuleType:
    return cpu
