"""The jobs of the kernels that shuffle."""
from libc.stdint cimport int64_t, uint64_t

from base.common cimport Keys, Samples, Strided


cdef extern from "shuffles/segments_rule.h" namespace "tmx" nogil:
    enum:
        MOST_SHUFFLED
        MAX_PERMUTED_LOG2

    cppclass PermutationJob:
        Strided index
        Keys keys
        Samples out
        int64_t n
        int64_t place_of(int64_t given)

    cppclass SegmentsJob:
        Strided offsets, weights
        const uint64_t* keys
        int64_t segments, k, limit, total
        bint is_weighted, replacement
        int64_t* ends
        int64_t* work
        int64_t* places
        int64_t offset(int64_t i)
        bint is_valid(int64_t start, int64_t end)
        int64_t draws_from(int64_t available)
