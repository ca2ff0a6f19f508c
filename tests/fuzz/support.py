"""Strategies and conversions that the fuzz tests share."""

import torch
from hypothesis import strategies as st

from tests.support import FLOATS, SIGNED, UNSIGNED
from torchmx import Strings

DTYPES = st.sampled_from([*FLOATS, *SIGNED, *UNSIGNED, torch.bool, torch.complex128])


def plain(column):
    """A list, with strings as bytes."""
    items = column.tolist()
    if isinstance(column, Strings):
        return [item.encode("utf-8", "surrogateescape") for item in items]
    return items


def bytes_of(tensor):
    flat = tensor.new_empty(tensor.numel()).copy_(tensor.flatten())
    return flat.view(torch.uint8).cpu().numpy().tobytes()


@st.composite
def any_tensors(draw, device):
    """Random bytes, in any dtype, shape and strides."""
    dtype = draw(DTYPES | st.just(torch.int64))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 2, 3, 8, 70]), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    top = 2 if dtype is torch.bool else draw(st.sampled_from([2, 64, 256]))
    size = (torch.Size(shape).numel() + 1) * dtype.itemsize
    data = torch.randint(top, (size,), dtype=torch.uint8, generator=generator)
    tensor = data.to(device).view(dtype)[1:].view(shape)
    return tensor.transpose(0, -1) if draw(st.booleans()) else tensor


@st.composite
def damaged(draw, tensor):
    """A copy of a tensor with one element changed, to a value near it or near a limit."""
    if not tensor.numel():
        return tensor
    copy = tensor.clone(memory_format=torch.contiguous_format)
    flat = copy.view(-1).view(SIGNED[min(copy.itemsize, 8).bit_length() - 1])
    at, other = (draw(st.integers(0, len(flat) - 1)) for _ in range(2))
    info, old = torch.iinfo(flat.dtype), int(flat[at])
    near = [old + 1, old - 1, int(flat[other]), 0, 1, -1, 2**31, 2**32, info.min, info.max]
    low, high = (0, 1) if copy.dtype is torch.bool else (info.min, info.max)
    flat[at] = min(max(draw(st.sampled_from(near)), low), high)
    return copy
