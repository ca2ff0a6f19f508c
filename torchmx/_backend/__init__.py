"""Runs kernels on tensors that torchmx._ops has checked and allocated."""

from torchmx._backend.devices import backend_of
from torchmx._native import kernels

__all__ = ["backend_of", "kernels"]
