"""Multinomial draws from one row, with float64 sums. Each step can be split over threads.

One pass sums the row's blocks. A few draws then each search the blocks and rescan one of them;
many draws repay a guide table. Draws in doubt, and rows that may be bad, go to the exact rule.
"""
from libc.math cimport NAN
from libc.stdint cimport int32_t, int64_t, uint32_t

from base.common cimport Uniform, ceil_div, fits_float
from base.guide cimport (CELL_GROUP, Guide, draw_guided, fill_cells, place_guide, plan_guide,
                         seal_thresholds, store_thresholds)
from base.heads cimport PADDED_TILE, TILE, fill_heads
from base.lanes cimport (LANES, WIDE_LANES, assert_when_compiled, at_least, below, count_where,
                         doubles, floats, ints, last_lane, least, load_columns, running_sum, signs,
                         sum_of_lanes, vdouble, vfloat, vint)
from base.runtime cimport Arena, Weights, parallel_for, thread_count, write_tile
from weights.exact_row cimport (BLOCK, BLOCK_GRAIN, SPAN, ExactRow, count_up_to, draw_exactly,
                                is_good, open_exact_row, read_blocks, uint128)
from weights.jobs cimport MultinomialJob
from weights.short_rows cimport float_margin


cdef extern from "weights/multinomial_rule.h" namespace "tmx" nogil:
    double double_margin(int64_t categories)
    double to_double(Uniform u)
    bint is_ordinary_total(double total, bint normalized)


cdef enum:
    GUIDED_GRAIN = 16384
    CELL_GROUP_GRAIN = 16384 // CELL_GROUP
    SEARCHED_GRAIN = 4096
    # A guide table costs as much for this many categories as a search does for one draw.
    CATEGORIES_PER_DRAW = 20
    # Up to this, rounding stays under half a threshold's unit: see docs/internals/error-bounds.md.
    GUIDE_MAX_CATEGORIES = 1 << 27
    BLOCKS_PER_SUBTOTAL = 4096


cdef struct LongRow:
    ExactRow exact
    double* sums  # sums[b] is the running sum before block b, and the last entry is the total.
    bint ordinary
    Guide guide


cdef inline bint repays_guide(int64_t categories, int64_t draws) noexcept nogil:
    return draws > 3 + categories // CATEGORIES_PER_DRAW and categories <= GUIDE_MAX_CATEGORIES


cdef inline void place_long_row(
    LongRow* row, int64_t categories, int64_t draws, bint guided, Arena* arena
) noexcept nogil:
    """Take scratch for rows of up to `categories`."""
    cdef int64_t blocks = ceil_div(categories, BLOCK), size
    row.exact.sums, row.sums = arena.take[uint128](blocks), arena.take[double](blocks + 1)
    if guided:
        size = min(categories, CATEGORIES_PER_DRAW * draws, GUIDE_MAX_CATEGORIES)
        plan_guide(&row.guide, size, draws)
        place_guide(&row.guide, arena)


cdef inline double total_of(const LongRow* row) noexcept nogil:
    return row.sums[row.exact.blocks]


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
    cdef vdouble before, sums, scale = doubles(2.0**32 / total_of(row))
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


cdef inline int64_t search_block(
    const LongRow* row, int64_t block, double target, double margin
) noexcept nogil:
    """The category, or -1 if a running sum is within the margin of the target.

    `surely` counts the running sums up to target - margin, and `possibly` those up to target +
    margin. A comparison gives -1 in two 32-bit lanes, so each is subtracted, and counts twice.
    """
    cdef double buffer[BLOCK]
    cdef Weights weights
    cdef vdouble sums, before = doubles(row.sums[block])
    cdef vdouble low = doubles(target - margin), high = doubles(target + margin)
    cdef vint surely = ints(0), possibly = ints(0)
    cdef int64_t i
    read_blocks(&weights, &row.exact, block, block + 1, buffer)
    for i from 0 <= i < BLOCK by WIDE_LANES:
        sums = running_sum(weights.lanes(i))
        surely = surely - at_least(low, before + sums)
        possibly = possibly - at_least(high, before + sums)
        before = before + last_lane(sums)
    i = sum_of_lanes(surely) // 2
    if i == BLOCK or 2 * i != sum_of_lanes(possibly) or not row.sums[block] < target - margin:
        return -1
    return block * BLOCK + i


cdef inline int64_t search_block_in_float32(
    const LongRow* row, int64_t block, double target, double margin
) noexcept nogil:
    """`search_block` for weights that float32 holds. Each lane sums a stretch of the block."""
    cdef double buffer[BLOCK]
    cdef vfloat sums[BLOCK]
    cdef Weights weights
    cdef int64_t i, stretch = BLOCK // LANES
    cdef double within = row.sums[block + 1] - row.sums[block]
    cdef vint surely = ints(0), possibly = ints(0)
    assert_when_compiled(BLOCK % (4 * LANES) == 0)
    read_blocks(&weights, &row.exact, block, block + 1, buffer)
    for i from 0 <= i < stretch by 4:
        load_columns(weights.narrow + i, stretch, sums + i)
    for i in range(1, stretch):
        sums[i] = sums[i] + sums[i - 1]
    target, margin = target - row.sums[block], margin + float_margin(stretch + 8) * within
    cdef vfloat before = running_sum(sums[stretch - 1]) - sums[stretch - 1]
    cdef vfloat low = floats(target - margin) - before, high = floats(target + margin) - before
    for i in range(stretch):
        surely = count_where(below(sums[i], low), surely)
        possibly = count_where(below(sums[i], high), possibly)
    if margin < target < within - margin and 1e-25 < within < 1e37:
        if not signs(below(surely, possibly)):
            return block * BLOCK + sum_of_lanes(surely)
    return -1


