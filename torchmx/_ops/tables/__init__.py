"""The ops of lookup tables."""

from torchmx._ops.tables import known, mutable, narrowing, sets, slots, strings

__all__ = ["known", "mutable", "narrowing", "sets", "slots", "strings"]
