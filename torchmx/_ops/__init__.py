"""Defines `torch.ops.torchmx`. Exported programs name these ops, so a schema may only grow."""

from torchmx._ops import keys, multinomial, poisson, shapes, tables, text

__all__ = ["keys", "multinomial", "poisson", "shapes", "tables", "text"]
