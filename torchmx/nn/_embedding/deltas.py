"""Makes a layer's deltas, and applies them.

A delta has all that there is to know of each row that changed: its vector, its owner and its use.
So it applies to the layer as it was at any moment since the delta before.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.tables.sets import isin
from torchmx._torch.compat import is_managed_by_fsdp
from torchmx.nn._embedding import delta_form, delta_state
from torchmx.nn._embedding.delta_form import Delta, Header
from torchmx.nn._embedding.history import FREE, History, Policy, Waiting
from torchmx.nn._embedding.numbering import Change, Numbering
from torchmx.nn._embedding.placement import total_of
from torchmx.nn._embedding.weights import Prepared, all_of, set_rows
from torchmx.tables._keys import columns


def make(layer: Any, optimizer: Any) -> dict[str, Tensor]:
    made: dict[str, Tensor] = _on_every_rank(layer, optimizer, _make)
    return made


def apply(layer: Any, given: Any, optimizer: Any) -> None:
    layer.table._store.check_process("apply_delta")
    _on_every_rank(layer, optimizer, functools.partial(_apply, given=given))


def _on_every_rank(layer: Any, optimizer: Any, function: Callable[[Any, Any], Any]) -> Any:
    store: Numbering = layer.table._store
    layer.table._check_digest()

    def call() -> Any:
        _check_weight(layer, store)
        layer._check_optimizer(optimizer)
        return function(layer, optimizer)

    with torch.no_grad(), torch.inference_mode(False):
        return store.locked(store.placement.together, call)


def _check_weight(layer: Any, store: Numbering) -> None:
    problem = None
    if is_managed_by_fsdp(layer):
        problem = "fully_shard manages its weight. Call torchmx.distributed.shard on it first"
    elif "weight" not in layer._parameters:
        problem = "its weight is computed from other parameters. Remove the parametrization"
    elif layer.weight.is_meta:
        problem = "it is on the meta device. Load its state first"
    elif len(store.weights.parameters()) != 1:
        problem = "its table numbers the rows of another weight too. Give each layer its own"
    if problem:
        raise ValueError(f"{store.call}: it has no deltas, since {problem}.")


def _make(layer: Any, optimizer: Any) -> dict[str, Tensor]:
    store: Numbering = layer.table._store
    changes, history, placement = store.changes, store.history, store.placement
    rows = changes.settle(layer)
    waiting = history.waiting
    lacks_changes = waiting is not None and waiting.changed is None
    own = [*changes.start, *store.clock, *changes.rest(rows), changes.is_unsure, lacks_changes]
    ranks = placement.of_each_rank("a delta", own)
    totals = total_of(ranks)
    start, (*rest, is_unsure, has_all_waiting) = totals[:4], totals[8:]

    waiting_ids = store.entries.schema.empty(rows.device)
    if waiting is not None:
        waiting_ids = waiting.in_order() if has_all_waiting else waiting.changes()
    unreset = rows[:0] if history.unreset is None else history.unreset.nonzero().flatten()
    described = None
    state: dict[str, Tensor] = {}
    if optimizer is not None:
        stepped = None if is_unsure else rows
        described, state = delta_state.state_for(store, optimizer, layer.weight, stepped)
    header = Header(
        delta_form.settings_of(layer),
        changes.previous,
        start,
        [x[4:8] for x in ranks],
        rest,
        bool(history.is_in_step),
        store.policy and store.policy._asdict(),
        max(len(store.weights.optimizers), history.optimizers),
        bool(has_all_waiting),
        described,
    )
    vectors = delta_state.rows_of(store, layer.weight, rows)
    usage, keys = _use_and_owners(store, rows)
    waiting_keys, counts = placement.joined("a delta", waiting_ids)
    (unreset,) = placement.joined("a delta", [placement.in_weight(unreset)])
    delta = Delta(header, rows, vectors, usage, keys, waiting_keys, counts, unreset, state)
    made = delta_form.sealed(delta)
    placement.agree()
    changes.restart(int(made["checksum"]))
    return made


def _use_and_owners(store: Numbering, rows: Tensor) -> tuple[Tensor, Any]:
    places, own = store.placement.own_among(rows, store.own_rows)
    use = store.history.usage[own]
    (owners,) = store.placement.joined("a delta", [store.owners_of(own[use >= 0])])
    places, use = store.placement.joined("a delta", [places, use])
    usage = torch.full_like(rows, FREE).index_copy_(0, places, use)
    return usage, columns.take(owners, places[use >= 0].argsort())


def _apply(layer: Any, optimizer: Any, given: Any) -> None:
    store: Numbering = layer.table._store
    call, changes, placement = store.call, store.changes, store.placement
    delta = delta_form.opened(call, given, layer.weight.device)
    size = _check(layer, delta, optimizer)
    placement.agree()
    if size > layer.num_embeddings:
        layer.resize(size, optimizer)
    home = placement.at_home(delta.keys)
    owned = delta.rows[delta.usage >= 0]
    store.take_over(owned, owned[home])

    places, own = placement.own_among(delta.rows, store.own_rows)
    usage = delta.usage[places]
    change = _change_to(store, columns.take(delta.keys, home), own, usage)
    restarted = torch.cat([change.freed, change.taken])
    (restarted,) = placement.joined("applying a delta", [placement.in_weight(restarted)])
    writes: list[Any] = [
        store.weights.reset(call, restarted, 0, 0.0),  # For any gradient, and other optimizers.
        set_rows(call, layer.weight, delta.rows, delta.vectors),
        functools.partial(store.history.usage.index_copy_, 0, own, usage),
        _history_loader(store, delta, store.entries.count + len(change.taken) - len(change.freed)),
    ]
    if optimizer is not None:
        store.weights.fit_state(call, optimizer)
        writes.append(delta_state.state_loader(call, delta, optimizer, layer.weight))
    placement.agree()
    has_stepped = delta.header.end[0] > store.history.steps
    changes.lacks_optimizer |= optimizer is None and has_stepped
    changes.note_delta(delta.rows)
    store.overwrite(change, all_of(writes))
    if optimizer is not None:
        layer._add_optimizer(optimizer)
    changes.renew_hashes(layer, delta.rows)
    changes.restart(delta.checksum)


def _check(layer: Any, delta: Delta, optimizer: Any) -> int:
    """Returns the `num_embeddings` of the delta. After a resize it has every row."""
    store: Numbering = layer.table._store
    call, changes, placement = store.call, store.changes, store.placement
    settings, size = delta_form.settings_of(layer), delta.header.settings.get("num_embeddings", 0)
    has_grown = size > layer.num_embeddings and len(delta.rows) == size + layer._shared_rows
    has_grown &= not layer._is_spread
    delta_form.check_settings(
        call, delta, settings | {"num_embeddings": size} if has_grown else settings
    )
    if optimizer is not None:
        delta_state.check_state(call, delta, optimizer, layer.weight)
        if changes.lacks_optimizer:
            raise ValueError(
                f"{call}: an earlier delta was applied without the optimizer, which so lacks its "
                "steps. Load the state again, and pass the optimizer with every delta."
            )
    changes.settle(layer)
    known = int(store.entries.contains(delta.keys).sum())
    own = [*store.clock, *changes.rest(delta.rows), known]
    totals = total_of(placement.of_each_rank(f"applying delta {delta.checksum:x}", own))
    clock, (*rest, known) = totals[:4], totals[4:]
    delta_form.check_order(call, delta, changes.previous, clock)
    delta_form.check_contents(call, delta, rest, clock, len(delta.keys) - known)
    return int(size)


def _change_to(store: Numbering, ids: Any, rows: Tensor, usage: Tensor) -> Change:
    """After it, `ids` own those of the rows whose `usage` says so, and the others are free."""
    wanted = rows[usage >= 0]
    are_there = store.entries.look_up(ids, rows.new_full((), -1)) == wanted
    freed = rows[store.history.usage[rows] >= 0]
    freed = freed[~isin(freed, wanted[are_there])]
    new = (~are_there).nonzero().flatten()
    return Change(store.owners_of(freed), freed, columns.take(ids, new), wanted[new])


def _history_loader(store: Numbering, delta: Delta, owned: int) -> Prepared:
    """For all but the use of rows. The numbering is to have `owned` ids."""
    header, history, placement = delta.header, store.history, store.placement
    steps, _, evicted, shared = placement.share_of(header.clocks)
    policy = None if store.given_policies or not header.eviction else Policy(**header.eviction)
    unreset = placement.own_among(delta.unreset_rows.sort().values, store.own_rows)[1]
    home = placement.at_home(delta.waiting_keys)
    load_waiting = _waiting_loader(
        history, columns.take(delta.waiting_keys, home), delta.waiting_counts[home], header
    )

    def load() -> None:
        history.steps, history.admitted, history.totals[1] = steps, owned + evicted, shared
        history.is_in_step, history.policy = header.is_in_step, policy
        history.optimizers, history.unreset = header.optimizers, None
        if len(delta.unreset_rows):
            history.mark_unreset(unreset)
            store.weights.optimizers.clear()  # So that the next step of each resets those rows.
        load_waiting()

    return load


def _waiting_loader(history: History, ids: Any, counts: Tensor, header: Header) -> Prepared:
    gone, staying = (x.nonzero().flatten() for x in (counts < 0, counts >= 0))
    gone, ids, counts = columns.take(ids, gone), columns.take(ids, staying), counts[staying]
    waiting = history.waiting
    if header.has_all_waiting or waiting is None:
        whole = Waiting(ids, counts) if len(counts) else None
        return lambda: setattr(history, "waiting", whole)
    serial = waiting.next_serial

    def load() -> None:
        waiting.forget(gone, None)
        waiting.note(ids, counts, serial, None)

    return load
