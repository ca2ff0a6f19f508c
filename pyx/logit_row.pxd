"""A row of logits in one thread's scratch: reading it, checking it and turning it into weights.

Vector passes read the logits rounded to float32, which keeps their order but may tie them.
"""
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from common cimport ceil_div, fits_float
from exact_row cimport BLOCK, BLOCK_GRAIN, SPAN, SPAN_BLOCKS, uint128
from jobs cimport CategoricalJob, MultinomialJob
from lanes cimport (LANES, WIDE_LANES, all_negative, at_least, doubles, floats, greatest,
                    greatest_lane, ints, load_floats, load_ints, load_wide, load_widened, low_words,
                    prefetch, store, vdouble, vfloat, vint)
from runtime cimport parallel_for, read_into, read_tile


cdef extern from "race_rule.h" namespace "tmx" nogil:
    const float LIGHTEST_WEIGHT

    ctypedef struct Settings:
        double temperature, top_p, min_p, scale
        int64_t top_k
        bint valid

    cppclass Cut:
        double logit
        int64_t last
        bint keeps(double value, int64_t index)
        void raise_to(double floor)

    ctypedef struct Ranked:
        double score, value, luck
        int64_t index

    cppclass Precedes:
        Precedes()

    cppclass Race:
        int64_t first_draw
        void open(const CategoricalJob* job, int64_t row, double largest, double temperature)
        Ranked enter(int64_t index, double value, uint32_t head)

    Settings settings_of(const CategoricalJob& job, int64_t row)
    vdouble rounded_level(vdouble logit, vdouble largest, double scale)
    vfloat weight_at_level(vint level)
    Cut unmasked(const CategoricalJob& job)
    void store_cut(const CategoricalJob& job, int64_t row, Cut cut)
    double min_p_floor(const Settings& settings, double largest)
    uint64_t mass_of(float weight)
    uint128 nucleus_mass(double top_p, uint128 total)
    float log_probability(double logit, double largest, double temperature, double log_total)
    MultinomialJob drawing_job(
        const CategoricalJob& job, int64_t first, int64_t rows, const float* weights,
        int64_t categories,
    )


cdef struct LogitRow:
    const CategoricalJob* job
    int64_t index
    Settings settings
    double largest
    Cut cut
    # The entries: all the categories or, if `compact`, those at `places`, in the same order.
    int64_t n, blocks
    bint compact, is_wide
    const float* narrow
    float tail[BLOCK]  # The ragged last block of `narrow`, padded with masked values.
    # Scratch, with room for whole blocks.
    double* wide  # The exact values, if `is_wide`.
    int64_t* places
    Ranked* ranked
    float* rounded
    float* weights
    float* peaks  # The largest of each block, or NaN if it holds a bad value.


cdef inline int64_t row_scratch(int64_t categories) noexcept nogil:
    return ceil_div(categories, BLOCK) * (BLOCK * (24 + sizeof(Ranked)) + 4)


cdef inline void place_row(LogitRow* row, const CategoricalJob* job, void* memory) noexcept nogil:
    cdef int64_t padded = ceil_div(job.categories, BLOCK) * BLOCK
    row.job = job
    row.wide = <double*>memory
    row.places = <int64_t*>(row.wide + padded)
    row.ranked = <Ranked*>(row.places + padded)
    row.rounded = <float*>(row.ranked + padded)
    row.weights = row.rounded + padded
    row.peaks = row.weights + padded


cdef inline const float* block_of(const LogitRow* row, int64_t block) noexcept nogil:
    return row.narrow + block * BLOCK if (block + 1) * BLOCK <= row.n else <const float*>row.tail


cdef inline double value_at(const LogitRow* row, int64_t i) noexcept nogil:
    return row.wide[i] if row.is_wide else row.narrow[i]


cdef inline int64_t place_of(const LogitRow* row, int64_t i) noexcept nogil:
    return row.places[i] if row.compact else i


cdef inline void set_entries(LogitRow* row, int64_t n) noexcept nogil:
    """Take the first `n` of `wide`, or else of `narrow`, as the row."""
    cdef int64_t i
    row.n, row.blocks = n, ceil_div(n, BLOCK)
    if row.is_wide:
        for i in range(n):
            row.rounded[i] = row.wide[i]
        for i in range(n, row.blocks * BLOCK):
            row.wide[i] = row.job.masked()
        row.narrow = row.rounded
    for i from 0 <= i < BLOCK by LANES:
        store(row.tail + i, floats(row.job.masked()))
    memcpy(row.tail, row.narrow + n - n % BLOCK, 4 * (n % BLOCK))


