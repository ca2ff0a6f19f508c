"""The normal quantiles of a tile's uniform numbers, in float64 lanes."""
from libc.stdint cimport int32_t, int64_t, uint64_t

from base.heads cimport PADDED_TILE, signed_ends
from base.lanes cimport (WIDE_LANES, doubles, first_bits, list_bits, load_wide, signs, store,
                         vdouble)


cdef extern from "elementwise/rule.h" namespace "tmx" nogil:
    const double CENTRAL_LIMIT

    vdouble central_quantile(vdouble centre)
    vdouble tail_depth(vdouble q)
    vdouble outer_quantile(vdouble depth)
    vdouble magnitude(vdouble x)
    vdouble times_sign(vdouble x, vdouble sign)
    vdouble unless_near_end(vdouble end, vdouble x, double near)


cdef inline void quantiles_at(const double* ends, int64_t n, double near, double* w) noexcept nogil:
    """From each number's distance to the nearer end, which is negative in the lower half.

    A quantile is NaN if that distance is `near` or less. The tails, which few draws reach, are
    packed and worked by themselves.
    """
    cdef double tails[PADDED_TILE]
    cdef double outer[PADDED_TILE]
    cdef int32_t places[PADDED_TILE]
    cdef int64_t first, i, last, found = 0
    cdef uint64_t in_tail
    cdef vdouble end, centre
    for first from 0 <= first < n by 64:
        in_tail, last = 0, min(n, first + 64)
        for i from first <= i < last by WIDE_LANES:
            end = load_wide(ends + i)
            centre = doubles(0.5) - magnitude(end)
            store(w + i, times_sign(central_quantile(centre), end))
            in_tail |= <uint64_t>signs(doubles(CENTRAL_LIMIT) - centre) << (i & 63)
        found += list_bits(in_tail & first_bits(n - first), first, places + found)
    for i in range(found):
        tails[i] = ends[places[i]]
    store(tails + found, doubles(0.01))
    for i from 0 <= i < found by WIDE_LANES:
        store(outer + i, tail_depth(magnitude(load_wide(tails + i))))
    for i from 0 <= i < found by WIDE_LANES:
        end = load_wide(tails + i)
        centre = times_sign(outer_quantile(load_wide(outer + i)), end)
        store(outer + i, unless_near_end(end, centre, near))
    for i in range(found):
        w[places[i]] = outer[i]


cdef inline void normal_quantiles(
    const int32_t* heads, const uint64_t* extensions, int64_t n, double* w
) noexcept nogil:
    """`heads` and `extensions` are readable to a multiple of WIDE_LANES."""
    cdef double ends[PADDED_TILE]
    cdef int64_t i
    for i from 0 <= i < n by WIDE_LANES:
        store(ends + i, signed_ends(heads + i, extensions + i))
    quantiles_at(ends, n, 0, w)
