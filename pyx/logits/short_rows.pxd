"""Short rows of logits or weights, a row in each lane: their weights, and the filters on them.

Whatever is bad or in doubt is left to the code for single rows.
"""
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from base.common cimport fits_float
from base.lanes cimport (LANES, WIDE_LANES, at_least, below, choose, count_where, doubles, floats,
                         greatest, ints, load_floats, load_ints, load_wide, load_widened, low_words,
                         only, store, to_float, vdouble, vfloat, vint)
from base.runtime cimport read_tile
from logits.jobs cimport MIN_P, SETTINGS, TOP_K, TOP_P, CategoricalJob, Cut
from logits.masking cimport copy_allowed, load_columns, real
from logits.ordering cimport bits_of_float, float_of_bits
from logits.rule cimport (Settings, min_p_floor, nucleus_share, rounded_level, settings_of,
                          weight_at_level)
from weights.short_rows cimport SHORT_CATEGORIES, float_margin


cdef extern from "cpu/lanes.h" nogil:
    vdouble as_doubles "tmx::bit_cast<tmx::vdouble>"(vint bits)


cdef enum:
    # Filters compare every pair of categories, and in float64 so does ranking them.
    FILTERED_CATEGORIES = 96
    RANKED_CATEGORIES = 48


cdef struct ShortRows:
    const CategoricalJob* job
    bint settings_vary, any_top_p
    vint valid
    Settings settings[LANES]
    double scales[LANES]
    double reaches[LANES]  # From the largest logit to the lowest that min-p keeps.
    double largest[LANES]
    # The rows, end to end, in one of two types.
    const float* narrow
    const double* wide
    double buffer[LANES * SHORT_CATEGORIES + 4]
    vdouble pairs[2 * SHORT_CATEGORIES]  # Of float64 rows, a category in each two vectors.
    # A category in each vector. Filters mask the values that they drop. Float64 logits have their
    # ranks here, which float32 holds in the same order and with the same ties.
    vfloat values[SHORT_CATEGORIES]
    vfloat weights[SHORT_CATEGORIES]
    vint good


cdef inline bint suits_filters(const CategoricalJob* job) noexcept nogil:
    if fits_float(job.logits.dtype):
        return job.categories <= FILTERED_CATEGORIES
    return job.categories <= RANKED_CATEGORIES


cdef inline bint can_filter_in_lanes(const CategoricalJob* job) noexcept nogil:
    return suits_filters(job) or not (
        job.may_apply(TOP_K) or job.may_apply(TOP_P) or job.may_apply(MIN_P)
        or settings_of(job[0], 0).top_p < 1
    )


cdef inline void read_settings(ShortRows* rows, int64_t first) noexcept nogil:
    """A temperature of 0 becomes a top-p, and so may not suit lanes."""
    cdef bint filters = suits_filters(rows.job)
    cdef Settings settings
    cdef double reach = 0
    cdef int32_t valid[LANES]
    cdef int lane
    rows.any_top_p = False
    for lane in range(LANES):
        if lane == 0 or rows.settings_vary:
            settings = settings_of(rows.job[0], min(first + lane, rows.job.rows - 1))
            reach = min_p_floor(settings, 0)
        rows.settings[lane], rows.scales[lane], rows.reaches[lane] = settings, settings.scale, reach
        valid[lane] = -(settings.valid and (filters or settings.top_p >= 1))
        rows.any_top_p |= filters and settings.top_p < 1
    rows.valid = load_ints(valid)


cdef inline void open_short_rows(ShortRows* rows, const CategoricalJob* job) noexcept nogil:
    cdef int i
    rows.job, rows.settings_vary = job, False
    for i in range(SETTINGS):
        rows.settings_vary |= job.settings[i].data != NULL
    read_settings(rows, 0)


cdef inline const real* read_allowed(
    const CategoricalJob* job, int64_t first, real* buffer
) noexcept nogil:
    """LANES rows, end to end, with the bitmask applied."""
    cdef int64_t width = job.categories, start = first * width, lane
    cdef int64_t wanted = LANES * width + 3  # Columns come in fours.
    cdef int64_t present = min(wanted, job.logits.count - start)
    cdef const real* values = read_tile(&job.logits, start, present, wanted, buffer)
    if not job.bitmask.data:
        return values
    for lane in range(min(LANES, job.rows - first)):
        copy_allowed(values + lane * width, buffer + lane * width, width, job.allowed(first + lane))
    return buffer


