"""One embedding for many features."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchmx._torch.exporters import call_while_tracing
from torchmx.nn._embedding import features as reading
from torchmx.nn._embedding import kinds
from torchmx.nn._embedding.features import MOST_FEATURES, PADDING, Feature
from torchmx.nn._embedding.ids import as_key_shape, as_padding
from torchmx.nn._embedding.layer import NO_ROW
from torchmx.nn.embedding_bag import HashEmbeddingBag
from torchmx.tables._keys import columns, tuples
from torchmx.tables._keys.columns import as_column_dtype
from torchmx.tables._keys.kind import Column, ColumnDtype, Tuples
from torchmx.tables._keys.queries import in_python, is_untraceable
from torchmx.tables._keys.strings import STRINGS
from torchmx.tables._layer import Settings


class HashEmbeddingCollection(HashEmbeddingBag):
    """Embeds many features with one set of rows, in one call.

    Each feature has its own ids, and its own ``num_oov_buckets`` rows for ids that own none. It has
    the other arguments and the methods of ``HashEmbedding``. ``rows`` and ``evict`` take a mapping
    from some of the features to their ids.

    Args:
        features: Their names.
        num_embeddings: How many ids can have their own row, over all features.
        embedding_dim: The length of a row.
        mode: How a list's vectors are pooled: ``"mean"``, ``"sum"`` or ``"max"``.
        padding_id: An integer, which is padding in every feature of integers; or a string, in those
            of strings; or a mapping from features to their own.
        key_dtype: By default a feature has integers or strings, whichever it is first given. To
            insist, pass ``str`` or ``torch.int64``, or a mapping from features to those.
        key_shape: With ``(d,)``, each row of ``d`` integers is one id, in every feature.

    Example:
        >>> layer = HashEmbeddingCollection(["user", "city", "tags"], 1000, 8)
        >>> batch = {"user": [7, 9], "city": ["Oslo", None], "tags": [["new", "red"], []]}
        >>> layer(batch).shape
        torch.Size([2, 3, 8])
        >>> layer.rows({"user": [9, 8], "city": ["Oslo"]})
        {'user': tensor([   4, 1000]), 'city': tensor([1])}
    """

    def __init__(
        self,
        features: Sequence[str],
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        padding_id: Any = None,
        key_dtype: Any = None,
        key_shape: Sequence[int] = (),
        **options: Any,
    ) -> None:
        call = type(self).__name__
        if "include_last_offset" in options:
            raise TypeError(f"{call}: it takes no argument include_last_offset.")
        self.features = names = _as_features(call, features)
        shape = as_key_shape(call, torch.int64, key_shape)
        self._width = shape[0] if shape else 0
        self._dtypes = [
            _as_dtype(call, x, shape) for x in _by_feature(call, "key_dtype", key_dtype, names)
        ]
        self._paddings = []
        for i, padding in enumerate(_by_feature(call, "padding_id", padding_id, names)):
            kind = str if isinstance(padding, (str, bytes)) else torch.int64
            if isinstance(padding_id, Mapping) and padding is not None:  # It must suit its feature.
                self._dtypes[i] = self._dtypes[i] or kind
            dtype = self._dtypes[i] if shape or isinstance(padding_id, Mapping) else kind
            self._paddings.append(as_padding(call, padding, dtype or kind))
        width = (1 + max(self._width, 1),)
        super().__init__(num_embeddings, embedding_dim, mode=mode, key_shape=width, **options)
        self._given_padding = padding_id

    def forward(self, batch: Any) -> Tensor:  # type: ignore[override]
        """Return the vectors of a batch, in shape ``(examples, features, embedding_dim)``.

        Args:
            batch: A mapping or a data frame, with a column for each feature. Other columns are
                ignored. A column has an integer or a string for each example, or a list of them,
                as ragged lists, a jagged tensor or a padded matrix. Nulls and padding are left out,
                and a cell with no other id gives zeros.
        """
        forward = HashEmbeddingCollection.forward
        if self._leaves_the_graph():
            from torchmx._torch.trace_time import call_layer

            return cast(Tensor, call_layer(forward, self, batch))
        if self._is_untraceable(batch):
            return cast(Tensor, in_python(forward, self, batch))
        features = self._read(self.training, self._whole_batch, batch)
        if self._is_spread and self.training:
            given = [(i, x.are_strings) for i, x in enumerate(features)]
            kinds.agree(self.table._store, self.features, given)
        keys, starts = reading.by_example(features)
        rows = self._rows_of_keys(keys, True, features)
        has_gaps = any(x.has_padding for x in features)
        if starts is None and not has_gaps:
            return self._note_read(rows, self._vectors(rows))
        rows = rows.flatten()
        starts = torch.arange(rows.shape[0], device=rows.device) if starts is None else starts
        pooled = self._note_read(rows, self._pool(rows, starts, None, has_gaps))
        return pooled.view(features[0].batch_size, len(features), pooled.shape[1])

    def rows(self, ids: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Return the rows of each feature's ids, or -1 for a null or padding. It admits none."""
        if self._is_untraceable(ids):
            return cast(dict[str, Tensor], in_python(HashEmbeddingCollection.rows, self, ids))
        found = self._read(False, self._some_features, ids)
        features = list(found.values())
        rows = self._rows_of_keys(reading.keys_of(list(found), features), False, features)
        parts = rows.split([x.ids.shape[0] for x in features])
        return {self.features[i]: found[i].arrange(x) for i, x in zip(found, parts, strict=True)}

    def extra_repr(self) -> str:
        options = [f"num_oov_buckets={self.num_oov_buckets}", f"mode={self.mode!r}"]
        options += [f"min_count={self.min_count}"] * (self.min_count > 1)
        options += [f"padding_id={self.padding_id!r}"] * (self.padding_id is not None)
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        return f"{list(self.features)}, {sizes}, {', '.join(options)}"

    @property
    def _shared_rows(self) -> int:
        return len(self.features) * self.num_oov_buckets

    def _settings(self) -> Settings:
        paddings = [None if x is None else repr(x) for x in self._paddings]
        own = {"features": list(self.features), "padding_id": paddings if any(paddings) else None}
        return super()._settings() | own

    def _as_served(self, ids: Column) -> Tensor:
        return reading.as_served(columns.parts_of(ids)[0])

    def _ids_in(self, ids: Any) -> Any:
        found = self._some_features(ids)  # No stored key has the flag of padding.
        return Tuples(reading.keys_of(list(found), list(found.values())))

    def _rows_of_keys(self, keys: Tensor, is_forward: bool, features: list[Feature]) -> Tensor:
        present = keys[..., 0] & PADDING == 0 if any(x.has_padding for x in features) else None
        rows = self._rows(Tuples(keys), is_forward, present)
        shared = reading.shared_rows(keys, self.num_oov_buckets) + self.num_embeddings
        rows = rows.where(rows < self.num_embeddings, shared)
        return rows if present is None else rows.masked_fill(~present, NO_ROW)

    # Reading a batch. Everything is checked here, before any id is admitted.

    def _is_untraceable(self, batch: Any) -> bool:
        if not is_dynamo_compiling():
            return False
        if not isinstance(batch, dict):
            return True
        return any(is_untraceable(batch[name]) for name in self.features if name in batch)

    def _whole_batch(self, batch: Any) -> list[Feature]:
        call, found = self.table.name, self._some_features(batch)
        if len(found) < len(self.features):
            missing = [name for i, name in enumerate(self.features) if i not in found]
            raise ValueError(f"{call}: the batch has no column for {missing!r:.200}.")
        features = list(found.values())
        for name, feature in zip(self.features, features, strict=True):
            if feature.batch_size != features[0].batch_size:
                raise ValueError(
                    f"{call}: each column needs an entry for each example, but {name!r} has "
                    f"{feature.batch_size} and {self.features[0]!r} has {features[0].batch_size}."
                )
        return features

    def _some_features(self, batch: Any) -> dict[int, Feature]:
        """Those that it has a column for, by their numbers."""
        call, device = self.table.name, self.table._device
        names, found = _names_in(call, batch), {}
        for i, name in enumerate(self.features):
            if name in names:
                place = f"{call}, feature {name!r}"
                if isinstance(names, list) and names.count(name) > 1:
                    raise ValueError(f"{place}: the frame has two columns of that name.")
                if self._dtypes[i] and self._paddings[i] is not None:
                    place += f" (whose ids are like its padding_id, {self._paddings[i]!r})"
                found[i] = self._read_feature(place, i, batch[name], device)
        if not found:
            raise ValueError(
                f"{call}: the batch has none of its features, {list(self.features)!r:.200}, but "
                f"only {list(names)!r:.200}."
            )
        self._check_kinds(tuple((i, x.are_strings) for i, x in found.items()))
        return found

    def _read_feature(self, call: str, number: int, column: Any, device: torch.device) -> Feature:
        feature = reading.read_feature(call, column, self._dtypes[number], self._width, device)
        padding = self._paddings[number]
        if padding is None or isinstance(padding, bytes) != bool(feature.are_strings):
            return feature
        if not isinstance(padding, bytes):
            return feature.padded(feature.equal_to(padding))
        text = torch.tensor(list(padding), dtype=torch.uint8, device=device)
        flags, fingerprint = reading.of_strings(STRINGS.column_of(text))
        return feature.padded((feature.flags == flags) & (feature.ids == fingerprint))

    def _check_kinds(self, given: kinds.Kinds) -> None:
        store = self.table._store
        if is_dynamo_compiling():
            call_while_tracing(kinds.check_while_tracing, (store.number, given))
        else:
            kinds.check(store, self.features, given)


