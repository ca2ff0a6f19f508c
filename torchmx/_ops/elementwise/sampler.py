"""From one declaration, all that an elementwise distribution needs above its kernel.

`Sampler("uniform", ("low", "high"), ...)` defines two ops, and `sample`, which routes to them:

    _uniform(low, high, key, shape, dtype, check)      the kernel, its fake, vmap rule and gradient
    sample_uniform(low, high, shape, dtype, *, ...)    draws a key, and shards

A dtype of None, which the kernel op calls "default", is the sampler's own. If that is float32, and
the parameters are numbers alone or any is a wider tensor, it must resolve the draws.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._arguments.checks import on_one_device, place_of
from torchmx._arguments.dtypes import BY_NAME, WIDER_THAN_FLOAT32, exact_range
from torchmx._arguments.errors import BadValueError
from torchmx._arguments.keys import key_for
from torchmx._backend import kernels
from torchmx._native.constants import RULES
from torchmx._ops.autograd import record
from torchmx._ops.elementwise import parameters as given
from torchmx._ops.elementwise.derivatives import Derivative, Linear
from torchmx._ops.elementwise.gradients import Gradients, LinearGradients
from torchmx._ops.elementwise.parameters import Parameters
from torchmx._ops.keys import keys_first
from torchmx._ops.registration import KernelOp, PublicOp
from torchmx._ops.routing import route
from torchmx._ops.shards import LocalRows, is_sharded, leader_of
from torchmx._torch.modes import is_transformed, needs_derivative

# A kernel op's shape, dtype and check.
_DEFAULTS: tuple[Any, ...] = ([], "default", True)


class Sampler:
    """The declaration of a distribution.

    Args:
        name: That of its rule in csrc/elementwise/.
        parameters: Their names.
        requirement: What makes them valid, in words, with `{0}` and `{1}` for their names.
        unfit: What is wrong with valid ones that give no draw in `{dtype}`. A count may be past its
            `{limit}`, or past the `{exact_limit}` of the counts that it holds exactly.
        advice: The way out of that.
        derivative: For a continuous distribution.
        gives_counts: Whether results may be integers too.
        default_dtype: Of the result.
        with_log: The sampler that the public op's `log=True` stands for.
        call: For that sampler, the name of the public op. It defines none of its own.
    """

    _brief: Callable[..., Tensor] | None = None
    row_dims = 0  # How many dimensions the last parameter and each draw have of their own.

    def __init__(
        self,
        name: str,
        parameters: tuple[str, ...],
        *,
        requirement: str = "",
        unfit: str = "",
        advice: str = "Use a wider dtype.",
        derivative: Derivative | Linear | None = None,
        gives_counts: bool = False,
        default_dtype: torch.dtype = torch.float32,
        with_log: "Sampler | None" = None,
        call: str | None = None,
    ) -> None:
        self.call, self.names, self.name = call or f"sample_{name}", parameters, name
        self.rule, self.gives_counts = RULES.get(name, 0), gives_counts
        self.default_dtype, self.with_log = default_dtype, with_log
        self._requirement, self._unfit = requirement, unfit
        self._advice, self._takes_dtype = advice, True
        gradients: Gradients | LinearGradients | None = None
        if isinstance(derivative, Linear):
            gradients = LinearGradients(self, derivative)
        elif derivative:
            gradients = Gradients(self, derivative)
        self.gradients = gradients
        declared = kernels.Elementwise(self, record)
        tensors = ", ".join(f"Tensor {parameter}" for parameter in parameters)
        # The dtype goes by name because AOTInductor in torch 2.11 passes the wrong ScalarType.
        # It also passes an empty list as None, which autograd hands on only if the schema allows.
        sizes = "SymInt[]?" if derivative else "SymInt[]"
        self._kernel = KernelOp(
            f"_{name}({tensors}, Tensor key, {sizes} shape, str dtype, bool check) -> Tensor",
            kernels.Elementwise.kernel_op,
            declared,
            self._fake,
            self._vmap,
            (gradients.save, gradients.backward) if gradients else None,
        )
        if call is None:
            # With the default options and no gradient. Passing the options would take a third of
            # a small call in a compiled program.
            self._brief = KernelOp(
                f"_{name}_brief({tensors}, Tensor key) -> Tensor",
                kernels.Elementwise.kernel_op,
                declared,
                lambda *arguments: self._fake(*arguments, *_DEFAULTS),
                lambda *arguments: self._vmap(*arguments, *_DEFAULTS),
            ).call
            self._op = PublicOp(
                f"{self.call}({tensors}, SymInt[] shape=[], ScalarType? dtype=None, *, "
                f"{'bool log=False, ' if with_log else ''}Tensor? key=None, "
                "Generator? generator=None, bool check=True) -> Tensor",
                self._body,
                self._on_shards,
                declared.public_op,
            )
        # The op's `log` argument, if it has one.
        self._log = (True,) if call else (False,) if with_log else ()
        if with_log:
            with_log._op = self._op
        self._connect()

    def _connect(self) -> None:
        declared = kernels.Elementwise(self, record)
        # It takes the kernel op's arguments.
        self.kernel: Callable[..., Tensor] = self._kernel.called_by(declared)
        self.sample = route(declared.sample, self._through_op)

    def called(self, call: str, *names: str) -> "Sampler":
        """This sampler for a function or class whose draws have the dtype of its parameters.

        Its errors have these names, unless they come from inside an op.
        """
        new = copy.copy(self)
        new.call, new.names, new._takes_dtype = call, names, False
        new._advice = "Pass parameters of a wider dtype, such as torch.float64."
        new._connect()
        return new

    # What a subclass may change.

    def describe(
        self, parameters: Parameters, place: Sequence[int], dtype: torch.dtype | None
    ) -> str:
        """What is wrong at a place in the batch. `dtype` is None if it had to resolve the draws."""
        values, found = given.at(self.names, parameters, place)
        if not kernels.parameters_are_valid(self.rule, values):
            return f"{self._requirement.format(*self.names)}, but {found}."
        if dtype is None and kernels.parameters_are_coarse(self.rule, values):
            return f"{found}, and {self.too_coarse()}"
        return f"{found}, and {self.unfit(dtype)}"

    def too_coarse(self) -> str:
        way_out = "Pass dtype=torch.float64, or dtype=torch.float32 to have them rounded."
        problem = "the default dtype, torch.float32, is too coarse for such draws."
        return f"{problem} {way_out if self._takes_dtype else self._advice}"

    def unfit(self, dtype: torch.dtype | None) -> str:
        own = dtype or torch.float32
        limit = exact_range(own) if dtype is None else f"the range of {own}"
        problem = self._unfit.format(dtype=own, limit=limit, exact_limit=exact_range(own))
        return f"{problem} {self._advice}"

    def _place_of(self, bad: int, shape: Sequence[int], draw_dims: int) -> Sequence[int]:
        return place_of(bad, shape)[: len(shape) - draw_dims]

    # The kernel op.

    def explain(
        self, parameters: Parameters, draws: Tensor, bad: int, draw_dims: int, must_resolve: bool
    ) -> Exception:
        place = self._place_of(bad, draws.shape, draw_dims)
        dtype = None if must_resolve else draws.dtype
        return BadValueError(f"{self.call}: {self.describe(parameters, place, dtype)}")

    def batch_shape(self, parameters: Sequence[Tensor], key: Tensor | None) -> Sequence[int]:
        """If the parameters give it no dimension, it is that of the keys."""
        *others, last = (x.shape for x in parameters)
        batch = torch.broadcast_shapes(*others, last[: len(last) - self.row_dims])
        return batch if len(batch) or key is None else key.shape[:-1]

    def _fake(self, *arguments: Any) -> Tensor:
        *parameters, key, shape, dtype, _ = arguments
        row = parameters[-1].shape[-1:] if self.row_dims else ()
        size = (*self.batch_shape(parameters, key), *(shape or ()), *row)
        draws: Tensor = key.new_empty(size, dtype=BY_NAME.get(dtype, self.default_dtype))
        return draws

    def _vmap(self, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
        """The mapped dimension becomes the first of the batch, with a key for each row."""
        count, size = len(self.names), info.batch_size
        key = keys_first(self.call, arguments[count], dims[count], size)
        parameters = given.mapped_first(arguments[:count], dims, size, self.row_dims, key)
        return self._kernel.op(*parameters, key, *arguments[count + 1 :]), 0

    # The public op.

    def _body(self, *arguments: Any) -> Tensor:
        own, (parameters, shape, dtype, key, generator, check) = self._unpack(arguments)
        parameters = on_one_device(parameters)
        key = key_for(self.call, parameters[0].device, key, generator)
        return own.draw(parameters, key, shape, dtype, check)

    def _unpack(self, arguments: tuple[Any, ...]) -> tuple["Sampler", tuple[Any, ...]]:
        """From the schema's arguments: the sampler that they ask for, and those of its `sample`."""
        count = len(self.names)
        own = self.with_log if self.with_log and arguments[count + 2] else self
        return own, (arguments[:count], *arguments[count : count + 2], *arguments[-3:])

    def _through_op(self, parameters: Parameters, shape: Any, dtype: Any, *options: Any) -> Tensor:
        # The op takes numbers as wide tensors, but as in torch, one beside narrow ones is rounded.
        are_wide = [x.dtype in WIDER_THAN_FLOAT32 for x in parameters if isinstance(x, Tensor)]
        if dtype is None and 0 < len(are_wide) < len(parameters) and not any(are_wide):
            dtype = self.default_dtype
        draws: Tensor = self._op.dispatch(*parameters, shape, dtype, *self._log, *options)
        return draws

    def draw(
        self, parameters: Sequence[Any], key: Tensor, shape: Any, dtype: Any, check: bool
    ) -> Tensor:
        """From tensors and a kernel op's key, with every kind of derivative."""
        gradients = (
            self.gradients if self.gradients and any(map(needs_derivative, parameters)) else None
        )
        if gradients and not is_transformed():
            return self.kernel(*parameters, key, shape, dtype, check)
        fixed = [x.detach() for x in parameters]
        if self._brief and not shape and dtype is None and check:
            draws = self._brief(*fixed, key)
        else:
            draws = self.kernel(*fixed, key, shape, dtype, check)
        return gradients.follow(draws, parameters, key, shape, check) if gradients else draws

    def _on_shards(self, call: str, body: Any, arguments: dict[str, Any]) -> Tensor:
        own, (parameters, shape, dtype, key, generator, check) = self._unpack(
            (*arguments.values(),)
        )
        parameters = on_one_device(parameters)
        own_dims = [0] * (len(parameters) - 1) + [self.row_dims]
        pairs, lead = list(zip(parameters, own_dims, strict=True)), leader_of(parameters)
        data, name = parameters[lead], self.names[lead]
        if is_sharded(key) and all(x.dim() == dims for x, dims in pairs):
            rows = LocalRows(self.call, key, key.dim() - 1)
            keys = key_for(self.call, key.device, rows.of(key, key.dim() - 1), generator)
        elif is_sharded(data):
            batch = self.batch_shape(parameters, key)
            row = data.shape[data.dim() - own_dims[lead] :]
            rows = LocalRows(self.call, data.expand((*batch, *row)), len(batch))
            keys = rows.key(name, key, generator)
        else:
            raise TypeError(f"{self.call}: the key is a DTensor, so {name} must be one too.")
        local = [rows.of_broadcast(x, dims) for x, dims in pairs]
        draws: Tensor = rows.run(own.draw, local, keys, shape, dtype, check)
        return draws