cdef inline void weigh_narrow(ShortRows* rows) noexcept nogil:
    cdef int64_t width = rows.job.categories, column
    cdef vfloat* values = rows.values
    cdef vfloat masked = floats(rows.job.masked()), peak = masked
    cdef vint good = ints(-1)
    cdef float largest[LANES]
    for column in range(0, width, 4):
        load_columns(rows.narrow + column, width, &values[column])
    for column in range(width):
        peak, good = greatest(peak, values[column]), good & at_least(values[column], masked)
    rows.good = good & below(masked, peak) & below(peak, floats(INFINITY))
    store(largest, peak)
    cdef vdouble low = load_widened(largest), high = load_widened(largest + WIDE_LANES)
    cdef vdouble low_scale = load_wide(rows.scales)
    cdef vdouble high_scale = load_wide(rows.scales + WIDE_LANES)
    store(rows.largest, low)
    store(rows.largest + WIDE_LANES, high)
    if rows.job.weighted:
        for column in range(width):
            rows.weights[column] = values[column] / peak
        return
    for column in range(width):
        store(<int32_t*>(rows.weights + column), low_words(
            rounded_level(load_widened(<float*>(values + column)), low, low_scale),
            rounded_level(load_widened(<float*>(values + column) + WIDE_LANES), high, high_scale),
        ))
    for column in range(width):
        rows.weights[column] = weight_at_level(load_ints(<int32_t*>(rows.weights + column)))


cdef inline vint are_at_least(const vdouble* a, const vdouble* b) noexcept nogil:
    """For LANES float64 numbers, which take two vectors."""
    return low_words(as_doubles(at_least(a[0], b[0])), as_doubles(at_least(a[1], b[1])))


cdef inline void weigh_wide(ShortRows* rows) noexcept nogil:
    cdef int64_t width = rows.job.categories, column, half, i
    cdef vdouble turned[4]
    cdef vdouble masked[2]
    cdef vdouble peaks[2]
    cdef vdouble* pair
    cdef vint sound = ints(-1)
    cdef int32_t usable[LANES]
    for half in range(2):
        masked[half] = peaks[half] = doubles(rows.job.masked())
        for column in range(0, width, 4):
            load_columns(rows.wide + half * WIDE_LANES * width + column, width, &turned[0])
            for i in range(4):
                rows.pairs[2 * (column + i) + half] = turned[i]
    for column in range(width):
        pair = rows.pairs + 2 * column
        peaks[0], peaks[1] = greatest(peaks[0], pair[0]), greatest(peaks[1], pair[1])
        sound = sound & are_at_least(pair, masked)
    store(rows.largest, peaks[0])
    store(rows.largest + WIDE_LANES, peaks[1])
    for i in range(LANES):
        usable[i] = -rows.job.is_usable(rows.largest[i])
    rows.good = sound & load_ints(usable)
    for column in range(width):
        pair = rows.pairs + 2 * column
        if rows.job.weighted:
            for i in range(LANES):
                (<float*>(rows.weights + column))[i] = (<double*>pair)[i] / rows.largest[i]
        else:
            rows.weights[column] = weight_at_level(low_words(
                rounded_level(pair[0], peaks[0], load_wide(rows.scales)),
                rounded_level(pair[1], peaks[1], load_wide(rows.scales + WIDE_LANES)),
            ))


cdef inline vfloat rank_of(const ShortRows* rows, const vdouble* logits) noexcept nogil:
    """How many of each float64 row's logits are lower than the one given for it."""
    cdef vint lower = ints(rows.job.categories)
    cdef int64_t column
    for column in range(rows.job.categories):
        lower = lower + are_at_least(rows.pairs + 2 * column, logits)
    return to_float(lower)


cdef inline void rank_wide(ShortRows* rows) noexcept nogil:
    cdef vdouble lowest[2]
    cdef int64_t column
    lowest[0] = lowest[1] = doubles(-DBL_MAX)
    for column in range(rows.job.categories):
        rows.values[column] = choose(
            are_at_least(rows.pairs + 2 * column, lowest), rank_of(rows, rows.pairs + 2 * column),
            floats(-INFINITY),
        )


cdef inline void keep(ShortRows* rows, int64_t column, vint kept) noexcept nogil:
    rows.weights[column] = only(kept, rows.weights[column])
    rows.values[column] = choose(kept, rows.values[column], floats(-INFINITY))


