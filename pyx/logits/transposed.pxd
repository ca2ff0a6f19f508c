"""Copies a few rows of a transposed batch end to end, reading each of its cache lines once."""
from libc.stdint cimport int64_t

from base.common cimport F32, F64, Strided
from base.runtime cimport read_into
from logits.jobs cimport LogitBatch
from logits.masking cimport Vector, lanes_of, load_columns, real, store_vector
from logits.tiles cimport SHORT_ROW, TILE


cdef enum:
    # Logits in a copy: as many as stay in the cache, or more if that gives LEAST_ROWS.
    CACHED = 1 << 16
    MOST_COPIED = 1 << 19
    LEAST_ROWS = 16


cdef inline int64_t rows_to_copy(const LogitBatch* batch) noexcept nogil:
    """At once. It is under 2 if a copy would gain nothing."""
    cdef const Strided* logits = &batch.logits
    cdef int64_t n = batch.categories
    if logits.dims < 2 or logits.sizes[0] != n or not 0 < logits.strides[1] < logits.strides[0]:
        return 0
    if logits.sizes[1] < LEAST_ROWS:  # Each row alone reads a good share of every line.
        return 0
    cdef int64_t rows = max(min(CACHED // n, TILE // 16) // LEAST_ROWS, 1) * LEAST_ROWS
    return min(rows, MOST_COPIED // n) if n > SHORT_ROW else 0


cdef inline int64_t copy_rows(
    const LogitBatch* batch, int64_t begin, int64_t end, real* copy, real* buffer, Strided* view
) noexcept nogil:
    """Copy rows from `begin`, and return where it stopped. `view` has them at their own indices.

    `copy` has room for a vector more.
    """
    cdef Strided columns = batch.logits
    cdef Vector[real] turned[4]
    cdef const real* source
    cdef int64_t n = batch.categories, lanes = lanes_of(buffer), first, width, column, r, i
    cdef int64_t rows = min(end - begin, columns.sizes[1] - begin % columns.sizes[1])
    cdef int64_t at_once = TILE // rows // lanes * lanes, stride
    cdef bint is_plain = columns.dtype in (F32, F64) and columns.strides[1] == 1 and rows % 4 == 0
    cdef int itemsize = 8 if columns.dtype == F64 else 4 if columns.dtype == F32 else 2
    columns.data = <const char*>columns.data + columns.offset(begin * n) * itemsize
    columns.dims, columns.sizes[0], columns.sizes[1] = 2, rows, n
    columns.strides[0], columns.strides[1] = columns.strides[1], columns.strides[0]
    # From the right, since a row's last vector runs into the start of the next.
    for first from (n - 1) // at_once * at_once >= first >= 0 by at_once:
        width = min(at_once, n - first)
        if is_plain and width % lanes == 0:
            stride = columns.strides[1]
            source = <const real*>columns.data + first * stride
        else:
            read_into(&columns, first * rows, width * rows, buffer)
            source, stride = buffer, rows
        for column from (width - 1) // lanes * lanes >= column >= 0 by lanes:
            for r in range(0, rows, 4):
                load_columns(source + column * stride + r, stride, &turned[0])
                for i in range(min(4, rows - r)):
                    store_vector(copy + (r + i) * n + first + column, turned[i])
    view.data, view.dtype = copy - begin * n, F32 if real is float else F64
    view.dims, view.strides[0] = 1, 1
    view.count = view.sizes[0] = (begin + rows) * n
    return begin + rows
