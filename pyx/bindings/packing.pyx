"""Between lists of Python strings and Arrow's layout."""
from cpython.bytearray cimport (PyByteArray_AS_STRING, PyByteArray_FromStringAndSize,
                                PyByteArray_Resize)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.list cimport PyList_GET_ITEM
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_DecodeUTF8, PyUnicode_GET_LENGTH
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy


cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)
    void prefetch "__builtin_prefetch"(const void* address)
    ctypedef unsigned long long uint128 "unsigned __int128"


cdef enum:
    AHEAD = 16  # How many items early a string is prefetched.


def pack(list items):
    """Return buffers of data and of int64 offsets, or the index of an item that is no string."""
    cdef bytearray data = PyByteArray_FromStringAndSize(NULL, 0)
    cdef bytearray offsets = PyByteArray_FromStringAndSize(NULL, 8 * (len(items) + 1))
    (<int64_t*>PyByteArray_AS_STRING(offsets))[0] = 0
    cdef int64_t bad = write_strings(items, data, <int64_t*>PyByteArray_AS_STRING(offsets))
    return (data, offsets) if bad < 0 else bad


def pack_onto(bytearray data not None, bytearray offsets not None, list items not None):
    """Append to buffers from `pack`. If an item is no string, append none and return False."""
    cdef int64_t size = len(data), end = len(offsets)
    PyByteArray_Resize(offsets, end + 8 * len(items))
    if write_strings(items, data, <int64_t*>(PyByteArray_AS_STRING(offsets) + end) - 1) < 0:
        return True
    PyByteArray_Resize(data, size)
    PyByteArray_Resize(offsets, end)
    return False


cdef int64_t write_strings(list items, bytearray data, int64_t* offsets) except -2:
    """Append to `data`, and write where each ends from offsets[1] on. Return -1, or a bad index."""
    cdef int64_t n = len(items), i, length, size = len(data), capacity = size + 8 * n + 64
    cdef const char* source
    cdef uint128 short_string  # A copy of varying length would mispredict its branches.
    PyByteArray_Resize(data, capacity)
    for i in range(n):
        if len(items) != n:  # Encoding can run Python code, and so other threads.
            raise RuntimeError("The list of strings changed size while it was being packed.")
        if i + AHEAD < n:
            # An object's header and its first characters may lie in two cache lines.
            prefetch(PyList_GET_ITEM(items, i + AHEAD))
            prefetch(<char*>PyList_GET_ITEM(items, i + AHEAD) + 56)
        item = items[i]
        if isinstance(item, str) and PyUnicode_IS_COMPACT_ASCII(item):
            source, length = <const char*>PyUnicode_DATA(item), PyUnicode_GET_LENGTH(item)
        else:
            if isinstance(item, str):
                try:
                    item = str.encode(item, "utf-8", "surrogateescape")
                except UnicodeEncodeError:
                    return i
            elif not isinstance(item, bytes):
                return i
            source, length = PyBytes_AS_STRING(item), len(item)
        if size + length + 16 > capacity:
            capacity = 3 * (size + length) // 2 + 16
            PyByteArray_Resize(data, capacity)
        if length < 16:
            # These bytes end with the string's final 0, and start in its object's header.
            memcpy(&short_string, source + length - 15, 16)
            short_string >>= 8 * (15 - length)
            memcpy(PyByteArray_AS_STRING(data) + size, &short_string, 16)
        else:
            memcpy(PyByteArray_AS_STRING(data) + size, source, length)
        size += length
        offsets[i + 1] = size
    PyByteArray_Resize(data, size)
    return -1


def unpack(const uint8_t[::1] data, const int64_t[::1] offsets, bint decode):
    """A list of `str`, or of `bytes`."""
    cdef list items = []
    cdef int64_t i, begin, end
    cdef const char* first = ""
    if data.shape[0]:
        first = <const char*>&data[0]
    for i in range(offsets.shape[0] - 1):
        begin, end = offsets[i], offsets[i + 1]
        if not 0 <= begin <= end <= data.shape[0]:
            raise ValueError(
                f"Strings: string {i} runs from offset {begin} to {end}, in {data.shape[0]} bytes."
            )
        if decode:
            items.append(PyUnicode_DecodeUTF8(first + begin, end - begin, "surrogateescape"))
        else:
            items.append(PyBytes_FromStringAndSize(first + begin, end - begin))
    return items
