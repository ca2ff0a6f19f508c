"""The names that stored pickles hold of code that has since moved."""

import sys

from torchmx import _resumable_sampler, _state, _weighted_sampler
from torchmx._state import averaging
from torchmx._torch import exporters
from torchmx.nn import embedding
from torchmx.nn._embedding import table

sys.modules.update(
    {
        "torchmx._core": _state,
        "torchmx._core.averaging": averaging,
        "torchmx._core.exporters": exporters,
        "torchmx.nn._rows": table,
    }
)
vars(embedding)["_RowTable"] = table.RowTable
vars(_weighted_sampler)["_Pass"] = _resumable_sampler.Pass
