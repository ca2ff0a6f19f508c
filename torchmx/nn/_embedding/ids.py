"""Reads the ids that a layer is given. Unlike a table, it takes both int64 and uint64."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchmx import _data
from torchmx._arguments.convert import as_bits
from torchmx._arguments.dtypes import INTEGERS
from torchmx._torch.compat import in_jit_trace, script_if_tracing
from torchmx._torch.exporters import refuse_tracing_for_onnx
from torchmx.strings import Strings
from torchmx.tables._keys import tuples
from torchmx.tables._keys.columns import kind_for, parts_of
from torchmx.tables._keys.kind import ColumnDtype, TupleDtype, name_of
from torchmx.tables._keys.queries import Queries, queries_of, read_queries


def needs_no_reading(ids: Any, table: Any) -> bool:
    """Whether these are dense int64 ids already. A trace must record their conversion even so."""
    is_dense = type(ids) is Tensor and ids.layout is torch.strided and not ids.is_nested
    is_traced = not is_dynamo_compiling() and in_jit_trace()
    return is_dense and ids.dtype is table.key_dtype and not (table.key_shape or is_traced)


def read_ids(call: str, ids: Any, dtype: ColumnDtype | None, device: torch.device) -> Queries:
    """Only lists and arrays go to `device`. With no `dtype`, they may be integers or strings."""
    if isinstance(ids, (Tensor, Strings)):
        dtype = _checked_kind(call, isinstance(ids, Strings), dtype)
        if isinstance(ids, Strings):
            return read_queries(call, ids, dtype, device, "ids")
        return Queries(kind_for(dtype).checked_queries(call, _as_int64(call, ids), dtype))
    found = _data.read(call, "ids", ids, as_keys=True)
    if dtype is None or isinstance(found.items, _data.Text):
        dtype = _checked_kind(call, isinstance(found.items, _data.Text), dtype)
    elif dtype is str and len(found.items):
        _checked_kind(call, False, dtype, f", but {found.describe('ids', 0)}")
    kind = kind_for(dtype)
    found, keys = kind.whole_keys_in(call, "ids", found, dtype)
    keys = keys if dtype is str else _as_int64(call, parts_of(keys)[0])
    return queries_of(found, kind.checked_queries(call, keys, dtype), device)


def _checked_kind(
    call: str, are_strings: bool, dtype: ColumnDtype | None, given: str = ""
) -> ColumnDtype:
    if dtype is None:
        return str if are_strings else torch.int64
    if are_strings and dtype is not str:
        raise TypeError(f"{call}: ids must be integers. For strings, make it with key_dtype=str.")
    if dtype is str and not are_strings:
        raise TypeError(
            f"{call}: with key_dtype=str, ids must be strings{given}. For integers, leave "
            "key_dtype out."
        )
    return dtype


def _as_int64(call: str, ids: Tensor) -> Tensor:
    if ids.dtype not in INTEGERS:
        raise TypeError(f"{call}: ids must be integers, not {ids.dtype}.")
    if not is_dynamo_compiling() and in_jit_trace():
        refuse_tracing_for_onnx(call)
        _require_integers(ids, f"{call}: ids must be integers.")
        return ids.long()
    return ids if ids.dtype is torch.int64 else ids.long()


@script_if_tracing  # A trace records a conversion, but not the check in Python before it.
def _require_integers(ids: Tensor, problem: str) -> Tensor:
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(problem)
    return ids


def as_key_shape(call: str, dtype: ColumnDtype, key_shape: Any) -> tuple[int, ...]:
    shape = tuples.as_key_shape(call, key_shape)
    tuples.key_type(call, dtype, shape)  # The table would refuse it in its own name.
    return shape


def as_padding(call: str, padding_id: Any, dtype: ColumnDtype) -> Any:
    """As `Kind.equal_to` takes it."""
    if padding_id is None:
        return None
    if dtype is str and isinstance(padding_id, (str, bytes)):
        return padding_id.encode() if isinstance(padding_id, str) else padding_id
    is_sequence = isinstance(padding_id, (tuple, list))
    if isinstance(dtype, TupleDtype):
        if not (is_sequence and len(padding_id) == dtype.width):
            raise TypeError(
                f"{call}: padding_id must be one whole id, of {dtype.width} integers such as "
                f"{(0,) * dtype.width}, but is {padding_id!r}. Only ids equal to all of it are "
                "padding, so set every integer of the padded places."
            )
        return tuple(as_bits(call, "padding_id", part) for part in padding_id)
    if dtype is str or is_sequence:
        raise TypeError(
            f"{call}: padding_id must be one id, of {name_of(dtype)}, but is {padding_id!r}."
        )
    return as_bits(call, "padding_id", padding_id)
