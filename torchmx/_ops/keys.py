"""The ops that derive keys from keys, and what vmap does with the keys of a sampler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.keys import check_key, signed_key
from torchmx._backend import kernels
from torchmx._ops.registration import PublicOp, batch_first, define_kernel
from torchmx._ops.routing import route
from torchmx._ops.shards import LocalRows, is_sharded


def keys_first(call: str, key: Tensor, dim: int | None, size: int) -> Tensor:
    """`batch_first` for keys. The two words of one key must not pass for a batch of keys."""
    keys = batch_first(key, dim, size)
    check_key(call, keys.new_empty(keys.shape[1:]))
    return keys


def vmap_rule(call: str, name: str) -> Callable[..., tuple[Tensor, int]]:
    """For a kernel op that starts (data, key): the mapped dimension gets a key for each row."""

    def rule(
        info: Any, dims: Sequence[int | None], data: Tensor, key: Tensor, *rest: Any
    ) -> tuple[Tensor, int]:
        data = batch_first(data, dims[0], info.batch_size)
        key = keys_first(call, key, dims[1], info.batch_size)
        return getattr(torch.ops.torchmx, name)(data, key, *rest), 0

    return rule


def _fake(key: Tensor, data: Tensor, split: bool) -> Tensor:
    return key.new_empty((key + data.unsqueeze(-1).long()).shape)


def _vmap(
    info: Any, dims: Sequence[int | None], key: Tensor, data: Tensor, split: bool
) -> tuple[Tensor, int]:
    key = keys_first("split" if split else "fold_in", key, dims[0], info.batch_size)
    data = batch_first(data, dims[1], info.batch_size)
    while key.dim() - 1 < data.dim():
        key = key.unsqueeze(1)
    while data.dim() < key.dim() - 1:
        data = data.unsqueeze(1)
    return torch.ops.torchmx._derive_keys(key, data, split), 0


define_kernel(
    "_derive_keys(Tensor key, Tensor data, bool split) -> Tensor", kernels.derive_keys, _fake, _vmap
)
_derive_keys = route(kernels.derive_keys, torch.ops.torchmx._derive_keys.default)


def _split(key: Tensor, n: int) -> Tensor:
    key = signed_key("split", key)
    if type(n) is int and n < 0:
        raise ValueError(f"split: n must not be negative, but is {n}.")
    return _derive_keys(key.unsqueeze(-2), torch.arange(n, device=key.device), True)


# `torch.arange` would take half of a small call.
_indices = functools.lru_cache(32)(functools.partial(torch.arange, device="cpu"))


def _split_eagerly(key: Tensor, n: int) -> Tensor:
    if key.is_cpu and key.dim() == 1 and 0 <= n <= 256:
        return kernels.derive_keys(key, _indices(n), True)
    return _split(key, n)


def _split_shards(call: str, body: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
    key = signed_key(call, arguments["key"])
    rows = LocalRows(call, key, key.dim() - 1)
    return rows.whole(body(rows.of(key, key.dim() - 1), arguments["n"]))


def _fold_in(key: Tensor, data: Tensor | int) -> Tensor:
    if isinstance(data, int):  # Only in a call that skips the dispatcher.
        return kernels.derive_keys(key, data, False)
    key = signed_key("fold_in", key)
    if key.device != data.device:
        device = data.device if key.is_cpu else key.device
        key, data = key.to(device), data.to(device)
    return _derive_keys(key, data, False)


def _fold_in_shards(call: str, body: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
    key, data = signed_key(call, arguments["key"]), arguments["data"]
    batch = torch.broadcast_shapes(key.shape[:-1], data.shape)
    key, data = key.expand(*batch, 2), data.expand(batch)
    rows = LocalRows(call, data if is_sharded(data) else key, len(batch))
    return rows.whole(body(rows.of(key, len(batch)), rows.of(data, len(batch))))


split: Callable[[Tensor, int], Tensor] = PublicOp(
    "split(Tensor key, SymInt n=2) -> Tensor", _split, _split_shards, _split_eagerly
).call
fold_in: Callable[[Tensor, Tensor | int], Tensor] = PublicOp(
    "fold_in(Tensor key, Tensor data) -> Tensor", _fold_in, _fold_in_shards
).call
