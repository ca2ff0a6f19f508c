"""The CPU kernel of `penalize_`. Its time grows with the history, not with the categories."""
from libc.math cimport NAN
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

from base.common cimport ALL_GOOD, F64, Launch, ceil_div
from base.runtime cimport (OUT_OF_MEMORY, Arena, deliver, exported, gather_into, parallel_for,
                           read_into, report)
from logits.jobs cimport PenaltyJob
from logits.masking cimport real


cdef extern from "logits/penalty_rule.h" namespace "tmx" nogil:
    cppclass Penalties[T]:
        T frequency
        bint open(const PenaltyJob& job, int64_t row)
        T apply(T logit, uint32_t count)


cdef enum:
    # Entries of the history, below which another thread costs more than it saves.
    GRAIN = 4096


cdef struct Run:
    const PenaltyJob* job
    int64_t first_bad


cdef struct Counter:
    # A hash table with linear probing, at most an eighth full. An empty slot has count 0.
    # If it has a slot for each category, a token is its own slot.
    uint32_t* tokens
    uint32_t* counts
    int64_t slots
    uint32_t* by_entry  # For each entry of a row's history, the count of its place.


cdef inline void place_counter(
    Counter* counter, const PenaltyJob* job, Arena* arena
) noexcept nogil:
    counter.slots = 4
    while counter.slots < min(8 * job.length, job.categories):
        counter.slots *= 2
    counter.tokens = arena.take[uint32_t](counter.slots)
    counter.counts = arena.take[uint32_t](counter.slots)
    counter.by_entry = arena.take[uint32_t](job.length)


cdef inline int64_t slot_of(const Counter* counter, uint32_t token) noexcept nogil:
    cdef int64_t slot = token * <uint64_t>0x9E3779B97F4A7C15 >> 30 & counter.slots - 1
    while (counter.counts[slot] != 0) & (counter.tokens[slot] != token):
        slot = slot + 1 & counter.slots - 1
    return slot


cdef inline void count_places(
    Counter counter, const int64_t* places, int64_t n, int64_t categories
) noexcept nogil:
    """`by_entry` comes with 1 for a token and 0 for padding."""
    cdef int64_t i, slot
    memset(counter.counts, 0, counter.slots * sizeof(uint32_t))
    if categories <= counter.slots:
        for i in range(n):
            counter.counts[places[i]] += counter.by_entry[i]
        for i in range(n):
            counter.by_entry[i] = counter.counts[places[i]]
        return
    for i in range(n):
        slot = slot_of(&counter, places[i])
        counter.tokens[slot] = places[i]
        counter.counts[slot] += counter.by_entry[i]
    for i in range(n):
        counter.by_entry[i] = counter.counts[slot_of(&counter, places[i])]


cdef inline bint penalize_row(
    const PenaltyJob* shared, int64_t row, Counter* counter, real* values
) noexcept nogil:
    """False if the row is bad."""
    # Copies of these, which no store can change, let the loops vectorize.
    cdef PenaltyJob job
    job.categories, job.length = shared.categories, shared.length
    job.history.dtype = shared.history.dtype
    cdef Penalties[real] penalties
    cdef int64_t i, token, largest = -1, has_zero = 0, n = job.length
    cdef int64_t* places = shared.places + row * n
    cdef uint32_t* counts = counter.by_entry
    values += row * n
    read_into[int64_t](&shared.history, row * n, n, places)
    for i in range(n):
        token = job.as_token(places[i])
        largest, has_zero = max(largest, token), has_zero | (token == 0)
        places[i], counts[i] = job.place_of(token), token >= 0
    if largest == job.categories or not penalties.open(shared[0], row):
        for i in range(n):
            values[i] = NAN
        return False
    if penalties.frequency != 0:
        count_places(counter[0], places, n, job.categories)
    else:  # All that matters is whether a place occurs.
        for i in range(n):
            counts[i] |= has_zero
    gather_into(&shared.logits, row * job.categories, places, n, values)
    for i in range(n):
        values[i] = penalties.apply(values[i], counts[i])
    return True


cdef void penalize_rows(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef const PenaltyJob* job = run.job
    cdef Counter counter
    cdef Arena arena
    cdef int64_t row
    place_counter(&counter, job, &arena)
    if not arena.open():
        report(&run.first_bad, OUT_OF_MEMORY)
        return
    place_counter(&counter, job, &arena)
    for row in range(begin, end):
        if not (
            penalize_row(job, row, &counter, <double*>job.values) if job.logits.dtype == F64
            else penalize_row(job, row, &counter, <float*>job.values)
        ):
            report(&run.first_bad, row)


cdef const char* penalize(const void* job, const Launch* launch) noexcept nogil:
    cdef Run run = Run(<const PenaltyJob*>job, ALL_GOOD)
    parallel_for(run.job.rows, ceil_div(GRAIN, run.job.length + 1), penalize_rows, &run)
    return deliver(run.first_bad, launch)


ENTRIES = {"penalties": exported(penalize)}
