"""Only code that dynamo is tracing imports this module, as its decorators import dynamo."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.assume_constant_result
def call(function: Callable[[Any], None], argument: Any) -> bool:
    function(argument)
    return True


# As text, since dynamo fails when code asks the type of an int that is returned from here.
@torch.compiler.assume_constant_result
def digits_of(function: Callable[[Any], int], argument: Any) -> str:
    return str(function(argument))


# Dynamo cannot pass a generator to any op. Under fullgraph, its error quotes this reason.
@torch.compiler.disable(reason="generator= breaks the graph. Pass key= from torchmx.random.")
def call_with_generator(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@torch.compiler.disable(
    reason="In training, sparse=True breaks the graph, since inductor fails on sparse gradients. "
    "A sharded layer always does. Call the layer outside the compiled function, or do without "
    "fullgraph=True."
)
def call_layer(forward: Callable[..., Any], *arguments: Any) -> Any:
    return forward(*arguments)
