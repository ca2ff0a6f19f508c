"""Validates a tensor on the CPU in one pass. torch's constraints make a tensor for each test."""
from libc.stdint cimport int64_t

from base.common cimport F32, F64, I64
from bindings.views cimport (DLPACK_CPU, ExchangeApi, View, check_extent, describe, dtype_of,
                             find_exchange_api, product)

cdef const ExchangeApi* exchange = find_exchange_api()

cdef enum:
    WIDTH = 128

ctypedef fused Real:
    float
    double


cdef bint holds_for_floats(
    const Real* x, int64_t n, Real low, Real high, Real excluded, bint whole
) noexcept nogil:
    cdef Real ones = 2.0**23 if Real is float else 2.0**52  # From it on, all numbers are whole.
    cdef Real faults[WIDTH]  # An array of the same type, which the compiler works in vectors.
    cdef Real own
    cdef int64_t first, i
    for i in range(WIDTH):
        faults[i] = 0
    for first from 0 <= first < n by WIDTH:
        for i in range(min(WIDTH, n - first)):
            own = x[first + i]
            faults[i] = faults[i] if (own >= low) & (own <= high) & (own != excluded) else 1
        for i in range(min(WIDTH, n - first) if whole else 0):
            own = min(x[first + i], ones)
            faults[i] = faults[i] if (own + ones) - ones == own else 1
    for i in range(min(WIDTH, n)):
        if faults[i]:
            return False
    return True


cdef bint holds_for_integers(const int64_t* x, int64_t n) noexcept nogil:
    cdef int64_t i, signs = 0
    for i in range(n):
        signs |= x[i]
    return signs >= 0


def lies_between(tensor, double low, double high, double excluded, bint whole):
    """Whether each element is from `low` to `high`, not `excluded`, and if asked whole.

    False may also mean that it cannot tell, as for a rarer dtype or wide strides.
    """
    cdef View view
    cdef int64_t extent = 1
    cdef int dim
    try:
        describe(exchange, tensor, &view)
    except (RuntimeError, BufferError):  # It is sparse, nested or quantized.
        return False
    cdef int dtype = dtype_of(&view) if view.kind <= 2 else -1
    for dim in range(view.dims):
        extent += (view.sizes[dim] - 1) * view.strides[dim]
    # It reads all that lies between the elements too.
    if view.device_type != DLPACK_CPU or not 0 < extent <= 4 * product(view.sizes, 0, view.dims):
        return False
    check_extent(tensor, view.data, extent, view.bits // 8)
    if dtype == F32:
        return holds_for_floats[float](<float*>view.data, extent, low, high, excluded, whole)
    if dtype == F64:
        return holds_for_floats[double](<double*>view.data, extent, low, high, excluded, whole)
    return dtype == I64 and whole and holds_for_integers(<int64_t*>view.data, extent)
