// The operations of lanes.h for AVX-512 (F, DQ, BW and VL). portable.h and four_lanes.h say what
// each does.
#pragma once

// Work that is bound by scattered loads gains nothing from wider vectors, and is done in halves.
namespace half {
#include "cpu/simd/avx2.h"
}

using half::match_four;
using half::matching_slots;

constexpr int LANES = 16;

#include "cpu/simd/vectors.h"

TMX_INLINE vint join_halves(half::vint low, half::vint high) {
  return vint(_mm512_inserti64x4(_mm512_castsi256_si512(__m256i(low)), __m256i(high), 1));
}

// Each operation that combines lanes first combines the two halves.
template <class Half, class Vector>
TMX_INLINE Half low_half(Vector x) {
  return Half(_mm512_castsi512_si256(__m512i(x)));
}

template <class Half, class Vector>
TMX_INLINE Half high_half(Vector x) {
  return Half(_mm512_extracti64x4_epi64(__m512i(x), 1));
}

TMX_INLINE vfloat mul_add(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
TMX_INLINE vdouble mul_add(vdouble a, vdouble b, vdouble c) { return _mm512_fmadd_pd(a, b, c); }
TMX_INLINE vfloat square_root(vfloat x) { return _mm512_sqrt_ps(x); }
TMX_INLINE vdouble square_root(vdouble x) { return _mm512_sqrt_pd(x); }
TMX_INLINE vfloat least(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }
TMX_INLINE vdouble least(vdouble a, vdouble b) { return _mm512_min_pd(a, b); }
TMX_INLINE vfloat greatest(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
TMX_INLINE vdouble greatest(vdouble a, vdouble b) { return _mm512_max_pd(a, b); }
TMX_INLINE vint greatest(vint a, vint b) { return vint(_mm512_max_epi32(__m512i(a), __m512i(b))); }
TMX_INLINE vuint least(vuint a, vuint b) { return vuint(_mm512_min_epu32(__m512i(a), __m512i(b))); }

constexpr int DOWNWARD = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
TMX_INLINE vfloat round_down(vfloat x) { return _mm512_roundscale_ps(x, DOWNWARD); }
TMX_INLINE vdouble round_down(vdouble x) { return _mm512_roundscale_pd(x, DOWNWARD); }

TMX_INLINE vint lane_numbers() {
  return vint{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

TMX_INLINE vdouble widened(half::vfloat x) { return _mm512_cvtps_pd(x); }
TMX_INLINE vdouble load_wide(const float* from) { return widened(half::load(from)); }

TMX_INLINE vword load_words(const int32_t* from) {
  return vword(_mm512_cvtepu32_epi64(load_as<__m256i>(from)));
}

TMX_INLINE vfloat load_bytes(const uint8_t* from) {
  return to_float(vint(_mm512_cvtepu8_epi32(load_as<__m128i>(from))));
}

TMX_INLINE int64_t widen_halves(const uint16_t* from, int64_t n, float* to) {
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) store(to + i, _mm512_cvtph_ps(load_as<__m256i>(from + i)));
  return i;
}

TMX_INLINE vdouble widened_sum(vfloat x) {
  return widened(low_half<half::vfloat>(x) + high_half<half::vfloat>(x));
}

TMX_INLINE uint32_t signs(vint x) { return _mm512_movepi32_mask(__m512i(x)); }
TMX_INLINE uint32_t signs(vdouble x) { return _mm512_movepi64_mask(__m512i(x)); }
TMX_INLINE uint32_t bits_at_least(vfloat a, vfloat b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}
TMX_INLINE bool all_negative(vint x) { return signs(x) == 0xffff; }
TMX_INLINE int count_negative(vint x) { return __builtin_popcount(signs(x)); }

TMX_INLINE int list_bits(uint64_t bits, uint32_t first, void* places) {
  const int count = __builtin_popcountll(bits);
  if (count <= 4) return half::list_bits(bits, first, places);
  uint32_t* to = static_cast<uint32_t*>(places);
  vuint numbers = first + vuint(lane_numbers());
  // Compressing into a register and then storing it: the form that stores is slow on AMD's Zen 4.
  for (int i = 0; i < 64; i += LANES, bits >>= LANES, numbers += LANES) {
    store(to, vuint(_mm512_maskz_compress_epi32(uint16_t(bits), __m512i(numbers))));
    to += __builtin_popcount(uint16_t(bits));
  }
  return count;
}

TMX_INLINE int64_t sum_of_lanes(vint x) {
  return half::sum_of_lanes(low_half<half::vint>(x)) + half::sum_of_lanes(high_half<half::vint>(x));
}

TMX_INLINE double sum_of_lanes(vdouble x) {
  return half::sum_of_lanes(low_half<half::vdouble>(x) + high_half<half::vdouble>(x));
}

TMX_INLINE float greatest_lane(vfloat x) {
  return half::greatest_lane(half::greatest(low_half<half::vfloat>(x), high_half<half::vfloat>(x)));
}

// Lane i is lane places[i] of `a` and `b` laid end to end.
template <class Vector>
TMX_INLINE vint permute(Vector a, Vector b, vint places) {
  return vint(_mm512_permutex2var_epi32(__m512i(a), __m512i(places), __m512i(b)));
}

TMX_INLINE vint low_words(vdouble a, vdouble b) { return permute(a, b, lane_numbers() * 2); }

// Moves x up by some 32-bit lanes, and fills the lowest with zeros.
template <class Vector>
TMX_INLINE Vector shift_lanes(Vector x, int lanes) {
  const __m512i from = __m512i(lane_numbers() - lanes);
  return Vector(_mm512_maskz_permutexvar_epi32(uint16_t(0xffff << lanes), from, __m512i(x)));
}

TMX_INLINE vdouble running_sum(vdouble x) {
  for (int lanes = 2; lanes < LANES; lanes *= 2) x += shift_lanes(x, lanes);
  return x;
}

TMX_INLINE vfloat running_sum(vfloat x) {
  for (int lanes = 1; lanes < LANES; lanes *= 2) x += shift_lanes(x, lanes);
  return x;
}

TMX_INLINE vint running_max(vint x) {
  for (int lanes = 1; lanes < LANES; lanes *= 2) x = greatest(x, shift_lanes(x, lanes));
  return x;
}

TMX_INLINE vint last_lane(vint x) {
  return vint(_mm512_permutexvar_epi32(_mm512_set1_epi32(LANES - 1), __m512i(x)));
}

TMX_INLINE vdouble last_lane(vdouble x) {
  return _mm512_permutexvar_pd(_mm512_set1_epi64(WIDE_LANES - 1), x);
}

TMX_INLINE void store_rounded(int32_t* to, vdouble x) {
  half::store(to, half::vint(_mm512_cvtpd_epi32(x)));
}

TMX_INLINE vint gather(const int32_t* from, const int32_t* places) {
  return join_halves(half::gather(from, places), half::gather(from, places + half::LANES));
}

TMX_INLINE vint count_below(const int32_t* values, const int32_t* starts, const int32_t* targets) {
  return join_halves(half::count_below(values, starts, targets),
                     half::count_below(values, starts + half::LANES, targets + half::LANES));
}

// In plain code: columns[c][row] = rows[row * stride + c]. Each vector is first given four whole
// rows, and two rounds of permutes then sort them by column.
TMX_INLINE void load_columns(const float* rows, int64_t stride, vfloat* columns) {
  const auto four_rows = [&](int first) {
    const auto row = [&](int i) { return _mm_loadu_ps(rows + (first + i) * stride); };
    const __m512 two = _mm512_insertf32x4(_mm512_castps128_ps512(row(0)), row(1), 1);
    return vfloat(_mm512_insertf32x4(_mm512_insertf32x4(two, row(2), 2), row(3), 3));
  };
  const vfloat a = four_rows(0), b = four_rows(4), c = four_rows(8), d = four_rows(12);
  const vint lane = lane_numbers();
  const vint two_columns = (lane & 7) * 4 + (lane >> 3), low_halves = lane + (lane & 8);
  for (int column = 0; column < 4; column += 2) {
    const vint upper = permute(a, b, two_columns + column);  // Of rows 0 to 7.
    const vint lower = permute(c, d, two_columns + column);
    columns[column] = vfloat(permute(upper, lower, low_halves));
    columns[column + 1] = vfloat(permute(upper, lower, low_halves + 8));
  }
}

// As in avx2.h, with the lanes holding blocks 0 to 7 in order.
using SetWord = vword;
constexpr int SET_BLOCKS = 8, SETS = 3, RUN_SETS = 5;

struct SetPair {
  SetWord low, high;
};

TMX_INLINE SetPair split(vword x) { return {x, x >> 32}; }

TMX_INLINE SetPair multiply_words(SetWord a, uint32_t b) {
  return split(vword(_mm512_mul_epu32(__m512i(a), _mm512_set1_epi64(b))));
}

template <class Number>
TMX_INLINE SetPair split_each(Number n) {
  return split(vword{n(0), n(1), n(2), n(3), n(4), n(5), n(6), n(7)});
}

TMX_INLINE SetPair split_consecutive(uint64_t first) {
  return split(first + vword{0, 1, 2, 3, 4, 5, 6, 7});
}

TMX_INLINE void store_set(const SetWord* set, int32_t* words) {
  const vint lane = lane_numbers();
  const vint pairs = (lane & 14) + (lane & 1) * LANES;  // 0, 16, 2, 18, ...
  const vint first = permute(set[0], set[1], pairs), last = permute(set[2], set[3], pairs);
  const vint blocks = (lane >> 2) * 2 + (lane & 1) + (lane & 2) * 8;  // 0, 1, 16, 17, 2, 3, ...
  store(words, permute(first, last, blocks));
  store(words + LANES, permute(first, last, blocks + 8));
}