cdef inline double target_of(const LongRow* row, int32_t head) noexcept nogil:
    return (<uint32_t>head + 0.5) * (total_of(row) * 2.0**-32)


cdef inline void find_blocks(
    const LongRow* row, const int32_t* heads, int64_t n, int64_t* blocks
) noexcept nogil:
    """The searches take each step together, so that none waits for its own loads."""
    cdef double targets[TILE]
    cdef int64_t i, half, length = row.exact.blocks
    for i in range(n):
        targets[i], blocks[i] = target_of(row, heads[i]), 0
    while length > 1:
        half = length >> 1
        for i in range(n):
            blocks[i] += half * (row.sums[blocks[i] + half] <= targets[i])
        length -= half


cdef inline int64_t search_by_head(
    const LongRow* row, int64_t block, int32_t head, double error
) noexcept nogil:
    """The category, or -1 if the head leaves it in doubt when the sums may be off by `error`."""
    cdef double margin = (2.0**-32 + double_margin(row.exact.job.categories)) * total_of(row)
    margin += error
    if fits_float(row.exact.job.weights.dtype) and 1e-20 < total_of(row) < 1e37:
        return search_block_in_float32(row, block, target_of(row, head), margin)
    return search_block(row, block, target_of(row, head), margin)


cdef inline int64_t settle(LongRow* row, int64_t draw, int32_t head) noexcept nogil:
    """A draw that its head left in doubt."""
    cdef Uniform u = row.exact.job.keys.complete(draw, head)
    cdef double target = to_double(u) * total_of(row)
    cdef double margin = double_margin(row.exact.job.categories) * total_of(row)
    cdef int64_t block = count_up_to(<const double*>row.sums + 1, row.exact.blocks, target)
    cdef int64_t sample = search_block(row, block, target, margin) if row.ordinary else -1
    return sample if sample >= 0 else draw_exactly(&row.exact, u)


cdef inline void draw_by_search(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef LongRow* row = <LongRow*>context
    cdef const MultinomialJob* job = row.exact.job
    cdef int32_t heads[PADDED_TILE]
    cdef int64_t samples[TILE]
    cdef int64_t start = row.exact.row * job.draws + begin, n, i
    while begin < end:
        n = min(TILE, end - begin)
        fill_heads(&job.keys, start, n, heads)
        if row.ordinary:
            find_blocks(row, heads, n, samples)
            for i in range(n):
                samples[i] = search_by_head(row, samples[i], heads[i], 0)
        for i in range(n):
            if not row.ordinary or samples[i] < 0:
                samples[i] = settle(row, start + i, heads[i])
        write_tile(&job.out, start, n, samples)
        begin, start = begin + n, start + n


cdef inline void draw_by_guide(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef LongRow* row = <LongRow*>context
    cdef const MultinomialJob* job = row.exact.job
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t samples[PADDED_TILE]
    cdef int32_t pending[PADDED_TILE]
    cdef int64_t start = row.exact.row * job.draws + begin, n, i
    while begin < end:
        n = min(TILE, end - begin)
        fill_heads(&job.keys, start, n, heads)
        for i in range(draw_guided(&row.guide, heads, n, samples, pending)):
            samples[pending[i]] = settle(row, start + pending[i], heads[pending[i]])
        write_tile(&job.out, start, n, samples)
        begin, start = begin + n, start + n


cdef inline void accumulate(LongRow* row, const double* block_sums) noexcept nogil:
    """Subtotals keep the chain of additions short. One of millions rounds too much for a guide."""
    cdef int64_t first, i
    cdef double before, subtotal
    row.sums[0] = 0
    for first from 0 <= first < row.exact.blocks by BLOCKS_PER_SUBTOTAL:
        before, subtotal = row.sums[first], 0
        for i in range(first, min(first + BLOCKS_PER_SUBTOTAL, row.exact.blocks)):
            subtotal += block_sums[i]
            row.sums[i + 1] = before + subtotal
    row.ordinary = is_ordinary_total(total_of(row), row.exact.job.normalized)


cdef inline void sum_long_row(
    LongRow* row, const MultinomialJob* job, int64_t index
) noexcept nogil:
    open_exact_row(&row.exact, job, index)
    parallel_for(row.exact.blocks, BLOCK_GRAIN, sum_blocks, row)
    accumulate(row, row.sums + 1)


cdef inline bint draw_long_row(LongRow* row) noexcept nogil:
    """Make all the draws of a row that has been summed. False if it is bad."""
    cdef const MultinomialJob* job = row.exact.job
    cdef bint guided = row.ordinary and repays_guide(job.categories, job.draws)
    cdef int64_t i, grain = GUIDED_GRAIN if guided else SEARCHED_GRAIN
    # Threads that share the row must find its exact sums ready, since any of them may need them.
    cdef bint shared = job.draws > grain and thread_count() > 1
    if (shared or not row.ordinary) and not is_good(&row.exact):
        for i in range(job.draws):
            job.out.store(row.exact.row * job.draws + i, -1)
        return False
    if guided:
        plan_guide(&row.guide, job.categories, job.draws)
        parallel_for(row.exact.blocks, BLOCK_GRAIN, set_thresholds, row)
        seal_thresholds(&row.guide)
        parallel_for(row.guide.cells // CELL_GROUP, CELL_GROUP_GRAIN, fill_cells, &row.guide)
        parallel_for(job.draws, grain, draw_by_guide, row)
    else:
        parallel_for(job.draws, grain, draw_by_search, row)
    return True
