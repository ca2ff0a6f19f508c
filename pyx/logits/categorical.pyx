"""The CPU kernel of `sample_categorical`, and of draws without replacement from weights."""
from libc.math cimport NAN, log
from libc.stdint cimport int32_t, int64_t, uint32_t

from base.common cimport F64, Launch, ceil_div
from base.heads cimport PADDED_TILE, fill_heads
from base.runtime cimport (OUT_OF_MEMORY, Arena, Verdict, deliver, exported, may_stop, open_verdict,
                           parallel_for, prepare_output, report, thread_count)
from logits.candidates cimport Candidates, category_of, first_largest, value_at
from logits.filters cimport apply_cut, filter_and_weigh, last_category
from logits.greedy cimport fill_row, pick_rows, suits_greedy_tiles
from logits.jobs cimport CategoricalJob, empty_cut
from logits.race cimport run_race
from logits.row cimport LogitRow, Weighing, open_row, place_row
from logits.rule cimport drawing_job, log_probability, rough_error
from logits.short_draws cimport draw_short_rows, rows_in_lanes
from logits.short_rows cimport ShortRows, open_short_rows
from logits.tiles cimport PADDED_LOGITS
from logits.weighing cimport weigh, weigh_blocks_roughly
from weights.exact_row cimport open_exact_row
from weights.jobs cimport MultinomialJob
from weights.long_row cimport (LongRow, accumulate, draw_long_row, find_blocks, place_long_row,
                               repays_guide, search_by_head, sum_long_row, total_of)


cdef enum:
    # Logits read plus draws made, below which another thread costs more than it saves.
    GRAIN = 32768


cdef struct Run:
    CategoricalJob job
    Verdict verdict


cdef struct Worker:
    LogitRow row
    LongRow sums
    bint is_placed  # Whether those have their scratch.


cdef bint draw_roughly(Worker* worker, const MultinomialJob* drawing) noexcept nogil:
    """Make a row's draws from its rough weights. False if any is in doubt."""
    cdef LogitRow* row = &worker.row
    cdef Weighing* weighing = &row.weighing
    cdef LongRow* sums = &worker.sums
    cdef int64_t* out = <int64_t*>drawing.out.data
    cdef int32_t heads[PADDED_TILE]
    cdef bint unweighed = weighing.sums_only
    cdef double error, u
    cdef int64_t i
    open_exact_row(&sums.exact, drawing, 0)
    accumulate(sums, weighing.block_sums)
    if not sums.ordinary:
        return False
    error, weighing.sums_only = rough_error(total_of(sums), row.candidates.n), False
    fill_heads(&drawing.keys, 0, drawing.draws, heads)
    find_blocks(sums, heads, drawing.draws, out)
    for i in range(drawing.draws):
        if unweighed:
            weigh_blocks_roughly(out[i], out[i] + 1, row)
        # An error before the target counts 1 - u times, and one after it u times. Rescanning the
        # block brings its own rounding, which the search allows for.
        u = <uint32_t>heads[i] * 2.0**-32
        out[i] = search_by_head(sums, out[i], heads[i], error * max(u, 1 - u))
        if out[i] < 0:
            return False
    return True


cdef bint draw_with_replacement(Worker* worker) noexcept nogil:
    cdef LogitRow* row = &worker.row
    cdef Candidates* candidates = &row.candidates
    cdef Weighing* weighing = &row.weighing
    cdef LongRow* sums = &worker.sums
    cdef const CategoricalJob* job = row.job
    cdef MultinomialJob drawing = drawing_job(job[0], row.index, 1, weighing.weights, candidates.n)
    cdef int64_t* out = <int64_t*>drawing.out.data
    cdef int64_t i
    cdef double log_total
    if not (weighing.rough and draw_roughly(worker, &drawing)):
        if weighing.rough:
            weigh(row, False)
            apply_cut(row)
        sum_long_row(sums, &drawing, 0)
        if not draw_long_row(sums):
            return False
    if job.log_probs:
        log_total = log(total_of(sums))
        for i in range(job.draws):
            job.log_probs[row.index * job.draws + i] = log_probability(
                value_at(candidates, out[i]), candidates.largest, row.settings.temperature,
                log_total,
            )
    if candidates.compact:
        for i in range(job.draws):
            out[i] = category_of(candidates, out[i])
    return True


