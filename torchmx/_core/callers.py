"""What torch does not tell a module or a state, and so has to be read from the call stack.

If a later release renames what is sought here, the answers become "no", which loses a check or a
warning and breaks nothing.
"""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn


def _frames_in(*modules: str) -> Iterator[FrameType]:
    """The frames on the stack, innermost first, of modules whose names end in one of these."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").endswith(modules):
            yield frame


def is_loading_strictly() -> bool:
    """`load_state_dict` passes `strict=True` to each module, whatever it was given itself."""
    for frame in _frames_in("torch.nn.modules.module"):
        if frame.f_code.co_name == "load_state_dict":
            return bool(frame.f_locals.get("strict"))
    return False


def is_copying_for_an_average() -> bool:
    """For `AveragedModel`, or for Lightning's `StochasticWeightAveraging`, which has no hook."""
    return any(_frames_in("torch.optim.swa_utils", "callbacks.stochastic_weight_avg"))


def is_tracing_symbolically() -> bool:
    """Whether this thread is in `torch.fx.symbolic_trace`, and not in a tracer built on it."""
    frames = _frames_in("torch.fx._symbolic_trace")
    return any(frame.f_code.co_name == "symbolic_trace" for frame in frames)


def modules_being_run() -> list[nn.Module]:
    """Those that this thread is calling or exporting. Under export, a hook would miss an error."""
    frames = _frames_in("torch.nn.modules.module", "torch.export._trace")
    found = (frame.f_locals.get(name) for frame in frames for name in ("self", "mod"))
    return [x for x in found if isinstance(x, nn.Module)]


def checkpoint_writer() -> Any:
    """The `StorageWriter` of the distributed checkpoint that is being saved, or None."""
    frame = next(_frames_in("torch.distributed.checkpoint.state_dict_saver"), None)
    return frame and frame.f_locals.get("storage_writer")
