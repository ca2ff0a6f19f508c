"""The tensor that stands for a table in a `state_dict()`.

A state's weights share memory with the model: they follow its training, and writing to them changes
it. A table's bytes must do the same, or they would part from those weights. Their length varies, so
no memory can be shared. This subclass packs the table again when it is read after a change, and
loads the table when it is written to. It is saved as a plain tensor.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchmx._torch.compat import version_of
from torchmx._torch.modes import outside_graphs

STATE = "_extra_state"
# Above the rounding of a float32 average of equal bytes, which is at most 255 * 2^-22.
ROUNDING = 1e-4
# Their results are still states, which a distributed checkpoint may have to store as objects.
_COPIES = {"clone", "contiguous", "cpu", "cuda", "empty_like", "new_empty", "pin_memory", "to"}


class Link:
    """Ties a state and its aliases to a `PackedModule`. Unless it `follows`, only writes pass."""

    def __init__(self, module: Any, follows: bool) -> None:
        self.module: Callable[[], Any] = (lambda: module) if follows else weakref.ref(module)
        self.follows, self.has_fixed_size = follows, bool(module._fixed_size())
        self.pack()

    def pack(self) -> None:
        module = self.module()
        self.revision = module._state_revision
        with torch.inference_mode(False):  # An inference tensor would not show writes.
            self.data: Tensor = module._packed()

    def refresh(self) -> None:
        if self.follows and self.revision != self.module()._state_revision:
            self.pack()

    def release(self) -> None:
        """Make the state a snapshot of this moment."""
        self.refresh()
        self.follows, self.module = False, lambda: None

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None


class LiveState(Tensor):
    link: Link | None = None
    _data: Tensor | None = None  # What `link.data` was when this tensor took its memory.
    _is_being_saved = False

    @classmethod
    def of(cls, data: Tensor, link: Link | None = None) -> "LiveState":
        state = data.as_subclass(cls)
        if link is not None:
            state.link = link
        return state

    def module(self) -> Any:
        return self.link and self.link.module()

    def has_fixed_size(self) -> bool:
        return self.link is not None and self.link.has_fixed_size

    @classmethod
    @outside_graphs
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Tensor's own method runs a function with subclasses set aside.
        return Tensor.__torch_function__(_run, (), (func, args, kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    # torch.distributed.checkpoint loads a tensor in place, as it does the weights, but only into
    # one of the same size. An embedding's state has a fixed size, so that its weights do not arrive
    # alone. Any other is saved as an object, which replaces the entry in the dict.

    def __create_write_items__(self, name: str, state: Any) -> list[Any]:
        if self.has_fixed_size():
            return write_as_chunk(name, self, 0, self.shape)
        self._is_being_saved = True
        return write_as_object(name, state)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        # An object is loaded to the device that it was saved from, which the loader may not have.
        was_saved, self._is_being_saved = self._is_being_saved, False
        return as_plain(self).cpu() if was_saved and not self.is_meta else self


def write_as_object(name: str, state: Any) -> list[Any]:
    # Imported here, as it takes seconds.
    from torch.distributed.checkpoint.metadata import MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

    return [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)]


def write_as_chunk(name: str, part: Tensor, start: int, whole: torch.Size) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    chunk = metadata.ChunkStorageMetadata(torch.Size([start]), part.shape)
    data = planner.TensorWriteData(chunk, metadata.TensorProperties.create_from_tensor(part), whole)
    kind = planner.WriteItemType.TENSOR if part.shape == whole else planner.WriteItemType.SHARD
    return [planner.WriteItem(metadata.MetadataIndex(name, chunk.offsets), kind, tensor_data=data)]


def as_plain(state: Any) -> Any:
    """The bytes of this moment, if it is a `LiveState`."""
    return state.detach().as_subclass(Tensor) if isinstance(state, LiveState) else state


def _states_in(arguments: Any) -> Iterator[LiveState]:
    for x in arguments:
        if isinstance(x, LiveState):
            yield x
        elif isinstance(x, (list, tuple)):
            yield from _states_in(x)


def _update(state: LiveState) -> None:
    link = state.link
    if link is not None:
        link.refresh()
        if state._data is not link.data:
            state.data = state._data = link.data


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, first = getattr(func, "__name__", ""), args[0] if args else None
    states = list(_states_in([*args, *kwargs.values()]))
    for state in states:
        _update(state)
    if name == "_foreach_copy_":
        for pair in zip(*args[:2], strict=True):
            _run(Tensor.copy_, pair, {})
        return first
    is_linked = isinstance(first, LiveState) and first.module() is not None
    if is_linked and _replaces_all(func, name, args):
        _load(first, args[2 if name == "__setitem__" else 1])
        return first if name == "copy_" else None
    versions = [(x, version_of(x)) for x in states if x.module() is not None]
    result = func(*args, **kwargs)
    for state, version in versions:
        if version_of(state) != version:
            _load_what_was_written(state)
    if not (isinstance(first, LiveState) and type(result) is Tensor):
        return result
    # Of its attributes, `_base` must end somewhere for the compiler, which follows it.
    is_attribute = name == "__get__" and func.__self__.__name__ != "data"
    if result.dtype is not torch.uint8 or result.is_meta or is_attribute:
        return result
    if (result.data_ptr(), result.shape) == (first.data_ptr(), first.shape):
        return LiveState.of(result, first.link)
    return LiveState.of(result) if name in _COPIES and not first.has_fixed_size() else result


def _replaces_all(func: Any, name: str, args: Any) -> bool:
    if name == "__setitem__":
        is_whole = args[1] is ... or (isinstance(args[1], slice) and args[1] == slice(None))
        return is_whole and isinstance(args[2], Tensor)
    return len(args) > 1 and (name == "copy_" or func == vars(Tensor.__base__)["data"].__set__)


def _load_what_was_written(state: Any) -> None:
    """Bytes that are no state of the table's are left as they are, for a later load to refuse."""
    link = state.link
    try:
        state.module()._receive(state.as_subclass(Tensor), None)
    except (ValueError, TypeError):
        link.follows, link.module = False, lambda: None
    else:
        link.pack()


def _load(state: Any, given: Tensor) -> None:
    """If the bytes are refused, the state is the table's again."""
    module, link = state.module(), state.link
    source = given.module() if isinstance(given, LiveState) else None
    try:
        if not given.is_floating_point():
            module._receive(given.as_subclass(Tensor), source)
        elif given.shape != state.shape or (given.to(state.device) - state).abs().max() > ROUNDING:
            raise TypeError(
                f"{module._name}: _extra_state holds a table, so two that differ cannot be "
                "averaged. Average the floating-point entries of a state_dict(), and copy_ the "
                "others, as timm's ModelEmaV3 does."
            )
    finally:
        link.pack()
        _update(state)
