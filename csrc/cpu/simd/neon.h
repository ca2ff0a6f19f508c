// The operations of lanes.h for NEON on aarch64. portable.h and four_lanes.h say what each does.
// `least` and `greatest` stay a comparison and a selection, since NEON's own treat NaN otherwise.
#pragma once

constexpr int LANES = 4;

#include "cpu/simd/vectors.h"

TMX_INLINE vfloat mul_add(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
TMX_INLINE vdouble mul_add(vdouble a, vdouble b, vdouble c) { return vfmaq_f64(c, a, b); }
TMX_INLINE vfloat square_root(vfloat x) { return vsqrtq_f32(x); }
TMX_INLINE vdouble square_root(vdouble x) { return vsqrtq_f64(x); }
TMX_INLINE vfloat round_down(vfloat x) { return vrndmq_f32(x); }
TMX_INLINE vdouble round_down(vdouble x) { return vrndmq_f64(x); }
TMX_INLINE vdouble load_wide(const float* from) { return vcvt_f64_f32(vld1_f32(from)); }

TMX_INLINE vfloat load_bytes(const uint8_t* from) {
  uint32_t four;
  memcpy(&four, from, sizeof four);
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))));
}

TMX_INLINE int64_t widen_halves(const uint16_t* from, int64_t n, float* to) {
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) {
    vst1q_f32(to + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from + i))));
  }
  return i;
}

TMX_INLINE vdouble widened_sum(vfloat x) {
  return vcvt_f64_f32(vadd_f32(vget_low_f32(x), vget_high_f32(x)));
}

TMX_INLINE uint32_t signs(vint x) { return vaddvq_s32(x >> 31 & vint{1, 2, 4, 8}); }
TMX_INLINE bool all_negative(vint x) { return vmaxvq_s32(x) < 0; }
TMX_INLINE int count_negative(vint x) { return vaddvq_u32(vuint(x) >> 31); }
TMX_INLINE int64_t sum_of_lanes(vint x) { return vaddlvq_s32(x); }
TMX_INLINE double sum_of_lanes(vdouble x) { return vaddvq_f64(x); }
TMX_INLINE float greatest_lane(vfloat x) { return vmaxnmvq_f32(x); }
TMX_INLINE vint low_words(vdouble a, vdouble b) { return vuzp1q_s32(vint(a), vint(b)); }

TMX_INLINE void store_rounded(int32_t* to, vdouble x) {
  vst1_s32(to, vmovn_s64(vcvtnq_s64_f64(x)));
}

// In plain code: columns[c][row] = rows[row * stride + c].
TMX_INLINE void load_columns(const float* rows, int64_t stride, vfloat* columns) {
  const vfloat a = load(rows), b = load(rows + stride);
  const vfloat c = load(rows + 2 * stride), d = load(rows + 3 * stride);
  const vfloat ac01 = vzip1q_f32(a, c), ac23 = vzip2q_f32(a, c);
  const vfloat bd01 = vzip1q_f32(b, d), bd23 = vzip2q_f32(b, d);
  columns[0] = vzip1q_f32(ac01, bd01), columns[1] = vzip2q_f32(ac01, bd01);
  columns[2] = vzip1q_f32(ac23, bd23), columns[3] = vzip2q_f32(ac23, bd23);
}

// A bit for each lane of two comparisons.
TMX_INLINE uint32_t four_bits(vword first, vword second) {
  return signs(vuzp1q_s32(vint(first), vint(second)));
}

TMX_INLINE uint32_t matching_slots(const uint64_t* tags, uint64_t tag) {
  return four_bits(vword(load_as<vword>(tags) == tag), vword(load_as<vword>(tags + 2) == tag));
}

TMX_INLINE uint32_t match_four(const uint64_t* const* buckets, const uint64_t* tags,
                               uint64_t missing, bool presence, uint64_t* payloads) {
  const auto in_two_slots = [&](int i, int slot) {
    const vword matches = vword(load_as<vword>(buckets[i] + slot) == tags[i]);
    return presence ? matches >> 63 : matches & (load_as<vword>(buckets[i] + 4 + slot) ^ missing);
  };
  const auto found = [&](int i) { return uint64x2_t(in_two_slots(i, 0) | in_two_slots(i, 2)); };
  vword open[2];
  for (int i = 0; i < 4; i += 2) {
    // Lane j is the union of the lanes of found(i + j).
    const vword change =
        vword(vzip1q_u64(found(i), found(i + 1)) | vzip2q_u64(found(i), found(i + 1)));
    const vword last = {buckets[i][3], buckets[i + 1][3]};
    store(payloads + i, change ^ missing);
    open[i / 2] = vword(((change == 0) & (last != 0)) | (load_as<vword>(tags + i) < 2));
  }
  return four_bits(open[0], open[1]);
}

using SetWord = vuint;
constexpr int SET_BLOCKS = 4, SETS = 3, RUN_SETS = 3;

struct SetPair {
  SetWord low, high;
};

template <class Two>
TMX_INLINE SetPair split(Two first, Two second) {
  return {vuzp1q_u32(vuint(first), vuint(second)), vuzp2q_u32(vuint(first), vuint(second))};
}

TMX_INLINE SetPair multiply_words(SetWord a, uint32_t b) {
  return split(vmull_n_u32(vget_low_u32(a), b), vmull_high_n_u32(a, b));
}

template <class Number>
TMX_INLINE SetPair split_each(Number number) {
  return split(vword{number(0), number(1)}, vword{number(2), number(3)});
}

TMX_INLINE SetPair split_consecutive(uint64_t first) {
  return split(first + vword{0, 1}, first + vword{2, 3});
}

TMX_INLINE void store_set(const SetWord* set, int32_t* words) {
  vst4q_u32(reinterpret_cast<uint32_t*>(words), (uint32x4x4_t{{set[0], set[1], set[2], set[3]}}));
}

#include "cpu/simd/four_lanes.h"
