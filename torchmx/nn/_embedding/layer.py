"""What `HashEmbedding` and `HashEmbeddingBag` share."""

import math
import numbers
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torchmx._core.arguments import as_choice, as_count, as_dtype
from torchmx._core.checks import warn
from torchmx._core.compat import is_exporting, is_managed_by_fsdp
from torchmx._core.holder import finish_even_if_interrupted
from torchmx._core.modes import outside_graphs
from torchmx._ops.routing import route
from torchmx._ops.shards import is_sharded
from torchmx.distributed._replicas import CALL
from torchmx.nn._embedding import vectors
from torchmx.nn._embedding.ids import as_padding, read_ids
from torchmx.nn._embedding.pairing import PairedLayer
from torchmx.nn._embedding.waiting import MOST_COUNT
from torchmx.nn._rows import RowTable
from torchmx.tables._keys.columns import as_column_dtype, kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._keys.queries import Queries
from torchmx.tables._keys.structure import held_in, is_structured, map_stored

# The row of `padding_id`.
NO_ROW = -1


class HashLayer(PairedLayer):
    """It comes before nn.Embedding or nn.EmbeddingBag among the bases of a layer."""

    embedding_dim: int
    sparse: bool
    min_count: int = 1
    _padding: Any = None
    _given_padding: Any = None
    _eviction: RemovableHandle | None = None
    _optimizer: "weakref.ref[Optimizer] | None" = None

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
    ) -> None:
        own = as_count(CALL, "num_embeddings", num_embeddings, 0)
        width = as_count(CALL, "embedding_dim", embedding_dim, 0)
        shared = as_count(CALL, "num_oov_buckets", num_oov_buckets, 1)
        if as_count(CALL, "min_count", min_count, 1) > MOST_COUNT:
            raise ValueError(f"{CALL}: min_count must be at most {MOST_COUNT}, but is {min_count}.")
        dtype = as_dtype(CALL, dtype)
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"{CALL}: dtype is that of the vectors, so it cannot be {dtype}.")
        is_text = as_column_dtype(CALL, "key_dtype", key_dtype) is str
        table = RowTable(str if is_text else torch.int64, device=device, key_shape=key_shape)
        padding = as_padding(padding_id, table._key_type)
        super().__init__(own + shared, width, sparse=sparse, device=device, dtype=dtype)
        self.num_embeddings, self.num_oov_buckets, self.min_count = own, shared, int(min_count)
        self.table, self._padding, self._given_padding = table, padding, padding_id
        self._own_table()
        self.process_group = process_group

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """It can be set, as is needed after unpickling: a pickle cannot hold a group."""
        return self.table.group

    @process_group.setter
    def process_group(self, group: "dist.ProcessGroup | None") -> None:
        self.table.join(group)

    @property
    def padding_id(self) -> Any:
        """As given."""
        return self._given_padding

    @classmethod
    def from_pretrained(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raise ``TypeError``: vectors alone do not say whose they are."""
        raise TypeError(
            f"{CALL}.from_pretrained: vectors alone do not say which id each belongs to. Make "
            "a layer with enough rows, call `layer.table.insert(ids, torch.arange(len(ids)))`, and "
            "then set `layer.weight.data[: len(ids)] = vectors`."
        )

    def rows(self, ids: Any) -> Tensor:
        """Return the row of each id, or -1 for ``padding_id``. It admits and counts none."""
        if is_structured(ids):
            return map_stored(CALL, ids, self.rows, bool(self.table.key_shape))
        queries = read_ids(ids, self.table._key_type, self.table._device)
        rows: Tensor = queries.in_rows(self._rows_of(queries, False))
        return rows

    @outside_graphs
    def evict(self, ids: Any, optimizer: Optimizer | None = None, *, std: float = 0.01) -> None:
        """Free the rows of these ids for new ones. Ids that own no row are ignored.

        A freed row is drawn afresh from N(0, ``std``). Its gradient is zeroed, and its state in
        ``optimizer``, by default that of ``auto_evict``, starts anew. Do not call it between a
        forward pass and its backward pass. With a process group it is a collective, which evicts
        the ids of all ranks.
        """
        table, store, optimizer = self.table, self.table._store, self._or_known(optimizer)

        def read() -> tuple[Column, Any]:
            queries = read_ids(held_in(ids, bool(table.key_shape)), table._key_type, table._device)
            return queries.present().to(table._device), self._renewal(optimizer, std)

        keys, renew = self._failing_together(read)
        store.locked(store.evict, keys, self.num_embeddings, renew)

    def auto_evict(
        self, optimizer: Optimizer, *, free: float = 0.05, policy: str = "lru", std: float = 0.01
    ) -> RemovableHandle:
        """After each step of ``optimizer``, evict until the share ``free`` of the rows is free.

        It replaces any earlier call's. A copy or a checkpoint does not hold it, so call it again
        when you resume.

        Args:
            optimizer: The one that trains ``weight``.
            free: From 0 to under 1. Leave room for the new ids of one step.
            policy: ``"lru"`` evicts the ids last seen the most steps ago, and of those the least
                often seen. ``"lfu"`` evicts those least often seen since their admission, and of
                those the ones last seen longest ago.
            std: As in ``evict``.

        Returns:
            A handle, whose ``remove()`` ends it.
        """
        as_choice(CALL, "policy", policy, ("lru", "lfu"))
        if not isinstance(free, numbers.Real) or not 0 <= float(free) < 1:
            raise ValueError(f"{CALL}: free is a share, from 0 to under 1, but is {free!r}.")
        vectors.check_optimizer(optimizer, self.weight)
        renew = self._renewal(optimizer, std)

        @outside_graphs
        def after_step(*arguments: Any) -> None:
            store, rows = self.table._store, self.num_embeddings
            # Rounding first keeps 0.05 of 100 rows at 5.
            store.locked(store.end_step, rows, math.ceil(round(free * rows, 6)), policy, renew)
            if not self.training and self.weight.grad is not None:
                warn(
                    f"{CALL}: it is being trained in eval mode, where new ids get no rows. Call "
                    "train(), or to keep the present ids, remove the handle of auto_evict."
                )

        if self._eviction is not None:
            self._eviction.remove()
        self._eviction = optimizer.register_step_post_hook(after_step)
        self._optimizer = weakref.ref(optimizer)
        return self._eviction

    @outside_graphs
    def resize(self, num_embeddings: int, optimizer: Optimizer | None = None) -> None:
        """Grow to ``num_embeddings`` rows. Ids and OOV rows keep their vectors and optimizer state.

        New rows are drawn as freed ones are, with ``std=0.01``. Call it before wrapping the model
        in DDP or FSDP2, and pass the optimizer if there is one that ``auto_evict`` was not given.
        """
        before, after = self.num_embeddings, as_count(CALL, "num_embeddings", num_embeddings, 0)
        if after < before:
            raise ValueError(f"{CALL}: resize only grows, but {after} is less than {before}.")
        if is_sharded(self.weight) or is_managed_by_fsdp(self):
            raise ValueError(f"{CALL}: call resize before fully_shard.")
        if (optimizer := self._or_known(optimizer)) is not None:
            vectors.check_optimizer(optimizer, self.weight)
        store = self.table._store
        enlarge = vectors.enlargement(
            self.weight, optimizer, before, after - before, store.history.steps
        )

        def grow() -> None:
            enlarge()
            self.num_embeddings, store.has_warned = after, False
            self._own_weight()

        if after > before:
            finish_even_if_interrupted(grow)

    @outside_graphs
    def stats(self) -> dict[str, int]:
        """Return counts that are saved with the layer, and cover all ranks of its group.

        ``rows_in_use`` is the number of ids that own a row. ``admitted`` and ``evicted`` count how
        often one has got a row and lost it. ``oov`` counts the ids, with their repeats, that got a
        shared row in training mode.
        """
        in_use, history = len(self.table), self.table._store.history
        admitted = max(history.admitted, in_use)
        counts = {"rows_in_use": in_use, "admitted": admitted, "evicted": admitted - in_use}
        return {**counts, "oov": history.shared}

    def extra_repr(self) -> str:
        options = [f"num_oov_buckets={self.num_oov_buckets}"]
        options += ["key_dtype=str"] * (self.table.key_dtype is str)
        options += [f"key_shape={self.table.key_shape}"] * bool(self.table.key_shape)
        options += [f"min_count={self.min_count}"] * (self.min_count > 1)
        options += [f"padding_id={self.padding_id!r}"] * (self._padding is not None)
        return f"{self.num_embeddings}, {self.embedding_dim}, {', '.join(options)}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: x for name, x in state.items() if name not in ("_eviction", "_optimizer")}

    def _or_known(self, optimizer: Optimizer | None) -> Optimizer | None:
        return self._optimizer() if optimizer is None and self._optimizer else optimizer

    def _row_for_padding(self, rows: Tensor) -> Tensor | int | None:
        """A row that may get a gradient of zeros in place of padding, or None if padding must go.

        In a sparse gradient even zeros would move a row that has momentum. A graph needs sizes that
        do not depend on the ids, so there it is a row that the call uses anyway, if there is one.
        """
        if not self.sparse:
            return 0
        if not torch.compiler.is_compiling():
            return None
        used = torch.nn.functional.pad(rows.flatten(), (0, 1), value=NO_ROW).max()
        return used.masked_fill(used == NO_ROW, self.num_embeddings)

    def _renewal(self, optimizer: Optimizer | None, std: float) -> Any:
        if is_managed_by_fsdp(self) and not is_sharded(self.weight):
            raise ValueError(f"{CALL}: its weight is a gathered copy now. Call reshard() first.")
        if optimizer is not None:
            vectors.check_optimizer(optimizer, self.weight)
        return vectors.renewal(self.weight, optimizer, vectors.as_std(std))

    def _failing_together(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """For reading the input of a collective, in which the other ranks may be waiting."""
        try:
            return read(*arguments)
        except Exception as error:
            if not torch.compiler.is_compiling():
                self.table.fail_together(error)
            raise

    def _read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """For the input of a forward pass."""
        return self._failing_together(read, *arguments) if self.training else read(*arguments)

    def _rows_of(self, queries: Queries, training: bool, present: Tensor | None = None) -> Tensor:
        """A row for each position. Ids that are not `present` do not count."""
        if queries.codes is None:
            return self._rows(queries.keys, training, present)
        if training:
            self._rows(queries.present(), True, None)
        rows: Tensor = queries.spread(self._rows(queries.keys, False, None), self.num_embeddings)
        return rows

    def _rows(self, ids: Column, training: bool, present: Tensor | None) -> Tensor:
        table, sizes = self.table, (self.num_embeddings, self.num_oov_buckets, self.min_count)
        if training:
            self._check_before_admitting()
            is_padding = self._is_padding(ids)
            if is_padding is not None:
                present = ~is_padding if present is None else present & ~is_padding
            rows = table._rows(ids, sizes, True, present)
        else:
            self._check_its_ids()
            is_traced = not self.training and torch.jit.is_tracing()  # type: ignore[attr-defined]
            frozen = is_exporting() or is_traced
            rows = (
                table._frozen_rows(ids, sizes) if frozen else table._rows(ids, sizes, False, None)
            )
            # Before the lookup, torch's ops would tie an export to batches of two strings or more.
            is_padding = self._is_padding(ids)
        return rows if is_padding is None else rows.masked_fill(is_padding, NO_ROW)

    def _is_padding(self, ids: Column) -> Tensor | None:
        return None if self._padding is None else kind_of(ids).equal_to(ids, self._padding)


def _rows_if_plain(layer: HashLayer, ids: Any) -> Tensor | None:
    """The rows of dense int64 ids in training, which need no reading. For any other call, None."""
    table: Any = layer._modules["table"]
    store = table._store
    entries = store.entries
    if not (
        type(ids) is Tensor
        and ids.dtype is entries.schema.key_dtype
        and ids.layout is torch.strided
        and not ids.is_nested
        and ids.device == entries.slots.device
        and layer.training
        and layer._padding is None
        and store.channel is None
    ):
        return None
    layer._check_before_admitting()
    sizes = (layer.num_embeddings, layer.num_oov_buckets, layer.min_count)
    rows: Tensor = store.locked(store.rows, ids, sizes, True, None)
    return rows


def _no_rows(layer: HashLayer, ids: Any) -> None:
    return None


plain_rows = route(_rows_if_plain, _no_rows)
