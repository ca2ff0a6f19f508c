"""The interface through which tables handle keys and values, whatever their kind.

A column is a batch of keys or of values. Each kind has a class of column, with `shape`, `device`,
`to(device)`, `tolist()` and `len()`. The shape of a column of keys is that of the batch: it has one
entry for each key. A flat column has one batch dimension, whose entries are its rows.

To add a kind, subclass `Kind` in a file of its own, and return it from `kind_of` and `kind_for` in
columns.py. A kind that serves only as keys needs none of the methods for values.
"""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchmx._backend import kernels
from torchmx._data import Parsed
from torchmx._native.constants import IMPOSTOR
from torchmx.strings import Strings


class Tuples:
    """A column of keys of several integers, which lie along the last dimension of `data`."""

    def __init__(self, data: Tensor) -> None:
        self.data = data

    @property
    def shape(self) -> torch.Size:
        return self.data.shape[:-1]

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device) -> "Tuples":
        return Tuples(self.data.to(device))

    def tolist(self) -> Any:
        return self.data.tolist()

    def __len__(self) -> int:
        return len(self.data)


class TupleDtype(NamedTuple):
    """It stands for a `key_dtype` together with a `key_shape`."""

    integer: torch.dtype
    width: int


Column = Tensor | Strings | Tuples
ColumnDtype = torch.dtype | type[str] | TupleDtype
C = TypeVar("C")


def name_of(dtype: object) -> str:
    if isinstance(dtype, TupleDtype):
        return f"{dtype.integer} with key_shape=({dtype.width},)"
    return "str" if dtype is str else str(dtype)


def other_keys(call: str, dtype: ColumnDtype, given: ColumnDtype, advice: str = "") -> TypeError:
    return TypeError(
        f"{call}: the table's keys are {name_of(dtype)}, but these are {name_of(given)}{advice}."
    )