cdef bint filter_and_draw(Worker* worker) noexcept nogil:
    """Set the cut of an open row, and make its draws. False if it has too few categories."""
    cdef LogitRow* row = &worker.row
    cdef const CategoricalJob* job = row.job
    if row.settings.is_greedy():
        row.cut.logit, row.cut.last = row.candidates.largest, first_largest(&row.candidates)
        fill_row(job, row.index, row.cut.last, 0)
        return job.replacement or job.draws <= 1
    if not filter_and_weigh(row):
        return False
    if job.draws and not (draw_with_replacement(worker) if job.replacement else run_race(row)):
        return False
    row.cut.last = last_category(row)
    return True


cdef void place_worker(Worker* worker, const CategoricalJob* job, Arena* arena) noexcept nogil:
    place_row(&worker.row, job, arena)
    if job.replacement and job.draws:
        # Top-k may leave few enough categories for a guide table.
        place_long_row(&worker.sums, job.categories, job.draws, repays_guide(1, job.draws), arena)


cdef void draw_row(Run* run, Worker* worker, Arena* arena, int64_t index) noexcept nogil:
    if not worker.is_placed:  # Short rows seldom come here, and a small call is quicker without.
        place_worker(worker, &run.job, arena)
        if not arena.open():
            report(&run.verdict.first_bad, OUT_OF_MEMORY)
            return
        place_worker(worker, &run.job, arena)
        worker.is_placed = True
    if open_row(&worker.row, index) and filter_and_draw(worker):
        run.job.store_cut(index, worker.row.cut)
        return
    report(&run.verdict.first_bad, index)
    run.job.store_cut(index, empty_cut())
    fill_row(&run.job, index, -1, NAN)


cdef void draw_rows(int64_t index, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef Worker worker
    cdef ShortRows short_rows
    cdef Arena arena
    cdef int32_t pending[PADDED_TILE]
    cdef int64_t draws = max(run.job.draws, 1), at_once = rows_in_lanes(&run.job), rows, i
    worker.is_placed = False
    if at_once:
        open_short_rows(&short_rows, &run.job)
    while index < end and not may_stop(&run.verdict, index):
        rows = min(max(at_once, 1), end - index)
        if at_once:
            for i in range(draw_short_rows(&short_rows, index, rows, pending)):
                if i == 0 or pending[i] // draws != pending[i - 1] // draws:
                    draw_row(run, &worker, &arena, index + pending[i] // draws)
        else:
            draw_row(run, &worker, &arena, index)
        index += rows


cdef void pick_greedily(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef double buffer[PADDED_LOGITS]
    if run.job.logits.dtype == F64:
        pick_rows(&run.job, begin, end, &run.verdict.first_bad, &buffer[0])
    else:
        pick_rows(&run.job, begin, end, &run.verdict.first_bad, <float*>buffer)


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first bad row."""
    cdef Run run
    run.job, run.verdict = (<CategoricalJob*>job)[0], open_verdict(launch)
    cdef int64_t rows = run.job.rows, work = run.job.categories + run.job.draws
    # With too few rows to keep the threads busy, they share the passes over each row.
    cdef bint shared = run.job.replacement and work > 2 * GRAIN and 2 * rows <= thread_count()
    prepare_output(&run.job.out)
    if suits_greedy_tiles(&run.job):
        parallel_for(rows, ceil_div(2 * GRAIN, work + 32), pick_greedily, &run)
    else:
        parallel_for(rows, rows if shared else ceil_div(GRAIN, work), draw_rows, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"categorical": exported(sample)}
