"""Probing a hash table for strings on the CPU, by the identities of csrc/tables/strings.h."""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from base.lanes cimport prefetch
from tables.jobs cimport NO_ROW, Span, Text
from tables.probe cimport TILE


cdef extern from "tables/strings.h" namespace "tmx" nogil:
    const uint64_t IMPOSTOR
    uint64_t short_identity(Span string, const Text& text)
    uint64_t long_identity(Span string, uint64_t seed)
    bint same_bytes(Span a, Span b)


cdef struct TextTile:
    const uint8_t* data
    int64_t offsets[TILE + 1]
    # The places of the strings of 8 bytes or more, whose identities are hashes.
    int32_t longs[TILE + 1]
    int64_t long_count


cdef inline Span span_at(const TextTile* tile, int64_t i) noexcept nogil:
    return Span(tile.data + tile.offsets[i], tile.offsets[i + 1] - tile.offsets[i])


cdef inline int64_t open_tile(
    const Text* strings, int64_t start, int64_t n, TextTile* tile
) noexcept nogil:
    """Return -1, or the place of a string whose offsets are damaged."""
    cdef Text text = strings[0]
    cdef int64_t* offsets = tile.offsets
    cdef int64_t i, count = 0
    for i in range(n + 1):
        offsets[i] = (start + i) * text.width if text.width else text.offset(start + i)
    cdef uint64_t signs = offsets[0]
    for i in range(n):
        signs |= offsets[i + 1] | (<uint64_t>offsets[i + 1] - offsets[i])
    if signs >> 63 or offsets[n] > text.size:
        for i in range(n):
            if not 0 <= offsets[i] <= offsets[i + 1] <= text.size:
                return i
    for i in range(n):
        tile.longs[count] = i
        count += offsets[i + 1] - offsets[i] >= 8
    tile.data, tile.long_count = text.data, count
    return -1


cdef inline int64_t identify_tile(
    const Text* strings, int64_t start, int64_t n, uint64_t seed, uint64_t* identities,
    TextTile* tile,
) noexcept nogil:
    """It opens the tile, and returns the same."""
    cdef Text text = strings[0]
    cdef int64_t i, damaged = open_tile(strings, start, n, tile)
    if damaged >= 0:
        return damaged
    # Short and long strings come in no order, so all are taken for short, and then the long redone.
    for i in range(n if tile.long_count < n else 0):
        identities[i] = short_identity(
            Span(text.data + tile.offsets[i], span_at(tile, i).length & 7), text
        )
    for i in range(tile.long_count):
        identities[tile.longs[i]] = long_identity(span_at(tile, tile.longs[i]), seed)
    return -1


cdef inline int64_t confirm_tile(
    const Text* strings, const TextTile* tile, const uint64_t* rows, uint64_t* answers,
    uint64_t for_impostor,
) noexcept nogil:
    """Replace the answer for each string that differs from the one in its row of `strings`.

    Return -1, or the place of a string whose row is damaged.
    """
    cdef Text stored = strings[0]
    cdef Span matches[TILE]
    cdef int32_t found[TILE + 1]
    cdef int64_t i, count = 0
    for i in range(tile.long_count):
        found[count] = tile.longs[i]
        count += rows[tile.longs[i]] != NO_ROW
        prefetch(stored.offset_address(rows[tile.longs[i]]))
    for i in range(count):
        matches[i] = stored.at(rows[found[i]])
        prefetch(matches[i].data)
    for i in range(count):
        if not same_bytes(span_at(tile, found[i]), matches[i]):
            if matches[i].length < 0:
                return found[i]
            answers[found[i]] = for_impostor
    return -1
