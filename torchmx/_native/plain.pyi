"""Each returns a function like `general`. pyx/bindings/plain.pyx has the code."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchmx._core.compat import Function

def elementwise(
    general: Function,
    rule: int,
    needs_gradient: Callable[[Any], bool] | None,
    explain: Callable[[Any, Tensor, int, int, Any], Exception],
) -> Function: ...
def weights(
    general: Function,
    with_log_probs: Callable[[Tensor, Tensor, bool, bool], list[Tensor]],
    explain: Callable[[Tensor, int], Exception],
) -> Function: ...
def race(general: Function, explain: Callable[[Tensor, int, int], Exception]) -> Function: ...
def derived_keys(general: Function, split: bool) -> Function: ...
def logits(
    general: Function,
    is_differentiated: Callable[[Tensor], bool],
    explain: Callable[[Tensor, Any, int, int], Exception],
) -> Function: ...
def log_probs(general: Function, is_differentiated: Callable[[Tensor], bool]) -> Function: ...
