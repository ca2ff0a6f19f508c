"""Optimizers that update the rows of a sparse gradient in one fused pass."""

from torchmx.optim.adagrad import Adagrad
from torchmx.optim.sparse_adam import SparseAdam

__all__ = ["Adagrad", "SparseAdam"]
