"""The CPU kernel of `sample_categorical`, and of draws without replacement from weights."""
from libc.math cimport NAN, log
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport free

from common cimport ALL_GOOD, ceil_div
from exact_row cimport BLOCK, open_exact_row, uint128
from filters cimport filter_and_weigh, last_category
from guide cimport place_guide, plan_guide
from heads cimport PADDED_TILE
from jobs cimport CategoricalJob, MultinomialJob, set_categorical_job
from logit_row cimport (LogitRow, drawing_job, log_probability, open_row, place_of, place_row,
                        row_scratch, store_cut, unmasked, value_at)
from long_row cimport LongRow, draw_long_row
from race cimport run_race
from runtime cimport allocate, connect_to_torch, parallel_for, prepare_output, report, thread_count
from short_logits cimport are_short_and_plain, draw_short_logits
from short_rows cimport short_tile_rows

connect_to_torch()


cdef enum:
    # Logits read plus draws made, below which another thread costs more than it saves.
    GRAIN = 32768
    OUT_OF_MEMORY = -1


cdef struct Run:
    CategoricalJob job
    int64_t first_bad
    bint stop_at_bad


cdef struct Worker:
    LogitRow row
    LongRow sums
    uint128* exact_sums
    void* guide_memory


cdef bint draw_with_replacement(Worker* worker) noexcept nogil:
    cdef LogitRow* row = &worker.row
    cdef const CategoricalJob* job = row.job
    cdef MultinomialJob drawing = drawing_job(job[0], row.index, 1, row.weights, row.n)
    cdef int64_t* out = <int64_t*>drawing.out.data
    cdef int64_t i
    cdef double log_total
    plan_guide(&worker.sums.guide, row.n, job.draws)
    place_guide(&worker.sums.guide, worker.guide_memory)
    open_exact_row(&worker.sums.exact, &drawing, 0, worker.exact_sums)
    if not draw_long_row(&worker.sums):
        return False
    if job.log_probs:
        log_total = log(worker.sums.sums[row.blocks])
        for i in range(job.draws):
            job.log_probs[row.index * job.draws + i] = log_probability(
                value_at(row, out[i]), row.largest, row.settings.temperature, log_total
            )
    if row.compact:
        for i in range(job.draws):
            out[i] = place_of(row, out[i])
    return True


cdef void draw_row(Run* run, Worker* worker, int64_t index) noexcept nogil:
    cdef const CategoricalJob* job = &run.job
    cdef LogitRow* row = &worker.row
    cdef int64_t i
    if (
        open_row(row, index) and filter_and_weigh(row)
        and (draw_with_replacement(worker) if job.replacement else run_race(row))
    ):
        row.cut.last = last_category(row)
        store_cut(job[0], index, row.cut)
        return
    report(&run.first_bad, index)
    store_cut(job[0], index, unmasked(job[0]))
    for i in range(index * job.draws, (index + 1) * job.draws):
        job.out.store(i, -1)
        if job.log_probs:
            job.log_probs[i] = NAN


cdef void draw_rows(int64_t index, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef Worker worker
    cdef int32_t pending[PADDED_TILE]
    cdef int64_t categories = run.job.categories, blocks = ceil_div(categories, BLOCK), rows, i
    cdef int64_t sums_size = blocks * sizeof(uint128) + (blocks + 1) * sizeof(double)
    cdef int64_t guide_size = plan_guide(&worker.sums.guide, categories, run.job.draws)
    cdef char* scratch = <char*>allocate(sums_size + row_scratch(categories) + guide_size)
    if scratch == NULL:
        report(&run.first_bad, OUT_OF_MEMORY)
        return
    worker.exact_sums = <uint128*>scratch
    worker.sums.sums = <double*>(worker.exact_sums + blocks)
    place_row(&worker.row, &run.job, scratch + sums_size)
    worker.guide_memory = scratch + sums_size + row_scratch(categories)
    cdef int64_t draws = run.job.draws
    cdef bint in_lanes = are_short_and_plain(&run.job)
    while index < end and not (run.stop_at_bad and run.first_bad < index):
        rows = min(short_tile_rows(draws), end - index) if in_lanes else 1
        if in_lanes:
            for i in range(draw_short_logits(&run.job, index, rows, pending)):
                if i == 0 or pending[i] // draws != pending[i - 1] // draws:
                    draw_row(run, &worker, index + pending[i] // draws)
        else:
            draw_row(run, &worker, index)
        index += rows
    free(scratch)


def sample(
    logits, settings, key, out, log_probs, cuts, bint replacement, bint weighted, bint check
):
    """Fill the outputs, and return the index of the first bad row, or None."""
    cdef Run run
    set_categorical_job(
        &run.job, logits, settings, key, out, log_probs, cuts, replacement, weighted
    )
    run.first_bad = ALL_GOOD
    run.stop_at_bad = check
    cdef int64_t rows = run.job.rows, work = run.job.categories + run.job.draws
    cdef bint shared = replacement and 2 * rows <= thread_count() and work > 2 * GRAIN
    with nogil:
        prepare_output(&run.job.out)
        # With too few rows to keep the threads busy, they share the passes over each row.
        parallel_for(rows, rows if shared else ceil_div(GRAIN, work), draw_rows, &run)
    if run.first_bad == OUT_OF_MEMORY:
        raise MemoryError(f"torchmx: no memory for a row of {run.job.categories} categories.")
    return None if run.first_bad == ALL_GOOD else run.first_bad
