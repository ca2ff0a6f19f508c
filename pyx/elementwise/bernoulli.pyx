"""The CPU kernels of `sample_bernoulli` and of dropout, whose loops the compiler vectorizes."""
from cython cimport floating
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memchr, memcpy

from base.common cimport F32, F64, U8, Input, Keys, Launch, Samples, Ticket, fits_float
from base.heads cimport PADDED_TILE, TILE, fill_bytes, fill_heads
from base.runtime cimport (Verdict, deliver, exported, may_stop, open_verdict, parallel_for,
                           prepare_output, read_tile, report, write_exact, write_nearest)
from elementwise.columns cimport is_constant_over
from elementwise.jobs cimport DROPOUT_SCALE, DROPOUT_VALUES, ElementwiseJob, is_probability


cdef extern from "elementwise/bernoulli_rule.h" namespace "tmx" nogil:
    const uint8_t UNSETTLED

    cppclass Threshold:
        void set(double p)
        uint8_t trial(uint8_t lead)

    uint8_t by_lead[Real](Real p, uint8_t lead)
    int by_later_digits(double p, Ticket own)
    int stored_trial(int trial, const Samples& out)
    Real dropped[Real](Real x, uint8_t trial, Real scale)


cdef enum:
    DRAWS = 4 * TILE  # At a time.
    GRAIN = 65536
    SHORT_RUN = 32


cdef struct Run:
    const ElementwiseJob* job
    Verdict verdict


cdef void fill_short_runs(Keys keys, int64_t first, int64_t count, uint8_t* leads) noexcept nogil:
    """All the leads of `count` keys, and up to SHORT_RUN bytes more. Keys share vectors."""
    cdef int32_t words[PADDED_TILE]
    cdef int64_t i, n, draws = keys.draws_per_key, each = (draws + 3) // 4
    keys.draws_per_key = each
    while count > 0:
        n = min(count, TILE // each)
        fill_heads(&keys, first * each, n * each, words)
        for i in range(n):
            memcpy(leads + i * draws, words + i * each, SHORT_RUN)
        leads += n * draws
        first, count = first + n, count - n


cdef void fill_leads(const Keys* keys, int64_t start, int64_t n, uint8_t* leads) noexcept nogil:
    cdef int32_t words[PADDED_TILE]
    cdef int64_t key = start // keys.draws_per_key, index = start % keys.draws_per_key
    cdef int64_t count, whole
    cdef Ticket own
    while n > 0:
        if index == 0 and keys.words == 2 and keys.draws_per_key <= SHORT_RUN < n // 2:
            whole = (n - SHORT_RUN) // keys.draws_per_key
            fill_short_runs(keys[0], key, whole, leads)
            count = whole * keys.draws_per_key
        else:
            whole, count, own = 1, min(n, keys.draws_per_key - index), keys.first_of(key)
            memcpy(leads, fill_bytes(keys.heads(own), own.number + index, count, words), count)
        leads += count
        n, key, index = n - count, key + whole, 0


cdef void compare_each(
    const Input* p, int64_t start, int64_t n, uint8_t* trials, floating* buffer
) noexcept nogil:
    cdef const floating* each = read_tile(&p.tensor, start, n, n, buffer)
    cdef int64_t i
    for i in range(n):
        trials[i] = by_lead(each[i], trials[i])


cdef void compare_leads(
    const ElementwiseJob* job, int64_t start, int64_t n, uint8_t* trials
) noexcept nogil:
    cdef const Input* p = &job.inputs[0]
    cdef double buffer[DRAWS]
    cdef Threshold threshold
    cdef int64_t i
    fill_leads(&job.keys, start, n, trials)
    if not is_constant_over(p, start, n):
        if fits_float(p.tensor.dtype):
            compare_each(p, start, n, trials, <float*>buffer)
        else:
            compare_each(p, start, n, trials, &buffer[0])
    elif is_probability(p.at(start)):
        threshold.set(p.at(start))
        for i in range(n):
            trials[i] = threshold.trial(trials[i])
    else:
        for i in range(n):
            trials[i] = UNSETTLED


cdef bint draw_trials(Run* run, int64_t start, int64_t n, uint8_t* trials) noexcept nogil:
    """Write 0, 1, or 255 for a bad draw, and return whether there is one."""
    cdef uint8_t* found = trials
    cdef int64_t element
    cdef int trial
    cdef bint has_bad = False
    compare_leads(run.job, start, n, trials)
    while True:
        found = <uint8_t*>memchr(found, UNSETTLED, trials + n - found)
        if found == NULL:
            return has_bad
        element = start + (found - trials)
        trial = by_later_digits(run.job.inputs[0].at(element), run.job.keys.ticket(element))
        found[0] = trial
        if trial < 0 and not has_bad:
            report(&run.verdict.first_bad, element)
            has_bad = True


cdef void draw_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef const Samples* out = &run.job.out
    cdef uint8_t trials[DRAWS]
    cdef int64_t i, n
    cdef bint has_bad
    while start < end and not may_stop(&run.verdict, start):
        n = min(DRAWS, end - start)
        has_bad = draw_trials(run, start, n, trials)
        if out.dtype == U8:
            memcpy(<uint8_t*>out.data + start, trials, n)
        else:
            write_exact(out, start, n, &trials[0])
        for i in range(n if has_bad else 0):
            if trials[i] == 255:
                out.store(start + i, stored_trial(-1, out[0]))
        start += n


cdef void drop_tile(
    const ElementwiseJob* job, int64_t start, int64_t n, const uint8_t* trials, floating* buffer
) noexcept nogil:
    cdef const floating* values = read_tile(
        &job.inputs[<int>DROPOUT_VALUES].tensor, start, n, n, buffer
    )
    cdef floating scale = job.inputs[<int>DROPOUT_SCALE].constant
    cdef floating* results = <floating*>job.out.data + start if job.out.dtype >= F32 else buffer
    cdef int64_t i
    if results == values:  # The compiler's test for overlap would otherwise pick its scalar loop.
        for i in range(n):
            results[i] = dropped(results[i], trials[i], scale)
    else:
        for i in range(n):
            results[i] = dropped(values[i], trials[i], scale)
    if results == buffer:
        write_nearest(&job.out, start, n, <float*>buffer)


cdef void drop_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef uint8_t trials[DRAWS]
    cdef double buffer[DRAWS]
    cdef int64_t n
    while start < end:
        n = min(DRAWS, end - start)
        draw_trials(run, start, n, trials)
        if run.job.out.dtype == F64:
            drop_tile(run.job, start, n, trials, &buffer[0])
        else:
            drop_tile(run.job, start, n, trials, <float*>buffer)
        start += n


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first bad element of the result."""
    cdef Run run = Run(<const ElementwiseJob*>job, open_verdict(launch))
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count, GRAIN, draw_range, &run)
    return deliver(run.verdict.first_bad, launch)


cdef const char* drop_out(const void* job, const Launch* launch) noexcept nogil:
    cdef Run run = Run(<const ElementwiseJob*>job, open_verdict(launch))
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count, GRAIN, drop_range, &run)
    return NULL


ENTRIES = {"bernoulli": exported(sample), "dropout": exported(drop_out)}
