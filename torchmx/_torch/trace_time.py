"""Only code that dynamo is tracing imports this module, as its decorator imports dynamo."""

from collections.abc import Callable

import torch


@torch.compiler.assume_constant_result
def call(function: Callable[[int], None], argument: int) -> bool:
    function(argument)
    return True
