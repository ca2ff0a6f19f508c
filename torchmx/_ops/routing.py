"""The one place that may skip the dispatcher, which costs more than a small draw or lookup does.

Every route gives the same result:

    an eager call that nothing watches    straight to the function that the op would run
    a DTensor among the arguments         the body of the composite op, which finds this rank's rows
    any other                             torch.ops.torchmx
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchmx._core.compat import Function
from torchmx._native.direct import is_unobserved
from torchmx._ops.shards import is_sharded


def route(direct: Function, dispatched: Callable[..., Any]) -> Function:
    """A function that calls `direct` if nothing could tell, and else `dispatched`.

    It takes positional arguments only, and looks at the tensors among them and in their tuples.
    """

    def call(*arguments: Any) -> Any:
        # Other tracers, such as export's, work through modes, which `is_unobserved` sees.
        if not is_dynamo_compiling() and is_unobserved(arguments):
            return direct(*arguments)
        return dispatched(*arguments)

    return cast(Function, _with_own_code(call, dispatched.__name__))


def composite_op(name: str, body: Function) -> Function:
    """A function that calls a composite op, or for a DTensor its body.

    Ranks share the compiler's disk cache, whose key covers only what dynamo itself has traced. The
    body depends on the rank, so dynamo must see it.
    """
    op = operator.attrgetter(name)(torch.ops.torchmx)  # The name may end in an overload's.

    def call(*arguments: Any, **keywords: Any) -> Any:
        tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
        return (body if any(is_sharded(x) for x in tensors) else op)(*arguments, **keywords)

    return cast(Function, _with_own_code(call, name))


def _with_own_code(function: Any, name: str) -> Any:
    """Dynamo counts recompilations by code object, so two ops must not share one."""
    function.__code__ = function.__code__.replace(co_name=name)
    return function
