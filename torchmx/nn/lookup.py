"""Keras's lookup layers."""

import copy
import functools
import os
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchmx._arguments.convert import as_count
from torchmx._arguments.errors import BadValueError
from torchmx._native.packing import pack
from torchmx._ops.tables.unknown_tokens import require_known
from torchmx._torch.modes import outside_graphs
from torchmx.nn._tally import Tally
from torchmx.nn._vocabulary import IndexLayout, as_tokens, from_file, from_tokens
from torchmx.tables import HashTable, TensorInitializer
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, kind_for
from torchmx.tables._keys.kind import Column, ColumnDtype
from torchmx.tables._keys.padding import as_pad, map_padded
from torchmx.tables._keys.queries import Queries, in_python, is_untraceable, read_queries
from torchmx.tables._keys.structure import is_structured, map_stored, present_in
from torchmx.tables._layer import Settings, TableLayer
from torchmx.tables._storage.entries import first_positions

CPU = torch.device("cpu")
# The vocabulary lists the OOV token once for each slot.
MAX_OOV_INDICES = 2**24


class _Lookup(TableLayer):
    """Indices go to the mask token if there is one, then the OOV slots, then the vocabulary.

    `_mask` and `_special` are lists of tokens.
    """

    _dtype: ClassVar[ColumnDtype]
    # Whether the vocabulary came from a state or a pickle, and so has probably been trained with.
    _was_loaded = False

    def __init__(
        self,
        vocabulary: Any,
        max_tokens: int | None,
        num_oov_indices: int,
        mask_token: Any,
        oov_token: Any,
        invert: bool,
    ) -> None:
        super().__init__()
        call = self._call = type(self).__name__
        self.num_oov_indices = as_count(call, "num_oov_indices", num_oov_indices)
        if self.num_oov_indices > MAX_OOV_INDICES:
            raise ValueError(f"{call}: num_oov_indices is at most 2^24, but is {num_oov_indices}.")
        self.mask_token, self.oov_token, self.invert = mask_token, oov_token, invert
        self._mask = [] if mask_token is None else self._column([mask_token], "mask_token").tolist()
        oov = self._column([oov_token], "oov_token").tolist()
        self._special = self._mask + oov * self.num_oov_indices
        if max_tokens is not None:
            max_tokens = as_count(call, "max_tokens", max_tokens, len(self._special) + 1)
        self.max_tokens = max_tokens
        self.table = self._table_for(self._column([]), initialize=False)
        self._own_table()
        if vocabulary is None:
            return
        try:
            self.set_vocabulary(vocabulary)
        except ValueError as error:
            if isinstance(vocabulary, (str, os.PathLike)) and f"{call}:" not in str(error):
                raise ValueError(
                    f"{call}: {error} A file's options go to set_vocabulary(file, ...)."
                ) from None
            raise

    def forward(self, inputs: Any, pad: Any = None) -> Any:
        """Map tokens to int64 indices, or with ``invert`` the other way.

        A null gets the first OOV slot, and ragged lists give a jagged tensor. With ``pad``, the
        result is dense: short rows are filled up with that index, or with ``invert`` that token.
        """
        table: Any = self._modules["table"]  # `Module.__getattr__` takes a tenth of a small call.
        if not table._initialized:
            raise ValueError(f"{self._call}: it has no vocabulary. Pass, adapt() or load one.")
        if self.invert:
            return table(inputs, None, pad)
        if pad is not None:
            pad = as_pad(self._call, pad, torch.int64, table._default)
        is_list = type(inputs) is list and not is_dynamo_compiling()
        may_be_words = is_list and self._dtype is str and self.num_oov_indices == 1
        if may_be_words and type(buffers := pack(inputs)) is tuple:
            # With no null or list among them, there is nothing more to read or to arrange.
            return table._look_up(buffers, len(self._mask))
        if is_structured(inputs):
            indices_of = functools.partial(self._indices, table, structure=inputs)
            if pad is not None:
                return map_padded(self._call, inputs, indices_of, pad)
            return map_stored(self._call, inputs, indices_of)
        if is_untraceable(inputs):
            return in_python(self._indices, table, inputs, pad)
        return self._indices(table, inputs, pad)

    def _indices(
        self, table: HashTable, inputs: Any, pad: Tensor | None = None, structure: Any = None
    ) -> Any:
        queries = read_queries(self._call, inputs, self._dtype, table._default.device, "inputs")
        tokens, first_oov, oov_count = queries.keys, len(self._mask), self.num_oov_indices
        indices = table._look_up(tokens, first_oov if oov_count == 1 else -1)
        if oov_count == 0:
            if queries.codes is not None or queries.is_ragged:
                return queries.in_rows(self._all_known(queries, queries.spread(indices, -1)), pad)
            present = None if structure is None else present_in(structure)
            indices = indices if present is None else indices.where(present, 0)
            return self._require_known(indices, tokens)
        if oov_count > 1:
            unknown = indices < 0
            slots = self._oov_slots(tokens, unknown)
            indices = torch.where(unknown, slots + first_oov if first_oov else slots, indices)
        if queries.source is None:
            return indices
        return queries.in_rows(queries.spread(indices, first_oov), pad)

    def _oov_slots(self, tokens: Column, unknown: Tensor) -> Tensor:
        return kind_for(self._dtype).oov_slots(tokens, unknown, self.num_oov_indices)

    def _require_known(self, indices: Tensor, tokens: Column) -> Tensor:
        return require_known(indices, *columns.parts_of(tokens), self._call)

    def _all_known(self, queries: Queries, indices: Tensor) -> Tensor:
        unknown = (indices.flatten() < 0).nonzero()
        if not len(unknown) or queries.source is None:
            return indices
        at, tokens = int(unknown[0]), columns.flatten(queries.keys, len(queries.keys.shape))
        row = at if queries.codes is None else int(queries.codes[at])
        token = "null" if row < 0 else repr(columns.item(tokens, row))
        raise BadValueError(
            f"{self._call}: with num_oov_indices=0, every token must be in the vocabulary, but "
            f"{queries.source.place('inputs', at)} is {token}."
        )

    @outside_graphs
    def adapt(self, data: Any) -> None:
        """Take the vocabulary from tokens, a mapping of tokens to counts, or batches of either.

        Tokens may be ragged, and nulls are not counted. A ``DataLoader`` gives batches. The most
        frequent token comes first. Equal counts are in reverse order, as in Keras. It replaces any
        earlier vocabulary, but refuses to renumber one that was loaded from a state or a pickle.
        """
        tally, special = Tally(self._call, self._dtype), self._column(self._special[:2])
        tally.add_all(data)
        tokens = tally.by_count()
        is_plain = first_positions(columns.concatenate([special, tokens])) >= len(special)
        room = None if self.max_tokens is None else self.max_tokens - len(self._special)
        tokens = columns.take(tokens, is_plain[len(special) :].nonzero().flatten()[:room])
        if self._was_loaded:
            self._require_same_indices(tokens.tolist())
        self._put(tokens)

    def _require_same_indices(self, tokens: list[Any]) -> None:
        start = len(self._special)
        for i, token in enumerate(self.get_vocabulary()[start:]):
            if tokens[i : i + 1] != [token]:
                raise ValueError(
                    f"{self._call}: adapt would take index {start + i} from {token!r} in the "
                    "vocabulary that was loaded, so weights that were trained with it would no "
                    "longer fit. To resume, do not adapt. To add tokens, call "
                    "set_vocabulary(get_vocabulary() + new_tokens). To start anew, call "
                    "set_vocabulary([]) before adapt."
                )

    @outside_graphs
    def set_vocabulary(self, vocabulary: Any, **file_options: Any) -> None:
        """Replace the vocabulary. If that fails, the layer stays as it was.

        Args:
            vocabulary: The tokens in order, or a file with one a line. If it starts with the mask
                and OOV tokens, as ``get_vocabulary`` does, they keep their indices. If it has
                one of them only elsewhere, its numbering is ambiguous, which is an error.
            file_options: Those of :class:`torchmx.TextFileInitializer`, such as ``encoding``.
        """
        special = self._column(self._special)
        layout = IndexLayout(self._call, self._dtype, special, len(self._mask), self.invert)
        if isinstance(vocabulary, (str, os.PathLike)):
            self._put(from_file(layout, vocabulary, file_options))
        elif file_options:
            raise TypeError(f"{self._call}: {min(file_options)} is an option for a file.")
        else:
            self._put(from_tokens(layout, vocabulary))
        self._was_loaded = False

    @outside_graphs
    def get_vocabulary(self) -> list[Any]:
        """Return the token of each index, the mask and OOV tokens included."""
        known: list[Any] = []
        if len(self.table):
            keys, values = self.table.export()
            known = (values if self.invert else columns.take(keys, values.argsort())).tolist()
        return [*self._column(self._special).tolist(), *known[len(self._mask) :]]

    def vocabulary_size(self) -> int:
        """Return the number of indices, those of the mask and OOV tokens included."""
        return max(len(self.table), len(self._mask)) + self.num_oov_indices

    def _column(self, tokens: Any, name: str = "tokens") -> Any:
        return as_tokens(self._call, name, tokens, self._dtype)

    def _table_for(self, tokens: Column, initialize: bool = True) -> HashTable:
        masks, start = len(self._mask), len(self._special)
        indices = torch.arange(start - masks, start + len(tokens), device=CPU)
        indices[:masks] = 0
        pair = (columns.concatenate([self._column(self._mask), tokens]), indices)
        initializer = TensorInitializer(*(reversed(pair) if self.invert else pair))
        default = self.oov_token if self.invert else -1
        return HashTable(initializer, default, name=self._call, initialize=initialize)

    def _put(self, tokens: Column) -> None:
        self._check_size(len(self._special) + len(tokens))
        entries = self._table_for(tokens)._entries
        self.table._put(entries.to(self.table._device), self.table._device)
        self.table._renew_digest()

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        self._was_loaded |= f"{prefix}table._extra_state" in state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._was_loaded = bool(len(self.table))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Lookup":
        """Unlike an unpickled layer, a copy does not count as loaded unless its original does."""
        clone = memo[id(self)] = object.__new__(type(self))
        super(_Lookup, clone).__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone

    def _settings(self) -> Settings:
        mask = self._column(self._mask).tolist()
        return {
            "num_oov_indices": self.num_oov_indices,
            "mask_token": mask[0] if mask else None,
            "invert": bool(self.invert),
        }

    def _check_entries(self, pair: Pair) -> None:
        tokens, indices = reversed(pair) if self.invert else pair
        indices, order = cast(Tensor, indices).sort()
        masks, start = len(self._mask), len(self._special)
        size = start + max(len(indices) - masks, 0)
        expected = torch.cat([torch.arange(masks), torch.arange(start, size)]).to(indices.device)
        if not torch.equal(indices, expected) or (
            columns.take(tokens, order[:masks]).tolist() != self._column(self._mask).tolist()
        ):
            settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
            first = dict(
                zip(columns.take(tokens, order[:3]).tolist(), indices[:3].tolist(), strict=True)
            )
            raise ValueError(
                f"{self._call}: the state's indices, which start {first}, do not suit {settings}. "
                "Construct it with the settings that the state was saved with."
            )
        self._check_size(size)

    def _check_size(self, size: int) -> None:
        if self.max_tokens is not None and size > self.max_tokens:
            raise ValueError(
                f"{self._call}: the vocabulary needs {size} indices, with the mask and OOV ones, "
                f"but max_tokens is {self.max_tokens}."
            )


