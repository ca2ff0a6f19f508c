"""The stored form of a delta, and whether one may be applied. See docs/internals/formats.md."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._arguments.dtypes import dtype_name
from torchmx._state.packed_state import as_bytes, index_of, on_device
from torchmx.nn._embedding.placement import total_of
from torchmx.tables._keys.kind import name_of
from torchmx.tables._saving.state import arrays_of, keys_in, object_in

FORMAT_VERSION = 1
OPTIMIZER = "optimizer."
CPU = torch.device("cpu")


class Header(NamedTuple):
    settings: dict[str, Any]  # Those of `settings_of`.
    previous: int  # The checksum of the delta before, or 0 for the first since a load.
    start: list[int]  # The layer's clock then.
    clocks: list[list[int]]  # Each rank's now.
    rest: list[int]  # The sums of hashes over the other rows: their vectors, and their owners.
    is_in_step: bool
    eviction: dict[str, Any] | None
    optimizers: int
    has_all_waiting: bool  # Otherwise it has those of the waiting ids that have changed.
    optimizer: dict[str, Any] | None  # Its class's name, and how each part of its state is held.

    @property
    def end(self) -> list[int]:
        return total_of(self.clocks)


class Delta(NamedTuple):
    header: Header
    rows: Tensor  # Rising.
    vectors: Tensor
    usage: Tensor  # Negative for a row with no owner.
    keys: Any  # The owners of the other rows.
    waiting_keys: Any
    waiting_counts: Tensor
    unreset_rows: Tensor
    state: dict[str, Tensor]  # The optimizer's.
    checksum: int = 0


_TENSORS = ("rows", "vectors", "usage", "waiting_counts", "unreset_rows")


def settings_of(layer: Any) -> dict[str, Any]:
    """What layers must have in common for one's delta to mean the same to the other."""
    keys, dtype = name_of(layer.table._key_type), dtype_name(layer.weight.dtype)
    return {**layer._settings(), "embedding_dim": layer.embedding_dim, "ids": keys, "dtype": dtype}


def sealed(delta: Delta) -> dict[str, Tensor]:
    header = json.dumps({"format_version": FORMAT_VERSION, **delta.header._asdict()})
    arrays = {"header": on_device(header.encode(), CPU)}
    arrays |= {name: getattr(delta, name) for name in _TENSORS}
    arrays |= arrays_of("keys", delta.keys) | arrays_of("waiting_keys", delta.waiting_keys)
    arrays |= {OPTIMIZER + name: x for name, x in delta.state.items()}
    # Each gets memory of its own, as safetensors demands, and so that a file holds no more.
    layout = torch.contiguous_format
    arrays = {
        name: x.detach().to(CPU, copy=True, memory_format=layout) for name, x in arrays.items()
    }
    return arrays | {"checksum": torch.tensor(_checksum_of(arrays), device=CPU)}


def _checksum_of(arrays: Mapping[str, Tensor]) -> int:
    """From 1 to 2^32."""
    in_order = dict(sorted(arrays.items()))
    crc = zlib.crc32(index_of(in_order))
    for array in in_order.values():
        crc = zlib.crc32(as_bytes(array).cpu().numpy().data, crc)
    return crc + 1


def opened(call: str, given: Any, device: torch.device) -> Delta:
    if not (isinstance(given, Mapping) and all(map(_is_array, given.items()))):
        raise TypeError(
            f"{call}: delta must be the dict of tensors that delta() gave, not {given!r:.80}."
        )
    arrays = {name: x.detach() for name, x in given.items() if name != "checksum"}
    checksum = _checksum_of(arrays)
    if "checksum" not in given or given["checksum"].tolist() != checksum:
        raise ValueError(
            f"{call}: the delta is cut or damaged: its tensors do not match its checksum. Fetch "
            "it again, and pass it with every tensor as it was."
        )
    fields = object_in(call, arrays, "header")
    if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
        raise ValueError(
            f"{call}: the delta's format version is {version}, but this release reads "
            f"{FORMAT_VERSION}. If a later release made it, upgrade torchmx."
        )
    own = {name: arrays[name].to(device) for name in _TENSORS}
    own |= {name: keys_in(call, name, arrays).to(device) for name in ("keys", "waiting_keys")}
    state = {name[len(OPTIMIZER) :]: x for name, x in arrays.items() if name.startswith(OPTIMIZER)}
    return Delta(Header(**fields), **own, state=state, checksum=checksum)


def _is_array(item: tuple[Any, Any]) -> bool:
    name, x = item
    is_dense = isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested
    return isinstance(name, str) and is_dense and not x.is_meta


def check_settings(call: str, delta: Delta, own: Mapping[str, Any]) -> None:
    theirs = delta.header.settings
    if names := [name for name in {**theirs, **own} if theirs.get(name) != own.get(name)]:
        given, ours = (", ".join(f"{x}={side.get(x)!r}" for x in names) for side in (theirs, own))
        raise ValueError(
            f"{call}: the delta is of another layer, or of one that was resized: that has {given}, "
            f"and this one {ours}. Start again from that layer's state."
        )


def check_order(call: str, delta: Delta, previous: int, clock: Sequence[int] | None) -> None:
    """`previous` is the last delta that the layer made or took, or 0. Its clock may be unknown."""
    header, problem = delta.header, None
    if delta.checksum == previous:
        problem = "it has been applied already"
    elif clock is not None and not _at_most(header.start, clock):
        problem = f"it starts at {_moment(header.start)}, and this layer is at {_moment(clock)}"
    elif clock is not None and not _at_most(clock, header.end):
        problem = f"it ends at {_moment(header.end)}, and this layer is at {_moment(clock)}"
    elif previous and header.previous not in (0, previous):
        problem = "it does not follow the last one that this layer took"
    if problem:
        raise ValueError(
            f"{call}: the delta is out of order, or of another layer: {problem}. Apply each delta "
            "of one layer in turn, or start again from a state of that layer."
        )


def check_contents(
    call: str, delta: Delta, rest: Sequence[int], clock: Sequence[int] | None, new_ids: int
) -> None:
    """Applying it must give the very layer that made it. `new_ids` of its ids are unknown here."""
    vectors, owners = ((x - y) % 2**64 for x, y in zip(rest, delta.header.rest, strict=True))
    owners |= clock is not None and new_ids > delta.header.end[1] - clock[1]
    if vectors or owners:
        raise ValueError(
            f"{call}: the delta is of another layer, or out of order: the layer that made it had "
            f"other {'ids' if owners else 'vectors'} than this one. Start again from a state of "
            "that layer, and change neither its ids nor its weight but by deltas."
        )


def _at_most(clock: Sequence[int], other: Sequence[int]) -> bool:
    return all(x <= y for x, y in zip(clock, other, strict=True))


def _moment(clock: Sequence[int]) -> str:
    return "step {} (admitted {}, evicted {}, oov {})".format(*clock)
