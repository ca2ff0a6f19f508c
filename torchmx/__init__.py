"""Fast, exact and reproducible samplers and hash tables for PyTorch."""

from torchmx import random
from torchmx._version import __version__
from torchmx.sampling import sample_multinomial, sample_poisson
from torchmx.tables import HashTable, LookupTable, TensorInitializer

__all__ = [
    "HashTable",
    "LookupTable",
    "TensorInitializer",
    "__version__",
    "random",
    "sample_multinomial",
    "sample_poisson",
]
