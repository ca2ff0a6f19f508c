"""The forward passes whose backward passes are still to come.

A row must not get a new owner while a gradient for it is on its way. And activation checkpointing
repeats a forward pass, which must then find the rows that it found the first time.
"""

import collections
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmx._torch.compat import (
    in_function_forward,
    next_node_number,
    running_node,
    saved_tensor_hooks,
)

# How many compiled or checkpointed calls are remembered, if no optimizer step comes to end them.
MOST_CALLS = 256


class _Pending:
    """A hook on a node of the graph, which keeps the rows until the backward pass has come by."""

    def __init__(self, rows: Tensor, is_eval: bool) -> None:
        self.rows: Tensor | None = rows
        self.is_eval = is_eval
        self.refusal: str | None = None  # Set once the rows may have other owners.

    def __call__(self, gradients: Any) -> None:
        if self.refusal:
            raise ValueError(self.refusal)
        self.rows = None


@dataclass
class _Call:
    hashes: Tensor  # Of the ids.
    rows: Tensor
    hooks: Any  # Those of a checkpoint with use_reentrant=False, or None for the other kind.
    node: int  # The number of the first autograd node made from here on in its checkpoint.
    repeated_for: tuple[int, int] | None = None


class Passes:
    def __init__(self) -> None:
        # autograd holds the rows that an embedding has read exactly until it no longer needs them.
        self._pending: list[weakref.ref[Any]] = []
        self._calls: collections.deque[_Call] = collections.deque(maxlen=MOST_CALLS)

    def note_saved(self, rows: Tensor | _Pending) -> None:
        """For rows that autograd saves itself."""
        pending = self._pending
        pending.append(weakref.ref(rows))
        if not len(pending) & 63:
            pending[:] = [x for x in pending if x() is not None]

    def note_read(self, rows: Tensor, vectors: Tensor, is_eval: bool, are_saved: bool) -> None:
        """`vectors` were read from the rows, by an op that saves these very rows or does not."""
        if are_saved and not is_eval and saved_tensor_hooks(True) is None:
            self.note_saved(rows)  # A hook would add a tenth to a small call.
        elif vectors.grad_fn is not None:
            vectors.grad_fn.register_prehook(hook := _Pending(rows, is_eval))
            self.note_saved(hook)

    def pending_rows(self, device: torch.device) -> Tensor:
        held = (x() for x in self._pending)
        rows = [x.rows if isinstance(x, _Pending) else x for x in held]
        # The end of a compiled pass cannot be seen, so it counts until the step ends.
        rows += [x.rows for x in self._calls if x.hooks is None and x.repeated_for is None]
        found = [x.flatten().to(device) for x in rows if x is not None]
        return torch.cat(found) if found else torch.empty(0, dtype=torch.int64, device=device)

    def end_step(self) -> None:
        self._calls.clear()

    def release_eval_passes(self, call: str) -> None:
        """A validation loss that keeps its graph would otherwise hold its rows for ever."""
        refusal = (
            f"{call}: this pass was made in eval mode before the last optimizer step, so its ids "
            "may have been evicted since. Call backward() before step()."
        )
        for hook in (x() for x in self._pending):
            if isinstance(hook, _Pending) and hook.is_eval and hook.rows is not None:
                hook.rows, hook.refusal = None, refusal

    def remember(self, hashes: Tensor, rows: Tensor) -> None:
        """For a call in a checkpoint of either kind, or in compiled code, which looks like one."""
        hooks = (saved_tensor_hooks(True) or [None])[0]
        # The node of a Function, which a compiled call is in, was made before the call.
        node = next_node_number() - in_function_forward()
        if hooks is not None and self._calls and self._calls[-1].hooks is hooks:
            node = self._calls[-1].node
        self._calls.append(_Call(hashes.clone(), rows.clone(), hooks, node))

    def repeated(self, hashes: Tensor) -> Tensor | None:
        """The rows of the call that the backward pass is now repeating, if they are known."""
        now = running_node()
        if saved_tensor_hooks(True) is None:  # The running node came just before its calls.
            calls = [x for x in self._calls if x.hooks is None and x.node >= now[1]]
        else:  # It is the last of its checkpoint.
            calls = [x for x in self._calls if x.hooks is not None and x.node <= now[1]]
            calls.sort(key=lambda x: -x.node)
        for call in calls:
            if call.repeated_for != now and torch.equal(call.hashes, hashes):
                call.repeated_for = now
                return call.rows.clone()
        return None
