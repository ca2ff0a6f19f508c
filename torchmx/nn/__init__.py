"""Layers."""

from torchmx.nn.dropout import Dropout
from torchmx.nn.embedding import HashEmbedding
from torchmx.nn.embedding_bag import HashEmbeddingBag
from torchmx.nn.embedding_collection import HashEmbeddingCollection
from torchmx.nn.lookup import IntegerLookup, StringLookup
from torchmx.nn.poisson_noise import PoissonNoise

__all__ = [
    "Dropout",
    "HashEmbedding",
    "HashEmbeddingBag",
    "HashEmbeddingCollection",
    "IntegerLookup",
    "PoissonNoise",
    "StringLookup",
]
