"""Reads the ids that a layer is given. Unlike a table, it takes both int64 and uint64."""

from typing import Any

import torch
from torch import Tensor

from torchmx._core import arrays
from torchmx._core.arguments import as_bits
from torchmx._core.compat import in_jit_trace
from torchmx._core.dtypes import INTEGERS
from torchmx._core.exporters import refuse_tracing_for_onnx
from torchmx.distributed._replicas import CALL
from torchmx.strings import Strings
from torchmx.tables._keys.columns import kind_for, parts_of
from torchmx.tables._keys.kind import ColumnDtype, TupleDtype, name_of
from torchmx.tables._keys.queries import Queries, queries_of, read_queries


def read_ids(ids: Any, dtype: ColumnDtype, device: torch.device) -> Queries:
    """Only lists and arrays go to `device`."""
    kind = kind_for(dtype)
    if dtype is str or isinstance(ids, Strings):
        return read_queries(CALL, ids, dtype, device, "ids")
    if isinstance(ids, Tensor):
        return Queries(kind.checked_queries(CALL, _as_int64(ids), dtype))
    found = arrays.read(CALL, "ids", ids, as_keys=True)
    if isinstance(found.items, arrays.Text):
        raise TypeError(f"{CALL}: ids must be integers. For strings, make it with key_dtype=str.")
    found, keys = kind.whole_keys_in(CALL, "ids", found, dtype)
    return queries_of(
        found, kind.checked_queries(CALL, _as_int64(parts_of(keys)[0]), dtype), device
    )


def _as_int64(ids: Tensor) -> Tensor:
    if ids.dtype not in INTEGERS:
        raise TypeError(f"{CALL}: ids must be integers, not {ids.dtype}.")
    if not torch.compiler.is_compiling() and in_jit_trace():
        refuse_tracing_for_onnx(CALL)
        _require_integers(ids, f"{CALL}: ids must be integers.")
        return ids.long()
    return ids if ids.dtype is torch.int64 else ids.long()


@torch.jit.script_if_tracing  # A trace records a conversion, but not the check in Python before it.
def _require_integers(ids: Tensor, problem: str) -> Tensor:
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(problem)
    return ids


def as_padding(padding_id: Any, dtype: ColumnDtype) -> Any:
    """As `Kind.equal_to` takes it."""
    if padding_id is None:
        return None
    if dtype is str and isinstance(padding_id, (str, bytes)):
        return padding_id.encode() if isinstance(padding_id, str) else padding_id
    is_sequence = isinstance(padding_id, (tuple, list))
    if isinstance(dtype, TupleDtype) and not (is_sequence and len(padding_id) != dtype.width):
        parts = padding_id if is_sequence else [padding_id] * dtype.width
        return tuple(as_bits(CALL, "padding_id", part) for part in parts)
    if dtype is str or is_sequence:
        raise TypeError(
            f"{CALL}: padding_id must be one id, of {name_of(dtype)}, but is {padding_id!r}."
        )
    return as_bits(CALL, "padding_id", padding_id)
