"""The CPU kernel of every formula in csrc/elementwise/formulas.h.

A tile is worked in float32 if that is allowed. The elements of which that is not sure are packed,
and worked again in float64.
"""
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from base.common cimport ALL_GOOD, F32, Launch
from base.heads cimport PADDED_TILE, TILE, list_negative
from base.lanes cimport LANES
from base.runtime cimport deliver, exported, parallel_for, prefer_huge_pages
from elementwise.columns cimport Column, open_column, read_rounded, read_wide
from elementwise.jobs cimport MAX_INPUTS, MAX_OUTPUTS, FormulaJob


cdef extern from "cpu/formula_lanes.h" namespace "tmx" nogil:
    ctypedef struct FormulaTile:
        const void* inputs[MAX_INPUTS]
        void* outputs[MAX_OUTPUTS]
        int32_t* doubts
        int64_t n

    cppclass FormulaInLanes:
        int inputs, outputs
        bint has_float32
        void in_float32(const FormulaJob* job, const FormulaTile* tile)
        void in_float64(const FormulaJob* job, const FormulaTile* tile)

    FormulaInLanes formula_in_lanes(int place)


cdef enum:
    GRAIN = 16384


cdef struct Work:
    const FormulaJob* job
    FormulaInLanes formula
    Column columns[MAX_INPUTS]
    double results[MAX_OUTPUTS][PADDED_TILE]


cdef int64_t in_float32(Work* work, int64_t start, int64_t n, int32_t* pending) noexcept nogil:
    """List and count the elements that need float64."""
    cdef int32_t doubts[PADDED_TILE]
    cdef FormulaTile tile
    cdef int j
    tile.doubts, tile.n = doubts, n
    for j in range(work.formula.inputs):
        tile.inputs[j] = read_rounded(&work.columns[j], start, n)
    for j in range(work.formula.outputs):
        tile.outputs[j] = work.results[j]
        if work.job.outputs[j] and n % LANES == 0:
            tile.outputs[j] = <float*>work.job.outputs[j] + start
    work.formula.in_float32(work.job, &tile)
    for j in range(work.formula.outputs):
        if work.job.outputs[j] and n % LANES:
            memcpy(<float*>work.job.outputs[j] + start, work.results[j], 4 * n)
    return list_negative(doubts, n, pending)


cdef void in_float64(
    Work* work, int64_t start, int64_t n, const int32_t* places, int64_t count
) noexcept nogil:
    """For the `count` elements at `places` in the tile, which are not read if that is all `n`."""
    cdef double packed[MAX_INPUTS][PADDED_TILE]
    cdef const double* whole
    cdef float* narrow
    cdef FormulaTile tile
    cdef int64_t i
    cdef int j
    for j in range(work.formula.inputs):
        tile.inputs[j] = whole = read_wide(&work.columns[j], start, n)
        if count < n:
            for i in range(count):
                packed[j][i] = whole[places[i]]
            memset(&packed[j][count], 0, 8 * LANES)
            tile.inputs[j] = packed[j]
    for j in range(MAX_OUTPUTS):
        tile.outputs[j] = work.results[j]
    tile.n = count
    work.formula.in_float64(work.job, &tile)
    for j in range(work.formula.outputs):
        if work.job.outputs[j] == NULL:
            continue
        if work.job.dtype != F32:
            memcpy(<double*>work.job.outputs[j] + start, work.results[j], 8 * n)
            continue
        narrow = <float*>work.job.outputs[j] + start
        for i in range(count):
            narrow[places[i] if count < n else i] = work.results[j][i]


cdef void apply_to_range(int64_t start, int64_t end, void* job) noexcept nogil:
    cdef Work work
    cdef int32_t pending[PADDED_TILE]
    cdef int64_t n, count
    cdef int j
    work.job = <const FormulaJob*>job
    work.formula = formula_in_lanes(work.job.formula)
    for j in range(work.formula.inputs):
        open_column(&work.columns[j], &work.job.inputs[j])
    while start < end:
        count = n = min(TILE, end - start)
        if work.job.dtype == F32 and work.formula.has_float32:
            count = in_float32(&work, start, n, pending)
        if count:
            in_float64(&work, start, n, pending, count)
        start += n


cdef const char* apply(const void* address, const Launch* launch) noexcept nogil:
    cdef const FormulaJob* job = <const FormulaJob*>address
    cdef int j
    for j in range(MAX_OUTPUTS):
        if job.outputs[j]:
            prefer_huge_pages(job.outputs[j], job.count * (4 if job.dtype == F32 else 8))
    parallel_for(job.count, GRAIN, apply_to_range, <void*>job)
    return deliver(ALL_GOOD, launch)


ENTRIES = {"formula": exported(apply)}
