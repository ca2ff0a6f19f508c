"""TensorFlow's lookup tables, as modules."""

from torchmx.tables.base import LookupTable
from torchmx.tables.hash_table import HashTable
from torchmx.tables.initializers import TensorInitializer

__all__ = ["HashTable", "LookupTable", "TensorInitializer"]
