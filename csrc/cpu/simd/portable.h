// The operations of lanes.h for any processor, on the 128 bits that all of them have.
#pragma once

constexpr int LANES = 4;

#include "cpu/simd/vectors.h"

TMX_INLINE vfloat mul_add(vfloat a, vfloat b, vfloat c) { return a * b + c; }
TMX_INLINE vdouble mul_add(vdouble a, vdouble b, vdouble c) { return a * b + c; }

TMX_INLINE vfloat square_root(vfloat x) {
  return vfloat{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
}

// For |x| < 2^31.
TMX_INLINE vfloat round_down(vfloat x) {
  const vint truncated = to_int(x);
  // truncated - (truncated > x), since a true comparison is -1 in a vector.
  // Unsigned, so that a lane out of that range, which the caller ignores, cannot overflow.
  return to_float(vint(vuint(truncated) + vuint(to_float(truncated) > x)));
}

TMX_INLINE vdouble load_wide(const float* from) { return vdouble{from[0], from[1]}; }

TMX_INLINE vdouble square_root(vdouble x) { return vdouble{sqrt(x[0]), sqrt(x[1])}; }

// For |x| < 2^51.
TMX_INLINE vdouble round_down(vdouble x) {
  // The sum has no bits left for a fraction, so this is rint(x).
  const vdouble nearest = (x + 0x1.8p52) - 0x1.8p52;
  return nearest > x ? nearest - 1 : nearest;
}

TMX_INLINE vfloat load_bytes(const uint8_t* from) {
  return to_float(vint{from[0], from[1], from[2], from[3]});
}

// Converts the first float16 numbers of `n`, if an instruction does that, and counts them.
TMX_INLINE int64_t widen_halves(const uint16_t*, int64_t, float*) { return 0; }

// The sum of a vector's two halves, in float64.
TMX_INLINE vdouble widened_sum(vfloat x) { return vdouble{x[0] + x[2], x[1] + x[3]}; }

// A bit for each negative lane.
TMX_INLINE uint32_t signs(vint x) {
  x = x >> 31 & vint{1, 2, 4, 8};
  return x[0] | x[1] | x[2] | x[3];
}

TMX_INLINE bool all_negative(vint x) { return (x[0] & x[1] & x[2] & x[3]) < 0; }

TMX_INLINE int count_negative(vint x) {
  x >>= 31;  // x < 0 ? -1 : 0
  return -(x[0] + x[1] + x[2] + x[3]);
}

TMX_INLINE int64_t sum_of_lanes(vint x) { return int64_t(x[0]) + x[1] + x[2] + x[3]; }
TMX_INLINE double sum_of_lanes(vdouble x) { return x[0] + x[1]; }

TMX_INLINE float greatest_lane(vfloat x) {
  return greatest(greatest(x[0], x[1]), greatest(x[2], x[3]));
}

// The low 32 bits of each lane of `a`, then of `b`.
TMX_INLINE vint low_words(vdouble a, vdouble b) {
  return vint{vint(a)[0], vint(a)[2], vint(b)[0], vint(b)[2]};
}

// Stores the nearest integers, which must fit.
TMX_INLINE void store_rounded(int32_t* to, vdouble x) {
  const vword bits = vword(x + 0x1.8p52);  // The low bits of the sum are rint(x).
  to[0] = int32_t(bits[0]);
  to[1] = int32_t(bits[1]);
}

// Four columns of LANES rows, a row in each lane.
TMX_INLINE void load_columns(const float* rows, int64_t stride, vfloat* columns) {
  for (int c = 0; c < 4; ++c) {
    columns[c] = vfloat{rows[c], rows[stride + c], rows[2 * stride + c], rows[3 * stride + c]};
  }
}

// A bit for each of a bucket's four tags that equals `tag`.
TMX_INLINE uint32_t matching_slots(const uint64_t* tags, uint64_t tag) {
  return (tags[0] == tag) | (tags[1] == tag) << 1 | (tags[2] == tag) << 2 | (tags[3] == tag) << 3;
}

// Looks for four tags, each in one bucket of tables/slots.h, and stores the payloads (1 for
// `presence`) or `missing`. Returns a bit for each tag that needs a whole probe: it is a header's
// tag, or its bucket is full and gave `missing`. In plain code, for each i:
//
//   payloads[i] = missing;
//   for (slot = 0; slot < 4; ++slot) {
//     if (buckets[i][slot] == tags[i]) payloads[i] = buckets[i][4 + slot];
//   }
//
// `change` is the payload xor `missing`, so that a slot that does not match can add zero to it.
TMX_INLINE uint32_t match_four(const uint64_t* const* buckets, const uint64_t* tags,
                               uint64_t missing, bool presence, uint64_t* payloads) {
  uint32_t open = 0;
  for (int i = 0; i < 4; ++i) {
    uint64_t change = 0;
    for (int slot = 0; slot < 4; ++slot) {
      change |=
          -uint64_t(buckets[i][slot] == tags[i]) & (presence ? 1 : buckets[i][4 + slot] ^ missing);
    }
    payloads[i] = change ^ missing;
    open |= (((change == 0) & (buckets[i][3] != 0)) | (tags[i] < 2)) << i;
  }
  return open;
}

// Philox works on sets of SET_BLOCKS blocks, and a SetWord holds the same word of each. A queue has
// SETS of them. In a run of consecutive blocks, RUN_SETS at once hide the multiplier's latency.
// Without a wide multiply, scalar code is quickest.
using SetWord = uint32_t;
constexpr int SET_BLOCKS = 1, SETS = 2, RUN_SETS = 2;

struct SetPair {
  SetWord low, high;
};

TMX_INLINE SetPair multiply_words(SetWord a, uint32_t b) {
  return {a * b, uint32_t(uint64_t(a) * b >> 32)};
}

// The halves of `number(i)` for each block i.
template <class Number>
TMX_INLINE SetPair split_each(Number number) {
  const uint64_t x = number(0);
  return {uint32_t(x), uint32_t(x >> 32)};
}

// The same for `first + i`.
TMX_INLINE SetPair split_consecutive(uint64_t first) {
  return {uint32_t(first), uint32_t(first >> 32)};
}

// Writes the four words of each block in turn.
TMX_INLINE void store_set(const SetWord* set, int32_t* words) { memcpy(words, set, 16); }

#include "cpu/simd/four_lanes.h"
