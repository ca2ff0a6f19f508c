"""A race in which some draws must go to categories too light for a float32 weight, as when logits
are masked with -1e9. The best score that a category's first random byte allows rules out most."""
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libcpp.algorithm cimport nth_element

from base.common cimport Ticket
from base.heads cimport PADDED_TILE, TILE
from base.lanes cimport WIDE_LANES, load_wide, store
from logits.candidates cimport Candidates, value_at
from logits.close_race cimport write_first
from logits.leads cimport fill_leads
from logits.row cimport LogitRow
from logits.rule cimport Precedes, Race, Ranked, log_weight_of


cdef extern from "logits/race_bounds.h" namespace "tmx" nogil:
    Ranked best_case(const Race& race, int64_t at, double value, double log_weight, uint32_t lead)


cdef inline bint run_far_race(LogitRow* row, const Race* race, int64_t* out) noexcept nogil:
    """For a row that is not compact, with more than twice as many candidates as draws.

    False if it has too few categories for them.
    """
    cdef const Candidates* candidates = &row.candidates
    cdef Ranked* leaders = row.shortlist.ranked
    cdef Ranked last = Ranked(-INFINITY, candidates.masked, INFINITY, -1)
    cdef Precedes precedes
    cdef Ticket first = race.first
    cdef int32_t words[PADDED_TILE]
    cdef const uint8_t* leads
    cdef int64_t draws = row.job.draws, found = 0, start, n, i
    cdef double values[PADDED_TILE]
    cdef double log_weights[PADDED_TILE]
    for start from 0 <= start < candidates.n by TILE:
        n, first.number = min(TILE, candidates.n - start), race.first.number + start
        leads = fill_leads(first, n, words)
        for i in range(n + WIDE_LANES):
            values[i] = value_at(candidates, start + min(i, n - 1))
        for i from 0 <= i < n by WIDE_LANES:
            store(log_weights + i, log_weight_of(row.job, load_wide(values + i)))
        for i in range(n):
            if not row.cut.keeps(values[i], start + i):
                continue
            if precedes(best_case(race[0], start + i, values[i], log_weights[i], leads[i]), last):
                leaders[found] = race.enter(start + i, values[i], race.head(start + i))
                found += precedes(leaders[found], last)
                if found == 2 * draws:
                    nth_element(leaders, leaders + draws - 1, leaders + found, precedes)
                    found, last = draws, leaders[draws - 1]
    if found < draws:
        return False
    write_first(leaders, found, draws, out)
    return True
