// The operations of lanes.h for AVX2 with FMA. portable.h and four_lanes.h say what each does.
#pragma once

constexpr int LANES = 8;

#include "cpu/simd/vectors.h"

TMX_INLINE vfloat mul_add(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
TMX_INLINE vdouble mul_add(vdouble a, vdouble b, vdouble c) { return _mm256_fmadd_pd(a, b, c); }
TMX_INLINE vfloat square_root(vfloat x) { return _mm256_sqrt_ps(x); }
TMX_INLINE vfloat round_down(vfloat x) { return _mm256_floor_ps(x); }
TMX_INLINE vfloat least(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
TMX_INLINE vdouble least(vdouble a, vdouble b) { return _mm256_min_pd(a, b); }
TMX_INLINE vfloat greatest(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
TMX_INLINE vdouble greatest(vdouble a, vdouble b) { return _mm256_max_pd(a, b); }
TMX_INLINE vint greatest(vint a, vint b) { return vint(_mm256_max_epi32(__m256i(a), __m256i(b))); }
TMX_INLINE vuint least(vuint a, vuint b) { return vuint(_mm256_min_epu32(__m256i(a), __m256i(b))); }
TMX_INLINE vdouble load_wide(const float* from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }

TMX_INLINE vdouble square_root(vdouble x) { return _mm256_sqrt_pd(x); }
TMX_INLINE vdouble round_down(vdouble x) { return _mm256_floor_pd(x); }
TMX_INLINE vint lane_numbers() { return vint{0, 1, 2, 3, 4, 5, 6, 7}; }

TMX_INLINE vword load_words(const int32_t* from) {
  return vword(_mm256_cvtepu32_epi64(load_as<__m128i>(from)));
}

TMX_INLINE vfloat load_bytes(const uint8_t* from) {
  return to_float(vint(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))));
}

TMX_INLINE int64_t widen_halves(const uint16_t* from, int64_t n, float* to) {
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) store(to + i, _mm256_cvtph_ps(load_as<__m128i>(from + i)));
  return i;
}

TMX_INLINE vdouble widened_sum(vfloat x) {
  return _mm256_cvtps_pd(_mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1));
}

TMX_INLINE uint32_t signs(vint x) { return _mm256_movemask_ps(__m256(x)); }
TMX_INLINE uint32_t signs(vdouble x) { return _mm256_movemask_pd(x); }
TMX_INLINE uint32_t bits_at_least(vfloat a, vfloat b) { return signs(a >= b); }
TMX_INLINE bool all_negative(vint x) { return signs(x) == 0xff; }
TMX_INLINE int count_negative(vint x) { return __builtin_popcount(signs(x)); }

// For each byte, the places of its set bits, one to a byte from the lowest: 0b10110 has 0x040201.
struct BitPlaces {
  uint64_t of[256] = {};

  constexpr BitPlaces() {
    for (int bits = 0; bits < 256; ++bits) {
      for (int place = 7; place >= 0; --place) {
        if (bits >> place & 1) of[bits] = of[bits] << 8 | place;
      }
    }
  }
};

TMX_INLINE int list_bits(uint64_t bits, uint32_t first, void* places) {
  static constexpr BitPlaces table;
  const int count = __builtin_popcountll(bits);
  uint32_t* to = static_cast<uint32_t*>(places);
  // Both ways write past `count` rather than branch on it. Later writes cover the excess.
  if (count <= 4) {
    for (int i = 0; i < 4; ++i, bits &= bits - 1) to[i] = first + uint32_t(_tzcnt_u64(bits));
    return count;
  }
  vuint base = first + vuint{};
  for (int byte = 0; byte < 8; ++byte, bits >>= 8, base += 8) {
    store(to, base + vuint(_mm256_cvtepu8_epi32(_mm_loadu_si64(table.of + (bits & 255)))));
    to += __builtin_popcount(bits & 255);
  }
  return count;
}

TMX_INLINE int64_t sum_of_lanes(vint x) {
  const __m256i four = _mm256_cvtepi32_epi64(_mm256_castsi256_si128(__m256i(x))) +
                       _mm256_cvtepi32_epi64(_mm256_extracti128_si256(__m256i(x), 1));
  const __m128i two = _mm256_castsi256_si128(four) + _mm256_extracti128_si256(four, 1);
  return two[0] + two[1];
}

