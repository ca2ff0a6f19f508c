"""Walks rows of logits a tile at a time: several short rows, or a piece of a long one."""
from libc.stdint cimport int64_t

from base.common cimport ceil_div
from base.lanes cimport LANES, assert_when_compiled, prefetch_floats
from base.runtime cimport read_tile
from logits.jobs cimport WORD_BITS, LogitBatch
from logits.masking cimport (Vector, copy_allowed, copy_inside_cut, lanes_of, load_first,
                             load_vector, real)


cdef extern from "cpu/logit_lanes.h" namespace "tmx" nogil:
    cppclass PeakLanes[T]:
        void open()
        void add(Vector[T] some, Vector[T] others)
        T close()


cdef enum:
    # It also bounds how many weights a float32 lane adds up.
    TILE = 1024
    PADDED_LOGITS = TILE + LANES
    # Rows up to this long fill a tile in whole multiples of LANES.
    SHORT_ROW = 64
    MOST_ROWS = 256
    # Logits, below which another thread costs more than it saves.
    GRAIN = 32768


cdef struct Tile:
    int64_t row, rows, column, width


cdef inline int64_t rows_in_a_tile(const LogitBatch* batch) noexcept nogil:
    cdef int64_t rows = max(1, min(TILE // batch.categories, MOST_ROWS))
    assert_when_compiled(SHORT_ROW * LANES <= TILE)
    return rows - rows % LANES if batch.categories <= SHORT_ROW else rows


cdef inline Tile tile_at(
    const LogitBatch* batch, int64_t row, int64_t rows, int64_t column
) noexcept nogil:
    return Tile(row, rows, column, min(TILE, batch.categories - column))


cdef inline int64_t start_of(const LogitBatch* batch, Tile tile) noexcept nogil:
    return tile.row * batch.categories + tile.column


cdef inline const real* read_kept(const LogitBatch* batch, Tile tile, real* buffer) noexcept nogil:
    """Its rows end to end, with -inf outside the kept set.

    A row's last vector may be read whole, and so may the last LANES of short rows, by fours.
    """
    cdef int64_t start = start_of(batch, tile), wanted = tile.rows * tile.width, r, at
    if batch.categories <= SHORT_ROW:
        wanted = ceil_div(tile.rows, LANES) * LANES * tile.width
    if tile.width % max(lanes_of(buffer), 4):
        wanted += max(lanes_of(buffer), 4)
    cdef const real* values = read_tile(
        &batch.logits, start, min(wanted, batch.logits.count - start), wanted, buffer
    )
    if batch.bitmask.data:
        for r in range(tile.rows):
            at = r * tile.width
            copy_allowed(
                values + at, buffer + at, tile.width,
                batch.allowed(tile.row + r) + tile.column // WORD_BITS,
            )
        values = buffer
    if batch.cuts:
        for r in range(tile.rows):
            at = r * tile.width
            copy_inside_cut(
                values + at, buffer + at, tile.column, tile.width, batch.stored_cut(tile.row + r)
            )
        values = buffer
    return values


cdef inline real largest_of(const real* logits, int64_t n) noexcept nogil:
    """Of one row of a tile. It is +inf if any is NaN."""
    cdef int64_t i, lanes = lanes_of(logits), whole = n - n % lanes
    cdef int64_t fours = n - n % (4 * lanes)
    cdef PeakLanes[real] peak
    cdef Vector[real] last
    peak.open()
    for i from 0 <= i < fours by 4 * lanes:
        prefetch_floats(<const float*>(logits + i + TILE), 4 * LANES)
        peak.add(load_vector(logits + i), load_vector(logits + i + lanes))
        peak.add(load_vector(logits + i + 2 * lanes), load_vector(logits + i + 3 * lanes))
    for i from fours <= i < whole by lanes:
        peak.add(load_vector(logits + i), load_vector(logits + i))
    if whole < n:
        last = load_first(logits + whole, n - whole)
        peak.add(last, last)
    return peak.close()
