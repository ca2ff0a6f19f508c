"""The vector types of csrc/cpu/lanes.h. A comparison gives -1 in the lanes where it holds."""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t


cdef extern from "cpu/lanes.h" namespace "tmx" nogil:
    enum:
        LANES
        WIDE_LANES

    cppclass vint:
        vint operator+(vint)
        vint operator-(vint)
        vint operator&(vint)
        vint operator|(vint)
        vint operator^(vint)
        vint operator~()
        vint operator-()
        int32_t operator[](int)

    cppclass vfloat:
        vfloat operator+(vfloat)
        vfloat operator-(vfloat)
        vfloat operator*(vfloat)
        vfloat operator/(vfloat)
        float operator[](int)

    cppclass vdouble:
        vdouble operator+(vdouble)
        vdouble operator-(vdouble)
        vdouble operator*(vdouble)
        vdouble operator-()
        double operator[](int)

    vint ints(int32_t x)
    vfloat floats(float x)
    vdouble doubles(double x)
    vint load_ints "tmx::load"(const int32_t* source)
    vfloat load_floats "tmx::load"(const float* source)
    vdouble load_wide(const double* source)
    vdouble load_widened "tmx::load_wide"(const float* source)
    vfloat load_bytes(const uint8_t* source)
    vint lane_numbers()
    vint gather(const int32_t* source, const int32_t* places)
    vint count_below(const int32_t* values, const int32_t* starts, const int32_t* targets)
    void store(int32_t* target, vint x)
    void store(float* target, vfloat x)
    void store(double* target, vdouble x)
    void store_rounded(int32_t* target, vdouble x)
    void load_columns(const float* rows, int64_t stride, vfloat* columns)

    vfloat mul_add(vfloat a, vfloat b, vfloat c)
    vint bits_of(vfloat x)
    vint below(vint a, vint b)
    vint below(vfloat a, vfloat b)
    vint equal(vfloat a, vfloat b)
    vint at_least(vfloat a, vfloat b)
    vint at_least(vdouble a, vdouble b)
    vdouble round_down(vdouble x)
    vfloat only(vint holds, vfloat x)
    vint count_where(vint holds, vint counts)
    vfloat choose(vint lanes, vfloat a, vfloat b)
    vint to_int(vfloat x)
    vfloat to_float(vint x)
    vint low_words(vdouble a, vdouble b)
    vint shift_right(vint x, int bits)
    vint least(vint a, vint b)
    vint least_unsigned(vint a, vint b)
    vfloat least(vfloat a, vfloat b)
    vdouble least(vdouble a, vdouble b)
    vint greatest(vint a, vint b)
    vfloat greatest(vfloat a, vfloat b)
    vdouble greatest(vdouble a, vdouble b)
    float greatest_lane(vfloat x)

    bint all_negative(vint x)
    int count_negative(vint x)
    uint32_t signs(vint x)
    uint32_t signs(vdouble x)
    uint32_t bits_at_least(vfloat a, vfloat b)
    double sum_of_lanes(vdouble x)
    int64_t sum_of_lanes(vint x)
    vdouble widened_sum(vfloat x)
    vdouble running_sum(vdouble x)
    vfloat running_sum(vfloat x)
    vint running_max(vint x)
    vdouble last_lane(vdouble x)
    vint last_lane(vint x)

    uint32_t matching_slots(const uint64_t* tags, uint64_t tag)
    uint32_t match_four(
        const uint64_t** buckets, const uint64_t* tags, uint64_t missing, bint presence,
        uint64_t* payloads,
    )
    int list_bits(uint64_t bits, uint32_t first, void* places)
    uint64_t first_bits(int64_t n)
    void prefetch_far(const void* address)
    int lowest_bit(uint64_t mask)
    void prefetch(const void* address)
    void prefetch_floats(const float* first, int n)

    # For what a loop assumes of sizes that depend on LANES.
    void assert_when_compiled "static_assert"(bint condition)
