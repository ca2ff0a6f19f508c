"""The keys and values of a portable table. A lookup gathers a salt, a key and a value."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.dtypes import SIGNED, UNSIGNED, as_signed
from torchmx._portable import perfect_hash
from torchmx._portable.constants import SHORTEST, Constants, swappable, take
from torchmx._portable.fingerprint import K1
from torchmx._portable.words import Word
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair
from torchmx.tables._keys.kind import Column


class PortableEntries(Constants):
    """No key is reserved: a free slot holds a key that belongs in another.

    With a `capacity` it is an embedding's, which deltas change. A free slot may then hold any key,
    and is known by its value, which is no row.

    Attributes:
        size: The number of keys.
        seed: With which `_folded` mixes the keys.
        salts: Those of perfect_hash.py.
        keys: The key in each slot, as int64.
        values: The value of each slot, and then the default. Unsigned ones are held as signed,
            for which torch has more operators.
        rows: If values have a shape, free slots get none. This then gives each slot's row of
            `values`.
    """

    size: Tensor
    seed: Tensor
    salts: Tensor
    keys: Tensor
    values: Tensor
    rows: Tensor | None

    def __init__(
        self,
        pair: Pair,
        default: Tensor,
        capacity: int | None = None,
        sizes: tuple[int, int] | None = None,
    ) -> None:
        """Unless they are given, its `sizes` follow from `capacity` or from the number of keys."""
        super().__init__()
        keys, values = columns.parts_of(pair[0])[0].cpu().long(), columns.parts_of(pair[1])[0]
        count = self.count = len(keys)
        self.dtype, self.capacity = default.dtype, capacity
        room = count if capacity is None else max(capacity, count, SHORTEST)
        sizes = sizes or perfect_hash.sizes_for(room, capacity is not None)
        seed, (salts, slots) = _placement(keys, sizes)
        self.slot_count = sizes[1]
        self.register_buffer("size", torch.tensor(count, device="cpu"))
        self.register_buffer("seed", swappable(seed))
        self.register_buffer("salts", torch.from_numpy(salts))
        owners = torch.full([self.slot_count + 1], -1, device="cpu")
        owners[torch.from_numpy(slots)] = torch.arange(count, device="cpu")
        self.register_buffer("keys", self._keys_by_slot(keys, owners[:-1]))
        rows = None
        if default.dim():
            is_used = owners >= 0
            rows = torch.where(is_used, is_used.cumsum(0) - 1, count)
            owners = torch.cat([owners[is_used], owners[-1:]])
        self.register_buffer("rows", rows)
        self.register_buffer("values", _values_of(owners, as_signed(values), as_signed(default)))
        self.to(default.device)

    @property
    def default(self) -> Tensor:
        return self.values[-1].to(self.dtype)

    @property
    def sizes(self) -> tuple[int, int]:
        """How many groups and slots it has."""
        return len(self.salts), self.slot_count

    def contains(self, keys: Column) -> Tensor:
        if self.capacity is not None:
            return self.look_up(keys)[1]
        return self._find(keys)[1].reshape(keys.shape)

    def look_up(self, keys: Column) -> tuple[Tensor, Tensor]:
        """The value of each key or the default, and whether the key is there."""
        slots, found = self._find(keys)
        values = self._values_in(torch.where(found, slots, self.slot_count))
        found = found if self.capacity is None else values >= 0
        return values.reshape((*keys.shape, *values.shape[1:])), found.reshape(keys.shape)

    def unordered(self) -> tuple[Tensor, Tensor]:
        slots = torch.arange(self.slot_count, device=self.keys.device)
        is_used = self._slots_of(self.keys) == slots if self.capacity is None else self.values >= 0
        slots = slots[is_used[: len(slots)]]
        return self.keys[slots], self._values_in(slots)

    def folded(self, keys: Tensor) -> Tensor:
        return _folded(keys, self.seed.flatten()[0])

    def _slots_of(self, keys: Tensor) -> Tensor:
        folded = self.folded(keys)
        salts = take(self.salts, folded % self.salts.shape[0])
        return perfect_hash.slots_of(folded, salts, self.slot_count)

    def _find(self, queries: Column) -> tuple[Tensor, Tensor]:
        """The only slot that can hold each of the flattened keys, and whether it does."""
        keys = columns.parts_of(queries)[0].long()
        keys = keys.flatten() if self.keys.dim() == 1 else keys[None].flatten(0, -2)
        slots = self._slots_of(keys)
        same = take(self.keys, slots) == keys
        return slots, same if same.dim() == 1 else same.all(1)

    def _values_in(self, slots: Tensor) -> Tensor:
        rows = slots if self.rows is None else take(self.rows, slots)
        return take(self.values, rows).to(self.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.2.0 kept the count and the seed outside the buffers."""
        seed = state.pop("seed", None)
        super().__setstate__({"capacity": None, **state})
        if seed is not None:
            self.register_buffer("size", self.keys.new_tensor(self.count))
            self.register_buffer("seed", self.keys.new_zeros(()))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Its states lack them too. Those, and an embedding's of other sizes, are placed afresh."""
        keys, seed = state.get(f"{prefix}keys"), state.get(f"{prefix}seed")
        is_resized = keys is not None and self.capacity is not None and len(keys) != self.slot_count
        if keys is not None and (seed is None or is_resized):
            old = copy.deepcopy(self)
            for name in ("salts", "keys", "values", "rows"):
                setattr(old, name, state.get(prefix + name))
            old.seed, old.slot_count = keys.new_zeros(()) if seed is None else seed, len(keys)
            fresh = PortableEntries(old.unordered(), old.default, self.capacity)
            state.update(fresh.state_dict(prefix=prefix))
        if f"{prefix}seed" in state:
            state[f"{prefix}seed"] = state[f"{prefix}seed"].flatten()[0].expand_as(self.seed)
        super()._load_from_state_dict(state, prefix, *rest)
        self.count = self.count if self.size.is_meta else int(self.size)

    def _keys_by_slot(self, keys: Tensor, owners: Tensor) -> Tensor:
        if len(keys):
            return keys[owners.where(owners >= 0, owners[(owners >= 0).byte().argmax()])]
        # With no keys the salts are 0, and `_folded` leaves the last integer of a key as it is.
        strays = keys.new_zeros(self.slot_count, *keys.shape[1:])
        strays.view(self.slot_count, -1)[:, -1] = torch.arange(self.slot_count, device="cpu") + 1
        return strays


