"""Modules that number things through a table, and whose settings give those numbers a meaning."""

import weakref
from typing import Any, NoReturn

from torch import nn

from torchmx._torch.exporters import refuse_recording
from torchmx._torch.modes import outside_graphs
from torchmx.tables._keys.columns import Pair

Settings = dict[str, Any]


class TableLayer(nn.Module):
    """Its table saves the settings with its entries, and lets the layer check what it loads."""

    table: Any

    def _settings(self) -> Settings:
        """In JSON's types, by the names of the constructor's arguments."""
        raise NotImplementedError

    def _check_entries(self, pair: Pair) -> None:
        """Raise unless the numbers suit the settings. A state of format 1 has nothing else."""
        raise NotImplementedError

    def _check_settings(self, saved: Settings | None) -> None:
        """Those of a state that the table is about to load."""
        self._require_settings(saved)

    def _require_settings(self, saved: Settings | None) -> None:
        own = self._settings()
        if saved is None or saved == own:
            return
        names = [name for name in saved | own if saved.get(name) != own.get(name)]
        theirs, ours = (", ".join(f"{x}={side.get(x)!r}" for x in names) for side in (saved, own))
        raise ValueError(
            f"{type(self).__name__}: the state was saved with {theirs}, but this one has {ours}, "
            "so its numbers would mean something else. Construct it with the saved settings."
        )

    @outside_graphs
    def _own_table(self) -> None:
        """Call it once `table` is set. Saving and loading do too, as users may have replaced it."""
        self.table._layer = weakref.ref(self)
        self.table._layer_settings = self._settings()  # A held state may outlive the layer.

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._own_table()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._own_table()
        super()._load_from_state_dict(*arguments)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_recording(type(self).__name__, "torch.jit.script")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._own_table()
