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
    cdef int64_t n = len(items)
    cdef bytearray data = PyByteArray_FromStringAndSize(NULL, 0)
    cdef bytearray offsets = PyByteArray_FromStringAndSize(NULL, 8 * (n + 1))
    cdef int64_t* ends = <int64_t*>PyByteArray_AS_STRING(offsets)
    ends[0] = 0
    cdef int64_t bad = write_strings(items, n, data, ends)
    if bad >= 0:
        return bad
    PyByteArray_Resize(data, ends[n])
    return data, offsets


cdef class TextBuffer:
    """Packs small batches of strings end to end."""

    cdef bytearray data, offsets  # Both have room to spare.
    cdef int64_t count

    def __cinit__(self):
        self.data, self.offsets = pack([])

    def __len__(self):
        return self.count

    def add(self, batch):
        """Append a list or tuple of strings. For anything else, append nothing and return False."""
        if type(batch) is not list and type(batch) is not tuple:
            return False
        cdef list items = batch if type(batch) is list else list(batch)
        cdef int64_t n = len(items)
        reserve(self.offsets, 8 * (self.count + n + 1))
        cdef int64_t* ends = <int64_t*>PyByteArray_AS_STRING(self.offsets) + self.count
        if write_strings(items, n, self.data, ends) >= 0:
            return False
        self.count += n
        return True

    def contents(self):
        """As `pack` gives them. They share its memory, so nothing may be added afterwards."""
        PyByteArray_Resize(self.data, (<int64_t*>PyByteArray_AS_STRING(self.offsets))[self.count])
        PyByteArray_Resize(self.offsets, 8 * (self.count + 1))
        return self.data, self.offsets


cdef inline int reserve(bytearray buffer, int64_t size) except -1:
    """Left to itself, a bytearray grows by an eighth, and so is copied many times over."""
    if size > len(buffer):
        PyByteArray_Resize(buffer, max(size, 2 * len(buffer)))
    return 0


cdef int64_t write_strings(list items, int64_t n, bytearray data, int64_t* offsets) except -2:
    """Write from offsets[0] on, and note where each string ends. Return -1, or a bad index."""
    cdef int64_t i, length, size = offsets[0]
    cdef const char* source
    cdef uint128 short_string  # A copy of varying length would mispredict its branches.
    reserve(data, size + 8 * n + 64)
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
        reserve(data, size + length + 16)
        if length < 16:
            # These bytes end with the string's final 0, and start in its object's header.
            memcpy(&short_string, source + length - 15, 16)
            short_string >>= 8 * (15 - length)
            memcpy(PyByteArray_AS_STRING(data) + size, &short_string, 16)
        else:
            memcpy(PyByteArray_AS_STRING(data) + size, source, length)
        size += length
        offsets[i + 1] = size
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
