"""Draws without replacement from one row. A category's head and weight bound its score, so only
the few that may be among the leaders are scored by the rule.
"""
from libc.math cimport INFINITY, exp, log, sqrt
from libc.stdint cimport int32_t, int64_t, uint32_t
from libcpp.algorithm cimport nth_element, sort

from filters cimport weight_below
from heads cimport PADDED_TILE, TILE, fill_heads, list_negative
from lanes cimport (LANES, at_least, floats, load_floats, load_ints, shift_right, store, to_float,
                    vfloat)
from logit_row cimport LIGHTEST_WEIGHT, LogitRow, Precedes, Race, Ranked, place_of, value_at


cdef inline int64_t list_contenders(
    const float* weights, const int32_t* heads, int64_t n, double bar, int32_t* places
) noexcept nogil:
    """A score reaches `bar` only if u <= E <= weight * exp(-bar). The slack covers rounding."""
    cdef int32_t marks[PADDED_TILE]
    cdef vfloat reach = floats(exp(-max(bar, -100)) * 1.001 * 2.0**31), bound
    cdef int64_t i
    for i from 0 <= i < n by LANES:
        bound = (load_floats(weights + i) + floats(LIGHTEST_WEIGHT)) * reach
        store(marks + i, at_least(bound, to_float(shift_right(load_ints(heads + i), 1))))
    return list_negative(marks, n, places)


cdef inline double bar_for_tile(
    const float* weights, const int32_t* heads, int64_t n, int64_t draws
) noexcept nogil:
    """A score that `draws` of these categories reach, since E <= u / (1 - u)."""
    cdef float times[PADDED_TILE]
    cdef float u
    cdef int64_t i
    for i in range(n):
        u = <float>((<uint32_t>heads[i] >> 8) + 1) * <float>2.0**-24
        times[i] = u / ((<float>1 - u) * abs(weights[i]))  # A weight may be -0.
    nth_element(&times[0], &times[draws - 1], &times[n])
    return -log(times[draws - 1]) - 1e-3 if times[draws - 1] < 1e25 else -INFINITY


cdef inline int64_t find_leaders(LogitRow* row, double bar) noexcept nogil:
    """Fill `ranked` with categories that reach `bar`, among them the best. Return how many."""
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t contenders[PADDED_TILE]
    cdef Ranked* ranked = row.ranked
    cdef int64_t draws = row.job.draws, start, n, i, j, found = 0
    cdef Race race
    race.open(row.job, row.index, row.largest, row.settings.temperature)
    for start from 0 <= start < row.n by TILE:
        n = min(TILE, row.n - start)
        if row.compact:
            for i in range(n):
                heads[i] = row.job.keys.head(race.first_draw + row.places[start + i])
        else:
            fill_heads(&row.job.keys, race.first_draw + start, n, heads)
        if bar == -INFINITY and 2 * draws <= n:
            bar = bar_for_tile(row.weights + start, heads, n, draws)
        for j in range(list_contenders(row.weights + start, heads, n, bar, contenders)):
            i = start + contenders[j]
            if row.cut.keeps(value_at(row, i), i):
                ranked[found] = race.enter(
                    place_of(row, i), value_at(row, i), <uint32_t>heads[contenders[j]]
                )
                found += ranked[found].score >= bar
        if found >= 2 * draws:
            nth_element(ranked, ranked + draws - 1, ranked + found, Precedes())
            found, bar = draws, ranked[draws - 1].score
    return found


cdef inline bint run_race(LogitRow* row) noexcept nogil:
    """Make the draws of a weighed row. False if it has too few categories for them."""
    cdef int64_t i, found = 0, draws = row.job.draws
    cdef int64_t* out = <int64_t*>row.job.out.data + row.index * draws
    cdef double total = weight_below(row, INFINITY) if row.n > TILE else 0
    cdef double expected = draws + 3 * sqrt(draws) + 3
    # Unless a few categories hold most of the weight, about `expected` reach this bar.
    if total > expected:
        found = find_leaders(row, log(total / expected) - min(expected / total, 1) / 2)
    if found < draws:
        found = find_leaders(row, -INFINITY)
    if found < draws:
        return False
    nth_element(row.ranked, row.ranked + draws - 1, row.ranked + found, Precedes())
    sort(row.ranked, row.ranked + draws, Precedes())
    for i in range(draws):
        out[i] = row.ranked[i].index
    return True
