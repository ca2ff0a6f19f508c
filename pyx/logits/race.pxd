"""Draws without replacement from one row.

A category's first random byte and its weight rule out nearly all. The rest get bounds on their
finishing times, and only those whose bounds overlap are put in order by the rule.
"""
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from base.common cimport Keys, Philox, Ticket
from base.heads cimport BATCH_BLOCKS, PADDED_TILE, TILE, PhiloxQueue, list_negative
from base.lanes cimport (LANES, at_least, bits_at_least, first_bits, floats, list_bits, load_bytes,
                         load_floats, load_ints, mul_add, prefetch_far, store, vfloat, vint)
from logits.candidates cimport Candidates, category_of, value_at
from logits.close_race cimport order_by_rule
from logits.far_race cimport run_far_race
from logits.leads cimport fill_leads, fill_race_heads
from logits.ordering cimport (bits_of_float, bound_of_largest, count_at_least, float_of_bits,
                              sorted_order)
from logits.row cimport LogitRow, Weighing
from logits.rule cimport Race, race_head
from logits.shortlist cimport Shortlist
from logits.weighing cimport unscaled_weights
from weights.exact_row cimport BLOCK


cdef extern from "logits/race_shortcut.h" namespace "tmx" nogil:
    const float RELIABLE_WEIGHT

    ctypedef struct Finish "tmx::Finish<tmx::vfloat>":
        vfloat earliest, latest

    Finish finish_of(vint head, vfloat weight)


cdef enum:
    # Among more leaders than this, so many bounds overlap that sorting by them would be wasted.
    MOST_TO_SORT_BY_BOUNDS = 16384
    # With fewer, scoring them all in lanes is quicker than the far race's scoring some one by one.
    FAR_CANDIDATES_A_DRAW = 40


