"""Layers."""

from torchmx.nn.embedding import HashEmbedding
from torchmx.nn.embedding_bag import HashEmbeddingBag
from torchmx.nn.lookup import IntegerLookup, StringLookup
from torchmx.nn.poisson_noise import PoissonNoise

__all__ = ["HashEmbedding", "HashEmbeddingBag", "IntegerLookup", "PoissonNoise", "StringLookup"]
