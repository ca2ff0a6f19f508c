"""The local tensor of the DTensor that holds a sharded layer's ids in a `state_dict()`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torchmx._ops.shards import from_chunks, local_part
from torchmx._state.live_state import write_as_chunk
from torchmx._torch.compat import replace_local_part


def state_of(chunk: Tensor, mesh: Any, size: int) -> Tensor:
    state = from_chunks(chunk, mesh, size)
    own = chunk.as_subclass(_Chunk)
    own.start = local_part("state_dict", state)[1][0]
    replace_local_part(state, own)
    return state


def expire(state: Tensor) -> None:
    """For when its weights have moved on to other ids."""
    part = local_part("state_dict", state)[0].zero_()  # For any alias of it.
    replace_local_part(state, part.as_subclass(_Expired))


class _Chunk(Tensor):
    """Tells a distributed checkpoint where it lies. To find out, torch takes 8 bytes for each."""

    start: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Tensor.__torch_function__(func, (), args, kwargs)  # Results are plain tensors.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __create_write_items__(self, name: str, state: Tensor) -> list[Any]:
        return write_as_chunk(name, self, self.start, state.shape)

    def __create_chunk_list__(self) -> list[Any]:
        return [write_as_chunk("", self, self.start, torch.Size())[0].tensor_data.chunk]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.detach()


class _Expired(Tensor):
    @classmethod
    def _refuse(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError(
            "This state_dict() of a sharded layer is out of date: its weights have followed the "
            "layer, but its ids cannot. Call state_dict() again, or copy.deepcopy it before the "
            "layer trains on."
        )

    __torch_function__ = __torch_dispatch__ = __create_write_items__ = _refuse
    __create_chunk_list__ = __reduce_ex__ = __deepcopy__ = _refuse
