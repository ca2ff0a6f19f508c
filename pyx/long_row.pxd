"""Multinomial draws from one row, with float64 sums. Each step can be split over threads.

One pass sums the row's blocks. A few draws then each search the blocks and rescan one of them;
many draws repay a guide table. Draws in doubt, and rows that may be bad, go to the exact rule.
"""
from libc.math cimport NAN
from libc.stdint cimport int32_t, int64_t

from common cimport Uniform
from exact_row cimport (BLOCK, BLOCK_GRAIN, SPAN, ExactRow, count_up_to, draw_exactly, is_good,
                        read_blocks)
from guide cimport CELL_GROUP, Guide, draw_guided, fill_cells, seal_thresholds, store_thresholds
from heads cimport PADDED_TILE, TILE, fill_heads
from jobs cimport MultinomialJob
from lanes cimport (WIDE_LANES, doubles, last_lane, least, running_sum, store, sum_of_lanes,
                    vdouble)
from runtime cimport Weights, parallel_for, write_tile


cdef extern from "multinomial_rule.h" namespace "tmx" nogil:
    double double_margin(int64_t categories)
    double to_double(Uniform u)
    bint is_ordinary_total(double total, bint normalized)


cdef enum:
    GUIDED_GRAIN = 16384
    CELL_GROUP_GRAIN = 2048
    SEARCHED_GRAIN = 512
    # Past this, rounding in the running sums could reach a threshold's unit.
    GUIDE_MAX_CATEGORIES = 1 << 27


cdef struct LongRow:
    ExactRow exact
    double* sums  # sums[b] is the running sum before block b, and the last entry is the total.
    bint ordinary
    Guide guide


cdef inline bint repays_guide(const MultinomialJob* job) noexcept nogil:
    return job.draws > 2 + job.categories // 48 and job.categories <= GUIDE_MAX_CATEGORIES


cdef inline void sum_blocks(int64_t begin, int64_t end, void* context) noexcept nogil:
    """A negative weight makes a sum NaN."""
    cdef LongRow* row = <LongRow*>context
    cdef double buffer[SPAN]
    cdef Weights weights
    cdef vdouble a, b, x, y, low_a = doubles(0), low_b = doubles(0)
    cdef int64_t block, i, count
    while begin < end:
        count = read_blocks(&weights, &row.exact, begin, end, buffer)
        for block in range(count):
            a = b = doubles(0)
            for i from 0 <= i < BLOCK by 2 * WIDE_LANES:
                if i % 16 == 0:
                    weights.prefetch_beyond(block * BLOCK + i)
                x = weights.lanes(block * BLOCK + i)
                y = weights.lanes(block * BLOCK + i + WIDE_LANES)
                a, b = a + x, b + y
                low_a, low_b = least(x, low_a), least(y, low_b)
            row.sums[begin + block + 1] = sum_of_lanes(a + b)
        begin += count
    if sum_of_lanes(low_a + low_b) < 0:
        row.sums[end] = NAN


cdef inline void set_thresholds(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef LongRow* row = <LongRow*>context
    cdef int32_t* thresholds = row.guide.thresholds
    cdef double buffer[SPAN]
    cdef Weights weights
    cdef vdouble before, sums, scale = doubles(2.0**32 / row.sums[row.exact.blocks])
    cdef int64_t block, i, count
    while begin < end:
        count = read_blocks(&weights, &row.exact, begin, end, buffer)
        for block in range(count):
            before = doubles(row.sums[begin + block])
            for i from 0 <= i < BLOCK by WIDE_LANES:
                sums = running_sum(weights.lanes(block * BLOCK + i))
                store_thresholds(thresholds + (begin + block) * BLOCK + i, before + sums, scale)
                before = before + last_lane(sums)
        begin += count


cdef inline void draw_by_guide(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef LongRow* row = <LongRow*>context
    cdef const MultinomialJob* job = row.exact.job
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t samples[PADDED_TILE]
    cdef int32_t pending[PADDED_TILE]
    cdef int64_t start = row.exact.row * job.draws + begin, n, i, j
    while begin < end:
        n = min(TILE, end - begin)
        fill_heads(&job.keys, start, n, heads)
        for i in range(draw_guided(&row.guide, heads, n, samples, pending)):
            j = pending[i]
            samples[j] = draw_exactly(&row.exact, job.keys.complete(start + j, heads[j]))
        write_tile(&job.out, start, n, samples)
        begin, start = begin + n, start + n


cdef inline int64_t search_blocks(const LongRow* row, Uniform u) noexcept nogil:
    """The category, or -1 if a running sum is within the margin of the target."""
    cdef double buffer[BLOCK]
    cdef double sums[BLOCK + 1]
    cdef Weights weights
    cdef double total = row.sums[row.exact.blocks], target = to_double(u) * total
    cdef double margin = double_margin(row.exact.job.categories) * total
    cdef int64_t i, block = count_up_to(<const double*>row.sums + 1, row.exact.blocks, target)
    cdef vdouble before = doubles(row.sums[block]), partial
    read_blocks(&weights, &row.exact, block, block + 1, buffer)
    sums[0] = row.sums[block]
    for i from 0 <= i < BLOCK by WIDE_LANES:
        partial = running_sum(weights.lanes(i))
        store(sums + 1 + i, before + partial)
        before = before + last_lane(partial)
    i = count_up_to(<const double*>sums + 1, <int64_t>BLOCK, target)
    return block * BLOCK + i if sums[i] + margin < target < sums[i + 1] - margin else -1


cdef inline void draw_by_search(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef LongRow* row = <LongRow*>context
    cdef const MultinomialJob* job = row.exact.job
    cdef int64_t draw, sample, start = row.exact.row * job.draws
    cdef Uniform u
    for draw in range(start + begin, start + end):
        u = job.keys.complete(draw, job.keys.head(draw))
        sample = search_blocks(row, u) if row.ordinary else -1
        job.out.store(draw, sample if sample >= 0 else draw_exactly(&row.exact, u))


cdef inline bint draw_long_row(LongRow* row) noexcept nogil:
    """Make all the draws of the row that `row.exact` is open on. False if the row is bad."""
    cdef const MultinomialJob* job = row.exact.job
    cdef int64_t i, blocks = row.exact.blocks
    cdef double total = 0
    parallel_for(blocks, BLOCK_GRAIN, sum_blocks, row)
    row.sums[0] = 0
    for i in range(1, blocks + 1):
        total += row.sums[i]
        row.sums[i] = total
    row.ordinary = is_ordinary_total(total, job.normalized)
    cdef bint guided = row.ordinary and repays_guide(job)
    cdef int64_t grain = GUIDED_GRAIN if guided else SEARCHED_GRAIN
    # Threads that share the row must find its exact sums ready, since any of them may need them.
    if (job.draws > grain or not row.ordinary) and not is_good(&row.exact):
        for i in range(job.draws):
            job.out.store(row.exact.row * job.draws + i, -1)
        return False
    if guided:
        parallel_for(blocks, BLOCK_GRAIN, set_thresholds, row)
        seal_thresholds(&row.guide)
        parallel_for(row.guide.cells // CELL_GROUP, CELL_GROUP_GRAIN, fill_cells, &row.guide)
        parallel_for(job.draws, grain, draw_by_guide, row)
    else:
        parallel_for(job.draws, grain, draw_by_search, row)
    return True
