"""Layers."""

from torchmx.nn.embedding import HashEmbedding
from torchmx.nn.lookup import IntegerLookup, StringLookup

__all__ = ["HashEmbedding", "IntegerLookup", "StringLookup"]
