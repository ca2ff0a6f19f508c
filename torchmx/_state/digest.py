"""A buffer of 16 bytes that stands for the contents of a `PackedModule`.

Tools that move parameters and buffers between modules, as DDP and `functional_call` do, cannot move
contents of varying size. They move the digest with the weights that it belongs to, and each use of
the contents checks that the module still has its own.
"""

import struct
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchmx._native.comparing import holds_bytes
from torchmx._state.live_state import STATE, LiveState, as_plain
from torchmx._torch.compat import (
    assert_in_graph,
    in_jit_trace,
    in_torch_func,
    version_of,
)
from torchmx._torch.modes import can_look, is_eager, levels_of, outside_graphs, outside_transforms

SIZE = 16
# The value until somebody asks for the module's buffers. It is compared with nothing.
UNSET = [0] * SIZE


class Digest:
    """Its methods take the module, since a reference to that would be a cycle."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.buffer = torch.zeros(SIZE, dtype=torch.uint8, device=device)
            # What was last written to the buffer, for graphs and for Python.
            self._expected, self._bytes = self.buffer.clone(), UNSET
        self._revision: object = None  # Of the contents at that time.
        self._version = version_of(self.buffer)

    def of(self, module: Any) -> list[int]:
        """The bytes for the module's present contents."""
        if self._revision == module._revision:
            return self._bytes
        count, checksum = module._summary()
        return list(struct.pack("<qq", count + 1, checksum))

    def write_if_stale(self, module: Any) -> None:
        if not is_compiling() and self._revision != module._revision:
            self.write(module)

    def write_if_replaced(self, module: Any) -> None:
        """After a change under `functional_call`, whose buffer may be gone before anybody asks."""
        if module._buffers[STATE] is not self.buffer:
            self.write(module)

    def write(self, module: Any) -> None:
        if self.buffer.is_meta or not (is_eager(self.buffer) and can_look(self.buffer)):
            return
        revision, digest = module._revision, self.of(module)
        with torch.inference_mode(False):
            expected = torch.tensor(digest, dtype=torch.uint8, device=self.buffer.device)
        # As a batch norm does, it also updates a buffer that was put in the place of its own.
        for buffer in (self.buffer, module._buffers[STATE]):
            if type(buffer) is Tensor and buffer.shape == expected.shape:
                buffer.data.copy_(expected)
        self._expected, self._bytes, self._revision = expected, digest, revision
        self._version = version_of(self.buffer)

    def restore(self, module: Any) -> None:
        """After a load, which overrules any digest that was put in the buffer."""
        if self._revision is not None or not self.is_intact(module):
            self.write(module)

    def is_intact(self, module: Any) -> bool:
        """Whether nobody has replaced or overwritten the buffer. It waits for no device."""
        buffer = module._buffers[STATE]
        if buffer is not self.buffer or type(buffer) is not Tensor:
            return False
        if buffer.is_cpu:  # Writes through `data` do not show in the version.
            return holds_bytes(buffer, self._bytes)  # type: ignore[no-any-return]
        return version_of(buffer) == self._version

    def check(self, module: Any) -> None:
        """Raise if the module has been given the buffers of one with other contents."""
        if is_compiling() or in_jit_trace():
            given = module._buffers[STATE]
            if given.dim() != 1 or len(given) != SIZE:
                return self._compare(module)
            is_unset = (given == 0).all() | (self._expected == 0).all()
            assert_in_graph((given == self._expected).all() | is_unset, _mismatch(module._name))
        elif in_torch_func() or not self.is_intact(module):
            self._compare(module)

    @outside_graphs
    def _compare(self, module: Any) -> None:
        given = levels_of(module._buffers[STATE])[-1]
        if isinstance(given, LiveState):
            if given.module() is module and given.link is not None and given.link.follows:
                return
            given = outside_transforms(as_plain, given)
        if not outside_transforms(self._matches, module, given):
            raise ValueError(_mismatch(module._name))

    def _matches(self, module: Any, given: Tensor) -> bool:
        if not can_look(given):
            return True
        if given.shape[-1:] != (SIZE,):  # `functional_call` was given a whole state.
            return given.dim() == 1 and bool(module._matches_state(given))
        if given is self.buffer:
            module._on_digest_written()
        digests = given.view(-1, SIZE).tolist()  # `stack_module_state` gives several.
        others = [x for x in digests if x not in (UNSET, self._bytes)]
        if others and (self.buffer.is_meta or any(x != self.of(module) for x in others)):
            return False
        self._version = version_of(self.buffer) if given is self.buffer else -1
        return True


def _mismatch(name: str) -> str:
    return (
        f"{name}: its _extra_state is that of a module with other entries, so the weights that "
        "came with it do not fit this one. DDP, functional_call and code that copies buffers "
        "move no entries: first load the other module's state_dict() into this one with "
        "load_state_dict, on every rank. If ranks are meant to differ, give DDP "
        "broadcast_buffers=False. An exported or traced program must be made again."
    )
