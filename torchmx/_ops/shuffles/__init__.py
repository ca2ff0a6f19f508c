"""The ops that draw places: of a permutation, or from segments."""

from torchmx._ops.shuffles import permutation, segments

__all__ = ["permutation", "segments"]
