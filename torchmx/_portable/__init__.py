"""Copies of tables and layers that are made of PyTorch's own ops.

convert.py        `portable`, which copies a model
survey.py         finds what a model holds, and says what cannot be converted
modules.py        the portable class of each table and layer
entries.py        a table's keys and values, and the lookup
deltas.py         applies a layer's deltas in place
perfect_hash.py   gives each key a slot of its own
buckets.py        the OOV bucket of a key
string_keys.py    fingerprints in place of strings
fingerprint.py    FarmHash's Fingerprint64
words.py          unsigned 64-bit arithmetic
pooling.py        bags, for ONNX
constants.py      tensors that casts leave alone

One graph must be right in eager mode, in inductor's C++ and in onnxruntime. So this code avoids:

- Signed overflow, which is undefined in C++.
- Integer division and `fmod`, which can reach onnxruntime as operations on floats. `%` is exact.
- `clamp`, `minimum` and `maximum` of large integers, and views as another dtype.
- Sizes that depend on the data.
"""

from torchmx._portable.convert import portable

__all__ = ["portable"]
