"""llama.cpp's samplers as a rival, called through its C interface with no model.

The library is looked for beside `llama-cli`, as conda-forge's package `llama.cpp` installs it.
"""

import ctypes
import functools
import shutil
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import numpy as np
from torch import Tensor

TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class ChainParams(ctypes.Structure):
    _fields_ = (("no_perf", c_bool),)


class TokenDataArray(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


# The arguments of each `llama_sampler_*` that is used. Those that return anything give a pointer.
SIGNATURES = {
    "chain_init": [ChainParams],
    "chain_add": [c_void_p, c_void_p],
    "init_greedy": [],
    "init_dist": [c_uint32],
    "init_top_k": [c_int32],
    "init_top_p": [c_float, c_size_t],
    "apply": [c_void_p, ctypes.POINTER(TokenDataArray)],
}


@functools.cache
def library() -> ctypes.CDLL | None:
    program = shutil.which("llama-cli")
    paths = sorted(Path(program).resolve().parents[1].glob("lib/libllama.so")) if program else []
    if not paths:
        return None
    loaded = ctypes.CDLL(str(paths[0]))
    for name, arguments in SIGNATURES.items():
        function = getattr(loaded, f"llama_sampler_{name}")
        function.argtypes, function.restype = arguments, c_void_p
    return loaded


def rivals(
    logits: Tensor, temperature: float = 1, top_k: int = 0, top_p: float = 1, **others: object
) -> dict[str, Callable[[], list[int]]]:
    """A call that draws a token from each row, or none if llama.cpp is absent or cannot do that."""
    llama = library()
    if llama is None or others or temperature not in (0, 1) or not logits.is_cpu:
        return {}
    filters = [llama.llama_sampler_init_top_k(top_k)] if top_k else []
    filters += [llama.llama_sampler_init_top_p(top_p, 1)] if top_p < 1 else []
    last = llama.llama_sampler_init_dist(0) if temperature else llama.llama_sampler_init_greedy()
    chain = llama.llama_sampler_chain_init(ChainParams(no_perf=True))
    for sampler in (*filters, last):
        llama.llama_sampler_chain_add(chain, sampler)
    rows, candidates = logits.numpy(), np.zeros(logits.shape[-1], TOKEN_DATA)
    ids, values, address = candidates["id"], candidates["logit"], candidates.ctypes.data
    ids[:] = tokens = np.arange(len(candidates), dtype=np.int32)

    def draw(row: np.ndarray) -> int:
        # llama.cpp writes all three fields for each token. Here only those that need it are.
        values[:] = row
        if filters:
            ids[:] = tokens
        array = TokenDataArray(address, len(candidates), -1, False)
        llama.llama_sampler_apply(chain, array)
        return c_int32.from_address(array.data + array.selected * TOKEN_DATA.itemsize).value

    return {"llama.cpp": lambda: [draw(row) for row in rows]}