class Kind(Generic[C]):
    """A kind has no state. Compilers trace its methods as they do functions."""

    # Whether all rows of a column take the same number of bytes. If not, each has text as well.
    has_fixed_size: ClassVar[bool]
    # Whether slots hold a hash in place of each key. The table then keeps the keys beside them.
    is_hashed: ClassVar[bool]
    # Whether a key is a row of its tensor. Ops take this as `tuples`.
    has_tuples: ClassVar[bool] = False

    # Any column.

    def dtype_of(self, column: C) -> ColumnDtype:
        raise NotImplementedError

    def empty(self, dtype: Any, shape: tuple[int, ...], device: torch.device) -> C:
        """A flat column with no rows. `shape` is that of a row."""
        raise NotImplementedError

    def parts_of(self, column: C) -> tuple[Tensor, Tensor | None]:
        """The data and any offsets, as ops take them and states hold them."""
        raise NotImplementedError

    def flatten(self, column: C, rank: int) -> C:
        """Merge the first `rank` dimensions."""
        raise NotImplementedError

    def unflatten(self, column: C, shape: Sequence[int]) -> C:
        """Split the first dimension."""
        raise NotImplementedError

    def to_pickle(self, column: C) -> Any:
        """A form that plain `pickle` can read back. `columns.unpickled` undoes it."""
        raise NotImplementedError

    # Flat columns.

    def take(self, column: C, rows: Tensor) -> C:
        raise NotImplementedError

    def copy(self, column: C) -> C:
        """In memory of its own, with none to spare."""
        raise NotImplementedError

    def concatenate(self, pieces: Sequence[C]) -> C:
        raise NotImplementedError

    def extended(self, column: C, more: C) -> C:
        """`column` and then `more`, in amortized time. It uses spare storage and changes no row."""
        raise NotImplementedError

    def same(self, a: C, b: C) -> Tensor:
        """For each row, whether the two are equal. NaN equals NaN, and 0.0 equals -0.0."""
        raise NotImplementedError

    # The bytes of flat columns, for a table's accounts and for sending them to other ranks.

    def row_bytes(self, column: C) -> int:
        """What each row takes, apart from its text."""
        raise NotImplementedError

    def text_bytes(self, column: C, rows: Tensor) -> int:
        """The length of the text in these rows."""
        return 0

    def last_text_bytes(self, column: C, count: int) -> int:
        """The length of the text in the last `count` rows."""
        return 0

    def to_fields(self, column: C, counts: Sequence[int]) -> list[Sequence[Tensor]]:
        """The bytes of each run of `counts` rows: a field for `row_bytes`, and one for any text."""
        raise NotImplementedError

    def from_fields(self, like: C, fields: Iterator[Tensor], rows: int) -> C:
        """The column whose fields come next, each with its runs joined."""
        raise NotImplementedError

    # Keys.

    def as_stored_keys(self, call: str, keys: C) -> C:
        """Keys for a new table, in a dtype that a table can have."""
        return keys

    def keys_in(self, call: str, name: str, found: Parsed, dtype: Any) -> C:
        """The items of a list or an array, which are meant for a table with keys of `dtype`."""
        raise NotImplementedError

    def whole_keys_in(self, call: str, name: str, found: Parsed, dtype: Any) -> tuple[Parsed, C]:
        """The same, and how they are arranged. That differs if a key is several items."""
        return found, self.keys_in(call, name, found, dtype)

    def checked_queries(self, call: str, keys: Column, dtype: Any) -> C:
        """Raise unless a table with keys of `dtype` can be asked for these."""
        raise NotImplementedError

    def never_stored(self, queries: C, dtype: Any) -> Tensor | None:
        """Which queries no key of `dtype` equals, though the kernels might find one that does."""
        return None

    def check_storable(self, call: str, queries: C, dtype: Any) -> None:
        """Raise unless `dtype` can hold each of them."""

    def widened(self, queries: C) -> C:
        """In the one form that a table holds and all ranks agree on, whatever form was given."""
        return queries

    def narrowed(self, keys: C, dtype: Any) -> C:
        """Widened keys in their own dtype again."""
        return keys

    def for_users(self, keys: C) -> Tensor | Strings:
        return keys  # type: ignore[return-value]

    def equal_to(self, keys: C, key: Any) -> Tensor:
        """Which of them are this one: an int, a sequence of ints, or bytes."""
        raise NotImplementedError

    def collide(self, keys: C, ids: Tensor, seed: int) -> bool:
        """Whether one of these flat keys shares its identity with another, new or stored."""
        if not self.is_hashed:
            return False
        # Indexing comes first, as it refuses damaged strings, which a GPU takes for impostors.
        indexed = kernels.index_hashed(*self.parts_of(keys), seed)
        return indexed is None or bool((ids == IMPOSTOR).any())

    def shaped_like(self, keys: C, answers: Tensor) -> Tensor:
        """An op's answers for `parts_of(keys)`, in the shape of the keys."""
        return answers

    def ascending_order(self, keys: C) -> Tensor:
        raise NotImplementedError

    def oov_slots(self, keys: C, unknown: Tensor, count: int) -> Tensor:
        """Which of `count` slots Keras gives each unknown key."""
        raise NotImplementedError

    def placeholders(self, ids: Tensor, dtype: Any) -> C:
        """A key for each id that no real key has, which no real key is likely to equal."""
        raise NotImplementedError

    # Values. A default is one value, held as a tensor.

    def as_values(
        self, call: str, values: Any, dtype: Any, device: torch.device, casts: bool = False
    ) -> C:
        """Read what a user passed to store. With `casts`, any dtype will do if the items fit."""
        raise NotImplementedError

    def repeated(self, value: C, shape: Sequence[int]) -> C:
        """One value, or a scalar, for each of a batch of keys."""
        raise NotImplementedError

    def where(self, found: Tensor, values: C, default: Tensor) -> C:
        """The values that were found, and the default for the others."""
        raise NotImplementedError

    def as_default(
        self, call: str, value: Any, dtype: Any, device: torch.device, name: str = "default_value"
    ) -> Tensor:
        raise NotImplementedError

    def value_of(self, default: Tensor) -> Any:
        """The default as users see it."""
        raise NotImplementedError

    def value_shape(self, default: Tensor) -> tuple[int, ...]:
        raise NotImplementedError

    def column_of(self, default: Tensor) -> C:
        """A flat column with the default as its one row."""
        raise NotImplementedError
