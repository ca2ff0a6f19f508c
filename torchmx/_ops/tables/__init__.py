"""The ops of lookup tables."""

from torchmx._ops.tables import mutable, narrowing, sets, slots, strings, unknown_tokens

__all__ = ["mutable", "narrowing", "sets", "slots", "strings", "unknown_tokens"]
