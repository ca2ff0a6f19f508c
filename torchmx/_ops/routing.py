"""The one place that may skip the dispatcher, which costs more than a small draw or lookup does."""

from collections.abc import Callable
from typing import Any, cast

from torch.compiler import is_dynamo_compiling

from torchmx._native.direct import is_unobserved
from torchmx._torch.compat import Function


def route(direct: Function, dispatched: Callable[..., Any]) -> Function:
    """A function that calls `direct` if nothing could tell, and else `dispatched`.

    Both give the same result. It takes positional arguments only, and looks at the tensors among
    them and in their tuples.
    """

    def call(*arguments: Any) -> Any:
        # Other tracers, such as export's, work through modes, which `is_unobserved` sees.
        if not is_dynamo_compiling() and is_unobserved(arguments):
            return direct(*arguments)
        return dispatched(*arguments)

    return cast(Function, call)
