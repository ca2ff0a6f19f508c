"""The immutable table."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmx._ops.tables.slots import look_up
from torchmx._torch.modes import outside_graphs
from torchmx.tables._keys.columns import for_users
from torchmx.tables._keys.kind import Column, ColumnDtype
from torchmx.tables._saving.stored_table import StoredTable
from torchmx.tables._storage.entries import Entries
from torchmx.tables._storage.sharing import SharedEntries, abandon, attach
from torchmx.tables.initializers import Initializer, TensorInitializer


class HashTable(StoredTable):
    """An immutable map from keys to values, which compiles, exports and is checkpointed.

    Args:
        initializer: The entries, which are copied. A repeated key needs equal values.
        default_value: The value of absent keys: a scalar or string, or a tensor like one value.
        container: The namespace of shared names.
        shared_name: Tables with the same one, container and device share their entries. Each
            keeps its own default value.
        use_node_name_sharing: Whether ``name`` serves as the shared name if there is none.
        name: A label for messages.
        initialize: If False, lookups raise until this table or a sharer is initialized or loaded.

    Example:
        >>> table = HashTable(TensorInitializer(["cat", "dog"], [[1, 2], [3, 4]]), default_value=0)
        >>> table(["dog", "eel"])
        tensor([[3, 4],
                [0, 0]])
    """

    _TRANSIENT = (*StoredTable._TRANSIENT, "_shared", "_initializer_ref")

    def __init__(
        self,
        initializer: Initializer,
        default_value: Any,
        container: str = "",
        shared_name: str = "",
        use_node_name_sharing: bool = False,
        name: str = "HashTable",
        *,
        initialize: bool = True,
    ) -> None:
        _check_initializer(name, initializer)
        schema, device = initializer._schema, initializer._device
        super().__init__(schema, default_value, device, name)
        self.container, self.shared_name = container, shared_name
        self.use_node_name_sharing = use_node_name_sharing
        self.initializer = initializer
        resource = shared_name or (name if use_node_name_sharing else "")
        self._shared = attach(name, container, resource, schema, device)
        try:
            if initialize:
                self.initialize()
        except BaseException:
            abandon(self._shared)
            raise

    @property
    def initializer(self) -> Initializer:
        """The one given. Once it is used the table does not keep a :class:`TensorInitializer`
        alive, which would hold every entry twice; if it is gone, this is one of the entries."""
        return self._given() or TensorInitializer(*self.export(), key_shape=self.key_shape)

    @initializer.setter
    def initializer(self, initializer: Initializer) -> None:
        _check_initializer(self.name, initializer)
        self._initializer: Initializer | None = initializer
        self._initializer_ref: Callable[[], Initializer | None] | None = None

    @property
    def handle(self) -> int:
        """Equal for two tables exactly when they share their entries."""
        return self._shared.handle

    @outside_graphs
    def initialize(self) -> None:
        """Fill the table. If it is filled already, the initializer must give the same entries."""
        initializer, shared = self.initializer, self._shared
        if initializer._schema != shared.schema:
            raise TypeError(
                f"{self.name}: the table maps {shared.schema}, but its initializer maps "
                f"{initializer._schema}."
            )
        entries = initializer._read(self.name).to(self._default.device)
        held = shared.fill(entries)
        if held is not entries and not held.equals(entries):
            raise ValueError(
                f"{self.name}: the table is already initialized, with other entries "
                f"({held.count} of them, against {entries.count})."
            )
        if isinstance(initializer, TensorInitializer):
            self._initializer, self._initializer_ref = None, weakref.ref(initializer)

    def size(self) -> Tensor:
        entries = self._shared.entries
        return self._default.new_zeros((), dtype=torch.int64) if entries is None else entries.size()

    def export(self) -> tuple[Any, Any]:
        return for_users(self._entries.export())

    def __len__(self) -> int:
        entries = self._shared.entries
        return 0 if entries is None else entries.count

    # The spellings of TensorFlow's Scala package.

    @property
    def keysDataType(self) -> Any:
        return self.key_dtype

    @property
    def valuesDataType(self) -> ColumnDtype:
        return self.value_dtype

    @property
    def defaultValue(self) -> Any:
        return self.default_value

    @property
    def sharedName(self) -> str:
        return self.shared_name

    @property
    def useNodeNameSharing(self) -> bool:
        return self.use_node_name_sharing

    def checkDataTypes(self, keysDataType: Any, valuesDataType: Any) -> None:
        self.check_data_types(keysDataType, valuesDataType)

    def _given(self) -> Initializer | None:
        return self._initializer if self._initializer_ref is None else self._initializer_ref()

    @property
    def _initialized(self) -> bool:
        return self._shared.entries is not None

    @property
    def _entries(self) -> Entries:
        entries = self._shared.entries
        if entries is None:
            raise ValueError(
                f"{self.name}: the table is not initialized. Call initialize(), or load a state."
            )
        return entries

    @property
    def _revision(self) -> object:
        return self._shared.revision

    def _look_up(self, keys: Any, default: Tensor | int | None) -> Any:
        self._digest.check(self)
        entries = self._shared.entries or self._entries  # The latter raises.
        default = self._default if default is None else default
        if entries.rows is None:  # One Python call less is a thirtieth of a small lookup.
            return look_up(entries.slots, keys, default)
        return entries.look_up(keys, default)

    def _contains(self, keys: Column) -> Tensor:
        self._check_digest()
        return self._entries.contains(keys)

    def _with_entries(self, use: Callable[[Entries], Any]) -> Any:
        entries = self._shared.entries
        return None if entries is None else use(entries)

    def _replace_entries(
        self, entries: Entries | None, device: torch.device, private: bool
    ) -> None:
        if private:
            vars(self).setdefault("_initializer_ref", None)
            self._shared = SharedEntries(self._schema, entries)
        else:
            self._shared.replace(entries)


def _check_initializer(name: str, initializer: object) -> None:
    if not isinstance(initializer, Initializer):
        raise TypeError(
            f"{name}: initializer must be a TensorInitializer or a TextFileInitializer, "
            f"but has type {type(initializer).__name__}."
        )
