"""A sharded layer's ids, stored as the very bytes that an unsharded layer loads.

Each array is the ranks' shares end to end, and each rank has an even chunk of the bytes. So a
distributed checkpoint moves them between world sizes as it does any DTensor.
"""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.shards import own_chunk
from torchmx._state.packed_state import (
    FORMAT_VERSION,
    NUMBERS,
    as_bytes,
    check_version,
    index_of,
    on_device,
    spans_in,
)
from torchmx.distributed._layers import pieces
from torchmx.distributed._layers.numbering import ShardNumbering
from torchmx.distributed._layers.placement import ShardPlacement, even_share
from torchmx.nn._embedding.history import history_in
from torchmx.nn._embedding.numbering import check_rows
from torchmx.nn._embedding.placement import total_of
from torchmx.tables._saving.state import (
    EXTRA,
    arrays_of,
    contents_in,
    keys_in,
    object_in,
    offsets_name,
    to_arrays,
)

# Rank 0's stand for those of all.
_COMMON = ("initialized", "settings", f"{EXTRA}totals", f"{EXTRA}training", f"{EXTRA}shares")
_COLUMNS = ("keys", f"{EXTRA}waiting_keys")


def write(table: Any) -> tuple[Tensor, int]:
    """This rank's chunk of the state, and the length of the whole."""
    placement: ShardPlacement = table._store.placement
    arrays, rank = _own_arrays(table), placement.rank
    names = [name for name in arrays if name not in _COMMON]
    ranks = placement.of_each_rank("state_dict", [len(arrays[name]) for name in names])
    starts = dict(zip(names, map(pieces.starts_of, zip(*ranks, strict=True)), strict=True))
    shapes = {name: x.to("meta") for name, x in arrays.items()}
    for name in names:
        shapes[name] = shapes[name].new_empty(starts[name][-1], *arrays[name].shape[1:])
    for name in _COLUMNS:
        if offsets_name(name) in arrays:
            arrays[offsets_name(name)] = arrays[offsets_name(name)] + starts[name][rank]
    index = index_of(shapes)
    spans, end = spans_in(index)
    size = max(end, table._fixed_size())
    first, length = own_chunk(size, placement.ranks, rank)
    chunk = torch.zeros(length, dtype=torch.uint8, device=table._device)

    def put(start: int, own: Tensor) -> None:
        at = max(start - first, 0)
        found = pieces.read(placement, own, range(first - start, first + length - start))
        chunk[at : at + len(found)] = found

    def of_rank_0(data: Tensor) -> Tensor:
        return data[:0] if rank else data

    put(NUMBERS.size, of_rank_0(on_device(index, chunk.device)))
    for name, span in spans.items():
        own = as_bytes(arrays.pop(name))
        put(span.start, of_rank_0(own) if name in _COMMON else own)
    crc = pieces.crc_of(placement, chunk[max(NUMBERS.size - first, 0) :])
    put(0, of_rank_0(on_device(NUMBERS.pack(FORMAT_VERSION, len(index), crc), chunk.device)))
    return chunk, size


def _own_arrays(table: Any) -> dict[str, Tensor]:
    """With the weight's rows, and the totals of all ranks."""
    store: ShardNumbering = table._store
    placement = store.placement
    pair: Any = store.entries.export()
    ids, rows = pair
    extras = table._extras(pair)
    for name in ("abandoned_rows", "unreset_rows"):
        extras[name] = placement.in_weight(extras[name])
    # With these, as many ranks as saved it resume exactly.
    free = extras["free_rows"] = placement.in_weight((store.history.usage < 0).nonzero().flatten())
    shares = placement.of_each_rank("state_dict", [*store.clock, len(free)])
    steps, admitted, _, shared, _ = total_of(shares)
    extras["totals"], extras["shares"] = map(rows.new_tensor, ([steps, admitted, shared], shares))
    pair = ids, placement.in_weight(rows)
    arrays = to_arrays(table._schema, pair, table._device, table._layer_settings, extras)
    for name in map(offsets_name, _COLUMNS):
        if name in arrays and placement.rank:  # The rank before has the 0, as its own end.
            arrays[name] = arrays[name][1:]
    return arrays


class Reader:
    """Of a state of which each rank has a chunk. All its methods are collectives."""

    def __init__(self, call: str, placement: ShardPlacement, chunk: Tensor) -> None:
        self.call, self._placement, self._chunk = call, placement, chunk
        head = self._bytes(0, NUMBERS.size).cpu().numpy().tobytes()
        version, length, crc = NUMBERS.unpack(head.ljust(NUMBERS.size, b"\0"))
        if not version:
            raise ValueError(
                f"{call}: its state has been given up: either the layer trained on after "
                "state_dict(), or dcp.load put a larger one in its place, for load_state_dict."
            )
        check_version(call, version)
        first = pieces.starts_of([n for (n,) in placement.of_each_rank("loading", [len(chunk)])])
        if crc != pieces.crc_of(placement, chunk[max(NUMBERS.size - first[placement.rank], 0) :]):
            raise ValueError(
                f"{call}: the state is damaged: its bytes do not match its checksum. That happens "
                "to a mix of two saves, so give each save a new folder, and when ranks load "
                "one rank's file, which has only its share."
            )
        index = self._bytes(NUMBERS.size, NUMBERS.size + length).cpu().numpy().tobytes()
        self.spans = spans_in(index)[0]

    def _bytes(self, start: int, stop: int) -> Tensor:
        return pieces.read(self._placement, self._chunk, range(start, stop))

    def whole(self, name: str) -> Tensor:
        span = self.spans[name]
        return self._bytes(span.start, span.stop).view(span.dtype).view(span.shape)

    def part(self, name: str, rows: range) -> Tensor:
        start, dtype, (_, *shape) = self.spans[name]
        size = torch.Size(shape).numel() * dtype.itemsize
        data = self._bytes(start + rows.start * size, start + rows.stop * size)
        return data.view(dtype).view(len(rows), *shape)

    def share(self, ids: str, *others: str) -> dict[str, Tensor]:
        """This rank's even share of a column of ids, and of the arrays that go with it."""
        placement = self._placement
        rows = even_share(self.spans[others[0]].shape[0], placement.ranks, placement.rank)
        arrays = {name: self.part(name, rows) for name in others}
        if (name := offsets_name(ids)) in self.spans:
            offsets = self.part(name, range(rows.start, rows.stop + 1))
            rows, arrays[name] = range(int(offsets[0]), int(offsets[-1])), offsets - offsets[0]
        return arrays | {ids: self.part(ids, rows)}

    def settings(self) -> dict[str, Any] | None:
        arrays = {name: self.whole(name) for name in ("settings",) if name in self.spans}
        return object_in(self.call, arrays, "settings") or None


