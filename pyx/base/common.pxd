"""The structures of csrc/ that every kernel uses."""
from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef extern from "base/philox.h" namespace "tmx" nogil:
    const int64_t ALL_GOOD
    enum:
        SPLIT
        FOLD_IN
        POISSON
        MULTINOMIAL
        RACE
        ALIAS
        DIRICHLET
        COUNTS
        BERNOULLI
        INTEGERS
        SHUFFLE
        CIPHER
        SEGMENT_RACE

    ctypedef struct Block "tmx::Block<uint32_t>":
        uint32_t word[4]

    cppclass Uniform:
        uint32_t head
        uint64_t extension
        bint is_upper()
        double from_nearer_end()

    cppclass Philox:
        Block block(uint64_t index)

    ctypedef struct Ticket:
        const uint64_t* key
        uint64_t number

    cppclass Keys:
        const uint64_t* data
        int64_t draws_per_key, draws_per_row, skipped
        int words, stream
        Ticket first_of(int64_t index)
        Ticket ticket(int64_t draw)
        Philox heads(Ticket of)
        Philox extensions(Ticket of)
        uint32_t head(int64_t draw)
        Uniform complete(int64_t draw, uint32_t head)

    Philox open_stream(const uint64_t* key, int stream)


cdef extern from "base/tensors.h" namespace "tmx" nogil:
    enum:
        MAX_DIMS
        F16
        BF16
        F32
        F64
        I8
        I16
        I32
        I64
        U8
        U16
        U32
        U64

    cppclass Strided:
        const void* data
        int dtype, dims
        int64_t count
        int64_t sizes[MAX_DIMS]
        int64_t strides[MAX_DIMS]
        int64_t offset(int64_t index)
        double real_at(int64_t index)
        int64_t integer_at(int64_t index)

    cppclass Input:
        Strided tensor
        double constant
        int64_t integer
        double at(int64_t element)

    cppclass Samples:
        void* data
        int dtype
        bint must_resolve
        int64_t count
        int64_t largest()
        Samples part(int64_t start, int64_t n)
        void store(int64_t index, int64_t sample)

    bint fits_float(int dtype)
    int64_t largest_exact(int dtype)
    int64_t ceil_div(int64_t a, int64_t b)
    float to_float32 "tmx::to_real<float>"(double x)


cdef extern from "base/key_rule.h" namespace "tmx" nogil:
    cppclass DeriveJob:
        Strided parents, data
        uint64_t* children
        int stream
        void derive(int64_t i)


cdef extern from "base/launch.h" namespace "tmx" nogil:
    ctypedef struct Launch:
        int device
        void* stream
        int64_t* first_bad
        void* scratch

    ctypedef const char* (*Entry)(const void* job, const Launch* launch) noexcept nogil
    ctypedef int64_t (*ScratchSize)(const void* job) noexcept nogil
