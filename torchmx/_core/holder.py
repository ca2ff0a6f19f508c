"""Modules whose contents vary in size, and so can be neither parameters nor buffers.

torch's tools reach a module in two ways, and `_extra_state` serves both:

- In `state_dict()` it is the whole contents, as a `LiveState`.
- Among `buffers()` it is a digest of them, of 16 bytes. A tool that moves parameters and buffers
  from one module to another, as DDP and `functional_call` do, moves the digest with the weights
  that it belongs to. Each use of the contents checks that it is still their own.

The two share one name because torch's distributed checkpoints and exported programs expect every
buffer in the state, and the states of earlier releases have no other entry.
"""

import contextlib
import struct
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchmx._core.averaging import watch_for_averaged_models
from torchmx._core.compat import (
    assert_in_graph,
    in_dispatch_mode,
    in_jit_trace,
    in_torch_func,
    version_of,
)
from torchmx._core.live_state import Link, LiveState, as_plain
from torchmx._core.modes import can_look, is_eager, levels_of, outside_graphs, outside_transforms

STATE = "_extra_state"
# The digest of contents that nobody has summed up. It is compared with nothing.
UNKNOWN = [0] * 16
# What `_start_digest` sets, which no copy or pickle takes along.
TRANSIENT = (
    "_links",
    "_buffer",
    "_buffer_version",
    "_shown",
    "_shown_bytes",
    "_shown_at",
    "_summed",
)


class Holder(nn.Module):
    # Whether its contents own rows of weights, which each update of an average must look at.
    _has_rows = False
    _links: weakref.WeakSet[Link]  # Those of the states that are still held.
    _shown_at: object

    def __init__(self) -> None:
        super().__init__()
        self._start_digest(torch.device("cpu"))

    # What a subclass supplies, beside `set_extra_state`.

    @property
    def _call(self) -> str:
        """Its name in messages."""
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

    def _is_worth_summing_up(self) -> bool:
        return True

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
        with torch.inference_mode(False):
            buffer = torch.zeros(len(UNKNOWN), dtype=torch.uint8, device=device)
            # What was last written to the buffer, and the revision that it sums up.
            self._shown, self._shown_bytes, self._shown_at = buffer.clone(), UNKNOWN, None
        self._buffers = {**self._buffers, STATE: buffer}
        self._buffer, self._buffer_version = buffer, version_of(buffer)
        self._summed: tuple[object, list[int]] = None, UNKNOWN
        vars(self).setdefault("_links", weakref.WeakSet())

    def named_modules(self, *arguments: Any, **keywords: Any) -> Any:
        """As for any module. torch lists a model's buffers through this method."""
        self._show_digest_if_stale()
        return super().named_modules(*arguments, **keywords)

    def named_children(self) -> Any:
        """As for any module. `torch.jit.trace` walks a model through this one."""
        self._show_digest_if_stale()
        return super().named_children()

    def _show_digest_if_stale(self) -> None:
        if not torch.compiler.is_compiling() and self._shown_at != self._revision:
            self._show_digest()

    def _digest(self) -> list[int]:
        revision = self._revision
        if self._summed[0] != revision:
            count, checksum = self._summary()
            self._summed = revision, list(struct.pack("<qq", count + 1, checksum))
        return self._summed[1]

    def _show_digest(self) -> None:
        if self._device.type == "meta" or not (is_eager(self._buffer) and can_look(self._buffer)):
            return
        revision, digest = (
            self._revision,
            self._digest() if self._is_worth_summing_up() else UNKNOWN,
        )
        with torch.inference_mode(False):
            shown = torch.tensor(digest, dtype=torch.uint8, device=self._device)
        # As a batch norm does, it also updates a buffer that was put in the place of its own.
        for buffer in (self._buffer, self._buffers[STATE]):
            if type(buffer) is Tensor and buffer.shape == shown.shape:
                buffer.data = shown.clone() if buffer.device != shown.device else buffer.data
                buffer.data.copy_(shown)
        self._shown, self._shown_bytes, self._shown_at = shown, digest, revision
        self._buffer_version = version_of(self._buffer)

    def _renew_digest(self) -> None:
        """After a load, which overrules any digest that was put in the buffer."""
        if self._buffer.is_meta != (self._device.type == "meta"):
            self._start_digest(self._device)
        elif self._shown_at is not None or not self._has_its_digest():
            self._show_digest()

    def _has_its_digest(self) -> bool:
        """A quick test, for eager code. It waits for no device."""
        buffer = self._buffers[STATE]
        if buffer is not self._buffer or type(buffer) is not Tensor or in_dispatch_mode():
            return False
        if buffer.is_cpu:  # Writes through `data` do not show in the version.
            return buffer.tolist() == self._shown_bytes
        return version_of(buffer) == self._buffer_version

    def _check_digest(self) -> None:
        """Raise if the module has been given the buffers of one with other contents."""
        given: Any = self._buffers[STATE]
        if torch.compiler.is_compiling() or in_jit_trace():
            if given.dim() != 1 or len(given) != len(UNKNOWN):
                return self._compare_with(given)
            is_unknown = (given == 0).all() | (self._shown == 0).all()
            assert_in_graph((given == self._shown).all() | is_unknown, self._of_other_contents())
        elif in_torch_func() or not self._has_its_digest():
            self._compare_with(given)

    @outside_graphs
    def _compare_with(self, given: Tensor) -> None:
        plain = levels_of(given)[-1]
        if isinstance(plain, LiveState):
            if plain.holder() is self and plain.link is not None and plain.link.follows:
                return
            plain = outside_transforms(as_plain, plain)
        if not outside_transforms(self._agrees_with, plain):
            raise ValueError(self._of_other_contents())

    def _agrees_with(self, given: Tensor) -> bool:
        if not can_look(given):
            return True
        if given.shape[-1:] != (len(UNKNOWN),):
            return given.dim() == 1 and self._can_stand_for(given)
        digests = given.view(-1, len(UNKNOWN)).tolist()  # `stack_module_state` gives several.
        others = [x for x in digests if x not in (UNKNOWN, self._shown_bytes)]
        if others and (self._device.type == "meta" or any(x != self._digest() for x in others)):
            return False
        self._buffer_version = version_of(self._buffer) if given is self._buffer else -1
        return True

    def _can_stand_for(self, state: Tensor) -> bool:
        """Whether a call that is given this whole state may use the module's own contents."""
        return torch.equal(state.to(self._device), self._packed())

    def _of_other_contents(self) -> str:
        return (
            f"{self._call}: its _extra_state is that of a module with other entries, so the "
            "weights that came with it do not fit this one. DDP, functional_call and code that "
            "copies buffers move no entries: first load the other module's state_dict() into this "
            "one with load_state_dict, on every rank. If ranks are meant to differ, give DDP "
            "broadcast_buffers=False. An exported or traced program must be made again."
        )

    # Moves and copies.

    @outside_graphs
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Only the device that `fn` chooses is taken over: a cast would corrupt the contents.
        device = fn(torch.empty(0, device=self._device)).device
        if device != self._device:
            self._check_digest()
            self._release_states()
            self._move(device)
        if device != self._buffer.device:
            self._start_digest(device)
        buffer = self._buffers.get(STATE)
        return super()._apply(lambda x: x if x is buffer else fn(x), recurse)

    def __getstate__(self) -> dict[str, Any]:
        self._check_digest()
        state = {k: x for k, x in super().__getstate__().items() if k not in TRANSIENT}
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
