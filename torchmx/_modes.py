"""What torch is doing with the code that calls us."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchmx._native.direct import is_unobserved

# In torch 2.11, torch.compiler.is_exporting() is true under torch.compile too, while the flag
# behind it is right. Newer releases have no such flag.
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def runs_directly(*tensors: Tensor | None) -> bool:
    """Whether nothing could tell that a call skipped the dispatcher, which doubles its cost."""
    return not is_compiling() and is_unobserved(tensors)
