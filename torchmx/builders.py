"""The Param builders of MXNet's Java API, in its spelling so that ported code reads the same."""

# Every getter returns what its setter was given, from one untyped dictionary.
# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import Tensor

from torchmx._arguments.convert import Dtype, Shape
from torchmx._ops.out import Out
from torchmx.sampling import (
    sample_exponential,
    sample_gamma,
    sample_generalized_negative_binomial,
    sample_multinomial,
    sample_negative_binomial,
    sample_normal,
    sample_poisson,
    sample_uniform,
)
from torchmx.shapes import reshape_like, shape_array

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = [
    "reshape_likeParam",
    "sample_exponentialParam",
    "sample_gammaParam",
    "sample_generalized_negative_binomialParam",
    "sample_multinomialParam",
    "sample_negative_binomialParam",
    "sample_normalParam",
    "sample_poissonParam",
    "sample_uniformParam",
    "shape_arrayParam",
]

_Result = TypeVar("_Result")


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        shape = "nested" if value.is_nested else tuple(value.shape)
        return f"<{value.dtype} {shape} on {value.device}>"
    if isinstance(value, (tuple, list)) and any(isinstance(item, Tensor) for item in value):
        return f"({', '.join(map(_describe, value))})"
    return repr(value)


class _Param(Generic[_Result]):
    """The arguments of one function. As in Java, None means unset and only the call checks them."""

    def __init__(self, function: Callable[..., _Result], **required: Tensor | float) -> None:
        self._function = function
        self._required = tuple(required)
        self._arguments: dict[str, Any] = required

    def _get(self, name: str) -> Any:
        return self._arguments.get(name)

    def _set(self, name: str, value: object) -> Self:
        # A new dictionary, so that a copy.copy of the builder is independent of it.
        self._arguments = {**self._arguments, name: value}
        return self

    def to_kwargs(self) -> dict[str, Any]:
        """Return the arguments that are set, by the function's names for them."""
        return {name: value for name, value in self._arguments.items() if value is not None}

    def invoke(self, **more: Any) -> _Result:
        """Call the function. ``more`` adds or replaces arguments, such as ``key``, this once."""
        return self._function(**{**self.to_kwargs(), **more})

    def __repr__(self) -> str:
        required = ", ".join(_describe(self._get(name)) for name in self._required)
        setters = "".join(
            f".set{name.capitalize()}({_describe(value)})"
            for name, value in self.to_kwargs().items()
            if name not in self._required
        )
        return f"{type(self).__name__}({required}){setters}"


class _WithOut(_Param[_Result]):
    def getOut(self) -> Out:
        return self._get("out")

    def setOut(self, out: Out) -> Self:
        return self._set("out", out)


class _WithDraws(_WithOut[_Result]):
    def getShape(self) -> Shape | None:
        return self._get("shape")

    def setShape(self, shape: Shape | None) -> Self:
        return self._set("shape", shape)

    def getDtype(self) -> Dtype:
        return self._get("dtype")

    def setDtype(self, dtype: Dtype) -> Self:
        return self._set("dtype", dtype)


class _WithRanges(_Param[Tensor]):
    def getLhs_begin(self) -> int | None:
        return self._get("lhs_begin")

    def setLhs_begin(self, lhs_begin: int | None) -> Self:
        return self._set("lhs_begin", lhs_begin)

    def getLhs_end(self) -> int | None:
        return self._get("lhs_end")

    def setLhs_end(self, lhs_end: int | None) -> Self:
        return self._set("lhs_end", lhs_end)

    def getRhs_begin(self) -> int | None:
        return self._get("rhs_begin")

    def setRhs_begin(self, rhs_begin: int | None) -> Self:
        return self._set("rhs_begin", rhs_begin)

    def getRhs_end(self) -> int | None:
        return self._get("rhs_end")

    def setRhs_end(self, rhs_end: int | None) -> Self:
        return self._set("rhs_end", rhs_end)


