"""A vector whose consecutive pieces are on the ranks, in rank order."""

import itertools
import zlib
from collections.abc import Iterable

from torch import Tensor

from torchmx.distributed._layers.placement import ShardPlacement

# That of CRC-32, with its highest power in the lowest bit.
_POLYNOMIAL = 0xEDB88320


def read(placement: ShardPlacement, piece: Tensor, wanted: range) -> Tensor:
    """Each rank gets the elements that it wants, or those of them that there are."""
    ranks = placement.of_each_rank("reading a state", [len(piece), wanted.start, wanted.stop])
    first = sum(size for size, _, _ in ranks[: placement.rank])
    parts = [piece[max(start - first, 0) : max(stop - first, 0)] for _, start, stop in ranks]
    return placement.channel.deal("reading a state", parts)


def crc_of(placement: ShardPlacement, piece: Tensor) -> int:
    """That of all the bytes. A CRC is linear, so no rank waits for that of the rank before."""
    own = [zlib.crc32(piece.cpu().numpy().data), len(piece)]
    crc = 0
    for theirs, size in placement.of_each_rank("a checksum", own):
        crc = _product(crc, _power_of_x(8 * size)) ^ theirs
    return crc


def starts_of(sizes: Iterable[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


def _product(a: int, b: int) -> int:
    """Of polynomials over GF(2), modulo the CRC's."""
    product = 0
    for bit in reversed(range(32)):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product


def _power_of_x(exponent: int) -> int:
    power, square = 1 << 31, 1 << 30
    while exponent:
        power = _product(power, square) if exponent & 1 else power
        square, exponent = _product(square, square), exponent >> 1
    return power
