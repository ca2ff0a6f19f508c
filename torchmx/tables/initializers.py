"""Where a table's entries come from."""

from typing import Any

from torchmx.tables._convert import as_stored_keys, as_tensor


class TensorInitializer:
    """Keys and their values, given as tensors, arrays or lists.

    Args:
        keys: Integers of any shape. Those narrower than 32 bits are widened.
        values: Values of any dtype, in shape ``keys.shape + value shape``.

    The table is made on the device of ``keys``, or of ``values`` if the keys are on the CPU.
    """

    def __init__(self, keys: Any, values: Any) -> None:
        call = "TensorInitializer"
        keys, values = as_stored_keys(call, keys), as_tensor(call, "values", values)
        if values.shape[: keys.dim()] != keys.shape:
            raise ValueError(
                f"{call}: the shape of values, {tuple(values.shape)}, must start with the shape "
                f"of keys, {tuple(keys.shape)}."
            )
        device = values.device if keys.is_cpu else keys.device
        self.keys, self.values = keys.to(device), values.to(device)
