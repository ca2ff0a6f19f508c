"""The random bits of a race. The top byte of each head, its *lead*, has a stream of its own."""
from libc.stdint cimport int32_t, int64_t, uint8_t

from base.common cimport Keys, Ticket
from base.heads cimport fill_bytes, fill_words
from logits.rule cimport race_head, race_lead_stream


cdef inline const uint8_t* fill_leads(Ticket first, int64_t n, int32_t* words) noexcept nogil:
    """The top bytes of the heads of `n` draws of one key, somewhere in `words`."""
    return fill_bytes(race_lead_stream(first), first.number, n, words)


cdef inline void fill_race_heads(
    const Keys* keys, Ticket first, int64_t n, const uint8_t* leads, int32_t* heads
) noexcept nogil:
    cdef int64_t i
    fill_words(keys.heads(first), first.number, n, heads)
    for i in range(n):
        heads[i] = race_head(leads[i], heads[i])
