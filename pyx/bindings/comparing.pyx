"""Orders and compares packed strings by their bytes, and compares a digest."""
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcmp
from libcpp.algorithm cimport sort
from libcpp.pair cimport pair
from libcpp.vector cimport vector

# A string's word at some depth, and its row.
ctypedef pair[uint64_t, int64_t] Item

from bindings.views cimport ExchangeApi, View, describe, find_exchange_api

cdef const ExchangeApi* exchange = find_exchange_api()


cdef enum:
    STEP = 7  # The bytes in a word.
    FEW = 48  # A comparison sort takes over from the radix sort at this many items.


cdef struct Range:
    int64_t begin, end, depth


cdef int check(const uint8_t[::1] data, const int64_t[::1] offsets) except -1:
    cdef int64_t i
    for i in range(offsets.shape[0] - 1):
        if not 0 <= offsets[i] <= offsets[i + 1] <= data.shape[0]:
            raise ValueError(f"Strings: the offsets of string {i} are damaged.")
    return 0


cdef inline uint64_t word_of(const uint8_t* text, int64_t length) noexcept:
    """The first STEP bytes, and then the length up to STEP + 1. Words sort as their strings do."""
    cdef uint64_t word = min(length, STEP + 1)
    cdef int64_t i
    for i in range(min(length, STEP)):
        word |= <uint64_t>text[i] << (56 - 8 * i)
    return word


cdef void sort_words(Item* items, Item* spare, int64_t n, int shift) noexcept:
    """By the byte at `shift` and those below it. Equal words keep their order."""
    cdef int64_t ends[256]
    cdef int64_t i, begin = 0
    cdef int digit
    if n <= FEW:
        sort(items, items + n)
        return
    for digit in range(256):
        ends[digit] = 0
    for i in range(n):
        ends[(items[i].first >> shift) & 255] += 1
    for digit in range(256):
        ends[digit], begin = begin, begin + ends[digit]
    for i in range(n):
        digit = (items[i].first >> shift) & 255
        spare[ends[digit]] = items[i]
        ends[digit] += 1
    for i in range(n):
        items[i] = spare[i]
    begin = 0
    for digit in range(256 if shift else 0):
        if ends[digit] - begin > 1:
            sort_words(items + begin, spare, ends[digit] - begin, shift - 8)
        begin = ends[digit]


def ascending(const uint8_t[::1] data, const int64_t[::1] offsets, int64_t[::1] order):
    """Fill `order` with the rows, sorted. Those with equal words are sorted by their next ones."""
    cdef int64_t n = offsets.shape[0] - 1, i, tie, start
    cdef vector[Item] items, spare
    cdef vector[Range] left
    cdef Range now
    cdef const uint8_t* text = &data[0] if data.shape[0] else NULL
    check(data, offsets)
    items.resize(n)
    spare.resize(n)
    for i in range(n):
        items[i].second = i
    left.push_back(Range(0, n, 0))
    while not left.empty():
        now = left.back()
        left.pop_back()
        for i in range(now.begin, now.end):
            start = offsets[items[i].second] + now.depth
            items[i].first = word_of(text + start, offsets[items[i].second + 1] - start)
        sort_words(items.data() + now.begin, spare.data(), now.end - now.begin, 56)
        tie = now.begin
        for i in range(now.begin + 1, now.end + 1):
            if i == now.end or items[i].first != items[tie].first:
                if i - tie > 1 and items[tie].first & 255 > STEP:
                    left.push_back(Range(tie, i, now.depth + STEP))
                tie = i
    for i in range(n):
        order[i] = items[i].second


def equal(
    const uint8_t[::1] a, const int64_t[::1] a_offsets,
    const uint8_t[::1] b, const int64_t[::1] b_offsets, uint8_t[::1] out,
):
    """For each row of `out`, whether the two strings are equal."""
    cdef int64_t i, length
    check(a, a_offsets)
    check(b, b_offsets)
    for i in range(min(out.shape[0], a_offsets.shape[0] - 1, b_offsets.shape[0] - 1)):
        length = a_offsets[i + 1] - a_offsets[i]
        out[i] = length == b_offsets[i + 1] - b_offsets[i] and (
            length == 0 or memcmp(&a[a_offsets[i]], &b[b_offsets[i]], length) == 0
        )


def holds_bytes(tensor, list expected):
    """Whether a vector of bytes on the CPU has these values."""
    cdef View view
    cdef Py_ssize_t i
    describe(exchange, tensor, &view)
    if view.dims != 1 or view.sizes[0] != len(expected) or view.bits != 8 or view.data == NULL:
        return False
    for i in range(len(expected)):
        if (<uint8_t*>view.data)[i * view.strides[0]] != <uint8_t>expected[i]:
            return False
    return True
