"""The ops of lookup tables."""

from torchmx._ops.tables import mutable, narrowing, sets, slots, strings, unknown_tokens, updates

__all__ = ["mutable", "narrowing", "sets", "slots", "strings", "unknown_tokens", "updates"]