TMX_INLINE double sum_of_lanes(vdouble x) {
  const __m128d pair = _mm256_castpd256_pd128(x) + _mm256_extractf128_pd(x, 1);
  return pair[0] + pair[1];
}

TMX_INLINE float greatest_lane(vfloat x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

TMX_INLINE vint low_words(vdouble a, vdouble b) {
  // The shuffle works within halves and gives a0 a1 b0 b1 a2 a3 b2 b3. Then the middle pairs swap.
  const vfloat mixed = _mm256_shuffle_ps(vfloat(a), vfloat(b), 0x88);
  return vint(_mm256_permute4x64_pd(vdouble(mixed), 0xd8));
}

// In plain code: for (i = 1; i < n; ++i) x[i] += x[i - 1]. Shifts work within each half of a
// vector, so these three scan the halves, and then bring the end of the lower into the upper.
TMX_INLINE vdouble running_sum(vdouble x) {
  x += _mm256_unpacklo_pd(vdouble{}, x);
  return x + _mm256_blend_pd(_mm256_permute4x64_pd(x, 0x55), vdouble{}, 0x3);
}

TMX_INLINE vfloat running_sum(vfloat x) {
  x += vfloat(_mm256_slli_si256(__m256i(x), 4));
  x += vfloat(_mm256_slli_si256(__m256i(x), 8));
  const vfloat ends = _mm256_permute_ps(x, 0xff);
  return x + _mm256_permute2f128_ps(ends, ends, 0x08);
}

TMX_INLINE vint running_max(vint x) {
  x = greatest(x, vint(_mm256_slli_si256(__m256i(x), 4)));
  x = greatest(x, vint(_mm256_slli_si256(__m256i(x), 8)));
  return greatest(x, vint{x[0], x[0], x[0], x[0], x[3], x[3], x[3], x[3]});
}

TMX_INLINE vint last_lane(vint x) { return ints(x[7]); }
TMX_INLINE vdouble last_lane(vdouble x) { return _mm256_permute4x64_pd(x, 0xff); }

TMX_INLINE void store_rounded(int32_t* to, vdouble x) {
  const __m128i rounded = _mm256_cvtpd_epi32(x);
  memcpy(to, &rounded, sizeof rounded);
}

// Single loads beat the gather instruction on AMD's processors, and on Intel's with new microcode.
TMX_INLINE vint gather(const int32_t* from, const int32_t* places) {
  // Lane i is from[places[i]]. Each is loaded into every lane, and blends merge them in pairs.
  __m256i x[8];
  for (int i = 0; i < 8; ++i) x[i] = _mm256_set1_epi32(from[places[i]]);
  for (int i = 0; i < 8; i += 2) x[i] = _mm256_blend_epi32(x[i], x[i + 1], 0xaa);
  for (int i = 0; i < 8; i += 4) x[i] = _mm256_blend_epi32(x[i], x[i + 2], 0xcc);
  return vint(_mm256_blend_epi32(x[0], x[4], 0xf0));
}

// In plain code: for (j = 0; j < 8; ++j) count[i] += values[starts[i] + j] < targets[i]. The 64
// comparisons, each 0 or -1, are packed into bytes. Two multiply-adds then sum and negate them.
TMX_INLINE vint count_below(const int32_t* values, const int32_t* starts, const int32_t* targets) {
  const auto one = [&](int i) { return __m256i(load(values + starts[i]) < ints(targets[i])); };
  const auto four = [&](int i) {
    return _mm256_packs_epi16(_mm256_packs_epi32(one(i), one(i + 1)),
                              _mm256_packs_epi32(one(i + 2), one(i + 3)));
  };
  // Each half has four bytes for each of four targets.
  const __m256i low = four(0), high = four(4);
  const __m256i bytes = _mm256_add_epi8(_mm256_blend_epi32(low, high, 0xf0),
                                        _mm256_permute2x128_si256(low, high, 0x21));
  return vint(
      _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes), _mm256_set1_epi16(-1)));
}