def _values_of(owners: Tensor, values: Tensor, default: Tensor) -> Tensor:
    """An owner of -1 gets the default."""
    owners = owners.to(values.device)
    if not len(values):
        return default[None].index_select(0, owners + 1)
    # Indexing by a mask is not there for every dtype, as it is for bytes.
    taken = values.index_select(0, owners.clamp(min=0))
    as_bytes = taken.view(len(owners), default.numel()).view(torch.uint8)
    as_bytes[owners < 0] = default.reshape(-1).view(torch.uint8)
    return taken


def _folded(keys: Tensor, seed: Tensor) -> Tensor:
    """One integer for each of some flat keys. With seed 0, (0, ..., 0, n) gives n."""
    if keys.dim() == 1:
        return keys ^ seed
    first, *others = map(Word, keys.unbind(1))
    factor = K1 * Word(seed | 1)
    for column in others:
        first = (first * factor).smear() * factor ^ column
    folded: Tensor = first.bits ^ seed
    return folded


def _placement(keys: Tensor, sizes: tuple[int, int]) -> tuple[Tensor, perfect_hash.Placement]:
    """Under the first seed that tells the keys apart, and breaks any pattern among them."""
    for attempt in itertools.count():
        seed = torch.tensor(attempt * 0x9E3779B97F4A7C15 % 2**63, device="cpu")
        folded = _folded(keys, seed)
        are_apart = keys.dim() == 1 or len(columns.distinct(folded).firsts) == len(keys)
        if are_apart and (placement := perfect_hash.place(folded.numpy(), *sizes)):
            return seed, placement
    raise AssertionError


def choose(found: Tensor, values: Tensor, default: Tensor) -> Tensor:
    """As `torch.where`, through a wider dtype for those that it or onnxruntime lacks."""
    dtype = wide = values.dtype
    if dtype in (torch.bool, *SIGNED, *UNSIGNED):
        wide = torch.int64
    elif dtype.is_floating_point and dtype.itemsize < 4:
        wide = torch.float32
    found = found.reshape(found.shape + (1,) * (values.dim() - found.dim()))
    return torch.where(found, values.to(wide), default.to(wide)).to(dtype)
