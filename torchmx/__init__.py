"""Fast, exact and reproducible samplers and hash tables for PyTorch."""

from torchmx import random
from torchmx._version import __version__
from torchmx.builders import (
    reshape_likeParam,
    sample_multinomialParam,
    sample_poissonParam,
    shape_arrayParam,
)
from torchmx.numpy_scope import NumpyScope
from torchmx.sampling import sample_multinomial, sample_poisson
from torchmx.shapes import reshape_like, shape_array, size_array
from torchmx.tables import HashTable, LookupTable, TensorInitializer

__all__ = [
    "HashTable",
    "LookupTable",
    "NumpyScope",
    "TensorInitializer",
    "__version__",
    "random",
    "reshape_like",
    "reshape_likeParam",
    "sample_multinomial",
    "sample_multinomialParam",
    "sample_poisson",
    "sample_poissonParam",
    "shape_array",
    "shape_arrayParam",
    "size_array",
]
