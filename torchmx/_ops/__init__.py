"""Defines `torch.ops.torchmx`. Exported programs name these ops, so a schema may only grow."""

from torchmx._ops import elementwise, keys, logits, shapes, shuffles, tables, weights

__all__ = ["elementwise", "keys", "logits", "shapes", "shuffles", "tables", "weights"]
