"""What the wrappers of an op need to know of its schema."""

import ast
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def as_tensor(value: Any, device: torch.device | None) -> Any:
    """A number as a tensor that holds it exactly. A tensor or None is returned as it is."""
    if value is None or isinstance(value, Tensor):
        return value
    dtype = torch.float64 if isinstance(value, (float, torch.SymFloat)) else torch.int64
    # torch.full would make a compiled function recompile for each new float.
    return torch.ones((), dtype=dtype, device=device) * value


def first_device(values: Iterable[Any]) -> Any:
    for x in values:
        if isinstance(x, Tensor):
            return x.device
    return None


class Schema:
    """Parses one such as "split(Tensor key, SymInt n=2) -> Tensor"."""

    def __init__(self, text: str) -> None:
        self.name, _, rest = text.partition("(")
        listed = rest[: rest.rindex(") ->")].split(", ")
        self.positional = listed.index("*") if "*" in listed else len(listed)
        parts = [argument.partition("=") for argument in listed if argument != "*"]
        self.names = tuple(declared.split()[1] for declared, _, _ in parts)
        self.are_tensors = tuple(declared.startswith("Tensor") for declared, _, _ in parts)
        self.defaults = tuple(ast.literal_eval(default or "None") for _, _, default in parts)

    def with_tensors(self, arguments: tuple[Any, ...]) -> list[Any]:
        """With a tensor for each number that stands for one, and none that the schema lacks."""
        device = first_device(arguments)
        pairs = zip(arguments, self.are_tensors, strict=False)
        return [as_tensor(x, device) if is_tensor else x for x, is_tensor in pairs]
