"""The CPU kernel of csrc/tables/updates.h. Threads share out the rows."""
from libc.stdint cimport int64_t

from base.common cimport ALL_GOOD, Launch, ceil_div
from base.lanes cimport prefetch
from base.runtime cimport deliver, exported, parallel_for
from tables.jobs cimport ADAM, ROWWISE_ADAGRAD, UpdateJob, update_alone


cdef enum:
    GRAIN = 1 << 15  # In elements.
    LINE = 64
    # A row is a cache miss in each tensor, so it is asked for this many rows ahead.
    AHEAD = 24
    # The processor sees for itself that the rest of a longer row will be read.
    MOST_FETCHED = 4 * LINE


cdef inline void fetch(const void* data, int64_t row, int64_t size) noexcept nogil:
    cdef const char* start = <const char*>data + row * size
    cdef int64_t at
    for at from 0 <= at < min(size, MOST_FETCHED) by LINE:
        prefetch(start + at)


cdef void update_range(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef UpdateJob job = (<UpdateJob*>context)[0]  # No store could change a copy.
    cdef int64_t i, row, item = job.item_size(), size = job.width * item
    for i in range(begin, end):
        row = job.rows[min(i + AHEAD, end - 1)]
        fetch(job.weight, row, size)
        fetch(job.squares, row, item if job.rule == ROWWISE_ADAGRAD else size)
        if job.rule == ADAM:
            fetch(job.means, row, size)
        update_alone(job, i)


cdef const char* update_rows(const void* given, const Launch* launch) noexcept nogil:
    cdef const UpdateJob* job = <UpdateJob*>given
    cdef int64_t i
    for i in range(job.count):
        if not job.has_row(i):
            return deliver(i, launch)
    parallel_for(job.count, ceil_div(GRAIN, job.width), update_range, <void*>job)
    return deliver(ALL_GOOD, launch)


ENTRIES = {"update_rows": exported(update_rows)}
