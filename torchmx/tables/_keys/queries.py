"""Keys that a user asks a table about, which may be null, categorical or ragged."""

from collections.abc import Callable, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmx import _data
from torchmx._arguments.checks import check_integers
from torchmx._arguments.dtypes import SIGNED
from torchmx._native.gathering import gather
from torchmx._torch.exporters import refuse_tracing_for_onnx
from torchmx._torch.modes import is_eager, outside_graphs
from torchmx.strings import Strings, items_in, with_any_batch_size
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import kind_for, kind_of
from torchmx.tables._keys.convert import numbers_in
from torchmx.tables._keys.kind import Column, ColumnDtype
from torchmx.tables._keys.padding import padded

CPU = torch.device("cpu")
_WORDS = {dtype.itemsize: dtype for dtype in SIGNED}


class Queries(NamedTuple):
    """A table answers `keys`, which hold no null. `spread` and `in_rows` arrange the answers."""

    keys: Column
    # For each position, its row in `keys`, which are then flat, or -1 for a null.
    codes: np.ndarray | None = None
    source: _data.Parsed | None = None

    @property
    def shape(self) -> torch.Size:
        return self.keys.shape if self.source is None else torch.Size(self.source.shape)

    def spread(self, answers: Any, for_null: Tensor | int) -> Any:
        """From an answer for each key to one for each position. `for_null` is like a default."""
        if self.codes is None:
            return answers
        kind = kind_of(answers)
        default = for_null if isinstance(for_null, Tensor) else answers.new_full((), for_null)
        table = kind.concatenate([kind.column_of(default), answers])
        if not _is_vector_of_words(table):
            return kind.unflatten(kind.take(table, self.places()), self.shape)
        words = table.view(_WORDS[table.itemsize])
        out = words.new_empty(len(self.codes))
        gather(words.numpy(), np.ascontiguousarray(self.codes), out.numpy())
        return out.view(table.dtype).view(self.shape)

    def places(self) -> Tensor:
        """One more than each code."""
        assert self.codes is not None
        return torch.from_numpy(np.add(self.codes, 1, dtype=np.int64)).to(self.keys.device)

    @property
    def is_ragged(self) -> bool:
        return self.source is not None and self.source.rows is not None

    def in_rows(self, answers: Any, pad: Tensor | None = None) -> Any:
        """If the keys were ragged, a jagged tensor, or with `pad` a dense batch."""
        if self.source is None or self.source.rows is None:
            return answers
        rows = self.source.rows
        offsets = torch.from_numpy(rows).to(answers.device)
        if pad is not None:
            return padded(answers, self.shape, offsets[:-1], offsets.diff(), pad)
        lengths = np.diff(rows) if len(rows) > 1 else rows
        return torch.nested.nested_tensor_from_jagged(
            answers, offsets, min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
        )

    def present(self) -> Any:
        """The key of each position that is not null."""
        if self.codes is None:
            return self.keys
        places = self.places()
        return columns.take(self.keys, places[places > 0] - 1)


def _is_vector_of_words(x: Column) -> bool:
    is_plain = isinstance(x, Tensor) and x.is_cpu and is_eager(x)
    return is_plain and isinstance(x, Tensor) and x.dim() == 1 and x.itemsize in _WORDS


def queries_of(found: _data.Parsed, keys: Column, device: torch.device) -> Queries:
    """Arrange `keys`, which are the items of `found`, on `device`."""
    codes, kind = found.codes, kind_of(keys)
    if codes is None:
        keys = keys if len(found.shape) == 1 else kind.unflatten(keys, found.shape)
        return Queries(keys if device == CPU else keys.to(device), None, found)
    if len(keys) > len(codes):  # A slice of a column has all of its categories.
        is_known = codes >= 0
        keys = kind.take(keys, torch.from_numpy(codes[is_known].astype(np.int64)))
        codes = np.where(is_known, is_known.cumsum() - 1, -1)
    return Queries(keys.to(device), codes, found)


def read_queries(
    call: str, data: Any, dtype: ColumnDtype, device: torch.device, name: str = "keys"
) -> Queries:
    """Check or convert the keys that a user passed. Only lists and arrays go to `device`."""
    kind = kind_for(dtype)
    if isinstance(data, (Tensor, Strings)):
        refuse_tracing_for_onnx(call)
        return Queries(kind.checked_queries(call, data, dtype))
    if isinstance(data, np.ndarray) and torch.compiler.is_dynamo_compiling():
        return Queries(kind.checked_queries(call, torch.from_numpy(data).to(device), dtype))
    found, keys = kind.whole_keys_in(call, name, _data.read(call, name, data, as_keys=True), dtype)
    return queries_of(found, kind.checked_queries(call, keys, dtype), device)


def read_any_keys(call: str, name: str, data: Any, device: torch.device) -> Queries:
    """Integers or strings, whichever they are. Only lists and arrays go to `device`."""
    if isinstance(data, (Tensor, Strings)):
        queries = Queries(with_any_batch_size(data) if isinstance(data, Strings) else data)
    else:
        found = _data.read(call, name, list(data) if isinstance(data, Set) else data, as_keys=True)
        reader = items_in if isinstance(found.items, _data.Text) else numbers_in
        queries = queries_of(found, reader(call, name, found), device)
    if isinstance(queries.keys, Tensor):
        check_integers(call, name, queries.keys)
    return queries


def keys_to_store(
    call: str, data: Any, dtype: ColumnDtype, device: torch.device, name: str = "keys"
) -> Column:
    """Read keys that are to be stored, and so must be dense and have no null."""
    queries = read_queries(call, data, dtype, device, name)
    if queries.source is None or (queries.codes is None and not queries.is_ragged):
        return queries.keys
    queries.source.refuse_nulls(call, name)
    keys = queries.present()
    shape = queries.source.dense(call, name).shape
    stored: Column = kind_of(keys).unflatten(columns.flat(keys), shape)
    return stored


def is_untraceable(data: Any) -> bool:
    """Whether dynamo is tracing, and would break its graph again and again in reading these keys.

    The caller then runs as a whole by `in_python`, which is one break.
    """
    if not torch.compiler.is_dynamo_compiling() or isinstance(data, (Tensor, Strings, np.ndarray)):
        return False
    if isinstance(data, (list, tuple)):
        if data and is_untraceable(data[0]):  # This spares tracing a loop over strings.
            return True
        lengths = {len(x) if isinstance(x, (list, tuple)) else -1 for x in data}
        return len(lengths) > 1 or any(is_untraceable(x) for x in data[1:])
    return data is None or isinstance(data, (str, bytes)) or _data.is_array(data)


@outside_graphs
def in_python(call: Callable[..., Any], *arguments: Any) -> Any:
    return call(*arguments)
