"""Lets a process that has run collectives exit cleanly."""

import atexit
import functools
import time


@functools.cache
def pause_at_exit() -> None:
    """A gloo thread needs the GIL to drop a finished collective's tensors, and aborts the process
    if it is still waiting when Python finalizes. While DDP or a mesh holds the group, nothing can
    join that thread, so the GIL is handed to it.
    """
    atexit.register(time.sleep, 0.1)
