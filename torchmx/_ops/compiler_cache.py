"""Makes inductor's disk cache miss after an upgrade of torchmx.

The cache knows an op only by its name, and would go on serving code made from an earlier body.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import config

from torchmx._version import __version__

TAG = f"+torchmx-{__version__}"


def tagging(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what the compiler calls as it traces: each thread has a tag, which users may replace."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if TAG not in config.cache_key_tag:
            config.cache_key_tag += TAG
        return function(*arguments, **keywords)

    return call