class sample_multinomialParam(_WithDraws[Tensor | tuple[Tensor, Tensor]]):
    """The arguments of :func:`torchmx.sample_multinomial`, set one by one.

    Example:
        >>> import torch
        >>> param = sample_multinomialParam(torch.tensor([0.0, 1.0])).setShape(3).setDtype("int64")
        >>> param
        sample_multinomialParam(<torch.float32 (2,) on cpu>).setShape(3).setDtype('int64')
        >>> param.invoke()
        tensor([1, 1, 1])
    """

    def __init__(self, data: Tensor) -> None:
        super().__init__(sample_multinomial, data=data)

    def getData(self) -> Tensor:
        return self._get("data")

    def getGet_prob(self) -> bool | None:
        return self._get("get_prob")

    def setGet_prob(self, get_prob: bool | None) -> Self:
        return self._set("get_prob", get_prob)


class sample_poissonParam(_WithDraws[Tensor]):
    """The arguments of :func:`torchmx.sample_poisson`, set one by one."""

    def __init__(self, lam: Tensor | float) -> None:
        super().__init__(sample_poisson, lam=lam)

    def getLam(self) -> Tensor | float:
        return self._get("lam")


class sample_exponentialParam(_WithDraws[Tensor]):
    """The arguments of :func:`torchmx.sample_exponential`, set one by one."""

    def __init__(self, lam: Tensor | float) -> None:
        super().__init__(sample_exponential, lam=lam)

    def getLam(self) -> Tensor | float:
        return self._get("lam")


class sample_uniformParam(_WithDraws[Tensor]):
    """The arguments of :func:`torchmx.sample_uniform`, set one by one."""

    def __init__(self, low: Tensor | float, high: Tensor | float) -> None:
        super().__init__(sample_uniform, low=low, high=high)

    def getLow(self) -> Tensor | float:
        return self._get("low")

    def getHigh(self) -> Tensor | float:
        return self._get("high")


class sample_normalParam(_WithDraws[Tensor]):
    """The arguments of :func:`torchmx.sample_normal`, set one by one."""

    def __init__(self, mu: Tensor | float, sigma: Tensor | float) -> None:
        super().__init__(sample_normal, mu=mu, sigma=sigma)

    def getMu(self) -> Tensor | float:
        return self._get("mu")

    def getSigma(self) -> Tensor | float:
        return self._get("sigma")


class sample_gammaParam(_WithDraws[Tensor]):
    """The arguments of :func:`torchmx.sample_gamma`, set one by one."""

    def __init__(self, alpha: Tensor | float, beta: Tensor | float) -> None:
        super().__init__(sample_gamma, alpha=alpha, beta=beta)

    def getAlpha(self) -> Tensor | float:
        return self._get("alpha")

    def getBeta(self) -> Tensor | float:
        return self._get("beta")


class sample_negative_binomialParam(_WithDraws[Tensor]):
    """The arguments of :func:`torchmx.sample_negative_binomial`, set one by one."""

    def __init__(self, k: Tensor | float, p: Tensor | float) -> None:
        super().__init__(sample_negative_binomial, k=k, p=p)

    def getK(self) -> Tensor | float:
        return self._get("k")

    def getP(self) -> Tensor | float:
        return self._get("p")


class sample_generalized_negative_binomialParam(_WithDraws[Tensor]):
    """The arguments of :func:`torchmx.sample_generalized_negative_binomial`, set one by one."""

    def __init__(self, mu: Tensor | float, alpha: Tensor | float) -> None:
        super().__init__(sample_generalized_negative_binomial, mu=mu, alpha=alpha)

    def getMu(self) -> Tensor | float:
        return self._get("mu")

    def getAlpha(self) -> Tensor | float:
        return self._get("alpha")


class shape_arrayParam(_WithRanges, _WithOut[Tensor]):
    """The arguments of :func:`torchmx.shape_array`, set one by one."""

    def __init__(self, data: Tensor) -> None:
        super().__init__(shape_array, data=data)

    def getData(self) -> Tensor:
        return self._get("data")


class reshape_likeParam(_WithRanges):
    """The arguments of :func:`torchmx.reshape_like`, set one by one."""

    def __init__(self, lhs: Tensor, rhs: Tensor) -> None:
        super().__init__(reshape_like, lhs=lhs, rhs=rhs)

    def getLhs(self) -> Tensor:
        return self._get("lhs")

    def getRhs(self) -> Tensor:
        return self._get("rhs")
