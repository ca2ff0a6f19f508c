"""Defines ops with torch.library, and makes the functions that call them."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchmx._arguments.checks import check_same_device
from torchmx._arguments.dtypes import dtype_name
from torchmx._arguments.keys import key_for
from torchmx._backend.devices import OTHER_DEVICES, refuse
from torchmx._native.direct import autograd_kernel, composite_kernel, recording
from torchmx._ops.autograd import Gradient, record
from torchmx._ops.compiler_cache import tagging
from torchmx._ops.routing import route
from torchmx._ops.schema import Schema, first_device
from torchmx._ops.shards import is_sharded
from torchmx._torch.exporters import checking_exports

_library = torch.library.Library("torchmx", "DEF")


def define_kernel(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    vmap: Callable[..., Any] | None,
    tags: tuple[torch.Tag, ...] = (),
    gradient: Gradient | None = None,
) -> None:
    """An op that runs native code. It is a pure function unless its schema says otherwise.

    `fake` allocates the result. torch.func and forward mode cannot use the `gradient`.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    qualified = f"torchmx::{name}"
    for device in ("CPU", "CUDA"):
        _library.impl(name, run, device)
    for device in OTHER_DEVICES:
        _library.impl(name, refuse, device)
    torch.library.register_fake(qualified, tagging(checking_exports(name, fake)), lib=_library)
    if vmap is not None:
        torch.library.register_vmap(qualified, vmap, lib=_library)
    if gradient is None:
        # Without this, results would silently require gradients.
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return
    torch.library.register_autograd(qualified, gradient[1], setup_context=gradient[0], lib=_library)
    # That kernel would triple the cost of a small call, even one that needs no gradient.
    for key in ("AutogradCPU", "AutogradCUDA"):
        general = torch.library.get_kernel(qualified, key).call_boxed
        kernel = autograd_kernel(recording(record, run, gradient), general)
        _library.impl(name, kernel, key, with_keyset=True)


class KernelOp:
    """An op whose `body` is a function of pyx/bindings/kernels.pyx. `caller` words its errors.

    `call` takes the arguments of that body, and `op` is the op itself.
    """

    def __init__(
        self,
        schema: str,
        body: Callable[..., Any],
        caller: Any,
        fake: Callable[..., Any],
        vmap: Callable[..., Any] | None,
        gradient: Gradient | None = None,
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self._body, self._fake, self._gradient = body, fake, gradient
        self._schema, self._call = Schema(schema), caller.call
        define_kernel(schema, MethodType(body, caller), self._run_fake, vmap, tags, gradient)
        self.op = getattr(torch.ops.torchmx, self._schema.name).default
        self.call = self.called_by(caller)

    def eager(self, caller: Any) -> Callable[..., Any]:
        """For the direct side of a `route`."""
        run = MethodType(self._body, caller)  # It binds an argument in less time than `partial`.
        return run if self._gradient is None else recording(record, run, self._gradient)

    def called_by(self, caller: Any) -> Callable[..., Any]:
        """As `call`, with another's words for errors, unless they come from inside the op."""
        return route(self.eager(caller), partial(self._dispatch, caller.call))

    def _dispatch(self, call: str, *arguments: Any) -> Any:
        converted = []
        for name, x in zip(self._schema.names, arguments, strict=False):
            if name == "key" and type(x) is tuple:
                x = key_for(call, first_device(arguments), *x)
            elif name == "dtype":
                x = "default" if x is None else dtype_name(x)
            elif self._gradient is None and isinstance(x, Tensor) and x.is_floating_point():
                x = x.detach()
            converted.append(x)
        return self.op(*self._schema.with_tensors(tuple(converted)))

    def _run_fake(self, *arguments: Any) -> Any:
        """One meta tensor among others is enough to get here, and no result may then be real."""
        pairs = zip(self._schema.names, arguments, strict=False)
        first, *others = ((name, x) for name, x in pairs if isinstance(x, Tensor))
        for other in others:
            check_same_device(self._call, *other, *first)
        return self._fake(*arguments, *self._schema.defaults[len(arguments) :])


def define_composite(schema: str, body: Callable[..., Any]) -> None:
    """An op made of other ops, which every transform and compiler sees through."""
    _define_composite(schema, tagging(body))


def _define_composite(schema: str, body: Callable[..., Any]) -> None:
    tags = [torch.Tag.pt2_compliant_tag]
    if "Generator" in schema:  # Or constant folding would take a draw with no key for a constant.
        tags.append(torch.Tag.nondeterministic_seeded)
    _library.define(schema, tags=tags)
    # Without FuncTorchVmapMode, vmap would silently ignore its `randomness` argument.
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "FuncTorchVmapMode"):
        _library.impl(schema.partition("(")[0], body, key)


class PublicOp:
    """A composite op whose functions all take the schema's arguments, by position.

    Args:
        body: Calls other ops.
        on_shards: Takes the place of `body` if an argument is a DTensor. It is given the op's name,
            `body`, and a dictionary of the arguments.
        eager: Takes its place where nothing could tell. It calls the kernels' bodies.
    """

    def __init__(
        self,
        schema: str,
        body: Callable[..., Any],
        on_shards: Callable[[str, Callable[..., Any], dict[str, Any]], Any],
        eager: Callable[..., Any] | None = None,
    ) -> None:
        self._schema, self._body, self._on_shards = Schema(schema), body, on_shards
        eager, observed = eager or body, tagging(partial(self._unless_sharded, body))
        names, defaults = self._schema.names, self._schema.defaults
        _define_composite(schema, composite_kernel(names, defaults, eager, observed))
        self._op = getattr(torch.ops.torchmx, self._schema.name)
        self.call = route(eager, self.dispatch)

    def dispatch(self, *arguments: Any) -> Any:
        """Call the op. It takes numbers for tensors, and ignores arguments past the schema's."""
        # Ranks share the compiler's disk cache, whose key covers only what dynamo itself has
        # traced. What is done with a DTensor depends on the rank, so dynamo must see it.
        return self._unless_sharded(self._call_op, *self._schema.with_tensors(arguments))

    def _call_op(self, *arguments: Any) -> Any:
        count, names = self._schema.positional, self._schema.names
        keywords = dict(zip(names[count:], arguments[count:], strict=True))
        if keywords.get("generator") is not None and is_dynamo_compiling():
            from torchmx._torch.trace_time import call_with_generator

            return call_with_generator(self._call_op, *arguments)
        return self._op(*arguments[:count], **keywords)

    def _unless_sharded(self, plain: Callable[..., Any], *arguments: Any) -> Any:
        if not any(is_sharded(x) for x in arguments):
            return plain(*arguments)
        named = dict(zip(self._schema.names, arguments, strict=True))
        return self._on_shards(self._schema.name, self._body, named)


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """For vmap rules: the tensor with the mapped dimension in front, repeated if it had none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
