"""Layers."""

from torchmx.nn.embedding import HashEmbedding
from torchmx.nn.lookup import IntegerLookup, StringLookup
from torchmx.nn.poisson_noise import PoissonNoise

__all__ = ["HashEmbedding", "IntegerLookup", "PoissonNoise", "StringLookup"]
