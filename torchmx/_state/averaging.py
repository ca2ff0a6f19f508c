"""Makes `AveragedModel` keep the tables of its copy in step with the model's, as it does buffers.

It averages the rows of an embedding, so its copy must give those rows to the same ids.
`update_parameters` has no hook, so an `AveragedModel` that holds a table gets its own method of
that name, which calls the class's. This is the one place where torchmx adapts an object of torch's.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from torchmx._state.live_state import STATE


@functools.cache
def watch_for_averaged_models() -> None:
    """To be called when a table is copied, which is the first thing that one does."""
    register_module_module_registration_hook(_on_new_submodule)


def _on_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, AveragedModel) and child is not None and (tables := _tables_in(child)):
        vars(parent)["update_parameters"] = UpdateWithTables(parent)
        for table in tables:
            table._become_average()


def _tables_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if STATE in module._buffers]


class UpdateWithTables:
    def __init__(self, averaged: AveragedModel) -> None:
        self._averaged = weakref.ref(averaged)  # A cycle would keep its weights alive for longer.
        self._copied: dict[int, tuple[object, object]] = {}

    def __call__(self, model: nn.Module) -> None:
        averaged: Any = self._averaged()
        pairs = list(zip(_tables_in(averaged.module), _tables_in(model), strict=False))
        endings = [
            own._start_average_update(live, self._shares)
            for own, live in pairs
            if self._copied.get(id(own)) != (own._revision, live._revision) or own._has_rows
        ]
        # With `use_buffers`, torch would average the digests, which some devices cannot do.
        digests = {x: x._buffers[STATE] for pair in pairs for x in pair}
        try:
            for module in digests:
                module._buffers[STATE] = None
            type(averaged).update_parameters(averaged, model)
        finally:
            for module, digest in digests.items():
                module._buffers[STATE] = digest
        for end in endings:
            end()
        self._copied = {id(own): (own._revision, live._revision) for own, live in pairs}

    def _shares(self, counts: Tensor) -> Tensor | None:
        """The weight of a new value in averages of so many, or None if it is the same in all."""
        averaged: Any = self._averaged()
        if averaged.avg_fn is None and averaged.multi_avg_fn is None:
            return 1 / (counts + 1).double()

        def share(count: int) -> float:
            old, new = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
            if averaged.multi_avg_fn is None:
                return float(averaged.avg_fn(old, new, torch.tensor(count)))
            averaged.multi_avg_fn([old], [new], torch.tensor(count))
            return float(old)

        if share(1) == share(max(int(averaged.n_averaged), 2)):
            return None
        distinct, places = counts.unique(return_inverse=True)
        shares = [share(count) for count in distinct.tolist()]
        return torch.tensor(shares, dtype=torch.float64, device=counts.device)[places]

    def __reduce__(self) -> tuple[Any, ...]:
        return UpdateWithTables, (self._averaged(),)
