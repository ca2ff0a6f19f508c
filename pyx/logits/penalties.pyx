"""The CPU kernel of `penalize_`. Its time grows with the history, not with the categories.

A job with no memory for places and values has them stored in its logits, a row at a time.
"""
from libc.math cimport NAN
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

from base.common cimport ALL_GOOD, F64, Launch, Strided, ceil_div
from base.runtime cimport (OUT_OF_MEMORY, Arena, deliver, exported, gather_into, parallel_for,
                           read_into, read_tile, report)
from logits.jobs cimport PENALTIES, PenaltyJob
from logits.masking cimport real


cdef extern from "logits/penalty_rule.h" namespace "tmx" nogil:
    cppclass Penalties[T]:
        T frequency
        bint open(const PenaltyJob& job, int64_t row)
        T apply(T logit, uint32_t count)


cdef extern from "cpu/logit_lanes.h" namespace "tmx" nogil:
    void scatter_nearest[T](
        const Strided* tensor, int64_t start, const int64_t* places, int64_t n, const T* values
    )


cdef enum:
    TILE = 1024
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
    # For one row, if the job has none of its own.
    int64_t* places
    void* values


cdef inline void place_counter(
    Counter* counter, const PenaltyJob* job, Arena* arena
) noexcept nogil:
    counter.slots = 4
    while counter.slots < min(8 * job.length, job.categories):
        counter.slots *= 2
    counter.tokens = arena.take[uint32_t](counter.slots)
    counter.counts = arena.take[uint32_t](counter.slots)
    counter.by_entry = arena.take[uint32_t](job.length)
    counter.places = arena.take[int64_t](0 if job.places else job.length)
    counter.values = arena.take[double](0 if job.places else job.length)


cdef inline int64_t slot_of(const Counter* counter, uint32_t token) noexcept nogil:
    cdef int64_t slot = token * <uint64_t>0x9E3779B97F4A7C15 >> 30 & counter.slots - 1
    while (counter.counts[slot] != 0) & (counter.tokens[slot] != token):
        slot = slot + 1 & counter.slots - 1
    return slot


cdef inline int64_t count_places(
    Counter counter, int64_t* places, int64_t n, int64_t categories, bint lists_categories
) noexcept nogil:
    """`by_entry` comes with 1 for a token and 0 for padding. It returns the number of entries."""
    cdef int64_t i, slot
    memset(counter.counts, 0, counter.slots * sizeof(uint32_t))
    if categories <= counter.slots:
        for i in range(n):
            counter.counts[places[i]] += counter.by_entry[i]
        if lists_categories:
            n = categories
            for i in range(n):
                places[i] = i
        for i in range(n):
            counter.by_entry[i] = counter.counts[places[i]]
        return n
    for i in range(n):
        slot = slot_of(&counter, places[i])
        counter.tokens[slot] = places[i]
        counter.counts[slot] += counter.by_entry[i]
        counter.by_entry[i] = slot
    for i in range(n):
        counter.by_entry[i] = counter.counts[counter.by_entry[i]]
    return n


cdef inline bint are_in_range(
    const PenaltyJob* job, const int64_t* tokens, int64_t n
) noexcept nogil:
    cdef int64_t i, signs = 0, excess = 0, last = job.categories - 1
    for i in range(n):  # Unions of bits vectorize, where a largest int64 does not.
        signs |= tokens[i]
        excess |= (last - tokens[i]) & ~tokens[i]
    return excess >= 0 and job.as_token(min(signs, 0)) < job.categories


cdef inline int64_t list_changes(
    const PenaltyJob* shared, int64_t row, Counter* counter, int64_t* places, real* values
) noexcept nogil:
    """Give places and their new values, and count them. It is -1 if the row is bad."""
    cdef PenaltyJob job  # A copy, which no store can change, lets the loops vectorize.
    job.categories = shared.categories
    cdef Penalties[real] penalties
    cdef int64_t i, token, has_zero = 0, n = shared.length
    cdef uint32_t* counts = counter.by_entry
    cdef bint lists_categories = not shared.places and 2 * job.categories <= n
    read_into[int64_t](&shared.history, row * n, n, places)
    cdef bint is_good = are_in_range(shared, places, n) and penalties.open(shared[0], row)
    for i in range(n):
        token = places[i]
        has_zero |= -<int64_t>(token == 0)
        places[i], counts[i] = job.place_of(token), <uint64_t>~token >> 63
    if not is_good:
        for i in range(n):
            values[i] = NAN
        return -1
    if penalties.frequency != 0 or lists_categories:
        n = count_places(counter[0], places, n, job.categories, lists_categories)
    else:  # All that matters is whether a place occurs.
        for i in range(n):
            counts[i] |= has_zero & 1
    gather_into(&shared.logits, row * job.categories, places, n, values)
    for i in range(n):
        values[i] = penalties.apply(values[i], counts[i])
    return n


cdef inline bint penalize_row(
    const PenaltyJob* job, int64_t row, Counter* counter, real* values
) noexcept nogil:
    """False if the row is bad."""
    cdef int64_t n, start = row * job.length
    if job.places:
        return list_changes(job, row, counter, job.places + start, values + start) >= 0
    values = <real*>counter.values
    n = list_changes(job, row, counter, counter.places, values)
    scatter_nearest(
        &job.logits, row * job.categories, counter.places, job.length if n < 0 else n, values
    )
    return n >= 0


cdef int64_t first_bad_row(const PenaltyJob* job) noexcept nogil:
    cdef int64_t buffer[TILE]
    cdef const int64_t* tokens
    cdef Penalties[double] penalties
    cdef int64_t count = job.history.count, first_bad = ALL_GOOD, start, n, i
    cdef bint settings_vary = False
    for i in range(PENALTIES):
        settings_vary |= job.settings[i].data != NULL
    for i in range(job.rows if settings_vary else 1):
        if not penalties.open(job[0], i):
            first_bad = i
            break
    for start from 0 <= start < count by TILE:
        n = min(TILE, count - start)
        tokens = read_tile(&job.history, start, n, n, &buffer[0])
        for i in range(0 if are_in_range(job, tokens, n) else n):
            if job.as_token(tokens[i]) == job.categories:
                return min(first_bad, (start + i) // job.length)
    return first_bad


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
    if launch.first_bad and not run.job.places:  # A call that raises must have changed nothing.
        run.first_bad = first_bad_row(run.job)
    if run.first_bad == ALL_GOOD:
        parallel_for(run.job.rows, ceil_div(GRAIN, run.job.length + 1), penalize_rows, &run)
    return deliver(run.first_bad, launch)


ENTRIES = {"penalties": exported(penalize)}
