// FarmHash's Fingerprint64 (Pike, 2014), by which TensorFlow picks an out-of-vocabulary bucket.
// The function is frozen by its authors; recorded values in tests/data pin every range of lengths.
#pragma once

#include "tables/strings.h"

namespace tmx {
namespace farm {

constexpr uint64_t K0 = 0xc3a5c85c97cb3127, K1 = 0xb492b66fbe98f273, K2 = 0x9ae16a3b2f90404f;

TMX_INLINE uint64_t turn(uint64_t x, int bits) { return x >> bits | x << (64 - bits); }
TMX_INLINE uint64_t smear(uint64_t x) { return x ^ x >> 47; }

TMX_INLINE uint64_t merge(uint64_t a, uint64_t b, uint64_t factor) {
  return smear((b ^ smear((a ^ b) * factor)) * factor) * factor;
}

TMX_INLINE uint64_t up_to_16(Span s, uint64_t factor) {
  const int64_t n = s.length;
  if (n == 0) return K2;
  if (n < 4) {
    const uint64_t front = s.data[0] + (s.data[n / 2] << 8), back = n + (s.data[n - 1] << 2);
    return smear(front * K2 ^ back * K0) * K2;
  }
  if (n < 8) return merge(n + (s.word<uint32_t>(0) << 3), s.word<uint32_t>(n - 4), factor);
  const uint64_t first = s.word(0) + K2, last = s.word(n - 8);
  return merge(turn(last, 37) * factor + first, (turn(first, 25) + last) * factor, factor);
}

TMX_INLINE uint64_t churn(uint64_t sum, uint64_t turned, uint64_t added) {
  return turn(sum, 43) + turn(turned, 30) + added;
}

TMX_INLINE uint64_t up_to_64(Span s, uint64_t factor) {
  const int64_t n = s.length;
  const uint64_t first = s.word(0) * (n <= 32 ? K1 : K2), last = s.word(n - 8) * factor;
  const uint64_t outer = churn(first + s.word(8), last, s.word(n - 16) * K2);
  const uint64_t hash = merge(outer, first + turn(s.word(8) + K2, 18) + last, factor);
  if (n <= 32) return hash;
  const uint64_t third = s.word(16) * factor, inner = (outer + s.word(n - 32)) * factor;
  return merge(churn(third + s.word(24), inner, (hash + s.word(n - 24)) * factor),
               third + turn(s.word(24) + first, 18) + inner, factor);
}

struct Pair {
  uint64_t a, b;
};

// Takes in the 32 bytes from `at`.
TMX_INLINE Pair absorb(Span s, int64_t at, uint64_t a, uint64_t b) {
  const uint64_t start = a + s.word(at), sum = start + s.word(at + 8) + s.word(at + 16);
  return {sum + s.word(at + 24), turn(b + start + s.word(at + 24), 21) + turn(sum, 44) + start};
}

struct State {
  uint64_t x, y, z;
  Pair v, w;

  // Takes in the 64 bytes from `at`.
  TMX_INLINE void step(Span s, int64_t at, uint64_t factor, uint64_t weight) {
    const uint64_t next_z = turn(x + y + v.a + s.word(at + 8), 37) * factor ^ w.b * weight;
    x = turn(z + w.a, 33) * factor;
    y = turn(y + v.b + s.word(at + 48), 42) * factor + v.a * weight + s.word(at + 40);
    z = next_z;
    v = absorb(s, at, v.b * factor, z + w.a);
    w = absorb(s, at + 32, x + w.b, y + s.word(at + 16));
  }
};

TMX_INLINE uint64_t past_64(Span s) {
  constexpr uint64_t Y = 81 * K1 + 113;
  State h = {81 * K2 + s.word(0), Y, smear(Y * K2 + 113) * K2, {0, 0}, {0, 0}};
  for (int64_t at = 0; at + 64 < s.length; at += 64) h.step(s, at, K1, 1);
  const uint64_t factor = K1 + 2 * (h.z & 0xff);
  h.w.a += (s.length - 1) % 64;
  h.v.a += h.w.a;
  h.w.a += h.v.a;
  h.step(s, s.length - 64, factor, 9);
  return merge(merge(h.v.a, h.w.a, factor) + smear(h.y) * K0 + h.z,
               merge(h.v.b, h.w.b, factor) + h.x, factor);
}

}  // namespace farm

TMX_RARE uint64_t fingerprint(Span s) {
  const uint64_t factor = farm::K2 + 2 * s.length;
  return s.length <= 16   ? farm::up_to_16(s, factor)
         : s.length <= 64 ? farm::up_to_64(s, factor)
                          : farm::past_64(s);
}

// An integer is hashed as its decimal text.
TMX_INLINE uint64_t fingerprint(uint64_t magnitude, bool negative) {
  uint8_t text[20];
  int at = sizeof text;
  do {
    text[--at] = uint8_t('0' + magnitude % 10);
  } while (magnitude /= 10);
  if (negative) text[--at] = '-';
  return fingerprint(Span{text + at, int64_t(sizeof text) - at});
}

}  // namespace tmx
