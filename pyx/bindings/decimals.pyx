"""Parses lines of decimal numbers, several times as fast as NumPy and with the same rounding."""
from cpython.conversion cimport PyOS_string_to_double
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint64_t

# Float64 holds these exactly, so one product or quotient with them is rounded correctly.
cdef double POWERS[23]
POWERS[:] = [float(10**power) for power in list(range(23))]


cdef inline const char* read_digits(const char* at, uint64_t* number) noexcept:
    while <unsigned char>(at[0] - c'0') < 10:
        number[0] = number[0] * 10 + (at[0] - c'0')
        at += 1
    return at


cdef inline const char* read_number(const char* start, double* out) except? NULL:
    """Where the number ends, or null if it is not one in the usual form. The text ends in NUL."""
    cdef uint64_t whole = 0, exponent = 0
    cdef const char* first = start + (start[0] == c'-') + (start[0] == c'+')
    cdef const char* at = read_digits(first, &whole)
    cdef int64_t digits = at - first, power = 0
    cdef char* end
    if at[0] == c'.':
        first = at + 1
        at = read_digits(first, &whole)
        digits, power = digits + (at - first), first - at
    if digits == 0:
        return NULL
    if at[0] | 32 == c'e':
        first = at + 1 + (at[1] == c'-') + (at[1] == c'+')
        at = read_digits(first, &exponent)
        if not 0 < at - first < 5:
            return NULL
        power += -<int64_t>exponent if (first - 1)[0] == c'-' else <int64_t>exponent
    if digits > 19 or whole >> 53 or not -22 <= power <= 22:
        out[0] = PyOS_string_to_double(start, &end, NULL)
    else:
        out[0] = whole / POWERS[-power] if power < 0 else whole * POWERS[power]
        out[0] *= 1 - 2 * <int>(start[0] == c'-')
    return at


def parse_rows(texts, char delimiter, double[:, ::1] out):
    """Fill a row of `out` from each text. False if any is not just so many usual numbers."""
    cdef Py_ssize_t row, column, size
    cdef const char* start
    cdef const char* at
    for row in range(min(len(texts), out.shape[0])):
        text = texts[row]
        at = start = PyUnicode_AsUTF8AndSize(text, &size)
        for column in range(out.shape[1]):
            if column and (at[0] != delimiter or not delimiter):
                return False
            at = read_number(at + (column > 0), &out[row, column])
            if at == NULL:
                return False
        while at[0] == c' ':
            at += 1
        if at != start + size:
            return False
    return True
