"""Draws from short rows of logits with no filter: a row in each lane."""
from libc.math cimport INFINITY, M_LN2
from libc.stdint cimport int32_t, int64_t

from common cimport fits_float
from heads cimport PADDED_TILE, fill_heads, list_negative
from jobs cimport MIN_P, TEMPERATURE, TOP_K, TOP_P, CategoricalJob
from lanes cimport (LANES, WIDE_LANES, at_least, below, floats, greatest, ints, load_columns,
                    load_ints, load_widened, store, vdouble, vfloat, vint)
from logit_row cimport (Settings, levels_of, log_probability, settings_of, store_cut, unmasked,
                        weight_at_level)
from runtime cimport read_tile, write_tile
from short_rows cimport SHORT_CATEGORIES, are_short, search_draws


cdef extern from "float_math.h" namespace "tmx" nogil:
    vfloat approximate_log2(vfloat x)


cdef inline bint are_short_and_plain(const CategoricalJob* job) noexcept nogil:
    cdef int i
    if not are_short(job.categories, job.draws) or not fits_float(job.logits.dtype):
        return False
    if job.may_apply(TOP_K) or job.may_apply(TOP_P) or job.may_apply(MIN_P):
        return False
    if job.settings[TEMPERATURE].data:
        for i in range(job.settings[TEMPERATURE].dims):
            if job.settings[TEMPERATURE].strides[i] and job.rows > 1:
                return False
    cdef Settings settings = settings_of(job[0], 0)
    return job.replacement and settings.valid and settings.top_p == 1


cdef inline vint sum_weights(
    const float* logits, int64_t width, double scale, float* largest, vfloat* sums
) noexcept nogil:
    """Write the largest logits and running sums of LANES rows, and return the good lanes."""
    cdef vfloat peak = floats(-INFINITY), total = floats(0)
    cdef vint good = ints(-1)
    cdef vdouble low, high
    cdef int64_t column
    for column in range(0, width, 4):
        load_columns(logits + column, width, sums + column)
    for column in range(width):
        peak, good = greatest(peak, sums[column]), good & at_least(sums[column], sums[column])
    store(largest, peak)
    for column in range(width):
        low = load_widened(<float*>(sums + column))
        high = load_widened(<float*>(sums + column) + WIDE_LANES)
        store(
            <int32_t*>(sums + column),
            levels_of(low, high, load_widened(largest), load_widened(largest + WIDE_LANES), scale),
        )
    for column in range(width):
        total = total + weight_at_level(load_ints(<int32_t*>(sums + column)))
        sums[column] = total
    return good & below(floats(-INFINITY), peak) & below(peak, floats(INFINITY))


cdef inline int64_t draw_short_logits(
    const CategoricalJob* job, int64_t first, int64_t rows, int32_t* pending
) noexcept nogil:
    """Make up to a tile of draws. List and count those that are in doubt or bad."""
    cdef float buffer[LANES * SHORT_CATEGORIES + 4]
    cdef vfloat sums[SHORT_CATEGORIES]
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t samples[PADDED_TILE]
    cdef float largest[LANES]
    cdef Settings settings = settings_of(job[0], 0)
    cdef int64_t width = job.categories, draws = job.draws, row, lane, start, i
    cdef int64_t wanted = LANES * width + 3  # Columns come in fours.
    cdef const float* logits
    cdef vfloat log_totals
    cdef vint good
    fill_heads(&job.keys, first * draws, rows * draws, heads)
    for row from 0 <= row < rows by LANES:
        start = (first + row) * width
        logits = read_tile[float](
            &job.logits, start, min(wanted, job.logits.count - start), wanted, buffer
        )
        good = sum_weights(logits, width, settings.scale, largest, sums)
        search_draws(sums, width, good, heads + row * draws, draws, samples + row * draws)
        if not job.log_probs:
            continue
        log_totals = approximate_log2(sums[width - 1]) * floats(M_LN2)
        for lane in range(min(LANES, rows - row)):
            for i in range((row + lane) * draws, (row + lane + 1) * draws):
                job.log_probs[first * draws + i] = log_probability(
                    logits[lane * width + max(samples[i], 0)], largest[lane],
                    settings.temperature, log_totals[lane],
                )
    write_tile(&job.out, first * draws, rows * draws, samples)
    if job.cuts:
        for row in range(first, first + rows):
            store_cut(job[0], row, unmasked(job[0]))
    return list_negative(samples, rows * draws, pending)
