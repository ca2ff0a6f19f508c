"""The table of a sharded layer, through which torch's tools reach the ids of all ranks."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchmx._ops.shards import from_chunks, is_sharded, local_part, own_chunk
from torchmx._state.digest import Digest
from torchmx._state.packed_module import finish_even_if_interrupted
from torchmx._torch.compat import exempt_from_fsdp, version_of
from torchmx._torch.modes import outside_graphs
from torchmx.distributed._channel import Channel
from torchmx.distributed._layers import chunks
from torchmx.distributed._layers import state as stored
from torchmx.distributed._layers.numbering import ShardNumbering
from torchmx.distributed._layers.placement import ShardPlacement
from torchmx.nn._embedding.table import RowTable
from torchmx.tables._keys.kind import Column
from torchmx.tables._storage.entries import Entries


def spread(layer: Any, group: "dist.ProcessGroup | None") -> None:
    old, weight = layer.table, layer.weight
    channel = Channel(old.name, group)
    with torch.device("cpu"):  # Under the meta device, too.
        kind = channel.default_device().type if weight.is_meta else weight.device.type
        mesh = DeviceMesh.from_group(group or dist.group.WORLD, kind)  # type: ignore[arg-type]
    first, length = own_chunk(len(weight), channel.size, channel.rank)
    own = weight.detach()[first : first + length].clone()
    sharded = nn.Parameter(from_chunks(own, mesh, len(weight)), weight.requires_grad)
    table = ShardTable(old.key_dtype, device=old._device, key_shape=old.key_shape)
    store = table._store
    store.placement = ShardPlacement(channel, mesh, store.weights)
    store.weights.replaced.append(weakref.ref(weight))
    store.given_policies = old._store.given_policies
    store.history.policy = old._store.history.policy
    for tied in old._store.weights.layers:
        tied.register_parameter("weight", sharded)
        tied.table = table


class _NoDigest(Digest):
    """Each rank has other ids, so DDP must find no buffer to send."""

    def write(self, module: Any) -> None:
        pass

    write_if_replaced = write

    def is_intact(self, module: Any) -> bool:
        return False

    def check(self, module: Any) -> None:
        module._take_written_state()


def _versions_of(state: Tensor) -> tuple[int, int]:
    return version_of(state), version_of(local_part("state_dict", state)[0])


class ShardTable(RowTable):
    """Maps this rank's ids to its own numbers."""

    _STORE = ShardNumbering
    _store: ShardNumbering

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # The states that were handed out since the ids last changed. `dcp.load` fills the latest in
        # place, perhaps with nobody else holding it, so that one is kept, with its versions.
        self._states: list[weakref.ref[Tensor]] = []
        self._latest: tuple[Tensor, tuple[int, int], object] | None = None
        super().__init__(*arguments, **options)

    def _attach(self, layer: Any) -> None:
        super()._attach(layer)
        layer._is_spread = True
        exempt_from_fsdp(layer)

    def _start_digest(self, device: torch.device) -> None:
        self._digest = _NoDigest(device)
        vars(self).setdefault("_links", weakref.WeakSet())

    def _replace_entries(
        self, entries: Entries | None, device: torch.device, private: bool
    ) -> None:
        placement = self._store.placement if "_store" in vars(self) else None
        if isinstance(placement, ShardPlacement) and placement.rows.device != device:
            if placement.rows.is_meta:
                self._store.number_even_share(device)
            placement.rows = placement.rows.to(device)
        super()._replace_entries(entries, device, private)

    def _recorded_rows(self, ids: Column) -> NoReturn:
        raise ValueError(
            f"{self.name}: a sharded layer cannot be exported or traced. Load its checkpoint into "
            "an unsharded one."
        )

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"{self.name}: a copy or pickle of a sharded layer would hold only this rank's share. "
            "Save its state with torch.distributed.checkpoint, or load that into another layer."
        )

    # Saving.

    _save_to_state_dict = nn.Module._save_to_state_dict

    @outside_graphs
    def get_extra_state(self) -> Any:
        self._take_written_state()
        store = self._store
        if self._device.type == "meta":
            return self._as_sharded(self._default.new_empty(self._fixed_size(), dtype=torch.uint8))
        if self._latest is None or self._latest[2] != self._state_revision:
            with torch.inference_mode(False):
                chunk, size = self._together(functools.partial(stored.write, self))
                state = chunks.state_of(chunk, store.placement.mesh, size)
            self._latest = state, _versions_of(state), self._state_revision
            self._states = [x for x in self._states if x() is not None] + [weakref.ref(state)]
        return self._latest[0]

    def _release_states(self) -> None:
        """For when the ids change, or the weights move."""
        for state in (x() for x in self._states):
            if state is not None:
                chunks.expire(state)
        self._states, self._latest = [], None

    # Loading.

    def _take_written_state(self) -> None:
        if self._latest is not None and _versions_of(self._latest[0]) != self._latest[1]:
            self._read_state(self._latest[0])()
            self._store.changes.watch_weight()

    def _as_weight(self, given: Tensor) -> Tensor:
        return given if is_sharded(given) or given.dim() != 2 else self._as_sharded(given)

    def _as_sharded(self, whole: Tensor) -> Tensor:
        placement = self._store.placement
        first, length = own_chunk(len(whole), placement.ranks, placement.rank)
        return from_chunks(whole.detach()[first : first + length], placement.mesh, len(whole))

    def _reader(self, state: Any) -> stored.Reader:
        """A plain tensor is an unsharded layer's state, which every rank has."""
        if not is_sharded(state):
            whole = RowTable(self.key_dtype, device=self._device, key_shape=self.key_shape)
            whole._layer_settings = whole._settings_in(state)
            whole.set_extra_state(state)  # It may be of an earlier format.
            state = self._as_sharded(whole._packed())
        chunk = local_part(self.name, state)[0].to(self._device)
        return stored.Reader(self.name, self._store.placement, chunk)

    def _settings_in(self, state: Any) -> dict[str, Any] | None:
        if not is_sharded(state):
            return self._together(functools.partial(super()._settings_in, state))  # type: ignore[no-any-return]
        return self._together(lambda: self._reader(state).settings())  # type: ignore[no-any-return]

    def _read_state(self, state: Any) -> Callable[[], None]:
        with torch.inference_mode(False):
            put = self._together(lambda: stored.loader(self, self._reader(state)))

        def load() -> None:
            is_own = any(x() is state for x in self._states)
            self._states = [x for x in self._states if x() is not state]
            self._release_states()
            put()
            if is_own:
                self._states, self._latest = (
                    [weakref.ref(state)],
                    (state, _versions_of(state), None),
                )

        return lambda: finish_even_if_interrupted(load)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        nn.Module._load_from_state_dict(self, state, prefix, *rest)

    def _together(self, call: Callable[[], Any]) -> Any:
        return self._store.locked(self._store.placement.together, call)
