"""Tables that give every key an id, known or not."""

import os
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.convert import INT64_MIN, as_count
from torchmx._ops.tables.strings import buckets_of
from torchmx.strings import Strings
from torchmx.tables._keys.columns import Pair, Schema, operands_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._layer import Settings, TableLayer
from torchmx.tables.base import LookupTable
from torchmx.tables.hash_table import HashTable
from torchmx.tables.initializers import Initializer, TensorInitializer
from torchmx.tables.text_file import TextFileInitializer


class VocabularyTable(LookupTable, TableLayer):
    """Ids for known keys, and hashed ids after them for the rest, exactly as TensorFlow's
    ``StaticVocabularyTable`` gives them.

    An unknown key gets ``entries + Fingerprint64(key) % num_oov_buckets``, where an integer is
    hashed as its decimal text. A null gets the first bucket. :meth:`size` counts the buckets too.

    Args:
        initializer: Keys and their integer ids, none of which may be a bucket's, or None to hash
            every string.
        num_oov_buckets: At least 1.

    Example:
        >>> table = VocabularyTable(TensorInitializer(["cat", "dog"], [0, 1]), num_oov_buckets=1)
        >>> table(["dog", "eel"])
        tensor([1, 2])
    """

    table: HashTable

    def __init__(self, initializer: Initializer | None, num_oov_buckets: int) -> None:
        name = "VocabularyTable"
        buckets = as_count(name, "num_oov_buckets", num_oov_buckets, 1)
        if initializer is None:
            initializer = TensorInitializer(Strings([]), [])
        if isinstance(initializer, Initializer):
            schema = initializer._schema
            if schema.value_dtype not in (torch.int32, torch.int64) or schema.value_shape:
                raise TypeError(
                    f"{name}: ids must be int32 or int64, but these map {schema}. An initializer "
                    "takes value_dtype=torch.int64."
                )
            initializer = initializer._without_gaps()  # The buckets come after the last id.
        known = HashTable(initializer, -1, name=name)
        super().__init__(Schema(known._key_type, torch.int64, ()), -1, known._default.device, name)
        self.table, self.num_oov_buckets = known, buckets
        self._own_table()
        entries = known._entries
        self._check_ids(entries.unordered()[1] if entries.rows is None else entries.rows)

    def size(self) -> Tensor:
        return self.table.size() + self.num_oov_buckets

    def export(self) -> tuple[Any, Any]:
        keys, ids = self.table.export()
        return keys, ids.long()

    def initialize(self) -> None:
        self.table.initialize()

    def __len__(self) -> int:
        return len(self.table) + self.num_oov_buckets

    def _settings(self) -> Settings:
        return {"num_oov_buckets": self.num_oov_buckets}

    def _check_entries(self, pair: Pair) -> None:
        self._check_ids(pair[1])

    def _check_ids(self, ids: Any) -> None:
        count = len(ids)
        if ids.is_meta:
            return
        taken = ids[(ids >= count) & (ids.long() - count < self.num_oov_buckets)]
        if len(taken):
            raise ValueError(
                f"{self.name}: unknown keys get the ids from {count} to "
                f"{count + self.num_oov_buckets - 1}, but a known key has id {int(taken.min())} "
                f"too. Number the known keys from 0 to {count - 1}. To reserve an id, as for "
                "padding, give it a key of its own such as '[PAD]'. To keep these ids, use a "
                "HashTable with a default_value."
            )

    def _look_up(self, keys: Column, default: Tensor | None) -> Tensor:
        # No id is the least integer, so one probe also tells which keys are unknown.
        table = self.table
        is_wide = table.value_dtype is torch.int64
        mark = INT64_MIN if is_wide else -(2**31)
        ids = table._look_up(keys, mark if is_wide else table._default.new_full((), mark)).long()
        if default is None:
            return self._with_buckets(keys, ids, ids == mark)
        return torch.where(ids == mark, default, ids)

    def _with_buckets(self, keys: Column, ids: Tensor, unknown: Tensor) -> Tensor:
        buckets = buckets_of(*operands_of(keys), unknown, self.num_oov_buckets)
        return torch.where(unknown, self.table.size() + buckets, ids)

    def _if_absent(self, keys: Column) -> Tensor:
        unknown = torch.ones(keys.shape, dtype=torch.bool, device=keys.device)
        return self._with_buckets(keys, unknown.long(), unknown)

    def _if_null(self) -> Tensor:
        return self.table.size()

    def _contains(self, keys: Column) -> Tensor:
        return self.table._contains(keys)

    @property
    def _default(self) -> Tensor:
        """The inner table's -1, which follows it from device to device."""
        return self.table._default.long()

    @_default.setter
    def _default(self, value: Tensor) -> None:
        pass


def index_table_from_file(
    filename: str | os.PathLike[str],
    *,
    vocab_size: int | None = None,
    default_value: int = -1,
    num_oov_buckets: int = 0,
    key_dtype: Any = str,
    **file_options: Any,
) -> HashTable | VocabularyTable:
    """Map each line of a file to its number, counted from 0.

    Unknown keys get ``default_value``, or, if ``num_oov_buckets`` is positive, the hashed ids of a
    :class:`VocabularyTable`. ``file_options`` go to :class:`TextFileInitializer`.
    """
    initializer = TextFileInitializer(filename, key_dtype, vocab_size=vocab_size, **file_options)
    if num_oov_buckets == 0:
        return HashTable(initializer, default_value)
    return VocabularyTable(initializer, num_oov_buckets)