class IntegerLookup(_Lookup):
    """Numbers integer tokens as Keras's layer of this name does.

    Args:
        vocabulary: As for ``set_vocabulary``. Else call that or ``adapt``, or load a state.
        max_tokens: The most indices, those of the mask and OOV tokens included.
        num_oov_indices: An unknown token gets slot ``token % num_oov_indices``. With 0, it is an
            error.
        mask_token: A token that gets index 0.
        oov_token: What ``invert`` and ``get_vocabulary`` give for OOV and unknown indices.
        invert: Whether to map indices to tokens.

    Example:
        >>> IntegerLookup([20, 33], mask_token=0)(torch.tensor([33, 0, 5]))
        tensor([3, 0, 1])
    """

    _dtype = torch.int64

    def __init__(
        self,
        vocabulary: Any = None,
        *,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: int | None = None,
        oov_token: int = -1,
        invert: bool = False,
    ) -> None:
        super().__init__(vocabulary, max_tokens, num_oov_indices, mask_token, oov_token, invert)


class StringLookup(_Lookup):
    """:class:`IntegerLookup` for strings. An unknown one gets slot ``Fingerprint64 % n``.

    Example:
        >>> layer = StringLookup()
        >>> layer.adapt("the cat saw the dog".split())
        >>> layer.get_vocabulary(), layer(["the", "eel"])
        (['[UNK]', 'the', 'saw', 'dog', 'cat'], tensor([1, 0]))
    """

    _dtype = str

    def __init__(
        self,
        vocabulary: Any = None,
        *,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | None = None,
        oov_token: str = "[UNK]",
        invert: bool = False,
    ) -> None:
        super().__init__(vocabulary, max_tokens, num_oov_indices, mask_token, oov_token, invert)