def loader(table: Any, reader: Reader) -> Callable[[], None]:
    """Deal the ids to their ranks. The result puts this rank's in the table."""
    store: ShardNumbering = table._store
    call, placement, device = store.call, store.placement, table._device
    arrays = reader.share("keys", "values", f"{EXTRA}usage")
    pair, own = contents_in(
        call, arrays | {"initialized": reader.whole("initialized")}, table._schema
    )
    assert pair is not None
    check_rows(call, *pair, store.total_rows, "The state is damaged.")
    ids, owned, usage = placement.to_homes("loading", *pair, own["usage"])
    del arrays, pair, own

    shares = reader.whole(f"{EXTRA}shares").tolist() if f"{EXTRA}shares" in reader.spans else []
    steps, admitted, shared = reader.whole(f"{EXTRA}totals").tolist()
    count = reader.spans["values"].shape[0]
    if len(shares) == placement.ranks and count + sum(x[4] for x in shares) == store.total_rows:
        starts = pieces.starts_of([x[4] for x in shares])[placement.rank :]
        free, clocks = reader.part(f"{EXTRA}free_rows", range(*starts[:2])), [x[:4] for x in shares]
    else:
        free = _free_rows(store, owned)
        clocks = [[steps, admitted, max(admitted - count, 0), shared]]
    rows = torch.cat([owned, free]).sort().values
    _, _, evicted, shared = placement.share_of(clocks)

    waiting = reader.share(f"{EXTRA}waiting_keys", f"{EXTRA}waiting_counts")
    waiting_ids, counts = placement.to_homes(
        "loading", keys_in(call, f"{EXTRA}waiting_keys", waiting), waiting[f"{EXTRA}waiting_counts"]
    )
    extras = {
        "usage": usage,
        "totals": rows.new_tensor([steps, len(ids) + evicted, shared]),
        **arrays_of("waiting_keys", waiting_ids),
        "waiting_counts": counts,
        "training": reader.whole(f"{EXTRA}training"),
    }
    for name in ("abandoned_rows", "unreset_rows"):
        given = reader.whole(EXTRA + name)
        extras[name] = torch.isin(rows, given).nonzero().flatten() if len(given) else given
    pair = ids, torch.searchsorted(rows, owned)
    history = history_in(call, extras, table._schema, pair, len(rows), device)
    if reader.spans[f"{EXTRA}unreset_rows"].shape[0]:
        history.mark_unreset(extras["unreset_rows"])  # On every rank.
    entries = table._built(pair, device)
    has_ids = bool(count or admitted or reader.spans[f"{EXTRA}waiting_counts"].shape[0])

    def put() -> None:
        store.set_rows(rows)
        store.has_met_ids = has_ids
        table._put(entries, device)
        table._start_from(history)

    return put


def _free_rows(store: ShardNumbering, owned: Tensor) -> Tensor:
    """This rank's, given the rows that its ids own. Ranks get as equal shares as can be."""
    placement, total = store.placement, store.total_rows
    shares = [even_share(total, placement.ranks, rank) for rank in range(placement.ranks)]
    owned = owned.sort().values
    cuts = torch.searchsorted(owned, owned.new_tensor([x.start for x in shares[1:]])).tolist()
    taken, share = (
        placement.channel.deal("loading", owned.tensor_split(cuts)),
        shares[placement.rank],
    )
    is_free = taken.new_ones(len(share), dtype=torch.bool).index_fill_(
        0, taken - share.start, False
    )
    free = is_free.nonzero().flatten() + share.start
    if len(free) + len(taken) != len(share):
        raise ValueError(f"{store.call}: the state is damaged: two ids have one row.")
    counts = [n for (n,) in placement.of_each_rank("loading", [len(owned)])]
    starts = pieces.starts_of(_top_ups(counts, total))[placement.rank :]
    return pieces.read(placement, free, range(*starts[:2]))


def _top_ups(counts: list[int], total: int) -> list[int]:
    """What to add to each so that they make `total`, raising the lowest first."""
    level = (
        bisect.bisect_right(range(total + 1), total, key=lambda x: sum(max(n, x) for n in counts))
        - 1
    )
    added = [max(level - n, 0) for n in counts]
    low = [i for i, n in enumerate(counts) if n <= level]
    for i in low[: total - sum(counts) - sum(added)]:
        added[i] += 1
    return added
