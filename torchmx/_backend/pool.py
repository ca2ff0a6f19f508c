"""The addresses of torch's thread pool, for csrc/cpu/runtime.h."""

import ctypes

import torch

from torchmx._torch import compat

# A search of the extension module goes on into the libraries that it links, whatever this system
# calls them and wherever torch keeps them.
_torch = ctypes.CDLL(compat.EXTENSION_PATH)
try:
    PARALLEL_FOR, GET_NUM_THREADS = (
        ctypes.cast(_torch[name], ctypes.c_void_p).value
        for name in ("torch_parallel_for", "torch_get_num_threads")
    )
except AttributeError as error:
    raise ImportError(
        f"torchmx needs torch 2.11 or later, but found {torch.__version__}."
    ) from error
