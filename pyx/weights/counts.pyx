"""The CPU kernel of `sample_counts`. csrc/weights/counts_rule.h defines its result.

It works on a group of rows at a time, so that even the upper levels of their trees fill vectors.
Going down, the count of each node takes the place of its sum. Nodes of count 0 make no draw.
"""
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memmove, memset

from base.common cimport Launch, ceil_div, largest_exact
from base.heads cimport PADDED_TILE, TILE, fill_heads, list_negative
from base.runtime cimport (OUT_OF_MEMORY, Arena, Verdict, deliver, exported, may_stop, open_verdict,
                           parallel_for, prepare_output, read_into, report, write_counts)
from elementwise.binomial_tile cimport Binomials, draw_binomials
from elementwise.jobs cimport ElementwiseJob, trials_at


cdef extern from "weights/counts_rule.h" namespace "tmx" nogil:
    enum:
        MAX_COUNTED_LOG2

    int levels_for(int64_t categories)
    double leaf_of(double weight)
    double total_at_root(double total, double sum, int dtype)
    int64_t number_of_node(int64_t place, int level, int levels, int64_t categories)
    double lighter_chance(double left, double right)
    double left_count(double left, double right, double total, double lighter)


cdef enum:
    GRAIN = 8192
    GROUP = 8192  # The categories of a group, with their padding, unless one row has more.


cdef struct Run:
    const ElementwiseJob* job
    Verdict verdict


cdef struct Trees:
    const ElementwiseJob* job
    int64_t first, rows
    int levels
    double* nodes[MAX_COUNTED_LOG2 + 1]  # By level.
    double* totals
    int32_t* heads


cdef void place_trees(Trees* trees, int64_t rows, Arena* arena) noexcept nogil:
    cdef int level
    for level in range(trees.levels + 1):
        trees.nodes[level] = arena.take[double](rows << (trees.levels - level))
    trees.totals = arena.take[double](rows)
    trees.heads = arena.take[int32_t]((rows << trees.levels) + PADDED_TILE)


cdef void sum_up(Trees* trees) noexcept nogil:
    cdef int64_t categories = trees.job.categories, width = <int64_t>1 << trees.levels, row, i
    cdef double* below = trees.nodes[0]
    cdef double* above
    cdef int level
    read_into[double](
        &trees.job.inputs[1].tensor, trees.first * categories, trees.rows * categories, below
    )
    for i in range(trees.rows * categories):
        below[i] = leaf_of(below[i])
    for row in reversed(range(trees.rows if width > categories else 0)):
        memmove(below + row * width, below + row * categories, 8 * categories)
        memset(below + row * width + categories, 0, 8 * (width - categories))
    for level in range(1, trees.levels + 1):
        below, above = trees.nodes[level - 1], trees.nodes[level]
        for i in range(trees.rows << (trees.levels - level)):
            above[i] = below[2 * i] + below[2 * i + 1]


cdef void split(Trees* trees, int level, int64_t start, int64_t n) noexcept nogil:
    """Deal out the counts of the `n` nodes from `start` in a level."""
    cdef double trials[TILE]
    cdef double p[TILE]
    cdef double lefts[TILE]
    cdef double rights[TILE]
    cdef double drawn[TILE]
    cdef int32_t heads[TILE]
    cdef int32_t draws[TILE]
    cdef int32_t signs[PADDED_TILE]
    cdef int32_t live[PADDED_TILE]
    cdef const double* counts = trees.nodes[level] + start
    cdef double* halves = trees.nodes[level - 1] + 2 * start
    cdef int64_t i, place, categories = trees.job.categories
    cdef int levels = trees.levels
    cdef Binomials tile
    for i in range(n):
        signs[i] = -(counts[i] > 0)
    tile.n = list_negative(signs, n, live)
    for i in range(tile.n):
        place = start + live[i]
        draws[i] = (place >> (levels - level)) * categories
        draws[i] += number_of_node(place, level, levels, categories)
    for i in range(tile.n):
        trials[i], heads[i] = counts[live[i]], trees.heads[draws[i]]
        lefts[i], rights[i] = halves[2 * live[i]], halves[2 * live[i] + 1]
    memset(halves, 0, 16 * n)
    if tile.n == 0:
        return
    for i in range(tile.n):
        p[i] = lighter_chance(lefts[i], rights[i])
    tile.trials, tile.p, tile.heads = trials, p, heads
    tile.keys, tile.start, tile.places = &trees.job.keys, trees.first * categories, draws
    draw_binomials(&tile, drawn)
    for i in range(tile.n):
        lefts[i] = left_count(lefts[i], rights[i], trials[i], drawn[i])
    for i in range(tile.n):
        halves[2 * live[i]], halves[2 * live[i] + 1] = lefts[i], trials[i] - lefts[i]


cdef int64_t draw_rows(Trees* trees) noexcept nogil:
    """It returns the first element of the first bad row."""
    cdef const ElementwiseJob* job = trees.job
    cdef int64_t categories = job.categories, width = <int64_t>1 << trees.levels
    cdef int64_t count = trees.rows * categories, row, at, nodes
    cdef double* roots = trees.nodes[trees.levels]
    cdef double* leaves = trees.nodes[0]
    cdef int level
    sum_up(trees)
    for row in range(trees.rows):
        trees.totals[row] = roots[row] = total_at_root(
            trials_at(job.inputs[0], trees.first + row), roots[row], job.out.dtype
        )
    for at from 0 <= at < count by TILE:
        fill_heads(&job.keys, trees.first * categories + at, min(TILE, count - at),
                   trees.heads + at)
    for level in range(trees.levels, 0, -1):
        nodes = trees.rows << (trees.levels - level)
        for at from 0 <= at < nodes by TILE:
            split(trees, level, at, min(TILE, nodes - at))
    for row in range(trees.rows):
        if width > categories:
            memmove(leaves + row * categories, leaves + row * width, 8 * categories)
        for at in range(categories if trees.totals[row] < 0 else 0):
            leaves[row * categories + at] = -1
    return write_counts(
        &job.out, trees.first * categories, count, leaves, largest_exact(job.out.dtype)
    )


cdef void draw_range(int64_t row, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef Trees trees
    cdef Arena arena
    trees.job, trees.levels = run.job, levels_for(run.job.categories)
    cdef int64_t group = min(end - row, max(1, <int64_t>GROUP >> trees.levels))
    place_trees(&trees, group, &arena)
    if not arena.open():
        report(&run.verdict.first_bad, OUT_OF_MEMORY)
        return
    place_trees(&trees, group, &arena)
    while row < end and not may_stop(&run.verdict, row * run.job.categories):
        trees.first, trees.rows = row, min(group, end - row)
        report(&run.verdict.first_bad, draw_rows(&trees))
        row += group


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first element of the first bad row."""
    cdef Run run
    run.job, run.verdict = <const ElementwiseJob*>job, open_verdict(launch)
    cdef int64_t categories = run.job.categories
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count // categories, ceil_div(GRAIN, categories), draw_range, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"counts": exported(sample)}
