"""The ops of `permutation`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import place_of, subscript
from torchmx._arguments.keys import key_for
from torchmx._backend import kernels
from torchmx._ops.categories import Caller
from torchmx._ops.keys import keys_first
from torchmx._ops.registration import KernelOp, PublicOp
from torchmx._ops.shards import LocalRows, is_sharded

CALL = "permutation"


def _bad_index(n: int, index: Tensor, bad: int) -> ValueError:
    place = place_of(bad, index.shape)
    found = f"{subscript('index', place)} is {index[place].item()}"
    return ValueError(f"{CALL}: an index must be from -n to n - 1, but n is {n} and {found}.")


def _fake(key: Tensor, n: int, index: Tensor | None, check: bool) -> Tensor:
    return key.new_empty((*key.shape[:-1], *((n,) if index is None else index.shape)))


def _vmap(
    info: Any, dims: Sequence[int | None], key: Tensor, n: int, index: Tensor | None, check: bool
) -> tuple[Tensor, int]:
    if index is None or dims[2] is None:
        return _kernel.op(keys_first(CALL, key, dims[0], info.batch_size), n, index, check), 0
    index = index.movedim(dims[2], 0)
    if dims[0] is None:
        return _kernel.op(key, n, index, check), key.dim() - 1
    pairs = zip(keys_first(CALL, key, dims[0], info.batch_size), index, strict=True)
    return torch.stack([_kernel.op(own, n, places, check) for own, places in pairs]), 0


_CALLER = Caller(CALL, "index", _bad_index)
_kernel = KernelOp(
    "_permutation(Tensor key, SymInt n, Tensor? index, bool check) -> Tensor",
    kernels.permutation,
    _CALLER,
    _fake,
    _vmap,
)
_run = _kernel.eager(_CALLER)


def _device_of(index: Tensor | None, key: Tensor | None, generator: Any) -> Any:
    given = next((x for x in (index, key, generator) if hasattr(x, "device")), None)
    return torch.empty(()).device if given is None else given.device


def _body(n: int, index: Tensor | None, key: Tensor | None, generator: Any, check: bool) -> Any:
    key = key_for(CALL, _device_of(index, key, generator), key, generator)
    return _kernel.call(key, n, index, check)


def _eager(n: int, index: Tensor | None, key: Tensor | None, generator: Any, check: bool) -> Any:
    if generator is not None:  # It may choose the device.
        return _body(n, index, key, generator, check)
    return _run((key, None), n, index, check)


def _on_shards(call: str, body: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
    n, index, key, generator, check = arguments.values()
    if key is not None and key.dim() > 1:
        if not is_sharded(key):
            raise TypeError(f"{call}: index is a DTensor, so several keys must be one too.")
        rows = LocalRows(call, key, key.dim() - 1)
        index = index.full_tensor() if is_sharded(index) else index
        results: Tensor = rows.run(body, n, index, rows.of(key, key.dim() - 1), generator, check)
        return results
    like = index if is_sharded(index) else key
    rows = LocalRows(call, like, index.dim() if like is index else 0)
    # With no key, every rank must still take its places from one permutation.
    key = LocalRows(call, like, 0).key("index", key, generator)
    index = rows.of(index, index.dim()) if like is index else index
    places: Tensor = rows.run(body, n, index, key, None, check)
    return places


permutation: Callable[..., Tensor] = PublicOp(
    "permutation(SymInt n, *, Tensor? index=None, Tensor? key=None, Generator? generator=None, "
    "bool check=True) -> Tensor",
    _body,
    _on_shards,
    _eager,
).call