cdef inline int64_t list_contenders(
    const LogitRow* row, int64_t start, int64_t n, const uint8_t* leads, float limit,
    int32_t* places,
) noexcept nogil:
    """A category finishes by `limit` only if lead / 256 <= u <= E <= weight * limit."""
    cdef vfloat reach = floats(limit * 257), factor = floats(row.weighing.factor), bound
    cdef const float* weights
    cdef int64_t at, i, found = 0
    cdef uint64_t bits
    for at from 0 <= at < n by BLOCK:
        weights, bits = unscaled_weights(row, (start + at) // BLOCK), 0
        for i from 0 <= i < BLOCK by LANES:
            if i % 16 == 0:
                prefetch_far(weights + i + row.candidates.n)  # The caller's next row, perhaps.
            bound = mul_add(load_floats(weights + i), factor, floats(RELIABLE_WEIGHT)) * reach
            bits |= <uint64_t>bits_at_least(bound, load_bytes(leads + at + i)) << i
        found += list_bits(bits & first_bits(n - at), at, places + found)
    return found


cdef inline void fetch_heads(
    const Keys* keys, Ticket first, const uint8_t* leads, const int32_t* places, int64_t n,
    int32_t* heads,
) noexcept nogil:
    """The heads of the `n` draws at rising `places`."""
    cdef int32_t words[PADDED_TILE]
    cdef Philox stream = keys.heads(first)
    cdef PhiloxQueue queue
    cdef int64_t done, i, count
    if 6 * n > places[n - 1]:
        fill_race_heads(keys, first, places[n - 1] + 1, leads, words)
        for i in range(n):
            heads[i] = words[places[i]]
        return
    for done from 0 <= done < n by BATCH_BLOCKS:
        count = min(BATCH_BLOCKS, n - done)
        for i in range(count):
            queue.set(i, stream, (first.number + places[done + i]) >> 2)
        queue.write(count, words)
        for i in range(count):
            heads[done + i] = race_head(
                leads[places[done + i]], words[4 * i + ((first.number + places[done + i]) & 3)]
            )


cdef inline int64_t admit(
    LogitRow* row, int64_t found, int64_t start, const int32_t* places, const int32_t* heads,
    int64_t n, float limit,
) noexcept nogil:
    """Add the contenders that may finish by `limit` to the `found` that are listed."""
    cdef Candidates* candidates = &row.candidates
    cdef Weighing* weighing = &row.weighing
    cdef Shortlist* shortlist = &row.shortlist
    cdef float weights[PADDED_TILE]
    cdef float earliest[PADDED_TILE]
    cdef float latest[PADDED_TILE]
    cdef int32_t in_time[PADDED_TILE]
    cdef int32_t admitted[PADDED_TILE]
    cdef const float* unscaled = candidates.narrow if weighing.as_given else weighing.weights
    cdef Finish finish
    cdef vint kept
    cdef int64_t i, candidate
    for i in range(n):
        candidate = start + places[i]
        weights[i] = unscaled[candidate] * weighing.factor
        if weights[i] == 0 and not row.cut.keeps(value_at(candidates, candidate), candidate):
            weights[i] = -1
    store(weights + n, floats(0))
    for i from 0 <= i < n by LANES:
        finish = finish_of(load_ints(heads + i), load_floats(weights + i))
        store(earliest + i, finish.earliest)
        store(latest + i, finish.latest)
        kept = at_least(load_floats(weights + i), floats(0))
        store(in_time + i, kept & at_least(floats(limit), finish.earliest))
    n = list_negative(in_time, n, admitted)
    for i in range(n):
        candidate = admitted[i]
        shortlist.listed[found + i] = start + places[candidate]
        shortlist.heads[found + i] = heads[candidate]
        shortlist.ordinals[found + i] = bits_of_float(earliest[candidate])
        shortlist.values[found + i] = -latest[candidate]
    return found + n


cdef inline int64_t drop_late(LogitRow* row, int64_t found, float limit) noexcept nogil:
    cdef Shortlist* shortlist = &row.shortlist
    cdef int64_t i, at, kept = 0
    cdef uint64_t bits
    for i from 0 <= i < found by LANES:
        bits = bits_at_least(floats(limit), load_floats(<float*>shortlist.ordinals + i))
        kept += list_bits(bits & first_bits(found - i), i, shortlist.order + kept)
    for i in range(kept):
        at = shortlist.order[i]
        shortlist.listed[i], shortlist.heads[i] = shortlist.listed[at], shortlist.heads[at]
        shortlist.ordinals[i], shortlist.values[i] = shortlist.ordinals[at], shortlist.values[at]
    return kept


cdef inline int64_t list_leaders(LogitRow* row, const Race* race) noexcept nogil:
    """List candidates, among them the first to finish, and count them.

    Each has the bits of its earliest time in `ordinals`, and minus its latest in `values`.
    """
    cdef Candidates* candidates = &row.candidates
    cdef int32_t words[PADDED_TILE]
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t places[PADDED_TILE]
    cdef const Keys* keys = &row.job.keys
    cdef const uint8_t* leads
    cdef Ticket first = race.first
    cdef int64_t draws = row.job.draws, crowd = 2 * draws + 8, start, n, i, found = 0
    cdef float limit = INFINITY
    for start from 0 <= start < candidates.n by TILE:
        n = min(TILE, candidates.n - start)
        if candidates.compact:
            for i in range(n):
                places[i], heads[i] = i, race.head(candidates.categories[start + i])
        else:
            first.number = race.first.number + start
            leads = fill_leads(first, n, words)
            n = list_contenders(row, start, n, leads, limit, places)
            if n:
                fetch_heads(keys, first, leads, places, n, heads)
        if n:
            found = admit(row, found, start, places, heads, n, limit)
        if found >= crowd:
            limit = min(limit, -bound_of_largest(row.shortlist.values, found, draws, draws // 8))
            found = drop_late(row, found, limit)
            crowd = 2 * found + 8
    return found


cdef inline bint is_far(const LogitRow* row) noexcept nogil:
    """Whether it is a long row with fewer reliable weights than draws."""
    cdef const Candidates* candidates = &row.candidates
    cdef float bound = 2 * RELIABLE_WEIGHT / row.weighing.factor
    cdef int64_t block, reliable = 0
    if candidates.compact or candidates.n < FAR_CANDIDATES_A_DRAW * row.job.draws:
        return False
    for block in range(candidates.blocks):
        reliable += count_at_least(unscaled_weights(row, block), BLOCK, max(bound, FLT_MIN))
        if reliable >= row.job.draws:
            return False
    return True


cdef inline bint run_race(LogitRow* row) noexcept nogil:
    """Make the draws of a weighed row. False if it has too few categories for them."""
    cdef Candidates* candidates = &row.candidates
    cdef Shortlist* shortlist = &row.shortlist
    cdef int64_t draws = row.job.draws, begin = 0, end
    cdef int64_t* out = <int64_t*>row.job.out.data + row.index * draws
    cdef float latest
    cdef Race race
    race.open(row.job, row.index, candidates.largest, row.settings.temperature)
    if is_far(row):
        return run_far_race(row, &race, out)
    cdef int64_t found = list_leaders(row, &race)
    if found < draws:
        return False
    cdef int64_t bounded = count_at_least(shortlist.values, found, -FLT_MAX)
    if found > MOST_TO_SORT_BY_BOUNDS or 2 * bounded < draws:
        # The bounds are of no more use, and their memory has been touched already.
        for end in range(found):
            shortlist.ordinals[end] = end
        order_by_rule(
            row, &race, <uint32_t*>shortlist.ordinals, <uint32_t*>shortlist.values, found, draws,
            out,
        )
        return True
    cdef uint32_t* order = sorted_order(shortlist.ordinals, found, shortlist.order, shortlist.spare)
    cdef uint32_t* spare = shortlist.spare if order == shortlist.order else shortlist.order
    while begin < draws:
        end, latest = begin + 1, -shortlist.values[order[begin]]
        while end < found and float_of_bits(shortlist.ordinals[order[end]]) <= latest:
            latest = max(latest, -shortlist.values[order[end]])
            end += 1
        if end - begin == 1:
            out[begin] = category_of(candidates, shortlist.listed[order[begin]])
        else:
            order_by_rule(
                row, &race, order + begin, spare, end - begin, min(end, draws) - begin, out + begin
            )
        begin = end
    return True
