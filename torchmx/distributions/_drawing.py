"""Drawing by a sampler, and going from its layout to a distribution's, `sample_shape` first."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution

from torchmx._arguments.convert import as_int, as_shape, require_flag, require_tensor
from torchmx._arguments.dtypes import WIDER_THAN_FLOAT32
from torchmx._arguments.errors import BadTypeError, as_torchs, require_parameter
from torchmx._ops.elementwise.sampler import Sampler
from torchmx.distributions._arguments import as_real
from torchmx.distributions._validation import Validated

Own = TypeVar("Own", bound=Distribution)


def as_sample_shape(call: str, sample_shape: Sequence[int] | Tensor) -> tuple[int, ...]:
    """torch takes a tensor for a shape, and so would take a key for one."""
    if type(sample_shape) is Tensor and sample_shape.shape[-1:] == (2,):
        raise BadTypeError(
            f"{call}: sample_shape is a tensor in the shape of a key. Pass a key as key=, and a "
            "shape as a tuple."
        )
    return tuple(sample_shape)


def flat(sample_shape: tuple[int, ...]) -> list[int]:
    if not sample_shape:
        return []
    return [as_int("sample", "the size of sample_shape", math.prod(sample_shape))]


def samples_first(samples: Tensor, sample_shape: tuple[int, ...]) -> Tensor:
    """From batch_shape + flat(sample_shape) to sample_shape + batch_shape."""
    if not sample_shape:
        return samples
    return samples.movedim(-1, 0).contiguous().view((*sample_shape, *samples.shape[:-1]))


def given_options(
    key: Tensor | None, generator: torch.Generator | None, check: bool
) -> dict[str, Any]:
    """Those that are not the defaults, since another class's method may take none of them."""
    options: dict[str, Any] = {"key": key, "generator": generator}
    given = {name: value for name, value in options.items() if value is not None}
    if check is not True:
        given["check"] = check
    return given


def _spread(
    sampler: Sampler,
    parameters: tuple[Tensor, ...],
    batch: tuple[int, ...],
    keyed: int,
    shape: tuple[int, ...],
) -> tuple[Tensor, ...]:
    """Over the batch, with `shape` after the first `keyed` dimensions of that."""
    spread, is_eager = list(parameters), not is_compiling()
    for i, x in enumerate(parameters):
        row = x.shape[-1:] if sampler.row_dims and i == len(parameters) - 1 else ()
        # Each view would add a node to autograd's graph. Comparing symbolic sizes would fix them.
        if not (is_eager and type(x) is Tensor and x.shape == (*batch, *row)):
            x = x.expand((*batch, *row))
        if shape:
            x = x[(*[slice(None)] * keyed, *[None] * len(shape))] if keyed else x
            x = x.expand((*batch[:keyed], *shape, *batch[keyed:], *row))
        spread[i] = x
    return tuple(spread)


class Drawn(Validated):
    # Whether float32 is not the dtype that was asked for: the parameters were numbers alone, or
    # some were wide integers. It must then resolve the draws, as a sampler's default must.
    _must_resolve = False

    def _as_parameters(self, call: str, **given: Any) -> list[Any]:
        """With no float tensor among them, torch would truncate a number to go with integers."""
        tensors = [x for x in given.values() if type(x) is Tensor or isinstance(x, Tensor)]
        floats = [x for x in tensors if x.dtype.is_floating_point]
        if floats and len(floats) == len(tensors):
            return list(given.values())
        self._must_resolve = not floats or any(x.dtype in WIDER_THAN_FLOAT32 for x in tensors)
        beside = (floats or tensors)[0] if tensors else None
        return [as_real(call, name, x, beside) for name, x in given.items()]

    def _for_sampler(
        self, parameters: tuple[Tensor, ...], dtype: torch.dtype
    ) -> tuple[tuple[Tensor, ...], torch.dtype | None]:
        if self._must_resolve and dtype is torch.float32:
            return tuple(x.double() for x in parameters), None
        return parameters, dtype

    def _draw(
        self,
        sampler: Sampler,
        parameters: tuple[Tensor, ...],
        dtype: torch.dtype,
        sample_shape: Sequence[int],
        key: Tensor | None,
        generator: torch.Generator | None,
        check: bool,
    ) -> Tensor:
        """The draws of a key follow one another as they do in the result, so nothing is transposed
        unless there are several keys."""
        call, batch, keyed = sampler.call, tuple(self._batch_shape), 0
        shape = (
            tuple(as_shape(call, as_sample_shape(call, sample_shape))) if len(sample_shape) else ()
        )
        if check is not True:
            require_flag(call, "check", check)
        for name, x in zip(sampler.names, parameters, strict=True):
            if type(x) is not Tensor:
                require_parameter(call, name, x)
        parameters, wanted = self._for_sampler(parameters, dtype)
        if key is not None:
            require_tensor(call, "key", key)
            batch = batch or tuple(key.shape[:-1])
            keyed = min(max(key.dim() - 1, 0), len(batch))
        options: Any = (), wanted, key, generator, check
        try:
            try:
                draws = sampler.sample(_spread(sampler, parameters, batch, keyed, shape), *options)
            except ValueError:  # Once more, so that a bad parameter has its place in the batch.
                sampler.sample(_spread(sampler, parameters, batch, keyed, ()), *options)
                raise
        except (ValueError, TypeError) as error:
            raise as_torchs(error) from None
        if not (keyed and shape):
            return draws
        moved = tuple(range(len(shape)))
        return draws.movedim(tuple(keyed + dim for dim in moved), moved).contiguous()


def blank(distribution: Own, owner: type, instance: Any) -> Own:
    """The instance that `owner.expand` is to fill."""
    if instance is None and type(distribution) is owner:
        # Dynamo in torch 2.11 cannot trace the way that torch makes one.
        instance = object.__new__(owner)
    new: Own = distribution._get_checked_instance(owner, instance)
    if isinstance(distribution, Drawn) and isinstance(new, Drawn):
        new._must_resolve = distribution._must_resolve
    return new
