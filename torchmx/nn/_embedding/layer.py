"""What `HashEmbedding` and `HashEmbeddingBag` share."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torchmx._core.arguments import as_count, as_dtype
from torchmx._core.compat import (
    in_backward,
    in_torch_func,
    is_exporting,
    is_managed_by_fsdp,
    saved_tensor_hooks,
)
from torchmx._core.live_state import STATE, LiveState, as_plain
from torchmx._core.modes import levels_of, outside_graphs, outside_transforms
from torchmx._core.packed_module import finish_even_if_interrupted, loading
from torchmx._ops.routing import route
from torchmx._ops.shards import is_sharded
from torchmx.distributed._channel import Channel
from torchmx.nn._embedding.history import as_policy, as_std
from torchmx.nn._embedding.ids import as_key_shape, as_padding, read_ids
from torchmx.nn._embedding.numbering import check_rows
from torchmx.nn._embedding.vectors import group_of, set_rows
from torchmx.nn._embedding.waiting import MOST_COUNT
from torchmx.nn._rows import TABLES, RowTable
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair, as_column_dtype, kind_of
from torchmx.tables._keys.kind import Column
from torchmx.tables._keys.queries import Queries
from torchmx.tables._keys.structure import held_in, is_structured, map_stored
from torchmx.tables._layer import Settings, TableLayer
from torchmx.tables._saving.stored_table import LOADED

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
    min_count: int = 1
    _padding: Any = None
    _given_padding: Any = None
    # The `id` of its own weight, which `functional_call` replaces unannounced.
    _weight_id = 0
    # Under `fully_shard`, the weight that is trained. During a pass, `weight` is a gathered copy.
    _shard: Tensor | None = None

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
        call = type(self).__name__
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
        self._given_padding, self.num_oov_buckets, self.min_count = (
            padding_id,
            shared,
            int(min_count),
        )
        super().__init__(own + shared, width, sparse=sparse, device=device, dtype=dtype)
        self.num_embeddings, self.table = own, table
        self.process_group = process_group

    def reset_parameters(self) -> None:
        """Draw the rows as ``nn.Embedding`` does. The OOV rows, which may go untrained, are 0."""
        super().reset_parameters()  # type: ignore[misc]
        end = len(self.weight)
        shared = torch.arange(end - self.num_oov_buckets, end, device=self.weight.device)
        if not self.weight.is_meta:
            set_rows(type(self).__name__, self.weight, shared, 0)()

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """It can be set, as is needed after unpickling: a pickle cannot hold a group."""
        channel = self.table._store.channel
        return None if channel is None or channel.is_closed else channel.group

    @process_group.setter
    def process_group(self, group: "dist.ProcessGroup | None") -> None:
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
        table = self.table
        if is_structured(ids):
            return map_stored(table.name, ids, self.rows, bool(table.key_shape))
        queries = self._read_ids(ids)
        rows: Tensor = queries.in_rows(self._rows_of(queries, False, None, False))
        return rows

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
            self._meet(optimizer)
            keys = self._read_ids(held_in(ids, bool(table.key_shape))).present().to(table._device)
            return kind_of(keys).widened(columns.flat(keys)), as_std(table.name, std)

        store.locked(store.evict, *self._failing_together(read))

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
        store.vectors.check_weights(store.call)
        self._meet(optimizer)
        handle = RemovableHandle(store.given_policies)
        store.given_policies.clear()
        store.given_policies[handle.id], store.history.policy = chosen, None
        return handle

    @outside_graphs
    def resize(self, num_embeddings: int, optimizer: Optimizer | None = None) -> None:
        """Grow to ``num_embeddings`` rows. Ids and OOV rows keep their vectors and optimizer state.

        New rows are drawn as freed ones are, with ``std=0.01``. Every optimizer that trains the
        layer grows with it, whether or not it is given as ``optimizer``. Call it before wrapping
        the model in DDP or FSDP2.
        """
        call, store = self.table.name, self.table._store
        before, after = self.num_embeddings, as_count(call, "num_embeddings", num_embeddings, 0)
        if after < before:
            raise ValueError(f"{call}: resize only grows, but {after} is less than {before}.")
        if is_sharded(self.weight) or is_managed_by_fsdp(self):
            raise ValueError(f"{call}: call resize before fully_shard.")
        self._meet(optimizer)
        if after > before:
            store.locked(self.table._grow, after)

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

    def _meet(self, optimizer: Any) -> None:
        """The layer would learn of it at its next step."""
        call, vectors = self.table.name, self.table._store.vectors
        if optimizer is None:
            return
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{call}: optimizer must be a torch.optim.Optimizer, not {optimizer!r:.80}."
            )
        if not any(group_of(optimizer, weight) for weight in vectors.weights()):
            raise ValueError(
                f"{call}: this optimizer does not train the layer's weight. Pass one that does, "
                "made after any fully_shard."
            )
        vectors.optimizers.add(optimizer)

    # From ids to rows.

    def _read_ids(self, ids: Any) -> Queries:
        table = self.table
        return read_ids(table.name, ids, table._key_type, table._device)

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

    def _failing_together(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """For reading the input of a collective, in which the other ranks may be waiting."""
        try:
            return read(*arguments)
        except Exception as error:
            if not torch.compiler.is_compiling():
                self.table._fail_together(error)
            raise

    def _read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """For the input of a forward pass."""
        return self._failing_together(read, *arguments) if self.training else read(*arguments)

    def _rows_of(self, queries: Queries, training: bool, present: Any, learns: bool) -> Tensor:
        """A row for each position. Ids that are not `present` do not count."""
        if queries.codes is None:
            return self._rows(queries.keys, training, present, learns)
        keys = queries.keys
        if training:  # Each occurrence counts, so the ids are spelled out.
            keys, is_id = queries.present(), queries.codes >= 0
            queries = queries._replace(codes=np.where(is_id, is_id.cumsum() - 1, -1))
        rows: Tensor = queries.spread(self._rows(keys, training, None, learns), self.num_embeddings)
        return rows

    def _rows(self, ids: Column, training: bool, present: Tensor | None, learns: bool) -> Tensor:
        table, sizes = self.table, (self.num_embeddings, self.num_oov_buckets, self.min_count)
        if (
            not torch.compiler.is_compiling()
            and id(self._parameters.get("weight")) != self._weight_id
        ):
            self._check_weight()
        if training:
            is_padding = self._is_padding(ids)
            if is_padding is not None:
                present = ~is_padding if present is None else present & ~is_padding
            rows = table._rows(ids, sizes, True, present, learns)
        else:
            is_traced = not self.training and torch.jit.is_tracing()  # type: ignore[attr-defined]
            if is_exporting() or is_traced:
                rows = table._frozen_rows(ids, sizes)
            else:
                rows = table._rows(ids, sizes, False, None, learns)
            # Before the lookup, torch's ops would tie an export to batches of two strings or more.
            is_padding = self._is_padding(ids)
        return rows if is_padding is None else rows.masked_fill(is_padding, NO_ROW)

    def _is_padding(self, ids: Column) -> Tensor | None:
        return None if self._padding is None else kind_of(ids).equal_to(ids, self._padding)

    def _note_read(self, rows: Tensor, vectors: Tensor) -> Tensor:
        """The rows keep their owners until the gradient of these vectors has come back."""
        if not (torch.compiler.is_compiling() or in_torch_func()) and type(rows) is Tensor:
            self.table._store.passes.note_read(rows, vectors, not self.training)
        return vectors

    # Keeping the weight with its table.

    def __setattr__(self, name: str, value: Any) -> None:
        old: Any = self._modules.get("table") if name in ("table", "weight") else None
        if name == "weight" and old is not None and not is_managed_by_fsdp(self):
            self._share_ids_with(_owner_of(value))
        if name == "table" and isinstance(value, RowTable):
            self._require_like(value._store.vectors.layers)
        super().__setattr__(name, value)
        if old is not None and old is not self.table:
            vectors = old._store.vectors
            vectors.layers = [x for x in vectors.layers if x is not self]
        if name in ("table", "weight") and "table" in self._modules:
            self._note_weight()
            if name == "table":
                self._own_table()
            elif not is_managed_by_fsdp(self):
                self.table._release_states()

    def _note_weight(self) -> None:
        weight = self._parameters.get("weight")
        shard: Tensor | None = weight if weight is not None and is_sharded(weight) else None
        if shard is None and is_managed_by_fsdp(self):
            shard = self._shard
        vars(self).update(_weight_id=id(weight), _shard=shard)

    def _share_ids_with(self, owner: "HashLayer | None") -> None:
        """Layers that share their weight must share its owners too."""
        if owner is None or owner.table is self.table:
            return
        if len(self.table) and self.table._summary() != owner.table._summary():
            raise ValueError(
                f"{self.table.name}: the weight is that of a layer with other ids, and this one's "
                f"{len(self.table)} would get their vectors. Tie layers before they have ids, or "
                "first set `layer.table = other.table`."
            )
        self.table = owner.table

    def _require_like(self, others: list["HashLayer"]) -> None:
        def kind(x: Any) -> Any:
            keys = x._modules["table"]._key_type if "table" in x._modules else None
            return x.num_embeddings, x.num_oov_buckets, keys

        if others and kind(others[0]) != kind(self):
            raise ValueError(
                f"{type(self).__name__}: layers that share a weight or a table need the same "
                f"num_embeddings, num_oov_buckets and keys, but have {kind(self)} and "
                f"{kind(others[0])}."
            )

    def _check_weight(self) -> None:
        """`functional_call` may have brought another layer's weight without its buffers."""
        weight = self._parameters.get("weight")
        owner = None if weight is None else _owner_of(levels_of(weight)[-1])
        if owner is not None:
            theirs = owner.table
            if not outside_transforms(lambda: theirs._summary() == self.table._summary()):
                raise ValueError(
                    f"{self.table.name}: it was given the weights of another layer, whose rows "
                    "belong to other ids. Call that layer, or first load its state_dict() into "
                    "this one."
                )

    def _own_table(self) -> None:
        super()._own_table()
        self.table._attach(self)

    # Saving, loading and moving.

    def _settings(self) -> Settings:
        padding = self._padding
        return {
            "num_embeddings": self.num_embeddings,
            "num_oov_buckets": self.num_oov_buckets,
            "padding_id": None if padding is None else repr(padding),
        }

    def _check_settings(self, saved: Settings | None) -> None:
        """They give a meaning to the rows of `weight`, so they count only where that is loaded."""

    def _require_settings(self, saved: Settings | None) -> None:
        """Format 2 lacks some, only a bag has a mode, and layers that share a table may differ."""
        own = self._settings()
        names = own if len(self.table._store.vectors.layers) < 2 else list(own)[:2]
        super()._require_settings(
            own | {x: saved[x] for x in names if x in saved} if saved else None
        )

    def _check_entries(self, pair: Pair) -> None:
        way_out = (
            "To open the state even so, load this entry into a MutableHashTable(key_dtype, "
            "torch.int64, -1), remove one of the ids, and put that table's state in its place."
        )
        check_rows(self.table.name, *pair, self.num_embeddings, way_out)

    @outside_graphs
    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """The weights and the ids are loaded together or not at all."""
        name, errors, table = f"{prefix}table.{STATE}", rest[-1], self.table
        self._refuse_a_part(state, prefix, errors)
        load_weights, before = super()._load_from_state_dict, len(errors)
        if state.get(name, LOADED) is LOADED:
            return load_weights(state, prefix, metadata, *rest)
        self._own_table()
        with loading(f"{prefix}table."):
            given = as_plain(state[name])
            saved = table._settings_in(given)
            if _is_weight_of(saved, state.get(f"{prefix}weight")):
                self._require_settings(saved)
            load_ids = table._read_state(given)
        source = state[name].module() if isinstance(state[name], LiveState) else None
        is_assigned = metadata.get("assign_to_params_buffers") and f"{prefix}weight" in state
        if is_assigned and source not in (None, table):  # Two numberings must not share memory.
            state[f"{prefix}weight"] = state[f"{prefix}weight"].detach().clone()

        def load() -> None:
            load_weights(state, prefix, metadata, *rest)
            if len(errors) == before:
                load_ids()

        finish_even_if_interrupted(load)
        state[name] = LOADED  # torch has made `state` for this call.
        if table._lineage is not None:
            table._lineage.note_weights()

    def _refuse_a_part(self, state: Any, prefix: str, errors: list[str]) -> None:
        """torch would load what there is, and raise afterwards, or with strict=False not at all."""
        named = self.named_parameters(prefix[:-1])
        weights = {k: x for k, x in named if "weight" in k[len(prefix) :].split(".")[:2]}
        own: dict[str, Any] = {f"{prefix}table.{STATE}": LOADED}
        own |= weights if "weight" not in self._parameters else {f"{prefix}weight": self.weight}
        given = [name for name in own if name in state]
        may_be_added = self._load_state_dict_pre_hooks or self.table._load_state_dict_pre_hooks
        is_shared = len(self.table._store.vectors.layers) > 1  # Files hold what is shared once.
        if 0 < len(given) < len(own) and not (may_be_added or is_shared):
            state.update({name: own[name] for name in given})
            errors.append(
                f"{self.table.name}: {' and '.join(given)} was not loaded, as the weights and the "
                "ids belong together. Leave out both, or load one by hand, with "
                "`layer.table.load_state_dict(...)` or `layer.weight.data.copy_(...)`."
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
        return {
            k: x for k, x in super().__getstate__().items() if k not in ("_weight_id", "_shard")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_weight()


def _owner_of(weight: object) -> HashLayer | None:
    layers = (layer for table in list(TABLES) for layer in table._store.vectors.layers)
    return next((x for x in layers if x._weight_id == id(weight) and weight is not None), None)


def _is_weight_of(saved: Settings | None, weight: Any) -> bool:
    """Users may have left the weights out of a state, or resized them to suit another layer."""
    sizes = [(saved or {}).get(name) for name in ("num_embeddings", "num_oov_buckets")]
    if not (isinstance(weight, Tensor) and all(isinstance(x, int) for x in sizes)):
        return False
    return weight.shape[:1] == (sum(sizes),)  # type: ignore[arg-type]


def _embed_if_plain(layer: Any, ids: Any) -> Tensor | None:
    """The vectors of dense int64 ids that all own a row, in training on the CPU. Otherwise None.

    It spares the commonest call the reading of its ids, which would take as long as the rest.
    """
    own = vars(layer)  # A module's attributes are slow to read.
    table, weight = own["_modules"]["table"], own["_parameters"].get("weight")
    store = table._store
    entries = store.entries
    if not (
        type(ids) is Tensor
        and ids.dtype is entries.schema.key_dtype
        and ids.is_cpu
        and entries.slots.is_cpu
        and ids.layout is torch.strided
        and not ids.is_nested
        and id(weight) == own["_weight_id"]
        and weight is not None
        and weight.requires_grad
        and own.get("_padding") is own["max_norm"] is own["padding_idx"] is store.channel is None
        and torch.is_grad_enabled()
        and saved_tensor_hooks(True) is None
        and not in_backward()
        and table._digest.is_intact(table)
    ):
        return None
    rows = store.lock.run(store.known_rows, ids, own["num_embeddings"], own["num_oov_buckets"])
    if rows is None:
        return None
    vectors = torch.embedding(weight, rows, -1, own["scale_grad_by_freq"], own["sparse"])
    if own["sparse"]:  # Its gradient keeps the rows after the backward pass.
        store.passes.note_read(rows, vectors)
    else:
        store.passes.note_saved(rows)
    return vectors


def _not_plain(layer: HashLayer, ids: Any) -> None:
    return None


embed_if_plain = route(_embed_if_plain, _not_plain)
