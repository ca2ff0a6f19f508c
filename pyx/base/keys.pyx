"""The CPU kernel behind `split` and `fold_in`."""
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from base.common cimport POISSON, DeriveJob, Keys, Launch, open_stream
from base.heads cimport BATCH_BLOCKS, PADDED_TILE, TILE, PhiloxQueue, fill_heads
from base.runtime cimport exported, parallel_for, prefer_huge_pages, read_into


cdef void derive_range(int64_t begin, int64_t end, void* context) noexcept nogil:
    """As `DeriveJob::derive`, for a vector of children at a time."""
    cdef DeriveJob* job = <DeriveJob*>context
    cdef int64_t parents[2 * TILE]
    cdef int64_t data[TILE]
    cdef int32_t words[4 * BATCH_BLOCKS]
    cdef PhiloxQueue queue
    cdef int64_t start, n, done, count, i
    for start from begin <= start < end by TILE:
        n = min(TILE, end - start)
        read_into[int64_t](&job.parents, 2 * start, 2 * n, parents)
        read_into[int64_t](&job.data, start, n, data)
        for done from 0 <= done < n by BATCH_BLOCKS:
            count = min(BATCH_BLOCKS, n - done)
            for i in range(done, done + count):
                queue.set(i - done, open_stream(<uint64_t*>parents + 2 * i, job.stream), data[i])
            queue.write(count, words)
            memcpy(job.children + 2 * (start + done), words, 2 * count * sizeof(uint64_t))


cdef const char* derive(const void* job, const Launch* launch) noexcept nogil:
    cdef DeriveJob* own = <DeriveJob*>job
    prefer_huge_pages(own.children, 2 * own.data.count * sizeof(uint64_t))
    parallel_for(own.data.count, 8 * TILE, derive_range, own)
    return NULL


def last_head(int64_t n):
    """Generate `n` heads and use only the last. The benchmark times this as a sampler's limit."""
    cdef uint64_t key[2]
    cdef int32_t heads[PADDED_TILE]
    cdef Keys keys
    cdef int64_t start
    key[0] = key[1] = heads[0] = 0
    keys.data, keys.words, keys.stream = key, 2, POISSON
    keys.draws_per_key, keys.draws_per_row, keys.skipped = n, 1, 0
    for start from 0 <= start < n by TILE:
        fill_heads(&keys, start, min(TILE, n - start), heads)
    return heads[max(n - 1, 0) % TILE]


ENTRIES = {"derive_keys": exported(derive)}
