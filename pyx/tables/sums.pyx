"""The CPU kernel of csrc/tables/sums.h. Threads share out the columns, which keeps the order."""
from libc.stdint cimport int64_t

from base.common cimport Launch
from base.runtime cimport exported, parallel_for
from tables.jobs cimport SumJob


cdef enum:
    GRAIN = 256


cdef void add_columns(int64_t begin, int64_t end, void* job) noexcept nogil:
    (<SumJob*>job).add_in_turn(begin, end)


cdef const char* add_rows(const void* job, const Launch* launch) noexcept nogil:
    parallel_for((<SumJob*>job).width, GRAIN, add_columns, <void*>job)
    return NULL


ENTRIES = {"add_rows": exported(add_rows)}