def _names_in(call: str, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch
    for names in ("column_names", "columns"):  # Arrow's `columns` are the columns themselves.
        if hasattr(batch, names):
            return list(getattr(batch, names))
    raise TypeError(
        f"{call}: it takes a mapping from features to their columns, or a data frame, not a "
        f"{type(batch).__name__}."
    )


def _as_features(call: str, features: Any) -> tuple[str, ...]:
    is_listed = hasattr(features, "__iter__") and not isinstance(features, (str, set, frozenset))
    names = tuple(features) if is_listed else ()
    if not is_listed or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{call}: features must be a list of names, but is {features!r:.200}.")
    if not 0 < len(names) <= MOST_FEATURES:
        raise ValueError(f"{call}: it takes 1 to {MOST_FEATURES} features, not {len(names)}.")
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"{call}: features has {repeated!r} twice.")
    return tuple(map(str, names))


def _by_feature(call: str, name: str, given: Any, features: Sequence[str]) -> list[Any]:
    if not isinstance(given, Mapping):
        return [given] * len(features)
    if unknown := [x for x in given if x not in features]:
        raise ValueError(f"{call}: {name} names {unknown[0]!r}, which is none of its features.")
    return [given.get(x) for x in features]


def _as_dtype(call: str, given: Any, shape: tuple[int, ...]) -> ColumnDtype | None:
    if given is None and not shape:
        return None
    is_text = given is not None and as_column_dtype(call, "key_dtype", given) is str
    return tuples.key_type(call, str if is_text else torch.int64, shape)
