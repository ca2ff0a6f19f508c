// The definition of a key's permutation of n things, any place of which can be found by itself.
//
// Up to MOST_SHUFFLED it is Fisher and Yates's shuffle, which is exactly uniform: step i swaps
// place i with a uniform one from i on. Past that it is a Feistel cipher on pairs (high, low),
// which is applied again until its result is under n (Black and Rogaway, 2002).
#pragma once

#include "base/tensors.h"
#include "base/uniform_integer.h"

namespace tmx {

constexpr int MOST_SHUFFLED = 1024, MAX_PERMUTED_LOG2 = 62;

// `head` is word `step` of the key's stream SHUFFLE.
TMX_INLINE int swap_partner(const uint64_t* key, int n, int step, uint32_t head) {
  return step + int(uniform_below(n - step, head, {key, uint64_t(step)}, SHUFFLE));
}

// What the shuffle leaves at a place, by undoing the steps that could move it.
TMX_INLINE int shuffled(const uint64_t* key, int n, int place) {
  const int last = place;
  for (int first = last & ~3; first >= 0; first -= 4) {
    const Block<uint32_t> heads = open_stream(key, SHUFFLE).block(first / 4);
    for (int j = 3; j >= 0; --j) {
      if (first + j > last) continue;
      const int step = first + j, partner = swap_partner(key, n, step, heads.word[j]);
      place = place == step ? partner : place == partner ? step : place;
    }
  }
  return place;
}

// The pairs (high, low) number under 1 + 1/16 times n, or past 2^36 under twice n.
struct Cipher {
  static constexpr int MOST_PAIRS = 6;

  int64_t n;
  int low_bits, pairs;  // Of rounds.
  // `high` takes `factor` times 2^`zeros` values. The factor is short, so that its product with
  // most of a hash fits a word, and the top of that product is close to uniform.
  int factor_bits, zeros;
  uint32_t factor;

  TMX_INLINE void open(int64_t count) {
#ifdef __CUDA_ARCH__
    const int bits = 64 - __clzll(count - 1);
#else
    const int bits = 64 - __builtin_clzll(count - 1);
#endif
    n = count, low_bits = bits / 2;
    factor_bits = bits <= 24 ? bits - low_bits : bits <= 36 ? 8 : 0;
    zeros = bits - low_bits - factor_bits, factor = uint32_t((n - 1) >> (low_bits + zeros)) + 1;
    // Each pair of rounds after the first divides the bias of two places by the range of a half.
    pairs = bits > 18 ? 4 : MOST_PAIRS;
  }

  // Only its top bits are used. Those of a product with a random odd number are a universal hash
  // (Dietzfelbinger and others, 1997).
  TMX_INLINE static uint32_t hash(uint32_t x, uint32_t first_key, uint32_t second_key) {
    x = (x ^ first_key) * 0xD2511F53u;
    return (x ^ x >> 16) * (second_key | 1);
  }

  // Pair i has block i of the key's stream CIPHER. With XOR for the sums, every permutation would
  // be even.
  TMX_INLINE uint32_t next_low(const Block<uint32_t>& keys, uint32_t high, uint32_t low) const {
    return (low + (hash(high, keys.word[0], keys.word[1]) >> (32 - low_bits))) & low_mask();
  }

  TMX_INLINE uint32_t next_high(const Block<uint32_t>& keys, uint32_t high, uint32_t low) const {
    const uint32_t product = (hash(low, keys.word[2], keys.word[3]) >> factor_bits) * factor;
    high += product >> (32 - factor_bits - zeros);
    return least(high, high - (factor << zeros));
  }

  TMX_INLINE uint32_t low_mask() const { return (uint32_t(1) << low_bits) - 1; }
  TMX_INLINE int64_t joined(uint32_t high, uint32_t low) const {
    return int64_t(high) << low_bits | low;
  }

  // `keys_of(i)` gives those of pair i.
  template <class KeysOf>
  TMX_INLINE int64_t at(int64_t place, KeysOf keys_of) const {
    uint32_t high = uint32_t(place >> low_bits), low = uint32_t(place) & low_mask();
    do {
      for (int i = 0; i < pairs; ++i) {
        const Block<uint32_t> keys = keys_of(i);
        low = next_low(keys, high, low), high = next_high(keys, high, low);
      }
    } while (joined(high, low) >= n);
    return joined(high, low);
  }
};

struct PermutationJob {
  Strided index;  // The places that each key gives. With no data, they are all n in order.
  Keys keys;
  Samples out;  // Always int64.
  int64_t n;

  // As in indexing, a negative index counts from the end. -1 if it is out of range.
  TMX_INLINE int64_t place_of(int64_t given) const {
    const int64_t place = given < 0 && index.dtype != U64 ? given + n : given;
    return uint64_t(place) < uint64_t(n) ? place : -1;
  }
};

}  // namespace tmx
