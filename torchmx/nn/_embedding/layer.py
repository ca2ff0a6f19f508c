"""What the three embedding layers share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torchmx._arguments.convert import as_count, as_dtype
from torchmx._ops.shards import is_sharded
from torchmx._ops.tables.strings import fingerprint
from torchmx._torch.compat import in_torch_func, is_exporting, is_managed_by_fsdp
from torchmx._torch.modes import in_jit_trace, outside_graphs
from torchmx.distributed._channel import Channel
from torchmx.nn._embedding import deltas, pairing
from torchmx.nn._embedding.gradients import summing_repeats
from torchmx.nn._embedding.history import MOST_COUNT, as_policy, as_std
from torchmx.nn._embedding.ids import as_key_shape, as_padding, read_ids
from torchmx.nn._embedding.numbering import check_rows
from torchmx.nn._embedding.table import RowTable, find_rows
from torchmx.nn._embedding.weights import group_of, set_rows
from torchmx.strings import Strings
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, as_column_dtype, kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._keys.padding import map_padded
from torchmx.tables._keys.queries import Queries
from torchmx.tables._keys.structure import (
    check_structure,
    held_in,
    is_structured,
    map_stored,
    present_in,
)
from torchmx.tables._layer import Settings, TableLayer

# The row of `padding_id`.
NO_ROW = -1


class HashLayer(TableLayer):
    """It comes before nn.Embedding or nn.EmbeddingBag among the bases of a layer."""

    table: RowTable
    weight: Tensor
    num_embeddings: int
    num_oov_buckets: int
    embedding_dim: int
    sparse: bool
    scale_grad_by_freq: bool
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    min_count: int = 1
    _padding: Any = None
    _given_padding: Any = None
    # The `id` of its own weight, which `functional_call` replaces unannounced.
    _weight_id = 0
    # Under `fully_shard`, the weight that is trained. During a pass, `weight` is a gathered copy.
    _shard: Tensor | None = None
    _is_spread = False  # Over ranks, by `distributed.shard`.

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
        **refused: NoReturn,
    ) -> None:
        call = type(self).__name__
        if "padding_idx" in refused:
            raise TypeError(
                f"{call}: it takes no padding_idx, since it chooses the rows itself. Pass the raw "
                "id that marks padding as padding_id."
            )
        if refused:
            raise TypeError(f"{call}: it takes no argument {min(refused)}.")
        own = as_count(call, "num_embeddings", num_embeddings, 0)
        width = as_count(call, "embedding_dim", embedding_dim, 0)
        shared = as_count(call, "num_oov_buckets", num_oov_buckets, 1)
        if as_count(call, "min_count", min_count, 1) > MOST_COUNT:
            raise ValueError(f"{call}: min_count must be at most {MOST_COUNT}, but is {min_count}.")
        dtype = as_dtype(call, dtype)
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"{call}: dtype is that of the vectors, so it cannot be {dtype}.")
        key_dtype = str if as_column_dtype(call, "key_dtype", key_dtype) is str else torch.int64
        table = RowTable(
            key_dtype, device=device, key_shape=as_key_shape(call, key_dtype, key_shape)
        )
        self._padding = as_padding(call, padding_id, table._key_type)
        self._given_padding = padding_id
        self.num_oov_buckets, self.min_count = shared, int(min_count)
        super().__init__(own + self._shared_rows, width, sparse=sparse, device=device, dtype=dtype)
        self.num_embeddings, self.table = own, table
        self.process_group = process_group

    def reset_parameters(self) -> None:
        """Draw the rows as ``nn.Embedding`` does. The OOV rows, which may go untrained, are 0."""
        if self._is_spread:
            cast(Any, self.table._store.placement).draw(self.weight)
        else:
            super().reset_parameters()  # type: ignore[misc]
        end = len(self.weight)
        shared = torch.arange(end - self._shared_rows, end, device=self.weight.device)
        if not self.weight.is_meta:
            set_rows(type(self).__name__, self.weight, shared, 0)()

    @property
    def _shared_rows(self) -> int:
        return self.num_oov_buckets

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """It can be set, as is needed after unpickling: a pickle cannot hold a group."""
        channel = self.table._store.channel
        return None if channel is None or channel.is_closed else channel.group

    @process_group.setter
    def process_group(self, group: "dist.ProcessGroup | None") -> None:
        if self._is_spread and group is not None:
            raise ValueError(f"{self.table.name}: it is sharded, so it has no replicas to join.")
        self.table._store.channel = None if group is None else Channel(self.table.name, group)

    @property
    def padding_id(self) -> Any:
        """As given."""
        return self._given_padding

    @classmethod
    def from_pretrained(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raise ``TypeError``: vectors alone do not say whose they are."""
        raise TypeError(
            f"{cls.__name__}.from_pretrained: vectors alone do not say whose they are. Make "
            "a layer with enough rows, call `layer.table.insert(ids, torch.arange(len(ids)))`, and "
            "then set `layer.weight.data[: len(ids)] = vectors`."
        )

    def rows(self, ids: Any) -> Tensor:
        """Return the row of each id, or -1 for ``padding_id``. It admits and counts none."""
        return self._map_rows(ids, is_forward=False)

    @outside_graphs
    def evict(self, ids: Any, optimizer: Optimizer | None = None, *, std: float = 0.01) -> None:
        """Free the rows of these ids for new ones. Ids that own no row are ignored.

        A freed row is drawn afresh from N(0, ``std``). Its gradient is zeroed, and its state starts
        anew in every optimizer that trains the layer, whether or not that is given as
        ``optimizer``. If a gradient for it is still to come, it gets no new owner until
        then, and starts anew once more. With a process group that is an error, and the call is
        a collective, which evicts the ids of all ranks.
        """
        table, store = self.table, self.table._store

        def read() -> tuple[Column, float]:
            if is_managed_by_fsdp(self) and not is_sharded(self.weight):
                raise ValueError(
                    f"{table.name}: its weight is a gathered copy. Call reshard() first."
                )
            table._check_digest()
            self._add_optimizer(optimizer)
            keys = self._ids_in(ids).to(table._device)
            return kind_of(keys).widened(columns.flat(keys)), as_std(table.name, std)

        store.locked(store.evict, *self._read(True, read))

    @outside_graphs
    def auto_evict(
        self,
        optimizer: Optimizer | None = None,
        *,
        free: float = 0.0,
        policy: str = "lru",
        std: float = 0.01,
    ) -> RemovableHandle:
        """When no row is free, give each new id that of the least used id.

        An id that has been trained since the last optimizer step keeps its row, and one that has
        never been trained goes first. The policy replaces any earlier call's. It is saved with the
        layer, so a resumed run goes on evicting.

        Args:
            optimizer: One that trains ``weight``. The layer also finds it by itself.
            free: From 0 to under 1. Once more ids have come than there are rows, each step evicts
                ahead of need, until this share of the rows is free.
            policy: ``"lru"`` evicts the ids last seen the most steps ago, and of those the least
                often seen. ``"lfu"`` evicts those least often seen since their admission, and of
                those the ones last seen longest ago.
            std: As in ``evict``.

        Returns:
            A handle, whose ``remove()`` ends it.
        """
        store = self.table._store
        chosen = as_policy(store.call, policy, free, std)
        store.weights.check_are_parameters(store.call)
        self._add_optimizer(optimizer)
        handle = RemovableHandle(store.given_policies)
        store.given_policies.clear()
        store.given_policies[handle.id], store.history.policy = chosen, None
        return handle

    @outside_graphs
    def resize(self, num_embeddings: int, optimizer: Optimizer | None = None) -> None:
        """Grow to ``num_embeddings`` rows. Ids and OOV rows keep their vectors and optimizer state.

        New rows are drawn as freed ones are, with ``std=0.01``. Every optimizer that trains the
        layer grows with it, whether or not it is given as ``optimizer``. Call it before
        ``fully_shard``. A model that DDP has wrapped must be wrapped again.
        """
        call, store = self.table.name, self.table._store
        before, after = self.num_embeddings, as_count(call, "num_embeddings", num_embeddings, 0)
        if after < before:
            raise ValueError(f"{call}: resize only grows, but {after} is less than {before}.")
        if self._is_spread:
            raise ValueError(
                f"{call}: a sharded layer cannot grow. Load its checkpoint into an unsharded one, "
                "resize and save that, and load the result into a larger sharded layer."
            )
        if is_sharded(self.weight) or is_managed_by_fsdp(self):
            raise ValueError(f"{call}: call resize before fully_shard.")
        self._add_optimizer(optimizer)
        if after > before:
            store.locked(store.grow, after)

    @outside_graphs
    def stats(self) -> dict[str, int]:
        """Return counts that are saved with the layer, and cover all ranks of its group.

        ``rows_in_use`` is the number of ids that own a row. ``admitted`` and ``evicted`` count how
        often one has got a row and lost it. ``oov`` counts the ids, with their repeats, that got a
        shared row in training mode.
        """
        self.table._check_digest()
        store = self.table._store
        _, admitted, evicted, oov = store.placement.total_of(store.locked(lambda: store.clock))
        counts = {"rows_in_use": admitted - evicted, "admitted": admitted, "evicted": evicted}
        return {**counts, "oov": oov}

    @outside_graphs
    def delta(self, optimizer: Optimizer | None = None) -> dict[str, Tensor]:
        """Return what has changed since the last delta, or since the layer was built or loaded.

        That is the ids admitted and evicted, their vectors and their use. A state that was saved
        since the last delta, and the deltas from this one on, make up the live layer bit for bit.
        For a sharded layer it is a collective, which gives each rank the changes of all.

        Args:
            optimizer: One that trains ``weight``, whose state for it is then included.

        Returns:
            Tensors on the CPU, for ``torch.save`` or safetensors.
        """
        return deltas.make(self, optimizer)

    @outside_graphs
    def apply_delta(self, delta: Mapping[str, Tensor], optimizer: Optimizer | None = None) -> None:
        """Make the changes that another layer's ``delta`` holds.

        Args:
            delta: The next in order.
            optimizer: One that trains ``weight``, which takes the optimizer's state in the delta.

        Raises:
            ValueError: If the delta is damaged, out of order or of another layer. Nothing changes.
        """
        deltas.apply(self, delta, optimizer)

    def extra_repr(self) -> str:
        options = [f"num_oov_buckets={self.num_oov_buckets}"]
        options += ["key_dtype=str"] * (self.table.key_dtype is str)
        options += [f"key_shape={self.table.key_shape}"] * bool(self.table.key_shape)
        options += [f"min_count={self.min_count}"] * (self.min_count > 1)
        options += [f"padding_id={self.padding_id!r}"] * (self._padding is not None)
        return f"{self.num_embeddings}, {self.embedding_dim}, {', '.join(options)}"

    def _add_optimizer(self, optimizer: Any) -> None:
        """The layer would learn of it at its next step."""
        store = self.table._store
        self._check_optimizer(optimizer)
        # With rows that are unreset, that step must find it unknown.
        if optimizer is not None and store.history.unreset is None:
            store.weights.optimizers.add(optimizer)

    def _check_optimizer(self, optimizer: Any) -> None:
        store = self.table._store
        if optimizer is None:
            return
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{store.call}: optimizer must be a torch.optim.Optimizer, not {optimizer!r:.80}."
            )
        if not any(group_of(optimizer, weight) for weight in store.weights.parameters()):
            raise ValueError(
                f"{store.call}: this optimizer does not train the layer's weight. Pass one that "
                "does, made after any shard or fully_shard."
            )

    # From ids to rows. Only a forward pass admits and counts ids.

    def _map_rows(
        self,
        ids: Any,
        is_forward: bool,
        function: Callable[[Tensor], Tensor] = lambda rows: rows,
        pad: Tensor | None = None,
    ) -> Tensor:
        """`function` of the rows of any ids, arranged as they are, or with `pad` densely."""
        call, tuples, admits = (
            self.table.name,
            bool(self.table.key_shape),
            is_forward and self.training,
        )

        def of_dense(ids: Any, present: Tensor | None, pad: Tensor | None = None) -> Any:
            queries = self._read(admits, self._read_ids, ids)
            return queries.in_rows(function(self._rows_of(queries, is_forward, present)), pad)

        if not is_structured(ids):
            return cast(Tensor, of_dense(ids, None, pad))
        self._read(admits, check_structure, call, ids, tuples)
        present = present_in(ids, tuples)
        if pad is None:
            return map_stored(call, ids, lambda x: of_dense(x, present), tuples)
        return cast(Tensor, map_padded(call, ids, lambda x: of_dense(x, present), pad, tuples))

    def _read_ids(self, ids: Any) -> Queries:
        table = self.table
        return read_ids(table.name, ids, table._key_type, table._device)

    def _ids_in(self, ids: Any) -> Any:
        """Those that are not null, in any arrangement."""
        return self._read_ids(held_in(ids, bool(self.table.key_shape))).present()

    def _as_served(self, ids: Column) -> Tensor:
        """Flat ids, as a portable copy has them."""
        data, offsets = columns.parts_of(ids)
        served: Tensor = fingerprint(data, offsets) if isinstance(ids, Strings) else data
        return served

    def _read(self, is_collective: bool, read: Callable[..., Any], *arguments: Any) -> Any:
        """If reading the input of a collective fails, the other ranks must not wait for it."""
        try:
            return read(*arguments)
        except Exception as error:
            if (is_collective or self._is_spread) and not is_compiling():
                self.table._store.report(error)
            raise

    def _rows_of(self, queries: Queries, is_forward: bool, present: Tensor | None) -> Tensor:
        """A row for each position, of which some may be nulls or repeat a category."""
        if queries.codes is None:
            return self._rows(queries.keys, is_forward, present)
        keys = queries.keys
        if is_forward and self.training:  # Each occurrence counts, so the ids are spelled out.
            keys, is_id = queries.present(), queries.codes >= 0
            queries = queries._replace(codes=np.where(is_id, is_id.cumsum() - 1, -1))
        rows: Tensor = queries.spread(self._rows(keys, is_forward, None), self.num_embeddings)
        return rows

    def _rows(self, ids: Column, is_forward: bool, present: Tensor | None) -> Tensor:
        """Ids that are not `present` do not count."""
        table: Any = self._modules["table"]  # `self.table` takes a tenth of a small call.
        training, learns = is_forward and self.training, is_forward and torch.is_grad_enabled()
        if not is_dynamo_compiling() and id(self._parameters.get("weight")) != self._weight_id:
            pairing.check_weight(self)
        if training and self._padding is not None:
            is_id = ~kind_of(ids).equal_to(ids, self._padding)
            present = is_id if present is None else present & is_id
        if not training and (is_exporting() or (not self.training and in_jit_trace())):
            rows = table._recorded_rows(ids)
        else:
            parts = None if type(ids) is Tensor else columns.parts_of(ids)
            rows = find_rows(table, ids, parts, self.min_count, training, present, learns)
        return rows if self._padding is None else self._without_padding(ids, rows)

    def _without_padding(self, ids: Column, rows: Tensor) -> Tensor:
        """Before the lookup, these ops would tie an export to batches of two strings or more."""
        return rows.masked_fill(kind_of(ids).equal_to(ids, self._padding), NO_ROW)

    def _leaves_the_graph(self) -> bool:
        """inductor fails on a sparse gradient, and the sizes of an exchange depend on the ids."""
        if not is_dynamo_compiling() or is_exporting():
            return False
        learns = self.training and torch.is_grad_enabled() and self.weight.requires_grad
        return self._is_spread or (self.sparse and learns)

    def _source_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A matrix that has these rows of the weight, and their places in it."""
        weight: Any = self._parameters.get("weight")  # `self.weight` is a twentieth of a call.
        weight = self.weight if weight is None else weight
        if not self._is_spread:
            return weight, rows
        gathered: tuple[Tensor, Tensor] = cast(Any, self.table._store).gather(weight, rows, self)
        return gathered

    def _summing_repeats(self, vectors: Tensor) -> Tensor:
        return summing_repeats(vectors) if self.sparse and not self._is_spread else vectors

    def _vectors(self, rows: Tensor) -> Tensor:
        """As `nn.Embedding.forward`, whose Python is a fifth of a small call."""
        weight, rows = self._source_of(rows)
        scales, sparse = self.scale_grad_by_freq, self.sparse
        if self.max_norm is None and self.padding_idx is None:
            vectors = torch.embedding(weight, rows, -1, scales, sparse)
        else:
            options = self.padding_idx, self.max_norm, self.norm_type, scales, sparse
            vectors = torch.nn.functional.embedding(rows, weight, *options)
        return self._summing_repeats(vectors) if sparse else vectors

    def _row_for_padding(self, rows: Tensor) -> Tensor | int | None:
        """A row that may get a gradient of zeros in place of padding, or None if padding must go.

        In a sparse gradient even zeros would move a row that has momentum. A graph needs sizes that
        do not depend on the ids, so there it is a row that the call uses anyway, if there is one.
        """
        if not self.sparse:
            return 0
        if not is_compiling():
            return None
        used = torch.nn.functional.pad(rows.flatten(), (0, 1), value=NO_ROW).max()
        return used.masked_fill(used == NO_ROW, self.num_embeddings)

    def _note_read(self, rows: Tensor, vectors: Tensor, are_saved: bool = False) -> Tensor:
        """The rows keep their owners until the gradient of these vectors has come back."""
        is_noted = self._is_spread  # By `gather`, on the ranks that number them.
        if not (is_dynamo_compiling() or in_torch_func() or is_noted) and type(rows) is Tensor:
            table: Any = self._modules["table"]
            table._store.passes.note_read(rows, vectors, not self.training, are_saved)
        return vectors

    # What torch calls when the weight or the table is assigned, loaded or moved.

    def __setattr__(self, name: str, value: Any) -> None:
        old: Any = self._modules.get("table") if name in ("table", "weight") else None
        is_new_weight = name == "weight" and old is not None and not is_managed_by_fsdp(self)
        if is_new_weight:
            pairing.share_ids(self, value)
        elif old is not None and isinstance(value, RowTable):
            pairing.check_table(self, value)
        super().__setattr__(name, value)
        if old is not None and old is not self.table:
            old._store.weights.layers = [x for x in old._store.weights.layers if x is not self]
        if name in ("table", "weight") and "table" in self._modules:
            self._note_weight()
            if name == "table":
                self._own_table()
            elif is_new_weight:
                self.table._release_states()

    def _note_weight(self) -> None:
        weight = self._parameters.get("weight")
        shard: Tensor | None = weight if weight is not None and is_sharded(weight) else None
        if shard is None and is_managed_by_fsdp(self):
            shard = self._shard
        vars(self).update(_weight_id=0 if weight is None else id(weight), _shard=shard)

    def _own_table(self) -> None:
        super()._own_table()
        self.table._attach(self)

    def _settings(self) -> Settings:
        return {
            "num_embeddings": self.num_embeddings,
            "num_oov_buckets": self.num_oov_buckets,
            "padding_id": None if self._padding is None else repr(self._padding),
        }

    def _check_settings(self, saved: Settings | None) -> None:
        """They give a meaning to the rows of `weight`, so they count only where that is loaded."""

    def _require_settings(self, saved: Settings | None) -> None:
        """Format 2 lacks some, only a bag has a mode, and layers that share a table may differ."""
        own, saved = self._settings(), saved or {}
        names = own if len(self.table._store.weights.layers) < 2 else list(own)[:2]
        super()._require_settings(own | {x: saved[x] for x in names if x in saved})

    def _check_entries(self, pair: Pair) -> None:
        way_out = (
            "To open the state even so, load this entry into a MutableHashTable(key_dtype, "
            "torch.int64, -1), remove one of the ids, and put that table's state in its place."
        )
        check_rows(self.table.name, *pair, self.num_embeddings, way_out)

    @outside_graphs
    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        weights = functools.partial(super()._load_from_state_dict, state, prefix, metadata, *rest)
        pairing.load(
            self, weights, state, prefix, metadata.get("assign_to_params_buffers"), rest[-1]
        )

    @outside_graphs
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        kinds = [(x.dtype, x.device) for x in self.parameters()]
        super()._apply(fn, recurse)
        if kinds != [(x.dtype, x.device) for x in self.parameters()]:
            self.table._release_states()
        self._note_weight()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weight_id": 0, "_shard": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_weight()
        self.table._store.changes.watch_weight()
