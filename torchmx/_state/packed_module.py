"""Modules whose contents vary in size, and so can be neither parameters nor buffers.

torch's tools reach a module in two ways, and `_extra_state` serves both:

- In `state_dict()` it is the whole contents, as a `LiveState`.
- Among `buffers()` it is a `Digest` of them.

The two share one name because torch's distributed checkpoints and exported programs expect every
buffer in the state, and the states of earlier releases have no other entry.
"""

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchmx._state.averaging import watch_for_averaged_models
from torchmx._state.digest import Digest
from torchmx._state.live_state import STATE, Link, LiveState, as_plain
from torchmx._torch.modes import outside_graphs


class PackedModule(nn.Module):
    # Whether its contents own rows of weights, which each update of an average must look at.
    _has_rows = False
    _links: weakref.WeakSet[Link]  # Those of the states that are still held.
    # The attributes that no copy or pickle takes along.
    _TRANSIENT: tuple[str, ...] = ("_links", "_digest")

    def __init__(self) -> None:
        super().__init__()
        self._start_digest(torch.device("cpu"))

    # What a subclass supplies, beside `set_extra_state`.

    @property
    def _name(self) -> str:
        """For messages."""
        return type(self).__name__

    @property
    def _device(self) -> torch.device:
        raise NotImplementedError

    def _move(self, device: torch.device) -> None:
        """To another device. From the meta device, there are no contents until some are loaded."""
        raise NotImplementedError

    def _packed(self) -> Tensor:
        raise NotImplementedError

    @property
    def _revision(self) -> object:
        """It is replaced whenever the contents change."""
        raise NotImplementedError

    def _copy_contents_of(self, other: Any) -> None:
        raise NotImplementedError

    def _summary(self) -> tuple[int, int]:
        """Two int64 numbers that equal contents have in common."""
        data = self._packed().cpu().numpy().data
        return len(data), zlib.crc32(data)

    def _fixed_size(self) -> int:
        """The length to which its states are filled up, or 0 if they may have any."""
        return 0

    def _matches_state(self, state: Tensor) -> bool:
        """Whether a call that is given this whole state may use the module's own contents."""
        return torch.equal(state.to(self._device), self._packed())

    def _on_digest_written(self) -> None:
        """Called before a digest that was copied into its buffer is compared."""

    # The state.

    @property
    def _state_revision(self) -> object:
        return self._revision

    def _device_for(self, saved: torch.device) -> torch.device:
        """Where a state on that device is loaded to."""
        return saved if self._device.type == "meta" else self._device

    @outside_graphs
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._check_digest()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._device.type == "meta":
            destination[prefix + STATE] = self._packed()
            return
        link = Link(self, follows=not self._is_saved_alone(prefix))
        self._links.add(link)
        destination[prefix + STATE] = LiveState.of(link.data, link)

    def _is_saved_alone(self, prefix: str) -> bool:
        """Then there are no weights to agree with, and a snapshot is of more use."""
        return not prefix

    def _release_states(self) -> None:
        """For when the weights move to other memory, so that those of a held state stay behind."""
        for link in list(self._links):
            link.release()
        self._links.clear()

    @outside_graphs
    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if prefix + STATE in state:
            state[prefix + STATE] = as_plain(state[prefix + STATE])  # torch made `state` for us.
            if metadata.get("assign_to_params_buffers"):
                self._release_states()
        self._non_persistent_buffers_set.add(STATE)  # So that `set_extra_state` alone takes it.
        try:
            with loading(prefix):
                super()._load_from_state_dict(state, prefix, metadata, *rest)
        finally:
            self._non_persistent_buffers_set.discard(STATE)
        if prefix + STATE in state:
            self._renew_digest()

    def _receive(self, state: Tensor, source: Any) -> None:
        """Take bytes that were written to a state. `source` is their module, if known."""
        self.set_extra_state(state)
        self._renew_digest()

    def _become_average(self) -> None:
        """Called on the copy that an `AveragedModel` has made."""

    def _start_average_update(self, live: Any, shares: Any) -> Callable[[], None]:
        """Called before an `AveragedModel` averages the weights. The result is called after."""
        self._copy_contents_of(live)
        return self._renew_digest

    # The digest. It is worked out only when somebody asks for the buffers.

    def _start_digest(self, device: torch.device) -> None:
        self._digest = Digest(device)
        self._buffers = {**self._buffers, STATE: self._digest.buffer}
        vars(self).setdefault("_links", weakref.WeakSet())

    def named_modules(self, *arguments: Any, **keywords: Any) -> Any:
        """As for any module. torch lists a model's buffers through this method."""
        self._update_digest()
        return super().named_modules(*arguments, **keywords)

    def named_children(self) -> Any:
        """As for any module. `torch.jit.trace` walks a model through this one."""
        self._update_digest()
        return super().named_children()

    def _update_digest(self) -> None:
        self._digest.write_if_stale(self)

    def _renew_digest(self) -> None:
        if self._digest.buffer.device != self._device:
            self._start_digest(self._device)
        self._digest.restore(self)

    def _check_digest(self) -> None:
        self._digest.check(self)

    # Moves and copies.

    @outside_graphs
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Only the device that `fn` chooses is taken over: a cast would corrupt the contents.
        device = fn(torch.empty(0, device=self._device)).device
        if device != self._device:
            self._check_digest()
            self._release_states()
            self._move(device)
        if device != self._digest.buffer.device:
            self._start_digest(device)
        buffer = self._buffers.get(STATE)
        return super()._apply(lambda x: x if x is buffer else fn(x), recurse)

    def __getstate__(self) -> dict[str, Any]:
        self._check_digest()
        state = {k: x for k, x in super().__getstate__().items() if k not in self._TRANSIENT}
        return {**state, "_buffers": {k: x for k, x in self._buffers.items() if k != STATE}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        watch_for_averaged_models()
        super().__setstate__(state)
        self._start_digest(self._device)


def finish_even_if_interrupted(steps: Callable[[], object]) -> None:
    """For steps that belong together, and that do no harm if they are repeated."""
    try:
        steps()
    except (KeyboardInterrupt, MemoryError):
        steps()
        raise


@contextlib.contextmanager
def loading(prefix: str) -> Iterator[None]:
    """Adds the name of the state's entry to an error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        error.args = (f"Loading {prefix}{STATE}: {error}",)
        raise
