"""Converts lists, NumPy arrays and data frame columns to one form, from which tensors are made.

parsed.py     that form: the items, their shape, and the nulls
readers.py    `read`, which picks a reader for the data; and those for pandas and data frames
objects.py    Python's lists and NumPy's arrays
arrow.py      everything with Arrow's PyCapsule interface

NumPy's own conversion would not do. It makes floats of integers with a null, which rounds the large
ones, drops the mask of a masked array, and pads every string to the longest.
"""

from torchmx._data.objects import first_item, is_row, not_text, packed
from torchmx._data.parsed import Parsed, Text, tensor_of
from torchmx._data.readers import as_tensor_of_weights, as_weights, is_array, read

__all__ = [
    "Parsed",
    "Text",
    "as_tensor_of_weights",
    "as_weights",
    "first_item",
    "is_array",
    "is_row",
    "not_text",
    "packed",
    "read",
    "tensor_of",
]
