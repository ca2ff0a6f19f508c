"""Copies logits, perhaps onto themselves, with -inf for those that a bitmask or a cut drops."""
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint32_t

from logits.jobs cimport WORD_BITS, Cut


# Logits are worked in float64 if they are of that dtype, and else in float32.
ctypedef fused real:
    float
    double


cdef extern from "cpu/logit_lanes.h" namespace "tmx" nogil:
    cppclass Vector[T]:
        pass

    cppclass CutIn[T]:
        T logit
        int64_t last
        bint keeps(T value, int64_t index)

    CutIn[T] cut_for[T](const T* logits, Cut cut)
    bint allows(const uint32_t* words, int64_t category)
    int lanes_of(const void* values)
    Vector[T] load_vector[T](const T* source)
    Vector[T] load_chosen[T](const T* source, uint32_t bits)
    Vector[T] load_first[T](const T* source, int n)
    Vector[T] load_above[T](const T* source, T edge, bint ties)
    void load_columns(...)  # As in base/lanes.pxd, for either dtype.
    void store_vector "tmx::store"[T](T* target, Vector[T] x)


cdef inline void copy_allowed(
    const real* source, real* target, int64_t n, const uint32_t* words
) noexcept nogil:
    cdef int64_t i, lanes = lanes_of(source), whole = n - n % lanes
    for i from 0 <= i < whole by lanes:
        store_vector(
            target + i, load_chosen(source + i, words[i // WORD_BITS] >> i % WORD_BITS)
        )
    for i in range(whole, n):
        target[i] = source[i] if allows(words, i) else -INFINITY


cdef inline void copy_inside_cut(
    const real* source, real* target, int64_t first, int64_t n, Cut wide
) noexcept nogil:
    """For `n` categories from `first`."""
    cdef CutIn[real] cut = cut_for(source, wide)
    cdef int64_t i, lanes = lanes_of(source), tied = max(0, min(cut.last - first, n - 1) + 1)
    cdef int64_t before = tied - tied % lanes, after = n - (n - tied) // lanes * lanes
    for i from 0 <= i < before by lanes:
        store_vector(target + i, load_above(source + i, cut.logit, True))
    for i in range(before, after):
        target[i] = source[i] if cut.keeps(source[i], first + i) else -INFINITY
    for i from after <= i < n by lanes:
        store_vector(target + i, load_above(source + i, cut.logit, False))
