"""The CPU kernel behind `split` and `fold_in`."""
from libc.stdint cimport int64_t

from jobs cimport DeriveJob, set_derive_job
from runtime cimport connect_to_torch, parallel_for

connect_to_torch()


cdef void derive_range(int64_t begin, int64_t end, void* job) noexcept nogil:
    cdef int64_t i
    for i in range(begin, end):
        (<DeriveJob*>job).derive(i)


def derive(parents, data, children, bint split):
    cdef DeriveJob job
    set_derive_job(&job, parents, data, children, split)
    with nogil:
        parallel_for(job.data.count, 2048, derive_range, &job)