cdef inline void find_peaks(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef LogitRow* row = <LogitRow*>context
    cdef vfloat a, b, peak, masked = floats(row.job.masked())
    cdef vint good = ints(-1)
    cdef const float* values
    cdef int64_t block, i
    for block in range(begin, end):
        values, peak = block_of(row, block), masked
        for i from 0 <= i < BLOCK by 2 * LANES:
            prefetch(values + i + 1024)
            a, b = load_floats(values + i), load_floats(values + i + LANES)
            peak = greatest(peak, greatest(a, b))
            good = good & (at_least(a, masked) & at_least(b, masked))
        row.peaks[block] = greatest_lane(peak)
    if not all_negative(good):
        row.peaks[begin] = NAN


cdef inline double checked_largest(const float* values, int64_t n) noexcept nogil:
    """NaN if any value is."""
    cdef vfloat x, peak = floats(-INFINITY)
    cdef vint good = ints(-1)
    cdef int64_t i
    for i from 0 <= i <= n - LANES by LANES:
        x = load_floats(values + i)
        peak, good = greatest(peak, x), good & at_least(x, x)
    for i in range(n - n % LANES, n):
        x = floats(values[i])
        peak, good = greatest(peak, x), good & at_least(x, x)
    return greatest_lane(peak) if all_negative(good) else NAN


cdef inline bint open_row(LogitRow* row, int64_t index) noexcept nogil:
    """Read a row and find its largest value. False if the row or its settings are bad."""
    cdef const CategoricalJob* job = row.job
    cdef int64_t i, n = job.categories
    cdef bint good = True
    cdef double masked = job.masked(), largest = masked
    row.index, row.compact, row.cut = index, False, unmasked(job[0])
    row.settings = settings_of(job[0], index)
    row.is_wide = not fits_float(job.logits.dtype)
    if row.is_wide:
        read_into[double](&job.logits, index * n, n, row.wide)
    else:
        row.narrow = read_tile[float](&job.logits, index * n, n, n, row.rounded)
    set_entries(row, n)
    parallel_for(row.blocks, BLOCK_GRAIN, find_peaks, row)
    if row.is_wide:
        for i in range(n):
            good &= row.wide[i] >= masked
            largest = max(largest, row.wide[i])
    else:
        largest = checked_largest(row.peaks, row.blocks)
    row.largest = largest
    return good and row.settings.valid and job.is_usable(largest)


cdef inline vint levels_of(
    vdouble low, vdouble high, vdouble largest_low, vdouble largest_high, double scale
) noexcept nogil:
    return low_words(
        rounded_level(low, largest_low, scale), rounded_level(high, largest_high, scale)
    )


cdef inline void weigh_blocks(int64_t begin, int64_t end, void* context) noexcept nogil:
    """Levels and weights have a loop each: one for both is too long to overlap its iterations."""
    cdef LogitRow* row = <LogitRow*>context
    cdef vdouble low, high, largest = doubles(row.largest)
    cdef double scale = row.settings.scale
    cdef int32_t levels[SPAN]
    cdef float* weights = row.weights
    cdef const double* wide = row.wide if row.is_wide else NULL
    cdef const float* values
    cdef int64_t first, count, block, i
    for first from begin <= first < end by SPAN_BLOCKS:
        count = min(SPAN_BLOCKS, end - first)
        for block in range(count):
            values = block_of(row, first + block)
            for i from 0 <= i < BLOCK by LANES:
                if wide:
                    low = load_wide(wide + (first + block) * BLOCK + i)
                    high = load_wide(wide + (first + block) * BLOCK + i + WIDE_LANES)
                else:
                    low, high = load_widened(values + i), load_widened(values + i + WIDE_LANES)
                store(levels + block * BLOCK + i, levels_of(low, high, largest, largest, scale))
        for i from 0 <= i < count * BLOCK by LANES:
            store(weights + first * BLOCK + i, weight_at_level(load_ints(levels + i)))


cdef inline void weigh(LogitRow* row) noexcept nogil:
    """Fill `weights`, the largest being 1."""
    cdef int64_t i
    cdef float inverse = 1 / row.largest
    if not row.job.weighted:
        parallel_for(row.blocks, BLOCK_GRAIN, weigh_blocks, row)
        return
    for i in range(row.n, row.blocks * BLOCK):
        row.weights[i] = 0
    if not row.is_wide and 1e-30 < row.largest < 1e30:
        for i in range(row.n):
            row.weights[i] = row.narrow[i] * inverse
    else:
        for i in range(row.n):
            row.weights[i] = value_at(row, i) / row.largest
