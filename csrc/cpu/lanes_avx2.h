// The operations of lanes.h for AVX2 with FMA. lanes_portable.h says what each one does.
#pragma once

TMX_INLINE vfloat mul_add(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
TMX_INLINE vfloat square_root(vfloat x) { return _mm256_sqrt_ps(x); }
TMX_INLINE vfloat round_down(vfloat x) { return _mm256_floor_ps(x); }
TMX_INLINE vfloat least(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
TMX_INLINE vdouble least(vdouble a, vdouble b) { return _mm256_min_pd(a, b); }
TMX_INLINE vdouble greatest(vdouble a, vdouble b) { return _mm256_max_pd(a, b); }
TMX_INLINE vuint least(vuint a, vuint b) { return vuint(_mm256_min_epu32(__m256i(a), __m256i(b))); }
TMX_INLINE vdouble load_wide(const float* from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }

TMX_INLINE uint32_t signs(vint x) { return _mm256_movemask_ps(__m256(x)); }
TMX_INLINE bool all_negative(vint x) { return signs(x) == 0xff; }
TMX_INLINE int count_negative(vint x) { return __builtin_popcount(signs(x)); }

TMX_INLINE double sum_of_lanes(vdouble x) {
  const __m128d pair = _mm256_castpd256_pd128(x) + _mm256_extractf128_pd(x, 1);
  return pair[0] + pair[1];
}

TMX_INLINE vdouble running_sum(vdouble x) {
  x += _mm256_unpacklo_pd(vdouble{}, x);
  return x + _mm256_blend_pd(_mm256_permute4x64_pd(x, 0x55), vdouble{}, 0x3);
}

TMX_INLINE vdouble last_lane(vdouble x) { return _mm256_permute4x64_pd(x, 0xff); }

TMX_INLINE void store_rounded(int32_t* to, vdouble x) {
  const __m128i rounded = _mm256_cvtpd_epi32(x);
  memcpy(to, &rounded, sizeof rounded);
}

struct SetBits {
  uint64_t positions[256] = {};  // For each mask, the positions of its set bits, a byte each.

  constexpr SetBits() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int bit = 7; bit >= 0; --bit) {
        if (mask >> bit & 1) positions[mask] = positions[mask] << 8 | bit;
      }
    }
  }
};

TMX_INLINE int append_lanes(int32_t* to, vint chosen, vint first) {
  static constexpr SetBits table;
  const uint32_t mask = signs(chosen);
  store(to, vint(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(table.positions[mask]))) + first);
  return __builtin_popcount(mask);
}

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
