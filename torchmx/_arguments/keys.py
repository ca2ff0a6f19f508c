"""Checking the key of a draw, and drawing one from a generator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchmx._arguments.checks import check_dense
from torchmx._arguments.convert import INT64_MAX, INT64_MIN

# In place of a generator, this says that the key is a shard's, which `key_for` has seen already.
PLACED: Any = "placed"


def check_key(call: str, key: Tensor, placed: bool = False) -> None:
    """With `placed`, keys may have the third word that those of a shard do."""
    check_dense(call, "key", key)
    if key.dtype is not torch.int64:
        raise TypeError(f"{call}: key must be int64, not {key.dtype}. Use torchmx.random.key.")
    words = key.shape[-1] if key.dim() else 0
    if words != 2 and not (placed and words == 3):
        raise ValueError(
            f"{call}: key must have shape (..., 2), not {tuple(key.shape)}. Use torchmx.random.key."
        )


def signed_key(call: str, key: Tensor) -> Tensor:
    """A user's key, checked. A uint64 one counts as the int64 one with the same bits."""
    key = key.to(torch.int64) if key.dtype is torch.uint64 else key
    check_key(call, key)
    return key


def check_key_batch(call: str, name: str, key: Tensor, batch: Sequence[int]) -> None:
    if key.dim() > 1 and tuple(key.shape[:-1]) != tuple(batch[: key.dim() - 1]):
        raise ValueError(
            f"{call}: key has shape {tuple(key.shape)}, but its leading dimensions must be the "
            f"leading ones of the batch shape of {name}, {tuple(batch)}."
        )


def key_for(
    call: str, device: torch.device, key: Tensor | None, generator: torch.Generator | None
) -> Tensor:
    """The caller's key, or a fresh one, on that device.

    Kernels are pure functions of the key because compilers merge equal calls to a stateful op.
    """
    if key is not None and generator is PLACED:
        return key
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"{call}: generator must be a torch.Generator, but is {generator!r}.")
    if generator is not None and is_dynamo_compiling():
        from torchmx._torch.trace_time import call_with_generator

        drawn: Tensor = call_with_generator(key_for, call, device, key, generator)
        return drawn
    if key is None:
        # Passing `generator`, even as None, stops inductor from using its own 32-bit seed.
        source = device if generator is None else generator.device
        key = torch.randint(INT64_MIN, INT64_MAX, (2,), generator=generator, device=source)
        if source is device:
            return key
    elif generator is not None:
        raise ValueError(f"{call}: pass key or generator, not both.")
    else:
        key = signed_key(call, key)
    return key if key.device == device else key.to(device)
