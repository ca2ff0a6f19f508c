"""The first places of a weighted segment to arrive, as csrc/shuffles/segments_rule.h defines."""
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint32_t, uint64_t
from libcpp.algorithm cimport nth_element, sort
from libcpp.utility cimport pair

from base.common cimport SEGMENT_RACE, Strided, open_stream
from base.heads cimport PADDED_TILE, fill_words
from base.lanes cimport WIDE_LANES, doubles, load_wide, store, vdouble
from base.runtime cimport read_tile


cdef extern from "shuffles/segments_rule.h" namespace "tmx" nogil:
    double race_uniform(uint32_t first, uint32_t second)
    vdouble wait_at(vdouble u)
    int64_t quotient_ordinal(double wait, double weight)
    int64_t earliest_arrival(double weight, uint32_t first)


ctypedef pair[int64_t, int64_t] Runner  # An arrival and its place.

cdef enum:
    READ = 448  # Places at a time. Each has two words, and these are whole heats.
    HEAT = 64  # Places between two looks at the runners that are kept.
    MOST_RANKED = 96


cdef inline int64_t room_for_runners(int64_t k) noexcept nogil:
    return 2 * k + 2 * HEAT


cdef inline void keep_first(Runner* runners, int64_t n, int64_t k, bint in_order) noexcept nogil:
    """Bring the first `k` to the front, with the last of them at their end."""
    cdef Runner given[MOST_RANKED]
    cdef int64_t arrivals[MOST_RANKED]
    cdef int64_t i, j, rank, ranks = 0, own
    if n <= MOST_RANKED:  # Counting has no branch to mispredict, and the compiler vectorizes it.
        for i in range(n):
            given[i], arrivals[i] = runners[i], runners[i].first
        for i in range(n):
            rank, own = 0, arrivals[i]
            for j in range(n):
                rank += arrivals[j] < own
            runners[rank], ranks = given[i], ranks + rank
        if ranks == n * (n - 1) // 2:  # No two arrived together.
            return
        for i in range(n):
            runners[i] = given[i]
    nth_element(runners, runners + k - 1, runners + n)
    if in_order:
        sort(runners, runners + k)


cdef inline int64_t enter_heat(
    const double* weights, const int32_t* words, int64_t first, int64_t n, int64_t latest,
    Runner* runners,
) noexcept nogil:
    """Write and count those of `n` places from `first` that may arrive by `latest`."""
    cdef int64_t bounds[HEAT]
    cdef int64_t places[HEAT]
    cdef double waits[HEAT + WIDE_LANES]
    cdef int64_t i, count = 0
    for i in range(n):
        bounds[i] = earliest_arrival(weights[i], words[2 * i])
    for i in range(n):
        places[count] = i
        count += (weights[i] > 0) & (bounds[i] <= latest)
    for i in range(count):
        waits[i] = race_uniform(words[2 * places[i]], words[2 * places[i] + 1])
    store(waits + count, doubles(0.25))
    for i from 0 <= i < count by WIDE_LANES:
        store(waits + i, wait_at(load_wide(waits + i)))
    for i in range(count):
        runners[i] = Runner(quotient_ordinal(waits[i], weights[places[i]]), first + places[i])
    return count


cdef inline void race(
    const uint64_t* key, const Strided* source, int64_t start, int64_t length, int64_t k,
    Runner* runners,
) noexcept nogil:
    """Leave the first `k` in order. Once there are so many, most others lose with no logarithm."""
    cdef double buffer[READ]
    cdef int32_t words[PADDED_TILE]
    cdef const double* weights
    cdef int64_t i, n, done, kept = 0, latest = INT64_MAX
    for done from 0 <= done < length by READ:
        n = min(READ, length - done)
        weights = read_tile[double](source, start + done, n, n, buffer)
        fill_words(open_stream(key, SEGMENT_RACE), 2 * done, 2 * n, words)
        for i from 0 <= i < n by HEAT:
            if kept >= 2 * k + 8:
                keep_first(runners, kept, k, False)
                kept, latest = k, runners[k - 1].first
            kept += enter_heat(
                weights + i, words + 2 * i, done + i, min(HEAT, n - i), latest, runners + kept
            )
    keep_first(runners, kept, k, True)
