"""The stored form of a table or sampler: named arrays, packed in one tensor of bytes.

    | format version | length of the index | CRC-32 | index, in JSON | array | array | ... | zeros |

The CRC covers the later pieces, each of which is padded to ALIGNMENT. Every release must read it.
docs/internals/formats.md describes it.
"""

import json
import math
import multiprocessing.context
import struct
import weakref
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmx._arguments.dtypes import BY_NAME, dtype_name
from torchmx._state.live_state import as_plain

FORMAT_VERSION = 3
ALIGNMENT = 16
NUMBERS = struct.Struct("<qII")
_DTYPES = {name: dtype for name, dtype in BY_NAME.items() if not name.startswith("q")}


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:  # As a contiguous tensor of one element may have.
        flat = flat.new_empty(len(flat)).copy_(flat)
    return flat.view(torch.uint8)


def check_version(call: str, version: object, newest: int = FORMAT_VERSION) -> None:
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{call}: the state's format version is {version}, but this release reads up to "
            f"{newest}. If a later release saved it, upgrade torchmx."
        )


class Span(NamedTuple):
    """Where an array lies in a state."""

    start: int
    dtype: torch.dtype
    shape: torch.Size

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def index_of(arrays: Mapping[str, Tensor]) -> bytes:
    index = {name: [dtype_name(x.dtype), x.shape] for name, x in arrays.items()}
    return json.dumps(index).encode()


def spans_in(index: bytes) -> tuple[dict[str, Span], int]:
    """Also where the zeros after the last array start."""
    spans, start = {}, NUMBERS.size + aligned(len(index))
    for name, (dtype, shape) in json.loads(index).items():
        spans[name] = Span(start, _DTYPES[dtype], torch.Size(shape))
        if min(shape, default=0) < 0:
            raise ValueError(f"{name} has the shape {shape}")
        start = aligned(spans[name].stop)
    return spans, start


def pack(arrays: Mapping[str, Tensor], device: torch.device, size: int = 0) -> Tensor:
    """If it is shorter than `size`, zeros fill it up."""
    index = index_of(arrays)
    head = on_device(bytes(NUMBERS.size) + index, device)
    pieces = []
    for piece in (head, *map(as_bytes, arrays.values())):
        pieces += [piece, piece.new_zeros(-len(piece) % ALIGNMENT)]
    state = torch.cat([*pieces, head.new_zeros(max(size - sum(map(len, pieces)), 0))])
    if not state.is_meta:
        numbers = NUMBERS.pack(FORMAT_VERSION, len(index), _crc_of(state))
        state[: NUMBERS.size] = on_device(numbers, device)
    return state


def on_device(data: bytes, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)


def _crc_of(state: Tensor) -> int:
    return zlib.crc32(state[NUMBERS.size :].cpu().numpy().data)


def _numbers_in(state: Tensor) -> tuple[int, ...]:
    return NUMBERS.unpack(state[: NUMBERS.size].cpu().numpy().tobytes())


def checksum_in(state: Tensor) -> int:
    """Of a state that `pack` made or `unpack` accepted."""
    return _numbers_in(state)[2]


def unpack(call: str, state: object) -> dict[str, Tensor]:
    """The arrays, which may share the state's memory."""
    state = as_plain(state)
    if isinstance(state, Tensor) and state.dtype is not torch.uint8:
        raise TypeError(
            f"{call}: the state must be a dense vector of uint8, but is {state.dtype}. Its bytes "
            "are no weights: cast or average only the entries of a state_dict() that are floating "
            "point. After a mere cast, as by half(), .to(torch.uint8) restores this one."
        )
    if not (
        isinstance(state, Tensor)
        and (state.dtype, state.layout, state.dim()) == (torch.uint8, torch.strided, 1)
        and not (state.is_meta or state.is_nested)
    ):
        raise TypeError(f"{call}: the state must be a dense vector of uint8 with data: {state!r}.")
    if len(state) < NUMBERS.size:
        raise ValueError(f"{call}: the state is damaged: it has only {len(state)} bytes.")
    version, length, crc = _numbers_in(state)
    check_version(call, version)
    if state.data_ptr() % ALIGNMENT or state.storage_offset() % ALIGNMENT or state.stride(0) != 1:
        state = state.clone(memory_format=torch.contiguous_format)
    try:
        arrays = _arrays_in(state, length)
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{call}: the state is damaged ({error!r:.200}).") from error
    if crc != _crc_of(state):
        raise ValueError(f"{call}: the state is damaged: its bytes do not match its checksum.")
    return arrays


def _arrays_in(state: Tensor, length: int) -> dict[str, Tensor]:
    spans, end = spans_in(state[NUMBERS.size :][:length].cpu().numpy().tobytes())
    if end > len(state):
        raise ValueError(f"its arrays need {end} bytes, and it has {len(state)}")
    if state[end:].cpu().numpy().any():
        raise ValueError(f"{len(state) - end} bytes follow the last array")
    return {name: state[x.start : x.stop].view(x.dtype).view(x.shape) for name, x in spans.items()}


def to_pickle(tensor: Tensor) -> tuple[Tensor, torch.dtype, tuple[int, ...]]:
    """Plain `pickle` cannot read back tensors of torch's newer dtypes, like uint64."""
    data = as_bytes(tensor).clone()
    launch = multiprocessing.context.get_spawning_popen()
    if launch is not None:
        # A spawned process gets a tensor by its file descriptor, which closes with the tensor.
        weakref.finalize(launch, lambda kept_alive: None, data)
    return data, tensor.dtype, tuple(tensor.shape)


def from_pickle(data: Tensor, dtype: torch.dtype, shape: Any) -> Tensor:
    return data.view(dtype).view(shape)
