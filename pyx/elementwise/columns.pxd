"""One input of an elementwise kernel, read a tile at a time."""
from libc.stdint cimport int64_t

from base.common cimport Input, ceil_div, fits_float
from base.heads cimport PADDED_TILE
from base.lanes cimport LANES, assert_when_compiled
from base.runtime cimport read_tile


cdef extern from "elementwise/rule.h" namespace "tmx" nogil:
    ctypedef struct NarrowParameter "tmx::Parameter<float>":
        float value, residue

    NarrowParameter narrow_parameter "tmx::parameter_of<float>"(double x)


cdef extern from "cpu/convert.h" namespace "tmx" nogil:
    enum:
        ZERO_COUNT
    const float* ZEROS


cdef struct Column:
    # A constant is written once. The first tile of a range is its longest.
    const Input* source
    float narrow[PADDED_TILE]
    float residues[PADDED_TILE]
    double wide[PADDED_TILE]
    bint has_narrow, has_wide


cdef inline void open_column(Column* column, const Input* source) noexcept nogil:
    column.source, column.has_narrow, column.has_wide = source, False, False


cdef inline bint is_constant(const Input* source) noexcept nogil:
    return source.tensor.data == NULL or (source.tensor.dims == 1 and source.tensor.strides[0] == 0)


cdef inline bint is_constant_over(const Input* source, int64_t start, int64_t n) noexcept nogil:
    """As a parameter is that is repeated for a row of draws."""
    if is_constant(source):
        return True
    cdef int64_t run = source.tensor.sizes[0]
    return source.tensor.strides[0] == 0 and start % run + n <= run


cdef inline int64_t in_vectors(int64_t n) noexcept nogil:
    return ceil_div(n, LANES) * LANES


cdef inline const double* read_wide(Column* column, int64_t start, int64_t n) noexcept nogil:
    cdef int64_t i
    cdef double constant
    if not is_constant(column.source):
        return read_tile[double](&column.source.tensor, start, n, in_vectors(n), column.wide)
    if not column.has_wide:
        constant = column.source.at(0)
        for i in range(in_vectors(n)):
            column.wide[i] = constant
        column.has_wide = True
    return column.wide


cdef inline const float* read_rounded(Column* column, int64_t start, int64_t n) noexcept nogil:
    cdef int64_t i
    cdef float constant
    if not is_constant(column.source):
        return read_tile[float](&column.source.tensor, start, n, in_vectors(n), column.narrow)
    if not column.has_narrow:
        constant = column.source.at(0)
        for i in range(in_vectors(n)):
            column.narrow[i] = constant
        column.has_narrow = True
    return column.narrow


cdef inline const float* no_residues() noexcept nogil:
    assert_when_compiled(PADDED_TILE <= <int>ZERO_COUNT)
    return ZEROS


cdef inline bint has_residues(const Input* source) noexcept nogil:
    return is_constant(source) or not fits_float(source.tensor.dtype)


cdef inline const float* read_narrow(Column* column, int64_t start, int64_t n) noexcept nogil:
    """If the input `has_residues`, this writes those too."""
    cdef int64_t i
    cdef const double* wide
    cdef NarrowParameter parameter
    if not has_residues(column.source):
        return read_rounded(column, start, n)
    if not column.has_narrow:
        wide = read_wide(column, start, n)
        for i in range(in_vectors(n)):
            parameter = narrow_parameter(wide[i])
            column.narrow[i], column.residues[i] = parameter.value, parameter.residue
        column.has_narrow = is_constant(column.source)
    return column.narrow
