"""Fast, exact and reproducible samplers and hash tables for PyTorch."""

import importlib
from types import ModuleType

from torchmx import distributed, distributions, nn, optim, random
from torchmx._portable import portable
from torchmx._random_sampler import RandomSampler
from torchmx._state import moved as _moved  # noqa: F401  # Pickles need it imported.
from torchmx._version import __version__
from torchmx.alias import AliasSampler, WeightedRandomSampler
from torchmx.builders import (
    reshape_likeParam,
    sample_exponentialParam,
    sample_gammaParam,
    sample_generalized_negative_binomialParam,
    sample_multinomialParam,
    sample_negative_binomialParam,
    sample_normalParam,
    sample_poissonParam,
    sample_uniformParam,
    shape_arrayParam,
)
from torchmx.categorical import (
    categorical_bitmask,
    categorical_log_prob,
    categorical_log_softmax,
    sample_categorical,
)
from torchmx.decoding import SamplingProcessor, penalize_
from torchmx.hashing import fingerprint
from torchmx.numpy_scope import NumpyScope
from torchmx.proportions import sample_beta, sample_binomial, sample_counts, sample_dirichlet
from torchmx.replacements import multinomial, poisson
from torchmx.sampling import (
    sample_exponential,
    sample_gamma,
    sample_generalized_negative_binomial,
    sample_multinomial,
    sample_negative_binomial,
    sample_normal,
    sample_poisson,
    sample_uniform,
)
from torchmx.sets import isin, unique
from torchmx.shapes import reshape_like, shape_array, size_array
from torchmx.shuffling import permutation, sample_segments
from torchmx.strings import Strings
from torchmx.tables import (
    LINE_NUMBER,
    WHOLE_LINE,
    HashTable,
    LookupTable,
    MutableHashTable,
    TensorInitializer,
    TextFileInitializer,
    VocabularyTable,
    index_table_from_file,
    reset_container,
)
from torchmx.training import dropout, sample_bernoulli, sample_integers, sample_truncated_normal

__all__ = [
    "LINE_NUMBER",
    "WHOLE_LINE",
    "AliasSampler",
    "HashTable",
    "LookupTable",
    "MutableHashTable",
    "NumpyScope",
    "RandomSampler",
    "SamplingProcessor",
    "Strings",
    "TensorInitializer",
    "TextFileInitializer",
    "VocabularyTable",
    "WeightedRandomSampler",
    "__version__",
    "categorical_bitmask",
    "categorical_log_prob",
    "categorical_log_softmax",
    "distributed",
    "distributions",
    "dropout",
    "fingerprint",
    "index_table_from_file",
    "isin",
    "multinomial",
    "nn",
    "optim",
    "penalize_",
    "permutation",
    "poisson",
    "portable",
    "random",
    "reset_container",
    "reshape_like",
    "reshape_likeParam",
    "sample_bernoulli",
    "sample_beta",
    "sample_binomial",
    "sample_categorical",
    "sample_counts",
    "sample_dirichlet",
    "sample_exponential",
    "sample_exponentialParam",
    "sample_gamma",
    "sample_gammaParam",
    "sample_generalized_negative_binomial",
    "sample_generalized_negative_binomialParam",
    "sample_integers",
    "sample_multinomial",
    "sample_multinomialParam",
    "sample_negative_binomial",
    "sample_negative_binomialParam",
    "sample_normal",
    "sample_normalParam",
    "sample_poisson",
    "sample_poissonParam",
    "sample_segments",
    "sample_truncated_normal",
    "sample_uniform",
    "sample_uniformParam",
    "shape_array",
    "shape_arrayParam",
    "size_array",
    "unique",
]


def __getattr__(name: str) -> ModuleType:
    """`transforms` imports torchvision, which only its users need."""
    if name != "transforms":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("torchmx.transforms")
