from collections.abc import Sequence
from typing import Any

from torch import Tensor

class Cuda:
    is_host: bool
    def __init__(self, path: str, runtime: Any) -> None: ...
    def can_wait(self, tensor: Tensor) -> bool: ...
    def note_reads(self, *tensors: Tensor) -> None: ...
    def queue(
        self,
        kernel: str,
        job: int,
        held: Sequence[Tensor],
        check: bool,
        of_table: Sequence[Tensor | None],
    ) -> int | None: ...
