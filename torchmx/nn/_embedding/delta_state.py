"""An optimizer's state for a layer's weight, on its way into a delta and out of one.

The header says how each part is held: as "rows", those of the delta; as "all rows"; as "sparse", in
its indices and values; as "whole", if it has no entry for each row; or there, as a plain number.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.shards import from_chunks, held_rows, is_sharded, local_part
from torchmx._torch.compat import coo_parts
from torchmx.nn._embedding.delta_form import Delta
from torchmx.nn._embedding.weights import (
    Prepared,
    all_of,
    group_of,
    holder_of_state,
    initial_value,
    set_rows,
    state_by_row,
)


def rows_of(store: Any, tensor: Tensor, rows: Tensor) -> Tensor:
    """For rising rows of the weight, or of anything that is sharded as it is."""
    held, first = held_rows(store.call, tensor, rows)
    own = local_part(store.call, tensor)[0].index_select(0, held - first)
    found: Tensor = store.placement.joined("a delta", [own])[0]
    return found


def state_for(
    store: Any, optimizer: Any, weight: Tensor, rows: Tensor | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What goes in the header, and the tensors. With no `rows`, any may have changed."""
    store.weights.fit_state(store.call, optimizer)
    by_row = {name for _, name, _ in state_by_row(optimizer, weight)}
    forms: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for name, x in sorted(holder_of_state(optimizer).state.get(weight, {}).items()):
        if x is None or isinstance(x, (int, float)):
            forms[name] = [x]
        elif not isinstance(x, Tensor):
            raise TypeError(
                f"{store.call}: a delta holds tensors and numbers, but the optimizer's {name} is "
                f"a {type(x).__name__}. Leave the optimizer out, and save its state_dict()."
            )
        elif x.is_sparse:
            forms[name] = "sparse"
            tensors[f"{name}.indices"], tensors[name] = coo_parts(x)
        elif name in by_row:
            forms[name] = "all rows" if rows is None else "rows"
            wanted = torch.arange(len(x), device=x.device) if rows is None else rows
            tensors[name] = rows_of(store, x, wanted)
        else:
            forms[name], tensors[name] = "whole", x.full_tensor() if is_sharded(x) else x  # type: ignore[attr-defined]
    return {"name": type(optimizer).__name__, "forms": forms}, tensors


def check_state(call: str, delta: Delta, optimizer: Any, weight: Tensor) -> None:
    held, own = delta.header.optimizer, holder_of_state(optimizer).state.get(weight, {})
    if held is None:
        raise ValueError(
            f"{call}: the delta has no optimizer's state. Make it by delta(optimizer), or apply "
            "it without one."
        )
    problem = None if held["name"] == type(optimizer).__name__ else f"that is a {held['name']}"
    for name, x in delta.state.items():
        if isinstance(own.get(name), Tensor) and own[name].shape[1:] != x.shape[1:]:
            problem = f"a row of its {name} has shape {tuple(x.shape[1:])}"
    if problem:
        raise ValueError(
            f"{call}: the delta has the state of another optimizer: {problem}. Make this "
            f"{type(optimizer).__name__} as that one was made."
        )


def state_loader(call: str, delta: Delta, optimizer: Any, weight: Any) -> Prepared:
    assert delta.header.optimizer is not None
    states, group = holder_of_state(optimizer).state, group_of(optimizer, weight) or {}
    state, changes = dict(states.get(weight, {})), []
    for name, form in delta.header.optimizer["forms"].items():
        if isinstance(form, list):
            state[name] = form[0]
            continue
        # As in torch, a count of steps stays on the CPU unless a kernel is to read it.
        stays = name == "step" and not (group.get("fused") or group.get("capturable"))
        given = delta.state[name].to("cpu" if stays else weight.device, copy=True)
        if form == "sparse":
            indices = delta.state[f"{name}.indices"].to(weight.device, copy=True)
            given = torch.sparse_coo_tensor(indices, given, weight.shape, check_invariants=True)
        if form in ("sparse", "whole"):
            state[name] = given
            continue
        if not isinstance(state.get(name), Tensor):
            shape = len(local_part(call, weight)[0]), *given.shape[1:]
            state[name] = given.new_full(shape, initial_value(name, group))
            if is_sharded(weight):
                state[name] = from_chunks(state[name], weight.device_mesh, len(weight))
        rows = delta.rows if form == "rows" else torch.arange(len(given), device=given.device)
        changes.append(set_rows(call, state[name], rows, given))
    return all_of([*changes, functools.partial(states.__setitem__, weight, state)] if state else [])
