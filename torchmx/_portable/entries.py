"""The keys and values of a portable table. A lookup gathers a salt, a key and a value."""

import itertools

import torch
from torch import Tensor

from torchmx._core.dtypes import SIGNED, UNSIGNED, as_signed
from torchmx._portable import perfect_hash
from torchmx._portable.constants import Constants, take
from torchmx._portable.fingerprint import K1
from torchmx._portable.words import Word
from torchmx.tables._keys import columns
from torchmx.tables._keys.columns import Pair
from torchmx.tables._keys.kind import Column


class PortableEntries(Constants):
    """No key is reserved: a free slot holds a key that belongs in another.

    Attributes:
        salts: Those of perfect_hash.py.
        keys: The key in each slot, as int64.
        values: The value of each slot, and then the default. Unsigned ones are held as signed,
            for which torch has more operators.
        rows: If values have a shape, free slots get none. This then gives each slot's row of
            `values`.
    """

    salts: Tensor
    keys: Tensor
    values: Tensor
    rows: Tensor | None

    def __init__(self, pair: Pair, default: Tensor) -> None:
        super().__init__()
        keys, values = columns.parts_of(pair[0])[0].cpu().long(), columns.parts_of(pair[1])[0]
        self.count, self.dtype = len(keys), default.dtype
        self.seed = next(seed for seed in itertools.count() if _are_told_apart(keys, seed))
        salts, slots, self.slot_count = perfect_hash.place(_folded(keys, self.seed).numpy())
        self.group_count = len(salts)
        self.register_buffer("salts", torch.from_numpy(salts))
        owners = torch.full([self.slot_count + 1], -1, device="cpu")
        owners[torch.from_numpy(slots)] = torch.arange(self.count, device="cpu")
        self.register_buffer("keys", self._keys_by_slot(keys, owners[:-1]))
        rows = None
        if default.dim():
            is_used = owners >= 0
            rows = torch.where(is_used, is_used.cumsum(0) - 1, self.count)
            owners = torch.cat([owners[is_used], owners[-1:]])
        self.register_buffer("rows", rows)
        self.register_buffer("values", _values_of(owners, as_signed(values), as_signed(default)))
        self.to(default.device)

    @property
    def default(self) -> Tensor:
        return self.values[-1].to(self.dtype)

    def contains(self, keys: Column) -> Tensor:
        return self._find(keys)[1].reshape(keys.shape)

    def look_up(self, keys: Column) -> tuple[Tensor, Tensor]:
        """The value of each key or the default, and whether the key is there."""
        slots, found = self._find(keys)
        values = self._values_in(torch.where(found, slots, self.slot_count))
        return values.reshape((*keys.shape, *values.shape[1:])), found.reshape(keys.shape)

    def unordered(self) -> tuple[Tensor, Tensor]:
        slots = torch.arange(self.slot_count, device=self.keys.device)
        slots = slots[self._slots_of(self.keys) == slots]
        return self.keys[slots], self._values_in(slots)

    def _slots_of(self, keys: Tensor) -> Tensor:
        folded = _folded(keys, self.seed)
        salts = take(self.salts, folded % self.group_count)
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

    def _keys_by_slot(self, keys: Tensor, owners: Tensor) -> Tensor:
        if self.count:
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


def _folded(keys: Tensor, seed: int) -> Tensor:
    """One integer for each of some flat keys. A row of zeros but for its last gives that one."""
    if keys.dim() == 1:
        return keys
    first, *others = map(Word, keys.unbind(1))
    factor = K1 * Word(2 * seed + 1)
    for column in others:
        first = (first * factor).smear() * factor ^ column
    folded: Tensor = first.bits
    return folded


def _are_told_apart(keys: Tensor, seed: int) -> bool:
    return keys.dim() == 1 or len(columns.distinct(_folded(keys, seed)).firsts) == len(keys)


def choose(found: Tensor, values: Tensor, default: Tensor) -> Tensor:
    """As `torch.where`, through a wider dtype for those that it or onnxruntime lacks."""
    dtype = wide = values.dtype
    if dtype in (torch.bool, *SIGNED, *UNSIGNED):
        wide = torch.int64
    elif dtype.is_floating_point and dtype.itemsize < 4:
        wide = torch.float32
    found = found.reshape(found.shape + (1,) * (values.dim() - found.dim()))
    return torch.where(found, values.to(wide), default.to(wide)).to(dtype)
