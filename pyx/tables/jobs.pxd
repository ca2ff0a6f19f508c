"""The memory and the jobs of tables."""
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from base.common cimport Samples, Strided


cdef extern from "tables/slots.h" namespace "tmx" nogil:
    const uint64_t TABLE_LAYOUT, EMPTY, REMOVED, HEADER_TAGS, NO_ROW
    const int64_t MAX_PROBES
    enum:
        SLOTS
        PAYLOAD
        ROW
        PRESENCE
        BUILD
        REHASH
        INSERT
        REMOVE

    ctypedef struct Bucket:
        uint64_t tag[SLOTS]
        uint64_t payload[SLOTS]

    ctypedef struct Header:
        uint64_t layout, seed, size, crowded
        uint64_t present[2]
        uint64_t payload[2]

    uint64_t scrambled(uint64_t tag)
    int64_t place_among(uint64_t hash, int64_t places)

    cppclass Table:
        Header* header
        Bucket* buckets
        int64_t bucket_count
        int64_t home(uint64_t tag)
        int64_t after(int64_t bucket)

    cppclass Values:
        char* data
        int64_t width, count
        uint64_t load(int64_t i)
        void store(int64_t i, uint64_t payload)

    cppclass ChangeJob:
        Table table
        Strided keys
        Values values
        uint64_t seed
        int change
        uint64_t tag_of(int64_t key)
        uint64_t payload_of(int64_t i)

    cppclass LookupJob:
        Table table
        Strided keys
        int answer
        Values rows, fallback, out


cdef extern from "tables/keys.h" namespace "tmx" nogil:
    ctypedef struct Span:
        const uint8_t* data
        int64_t length

    cppclass Text:
        const uint8_t* data
        const void* offsets
        int64_t width, size, count
        bint wide
        bint is_given()
        const void* offset_address(int64_t i)
        int64_t offset(int64_t i)
        Span at(uint64_t i)

    cppclass IdentifyJob:
        Table table
        Text strings, stored
        uint64_t* out

    cppclass StringLookupJob:
        LookupJob lookup
        Text strings, stored

    cppclass KeyBatch:
        Text text
        Strided integers
        int64_t count
        uint64_t identity(int64_t i, uint64_t seed)
        bint are_equal(int64_t i, int64_t j)

    cppclass BucketJob:
        KeyBatch keys
        const uint8_t* needed
        uint64_t buckets
        uint64_t* out
        bint assign(int64_t i)

    cppclass CopyJob:
        const uint8_t* source
        const uint8_t* fallback
        const int64_t* starts
        const int64_t* offsets
        uint8_t* out
        int64_t count
        void copy(int64_t i)


cdef extern from "tables/distinct.h" namespace "tmx" nogil:
    const int64_t MOST_NUMBERED

    cppclass DistinctJob:
        KeyBatch keys
        uint64_t seed
        int64_t ranks
        bint wants_inverse
        int64_t* sizes
        int64_t* inverse
        int64_t* index
        int64_t* counts
        int64_t owner(uint64_t unseeded_identity)


cdef extern from "tables/sums.h" namespace "tmx" nogil:
    cppclass SumJob:
        Samples totals
        const void* values
        int64_t count, width
        const int64_t* numbers
        const int64_t* order
        const int64_t* ends
        void add_in_turn(const int64_t* places, int64_t n, int64_t begin, int64_t end)


cdef extern from "tables/updates.h" namespace "tmx" nogil:
    enum:
        ADAGRAD
        ROWWISE_ADAGRAD
        ADAM

    cppclass UpdateJob:
        int rule, dtype
        void* weight
        void* squares
        void* means
        const void* gradients
        const int64_t* rows
        int64_t count, width, weight_rows
        double step_size, eps, beta1, beta2
        bint maximize
        bint has_row(int64_t i)
        int64_t item_size()

    void update_alone(const UpdateJob& job, int64_t i)


cdef extern from "tables/embedding.h" namespace "tmx" nogil:
    const int64_t MOST_USES

    ctypedef struct Usage:
        uint32_t step, uses

    ctypedef struct Totals:
        uint64_t calls, shared

    cppclass RowsJob:
        Table table
        KeyBatch ids
        Strided identities
        Values rows
        int64_t own_rows, buckets
        int64_t* out
        Usage* usage
        Totals* totals
        const int64_t* times
        uint32_t step
        int64_t row_of(int64_t i, uint64_t payload)
        int64_t times_of(int64_t i)
