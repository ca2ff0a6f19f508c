"""Brings what formats 1 and 2 stored up to format 3. docs/internals/formats.md describes them.

A plain table's arrays are the same in all three, so only an embedding's history changes.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from torchmx._state.packed_state import on_device
from torchmx.tables._keys.columns import Schema
from torchmx.tables._saving.state import arrays_of

CPU = torch.device("cpu")


def in_format_3(history: Mapping[str, Tensor], schema: Schema, count: int) -> Mapping[str, Tensor]:
    """The `layer.` arrays of a state with `count` ids. Format 1 and plain tables have none."""
    if "training" in history:
        return history
    no_ids, none = schema.empty(CPU)[0], torch.empty(0, dtype=torch.int64, device=CPU)
    old = history or {
        "usage": torch.zeros(count, dtype=torch.int64, device=CPU),
        "totals": torch.tensor([0, count, 0], device=CPU),
        **arrays_of("waiting_keys", no_ids),
        "waiting_counts": none,
    }
    # They saved no policy, and were saved between steps.
    training = b'{"eviction": null, "is_in_step": false, "optimizers": 1}'
    new = {
        **old,
        "abandoned_rows": none,
        "unreset_rows": none,
        "training": on_device(training, CPU),
    }
    if (usage := old.get("usage")) is not None and usage.dtype is torch.int64:
        # No use now marks an id that was never trained, which these may well have been.
        new["usage"] = usage.where(usage >> 32 != 0, usage + 2**32)
    return new
