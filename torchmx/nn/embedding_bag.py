"""An embedding for lists of raw ids."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchmx import _data
from torchmx._arguments.checks import check_integers, check_same_device
from torchmx._arguments.convert import as_choice, require_flag
from torchmx._ops.tables.strings import offsets_of, offsets_of_any_batch
from torchmx._torch.compat import ragged_dim
from torchmx._torch.modes import can_look
from torchmx.nn._embedding.layer import NO_ROW, HashLayer
from torchmx.tables._keys.convert import arranged, numbers_in
from torchmx.tables._keys.queries import Queries, in_python, is_untraceable
from torchmx.tables._keys.structure import is_structured, present_in
from torchmx.tables._layer import Settings


class _Bags(NamedTuple):
    ids: Queries
    present: Tensor | None  # Which of the ids are in a bag, if some may be in none.
    starts: Tensor  # Of each bag, among the flattened ids.
    shape: tuple[int, ...]  # Of the batch of bags.


class HashEmbeddingBag(HashLayer, nn.EmbeddingBag):
    """A ``HashEmbedding`` that pools the vectors of each *bag* of ids, as ``nn.EmbeddingBag`` does.

    It has the same arguments and methods. ``padding_id`` is left out of its bag, and an empty bag
    gives zeros.

    Args:
        mode: ``"mean"``, ``"sum"`` or ``"max"``.
        include_last_offset: Whether ``offsets`` have one more entry, the end of the last bag, as
            in CSR and Arrow. Ids after that end are in no bag, and are not admitted.

    Example:
        >>> tags = HashEmbeddingBag(100, 8, key_dtype=str)
        >>> tags([["drama", "war"], [], ["war"]]).shape
        torch.Size([3, 8])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        num_oov_buckets: int = 1,
        sparse: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        key_dtype: Any = torch.int64,
        key_shape: Sequence[int] = (),
        min_count: int = 1,
        padding_id: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        mode: str = "mean",
        include_last_offset: bool = False,
        **refused: NoReturn,
    ) -> None:
        call = type(self).__name__
        if as_choice(call, "mode", mode, ("mean", "sum", "max")) == "max" and sparse:
            raise ValueError(f"{call}: torch has no sparse gradient for mode='max'.")
        require_flag(call, "include_last_offset", include_last_offset)
        super().__init__(
            num_embeddings,
            embedding_dim,
            num_oov_buckets=num_oov_buckets,
            sparse=sparse,
            process_group=process_group,
            key_dtype=key_dtype,
            key_shape=key_shape,
            min_count=min_count,
            padding_id=padding_id,
            device=device,
            dtype=dtype,
            **refused,
        )
        self.mode, self.include_last_offset = mode, bool(include_last_offset)
        self._own_table()

    def forward(self, ids: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        """Return a vector for each bag.

        Args:
            ids: Ragged lists, a column of lists, or a jagged tensor. Or dense ids, whose last
                dimension runs through a bag. Or, with ``offsets``, a vector.
            offsets: Where each bag starts, rising from 0. With ``include_last_offset``, the end of
                the last one follows.
            per_sample_weights: A factor for each id, arranged as the ids are. It needs
                ``mode="sum"``.
        """
        forward = HashEmbeddingBag.forward  # Not a subclass's, which may have called this one.
        if self._leaves_the_graph():
            from torchmx._torch.trace_time import call_layer

            return cast(Tensor, call_layer(forward, self, ids, offsets, per_sample_weights))
        if is_untraceable(ids):
            return cast(Tensor, in_python(forward, self, ids, offsets, per_sample_weights))
        bags, weights = self._read(self.training, self._inputs, ids, offsets, per_sample_weights)
        rows = self._rows_of(bags.ids, True, bags.present).flatten()
        if bags.present is not None:
            rows = rows.where(bags.present.flatten(), NO_ROW)
        has_gaps = bags.present is not None or self._padding is not None
        pooled = self._note_read(rows, self._pool(rows, bags.starts, weights, has_gaps))
        return pooled if len(bags.shape) == 1 else pooled.view(*bags.shape, pooled.shape[1])

    def extra_repr(self) -> str:
        last = ", include_last_offset=True" * self.include_last_offset
        return f"{super().extra_repr()}, mode={self.mode!r}{last}"

    def _settings(self) -> Settings:
        own = {"mode": self.mode, "include_last_offset": self.include_last_offset}
        return super()._settings() | own

    def _pool(self, rows: Tensor, starts: Tensor, weights: Tensor | None, has_gaps: bool) -> Tensor:
        """With `has_gaps`, some of the rows may be `NO_ROW`."""
        if has_gaps:
            stand_in = self._row_for_padding(rows)
            rows, starts, weights = _with_a_last_bag(rows, starts, weights, stand_in)
        weight, rows = self._source_of(rows)
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        pooled = nn.functional.embedding_bag(
            rows, weight, starts, *options, weights, padding_idx=self.padding_idx
        )
        pooled = self._summing_repeats(pooled)
        return pooled[:-1] if has_gaps else pooled

    def _inputs(self, ids: Any, offsets: Any, weights: Any) -> tuple[_Bags, Tensor | None]:
        """Everything is checked here, before any id is admitted."""
        call, bags = self.table.name, self._bags(ids, offsets)
        if weights is None:
            return bags, None
        if self.mode != "sum":
            raise ValueError(f"{call}: per_sample_weights needs mode='sum', not {self.mode!r}.")
        weights = _read_weights(call, weights, ids, bags.ids).to(self.weight.dtype)
        if weights.shape != bags.ids.shape:
            raise ValueError(
                f"{call}: per_sample_weights must have a number for each id, in shape "
                f"{tuple(bags.ids.shape)}, but has shape {tuple(weights.shape)}."
            )
        check_same_device(call, "per_sample_weights", weights, "the layer", bags.starts)
        return bags, weights.flatten()

    def _bags(self, ids: Any, offsets: Any) -> _Bags:
        call, device, starts, present = self.table.name, self.table._device, None, None
        if is_structured(ids):
            if ids.layout is not torch.jagged or ragged_dim(ids) != 1:
                raise TypeError(f"{call}: a nested or sparse tensor must be jagged in dimension 1.")
            starts, present = ids.offsets()[:-1].long(), present_in(ids, bool(self.table.key_shape))
            ids = ids.values()
        queries = self._read_ids(ids)
        if queries.source is not None and queries.source.rows is not None:
            starts = _data.tensor_of(queries.source.rows[:-1]).to(device, torch.int64)
        shape = queries.shape
        if offsets is not None:
            if starts is not None or len(shape) != 1:
                raise ValueError(
                    f"{call}: offsets go with a vector of ids. These have bags already."
                )
            starts = _read_offsets(call, offsets, shape[0], device)
            if self.include_last_offset:
                return _bags_between(call, queries, starts)
        if starts is None and _has_no_lists(queries):
            starts = torch.zeros(shape[0], dtype=torch.int64, device=device)
            return _Bags(Queries(queries.present()), None, starts, (shape[0],))
        if starts is not None and len(shape) == 1:
            return _Bags(queries, present, starts, (starts.shape[0],))
        if starts is not None or len(shape) < 2:
            raise ValueError(
                f"{call}: ids must be a batch of bags of ids, or a vector with offsets, but have "
                f"shape {tuple(shape)}{' within ragged lists' * (starts is not None)}."
            )
        starts = torch.arange(math.prod(shape[:-1]), device=device) * shape[-1]
        return _Bags(queries, None, starts, tuple(shape[:-1]))


def _has_no_lists(queries: Queries) -> bool:
    """Whether it is a column of nulls alone, which cannot show that it is one of lists."""
    return queries.source is not None and len(queries.shape) == 1 and not len(queries.present())


def _bags_between(call: str, ids: Queries, offsets: Tensor) -> _Bags:
    """The last of the offsets is an end."""
    if can_look(offsets) and not len(offsets):
        raise ValueError(
            f"{call}: with include_last_offset=True, offsets have an entry more than there are "
            "bags, but these are empty. For no bags, pass [0]."
        )
    count, present = ids.shape[0], None
    if not can_look(offsets) or int(offsets[-1]) < count:
        present = torch.arange(count, device=offsets.device) < offsets[-1:]
        if ids.codes is not None:  # Among categories, only a null goes uncounted.
            ids = ids._replace(codes=np.where(present.numpy(force=True), ids.codes, -1))
    starts = offsets_of_any_batch(offsets)[:-1]
    return _Bags(ids, present, starts, (starts.shape[0],))


def _read_offsets(call: str, offsets: Any, count: int, device: torch.device) -> Tensor:
    if not isinstance(offsets, Tensor):
        found = _data.read(call, "offsets", offsets).dense(call, "offsets")
        offsets = arranged(call, "offsets", found, numbers_in(call, "offsets", found)).to(device)
    check_integers(call, "offsets", offsets)
    if offsets.dim() != 1 or offsets.device != device:
        raise ValueError(
            f"{call}: offsets must be a vector on {device}, but has shape {tuple(offsets.shape)} "
            f"on {offsets.device}."
        )
    starts: Tensor = offsets.long()
    if can_look(starts) and len(starts):
        is_bad = (starts > count) | (starts < starts.roll(1))
        is_bad[0] = starts[0] != 0
        if is_bad.any():
            at = int(is_bad.byte().argmax())
            raise ValueError(
                f"{call}: offsets must rise from 0 to at most the {count} ids, but offsets[{at}] "
                f"is {int(starts[at])}."
            )
    return starts


def _read_weights(call: str, weights: Any, ids: Any, queries: Queries) -> Tensor:
    """Ragged ones end to end. Their lists must be as long as those of the ids."""
    name = "per_sample_weights"
    if isinstance(weights, Tensor) and not weights.is_nested:
        return weights
    if is_structured(weights):
        own, weights = weights.offsets(), weights.values()
    else:
        found = _data.read(call, name, weights)
        own = None if found.rows is None else _data.tensor_of(found.rows)
        flat = found._replace(rows=None)
        found.refuse_nulls(call, name)
        weights = arranged(call, name, flat, numbers_in(call, name, flat)).to(queries.keys.device)
    theirs = ids.offsets() if is_structured(ids) else None
    if queries.source is not None and queries.source.rows is not None:
        theirs = _data.tensor_of(queries.source.rows)
    is_settled = own is None or theirs is None or own is theirs or not can_look(own)
    if not is_settled and not torch.equal(own.long(), cast(Tensor, theirs).to(own).long()):
        raise ValueError(f"{call}: the lists of {name} must be as long as those of the ids.")
    checked: Tensor = weights
    return checked


def _with_a_last_bag(
    rows: Tensor, starts: Tensor, weights: Tensor | None, stand_in: Tensor | int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Move what has no row into one more bag, so that no size depends on the ids.

    There it has the row `stand_in`. With None, that bag is left empty.
    """
    kept = rows != NO_ROW
    before = offsets_of(kept)
    dropped_before = torch.arange(rows.shape[0], device=rows.device) - before[:-1]
    places = torch.where(kept, before[:-1], before[-1] + dropped_before)
    end = int(before[-1]) if stand_in is None else None
    if weights is not None:
        weights = torch.zeros_like(weights).scatter(0, places, weights.where(kept, 0))[:end]
    rows = rows if stand_in is None else rows.where(kept, stand_in)
    rows = torch.zeros_like(rows).scatter(0, places, rows)[:end]
    return rows, torch.cat([before[starts], before[-1:]]), weights
