"""How an op is registered."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._backend.devices import OTHER_DEVICES, refuse
from torchmx._core.compat import Function
from torchmx._core.exporters import checking_exports
from torchmx._ops.compiler_cache import tagging
from torchmx._ops.routing import composite_op

_library = torch.library.Library("torchmx", "DEF")


def define_kernel(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    vmap: Callable[..., Any] | None,
    tags: tuple[torch.Tag, ...] = (),
    gradient: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> None:
    """An op that runs native code. It is a pure function unless its schema says otherwise.

    `fake` checks the arguments and allocates the result; `run` calls it first. `gradient` is
    the `setup_context` and `backward` of a Function. torch.func cannot use those.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    for device in ("CPU", "CUDA"):
        _library.impl(name, run, device)
    for device in OTHER_DEVICES:
        _library.impl(name, refuse, device)
    if gradient is None:
        # Without this, results would silently require gradients.
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        save, backward = gradient
        torch.library.register_autograd(
            f"torchmx::{name}", backward, setup_context=save, lib=_library
        )
    torch.library.register_fake(
        f"torchmx::{name}", tagging(checking_exports(name, fake)), lib=_library
    )
    if vmap is not None:
        torch.library.register_vmap(f"torchmx::{name}", vmap, lib=_library)


def define_composite(schema: str, body: Function) -> Function:
    """An op made of other ops, which every transform and compiler sees through.

    Returns a function that calls it.
    """
    tags = [torch.Tag.pt2_compliant_tag]
    if "Generator" in schema:  # Or constant folding would take a draw with no key for a constant.
        tags.append(torch.Tag.nondeterministic_seeded)
    _library.define(schema, tags=tags)
    name = schema.partition("(")[0]  # With any overload's name, which `define` leaves out.
    # Without FuncTorchVmapMode, vmap would silently ignore its `randomness` argument.
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "FuncTorchVmapMode"):
        _library.impl(name, tagging(body), key)
    return composite_op(name, body)


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """For vmap rules: the tensor with the mapped dimension in front, repeated if it had none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
