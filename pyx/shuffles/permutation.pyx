"""The CPU kernel of `permutation`."""
from libc.stdint cimport int64_t, uint16_t, uint64_t

from base.common cimport Launch
from base.heads cimport TILE
from base.runtime cimport (Verdict, deliver, exported, open_verdict, parallel_for, prepare_output,
                           read_tile, report)
from shuffles.jobs cimport MOST_SHUFFLED, PermutationJob
from shuffles.permuting cimport encipher, shuffle


cdef enum:
    RUN = 4 * TILE  # The most places of one key that are worked at once.
    GRAIN = 16384


cdef struct Run:
    const PermutationJob* job
    Verdict verdict


cdef void permute(Run* run, int64_t key, int64_t start, int64_t n) noexcept nogil:
    """For `n` of a key's places, from `start`."""
    cdef PermutationJob job = run.job[0]  # A copy, which no store to `out` can change.
    cdef int64_t* out = <int64_t*>job.out.data + key * job.keys.draws_per_key + start
    cdef const uint64_t* words = job.keys.first_of(key).key
    cdef int64_t buffer[RUN]
    cdef uint16_t deck[MOST_SHUFFLED]
    cdef const int64_t* given = NULL
    cdef int64_t i, signs = 0, last = start + n - 1
    if job.index.data:
        given, last = read_tile[int64_t](&job.index, start, n, n, buffer), 0
        for i in range(n):
            signs |= job.place_of(given[i])
            out[i] = max(job.place_of(given[i]), 0)
            last = max(last, out[i])
    else:
        for i in range(n):
            out[i] = start + i
    if job.n > MOST_SHUFFLED:
        encipher(words, job.n, n, out)
    elif job.n:
        shuffle(words, job.n, last + 1, deck)
        for i in range(n):
            out[i] = deck[out[i]]
    for i in range(n if signs < 0 else 0):
        if job.place_of(given[i]) < 0:
            out[i] = -1
            report(&run.verdict.first_bad, start + i)


cdef void permute_range(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef int64_t per_key = run.job.keys.draws_per_key, key = begin // per_key, start, n
    while begin < end:
        start = begin - key * per_key
        n = min(RUN, end - begin, per_key - start)
        permute(run, key, start, n)
        begin, key = begin + n, key + (start + n == per_key)


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first bad element of the index."""
    cdef Run run = Run(<const PermutationJob*>job, open_verdict(launch))
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count, GRAIN, permute_range, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"permutation": exported(sample)}
