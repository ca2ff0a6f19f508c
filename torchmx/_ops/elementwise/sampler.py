"""From one declaration, all that an elementwise distribution needs above its kernel.

`Sampler("uniform", ("low", "high"), ...)` defines two ops, and `sample`, which routes to them:

    _uniform(low, high, key, shape, dtype, check)      the kernel, its fake, vmap rule and gradient
    sample_uniform(low, high, shape, dtype, *, ...)    draws a key, and shards

Below `dtype_for`, a dtype of None is float32 that must resolve the draws. To the kernel op it is
"default".
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmx._backend import kernels, plain
from torchmx._core.arguments import as_dtype, is_tensor
from torchmx._core.checks import check_sample_dtype, place_of
from torchmx._core.dtypes import FLOATS, WIDER_THAN_FLOAT32, dtype_name, exact_range
from torchmx._core.errors import BadValueError
from torchmx._core.modes import is_transformed, needs_derivative
from torchmx._native.constants import RULES
from torchmx._ops.draws import destination, key_for, samples_shape, with_key
from torchmx._ops.elementwise import parameters as given
from torchmx._ops.elementwise.derivatives import Derivative
from torchmx._ops.elementwise.gradients import Gradients
from torchmx._ops.elementwise.parameters import Parameters
from torchmx._ops.keys import keys_first
from torchmx._ops.registration import define_composite, define_kernel
from torchmx._ops.routing import route
from torchmx._ops.shards import LocalRows, is_sharded, leader_of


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

    row_dims = 0  # How many dimensions the last parameter and each draw have of their own.

    def __init__(
        self,
        name: str,
        parameters: tuple[str, ...],
        *,
        requirement: str = "",
        unfit: str = "",
        advice: str = "Use a wider dtype.",
        derivative: Derivative | None = None,
        gives_counts: bool = False,
        default_dtype: torch.dtype = torch.float32,
        with_log: "Sampler | None" = None,
        call: str | None = None,
    ) -> None:
        self.call, self.names, self._name = call or f"sample_{name}", parameters, name
        self._default_dtype, self._with_log = default_dtype, with_log
        self._requirement, self._unfit, self._rule = requirement, unfit, RULES.get(name, 0)
        self._advice, self._derivative, self._takes_dtype = advice, derivative, True
        self._gives_counts = gives_counts
        self._connect()
        tensors = ", ".join(f"Tensor {parameter}" for parameter in parameters)
        # The dtype goes by name because AOTInductor in torch 2.11 passes the wrong ScalarType.
        # It also passes an empty list as None, which autograd hands on only if the schema allows.
        sizes = "SymInt[]?" if derivative else "SymInt[]"
        define_kernel(
            f"_{name}({tensors}, Tensor key, {sizes} shape, str dtype, bool check) -> Tensor",
            self._as_kernel(self._draw),
            self._as_kernel(self._allocate),
            self._vmap,
            gradient=(self._gradients.save, self._gradients.backward) if self._gradients else None,
        )
        self._kernel_op = getattr(torch.ops.torchmx, f"_{name}")
        if call is None:
            self._op = define_composite(
                f"{self.call}({tensors}, SymInt[] shape=[], ScalarType? dtype=None, *, "
                f"{'bool log=False, ' if with_log else ''}Tensor? key=None, "
                "Generator? generator=None, bool check=True) -> Tensor",
                self._composite,
            )
        self._keywords: dict[str, Any] = {} if call is None else {"log": True}
        if with_log:
            with_log._op = self._op

    def _connect(self) -> None:
        # The kernel with no gradient, by whichever route is open.
        self.kernel: Callable[..., Tensor] = route(self._draw, self._through_kernel_op)
        self._gradients = Gradients(self, self._derivative) if self._derivative else None
        # The result is `out` if the kernel could write into that.
        directly = self._with_plain_calls(self._sample_directly)
        self.sample: Callable[..., Tensor] = route(directly, self._sample_through_op)

    def called(self, call: str, *names: str) -> "Sampler":
        """This sampler for a function or class whose draws have the dtype of its parameters.

        Its errors have these names, unless they come from inside an op.
        """
        new = copy.copy(self)
        new.call, new.names, new._takes_dtype = call, names, False
        new._advice = "Pass parameters of a wider dtype, such as torch.float64."
        new._connect()
        return new

    def dtype_for(self, parameters: Parameters) -> torch.dtype | None:
        """That of a call that names none. Numbers alone, or any wide tensor, may ask for more than
        float32 resolves. A number beside a narrow tensor is rounded, as in torch."""
        if self._default_dtype is not torch.float32:
            return self._default_dtype
        dtype = None
        for x in parameters:
            if type(x) is Tensor or (type(x) is not float and isinstance(x, Tensor)):
                if x.dtype in WIDER_THAN_FLOAT32:
                    return None
                dtype = torch.float32
        return dtype

    # What a subclass may change.

    def check_parameters(self, parameters: Parameters) -> None:
        given.check_each(self.call, self.names, parameters)

    def describe(
        self, parameters: Parameters, place: Sequence[int], dtype: torch.dtype | None
    ) -> str:
        """What is wrong at a place in the batch."""
        values, found = given.at(self.names, parameters, place)
        if not kernels.parameters_are_valid(self._rule, values):
            return f"{self._requirement.format(*self.names)}, but {found}."
        if dtype is None and kernels.parameters_are_coarse(self._rule, values):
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

    def _launch(
        self, parameters: Parameters, key: Tensor, draws: Tensor, *options: Any
    ) -> int | None:
        return kernels.elementwise(self._rule, parameters, key, draws, *options)

    def _place_of(self, bad: int, shape: Sequence[int], draw_dims: int) -> Sequence[int]:
        return place_of(bad, shape)[: len(shape) - draw_dims]

    def _with_plain_calls(self, general: Callable[..., Any]) -> Callable[..., Any]:
        needs_gradient = None if self._gradients is None else self._needs_gradient
        return plain.elementwise(general, self._rule, needs_gradient, self._explain)

    # The kernel op.

    def _check_dtype(self, dtype: torch.dtype, check: bool) -> None:
        if self._gives_counts:
            check_sample_dtype(self.call, dtype, check)
        elif dtype not in FLOATS:
            raise TypeError(f"{self.call}: dtype must be a float of 16 bits or more, not {dtype}.")

    def _batch_shape(self, parameters: Parameters, key: Tensor | None) -> Sequence[int]:
        return given.batch_shape(self.call, self.names, parameters, key, self.row_dims)

    def _allocate(
        self,
        parameters: Parameters,
        key: Tensor,
        shape: Sequence[int],
        dtype: torch.dtype | None,
        check: bool,
        out: Tensor | None = None,
    ) -> Tensor:
        self.check_parameters(parameters)
        batch, dtype = self._batch_shape(parameters, key), dtype or torch.float32
        self._check_dtype(dtype, check)
        tensors = [x for x in parameters if is_tensor(x)] or [key]
        size = samples_shape(self.call, " and ".join(self.names), tensors[0], batch, key, shape)
        size += tensors[-1].shape[-1:] if self.row_dims else ()
        return destination(size, dtype, (*tensors, key), out)

    def _draw(
        self,
        parameters: Parameters,
        key: Tensor,
        shape: Sequence[int],
        dtype: torch.dtype | None,
        check: bool,
        out: Tensor | None = None,
    ) -> Tensor:
        draws = self._allocate(parameters, key, shape, dtype, check, out)
        if draws.numel():
            bad = self._launch(parameters, key, draws, len(shape), check, dtype is None)
            if bad is not None:
                raise self._explain(parameters, draws, bad, len(shape), dtype)
        elif check and shape:  # Bad parameters are refused even for no draws.
            self._draw(parameters, key, (), torch.float64, check)
        return draws

    def _explain(
        self,
        parameters: Parameters,
        draws: Tensor,
        bad: int,
        draw_dims: int,
        dtype: torch.dtype | None,
    ) -> Exception:
        place = self._place_of(bad, draws.shape, draw_dims)
        return BadValueError(f"{self.call}: {self.describe(parameters, place, dtype)}")

    def _as_kernel(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*arguments: Any) -> Tensor:
            *parameters, key, shape, dtype, check = arguments
            dtype = None if dtype == "default" else as_dtype(self.call, dtype)
            # AOTInductor passes an empty list as None.
            return function(tuple(parameters), key, shape or (), dtype, check)

        return run

    def _vmap(self, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
        """The mapped dimension becomes the first of the batch, with a key for each row."""
        count, size = len(self.names), info.batch_size
        key = keys_first(self.call, arguments[count], dims[count], size)
        parameters = given.mapped_first(arguments[:count], dims, size, self.row_dims, key)
        return self._kernel_op(*parameters, key, *arguments[count + 1 :]), 0

    def _through_kernel_op(
        self,
        parameters: Parameters,
        key: Tensor,
        shape: Sequence[int],
        dtype: torch.dtype | None,
        check: bool,
        differentiable: bool = False,
    ) -> Tensor:
        tensors = given.as_tensors(parameters, key)
        tensors = tensors if differentiable else [x.detach() for x in tensors]
        name = "default" if dtype is None else dtype_name(dtype)
        draws: Tensor = self._kernel_op(*tensors, key, shape, name, check)
        return draws

    # The public op.

    def _composite(
        self,
        *arguments: Any,
        log: bool = False,
        key: Tensor | None = None,
        generator: torch.Generator | None = None,
        check: bool = True,
    ) -> Tensor:
        own, count = self._with_log if log and self._with_log else self, len(self.names)
        # The dispatcher leaves out the last arguments if they have their defaults.
        shape = arguments[count] if len(arguments) > count else ()
        dtype = arguments[count + 1] if len(arguments) > count + 1 else None
        parameters = given.on_one_device(arguments[:count])
        self.check_parameters(parameters)
        options = (shape, dtype or self.dtype_for(parameters), check)
        own_dims = [0] * (count - 1) + [self.row_dims]
        pairs = list(zip(parameters, own_dims, strict=True))
        if key is not None and is_sharded(key) and all(x.dim() == dims for x, dims in pairs):
            rows = LocalRows(self.call, key, key.dim() - 1)
            local = tuple(rows.of_broadcast(x, dims) for x, dims in pairs)
            keys = key_for(self.call, local[0], rows.of(key, key.dim() - 1), generator)
            return rows.whole(own._observed(local, keys, *options))

        lead = leader_of(parameters)
        data, lead_dims = parameters[lead], own_dims.pop(lead)
        if is_sharded(data):
            row = data.shape[data.dim() - lead_dims :]
            data = data.expand((*self._batch_shape(parameters, key), *row))

        def body(data: Tensor, key: Tensor, *others: Tensor) -> list[Tensor]:
            return [own._observed((*others[:lead], data, *others[lead:]), key, *options)]

        others, dims = (*parameters[:lead], *parameters[lead + 1 :]), data.dim() - lead_dims
        name = self.names[lead]
        return with_key(self.call, name, data, dims, key, generator, body, others, own_dims)[0]

    def _needs_gradient(self, parameters: Sequence[Tensor | float]) -> bool:
        if self._gradients is not None:
            for x in parameters:
                if is_tensor(x) and needs_derivative(x):
                    return True
        return False

    def _observed(
        self,
        parameters: Parameters,
        key: Tensor,
        shape: Sequence[int],
        dtype: torch.dtype | None,
        check: bool,
    ) -> Tensor:
        """Draws through the kernel op, with their derivatives."""
        if self._gradients is None or not self._needs_gradient(parameters):
            return self._through_kernel_op(parameters, key, shape, dtype, check)
        if not is_transformed():
            return self._through_kernel_op(parameters, key, shape, dtype, check, True)
        draws = self._through_kernel_op(parameters, key, shape, dtype, check)
        return self._gradients.follow(draws, given.as_tensors(parameters, key), key, shape, check)

    # The two routes.

    def _sample_directly(
        self,
        parameters: Parameters,
        shape: Sequence[int],
        dtype: torch.dtype | None,
        key: Tensor | None,
        generator: torch.Generator | None,
        check: bool,
        out: Tensor | None = None,
    ) -> Tensor:
        parameters = given.on_one_device(parameters)
        key = key_for(self.call, given.beside(parameters, key), key, generator)
        if self._gradients is None or not self._needs_gradient(parameters):
            return self._draw(parameters, key, shape, dtype, check, out)
        if is_transformed():
            return self._observed(parameters, key, shape, dtype, check)
        return self._gradients.record(*parameters, key, shape, dtype, check)

    def _sample_through_op(
        self,
        parameters: Parameters,
        shape: Sequence[int],
        dtype: torch.dtype | None,
        key: Tensor | None,
        generator: torch.Generator | None,
        check: bool,
        out: Tensor | None = None,
    ) -> Tensor:
        tensors = given.as_tensors(parameters, key)
        options: dict[str, Any] = {"key": key, "generator": generator, "check": check}
        return self._op(*tensors, shape, dtype, **options, **self._keywords)