cdef inline void keep_top_k(ShortRows* rows) noexcept nogil:
    cdef int64_t width = rows.job.categories, column, other
    cdef int32_t k[LANES]
    cdef vint larger
    for other in range(LANES):
        k[other] = rows.settings[other].top_k
    for column in range(width):
        larger = ints(0)
        for other in range(width):
            larger = count_where(below(rows.values[column], rows.values[other]), larger)
        keep(rows, column, below(larger, load_ints(k)))


cdef inline void keep_top_p(ShortRows* rows) noexcept nogil:
    cdef int64_t width = rows.job.categories, column, other
    cdef const vfloat* values = rows.values
    cdef const vfloat* weights = rows.weights
    cdef vfloat before[FILTERED_CATEGORIES]
    cdef vfloat earlier, later, total = floats(0)
    cdef float shares[LANES]
    cdef double top_p
    cdef vint kept
    for other in range(LANES):
        top_p = rows.settings[other].top_p
        shares[other] = nucleus_share(top_p) if top_p < 1 else 2
    for column in range(width):
        earlier = later = floats(0)
        for other in range(column):
            earlier = earlier + only(at_least(values[other], values[column]), weights[other])
        for other in range(column + 1, width):
            later = later + only(below(values[column], values[other]), weights[other])
        before[column], total = earlier + later, total + weights[column]
    cdef vfloat low = (load_floats(shares) - floats(float_margin(width))) * total
    cdef vfloat high = (load_floats(shares) + floats(float_margin(width))) * total
    for column in range(width):
        kept = below(before[column], greatest(low, floats(0.5)))  # The first is always kept.
        rows.good = rows.good & (kept | below(high, before[column]))
        keep(rows, column, kept)


cdef inline float rounded_up(double x) noexcept nogil:
    """`nextafterf` would take longer than all else that is done with a short row."""
    cdef float nearest = <float>x
    cdef int32_t bits = bits_of_float(nearest)
    return float_of_bits(bits + (nearest < x) * (bits >> 31 | 1))


cdef inline void keep_min_p(ShortRows* rows) noexcept nogil:
    cdef vdouble exact[2]
    cdef float floors[LANES]
    cdef int64_t i
    for i in range(LANES):
        (<double*>exact)[i] = rows.largest[i] + rows.reaches[i]
        floors[i] = rounded_up((<double*>exact)[i])
    if not rows.narrow:
        store(floors, rank_of(rows, exact))
    for i in range(rows.job.categories):
        keep(rows, i, at_least(rows.values[i], load_floats(floors)))


cdef inline void store_cuts(const ShortRows* rows, int64_t first, int64_t count) noexcept nogil:
    """A row's cut is at the last of the lowest values that it keeps."""
    cdef vfloat edge = floats(INFINITY), last = floats(0)
    cdef bint filtered = suits_filters(rows.job) and rows.job.may_cut()
    cdef vint lower
    cdef Cut cut = rows.job.unmasked()
    cdef int64_t i
    for i in range(rows.job.categories if filtered else 0):
        lower = at_least(edge, rows.values[i]) & below(floats(-INFINITY), rows.values[i])
        edge, last = choose(lower, rows.values[i], edge), choose(lower, floats(i), last)
    for i in range(count):
        if filtered:
            cut.last = <int64_t>last[i]
            cut.logit = edge[i] if rows.narrow else rows.wide[i * rows.job.categories + cut.last]
        rows.job.store_cut(first + i, cut)


cdef inline void weigh_short_rows(ShortRows* rows, int64_t first) noexcept nogil:
    """Set `weights`, the largest being 1, and `good` for LANES rows."""
    cdef const CategoricalJob* job = rows.job
    if rows.settings_vary:
        read_settings(rows, first)
    rows.narrow = NULL
    if fits_float(job.logits.dtype):
        rows.narrow = read_allowed(job, first, <float*>rows.buffer)
        weigh_narrow(rows)
    else:
        rows.wide = read_allowed(job, first, &rows.buffer[0])
        weigh_wide(rows)
        if suits_filters(job) and job.may_cut():
            rank_wide(rows)
    rows.good = rows.good & rows.valid
    if job.may_apply(TOP_K):
        keep_top_k(rows)
    if rows.any_top_p:
        keep_top_p(rows)
    if job.may_apply(MIN_P):
        keep_min_p(rows)