// In plain code: columns[c][row] = rows[row * stride + c]. Each half of the vectors is a 4 x 4
// transpose, of rows 0 to 3 and of rows 4 to 7.
TMX_INLINE void load_columns(const float* rows, int64_t stride, vfloat* columns) {
  const auto pair = [&](int row) {
    return _mm256_loadu2_m128(rows + (row + 4) * stride, rows + row * stride);
  };
  const vfloat a = pair(0), b = pair(1), c = pair(2), d = pair(3);
  const vfloat ab01 = _mm256_unpacklo_ps(a, b), ab23 = _mm256_unpackhi_ps(a, b);
  const vfloat cd01 = _mm256_unpacklo_ps(c, d), cd23 = _mm256_unpackhi_ps(c, d);
  columns[0] = _mm256_shuffle_ps(ab01, cd01, 0x44);
  columns[1] = _mm256_shuffle_ps(ab01, cd01, 0xee);
  columns[2] = _mm256_shuffle_ps(ab23, cd23, 0x44);
  columns[3] = _mm256_shuffle_ps(ab23, cd23, 0xee);
}

TMX_INLINE uint32_t matching_slots(const uint64_t* tags, uint64_t tag) {
  return _mm256_movemask_pd(__m256d(load_as<vword>(tags) == tag));
}

TMX_INLINE uint32_t match_four(const uint64_t* const* buckets, const uint64_t* tags,
                               uint64_t missing, bool presence, uint64_t* payloads) {
  __m256i stored[4], found[4];
  for (int i = 0; i < 4; ++i) {
    const vword slots = load_as<vword>(buckets[i]), matches = vword(slots == tags[i]);
    stored[i] = __m256i(slots);
    found[i] =
        __m256i(presence ? matches >> 63 : matches & (load_as<vword>(buckets[i] + 4) ^ missing));
  }
  // Transposes while combining, so that lane i is the union of found[i].
  const auto fold = [](__m256i a, __m256i b) {
    return _mm256_unpacklo_epi64(a, b) | _mm256_unpackhi_epi64(a, b);
  };
  const __m256i low = fold(found[0], found[1]), high = fold(found[2], found[3]);
  const vword change =
      vword(_mm256_blend_epi32(low, high, 0xf0) | _mm256_permute2x128_si256(low, high, 0x21));
  // Lane i is the last tag of bucket i, which is not 0 if the bucket is full.
  const vword last =
      vword(_mm256_permute2x128_si256(_mm256_unpackhi_epi64(stored[0], stored[1]),
                                      _mm256_unpackhi_epi64(stored[2], stored[3]), 0x31));
  store(payloads, change ^ missing);
  const auto open = ((change == 0) & ~(last == 0)) | (load_as<vword>(tags) >> 1 == 0);
  return _mm256_movemask_pd(__m256d(open));
}

// A word sits in the low half of a 64-bit lane, whose high half is ignored. The lanes hold blocks
// 0, 2, 1 and 3, which makes `store_set` short.
using SetWord = vword;
constexpr int SET_BLOCKS = 4, SETS = 3, RUN_SETS = 5;

struct SetPair {
  SetWord low, high;
};

TMX_INLINE SetPair split(vword x) { return {x, x >> 32}; }

TMX_INLINE SetPair multiply_words(SetWord a, uint32_t b) {
  return split(vword(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b))));
}

template <class Number>
TMX_INLINE SetPair split_each(Number number) {
  return split(vword{number(0), number(2), number(1), number(3)});
}

TMX_INLINE SetPair split_consecutive(uint64_t first) { return split(first + vword{0, 2, 1, 3}); }

TMX_INLINE void store_set(const SetWord* set, int32_t* words) {
  const auto pair = [&](int i) {
    return _mm256_blend_epi32(__m256i(set[i]), __m256i(set[i + 1] << 32), 0xaa);
  };
  store(words, vint(_mm256_unpacklo_epi64(pair(0), pair(2))));
  store(words + LANES, vint(_mm256_unpackhi_epi64(pair(0), pair(2))));
}
