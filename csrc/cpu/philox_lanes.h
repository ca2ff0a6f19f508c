// Philox blocks, several at a time. cpu/simd/portable.h says what a set of them is.
#pragma once

#include "base/philox.h"
#include "cpu/lanes.h"

namespace tmx {

constexpr int BATCH_BLOCKS = SETS * SET_BLOCKS;

struct SetProduct : SetPair {
  TMX_INLINE SetProduct(SetWord a, uint32_t b) : SetPair(multiply_words(a, b)) {}
};

TMX_INLINE Block<SetWord> counter_of(SetPair index, SetPair upper) {
  return {{index.low, index.high, upper.low, upper.high}};
}

TMX_INLINE SetPair next_round_key(SetPair key) {
  return {key.low + uint32_t(PHILOX_KEY_STEP), key.high + uint32_t(PHILOX_KEY_STEP >> 32)};
}

// Writes groups of GROUP sets from block `first` on, until no more than `spare` of `count` blocks
// are left, and returns how many it wrote. The high word of their index must not change, so the
// compiler lifts a tenth of the work out of the loop.
template <int GROUP>
TMX_INLINE int64_t write_groups(const SetPair* keys, SetPair upper, uint64_t first, int64_t count,
                                int64_t spare, int32_t* words) {
  SetPair index = split_consecutive(first);
  int64_t done = 0;
  for (; done + spare < count; done += GROUP * SET_BLOCKS) {
    Block<SetWord> sets[GROUP];
    for (Block<SetWord>& set : sets) set = counter_of(index, upper), index.low += SET_BLOCKS;
#pragma GCC unroll 10
    for (int round = 0; round < PHILOX_ROUNDS; ++round) {
      for (Block<SetWord>& set : sets) {
        set = philox_round<SetWord, SetProduct>(set, keys[round].low, keys[round].high);
      }
    }
    for (int i = 0; i < GROUP; ++i) store_set(sets[i].word, words + 4 * (done + SET_BLOCKS * i));
  }
  return done;
}

// Writes the words of `count` blocks of a stream from block `first` on, and up to a set more.
inline void write_blocks(Philox stream, uint64_t first, int64_t count, int32_t* words) {
  const SetPair upper = split_each([&](int) { return stream.upper; });
  SetPair keys[PHILOX_ROUNDS];
  keys[0] = split_each([&](int) { return stream.key; });
  for (int round = 1; round < PHILOX_ROUNDS; ++round) keys[round] = next_round_key(keys[round - 1]);
  while (count > 0) {
    const int64_t run = least<int64_t>(count, (int64_t(1) << 32) - uint32_t(first));
    const int64_t spare = (RUN_SETS - 1) * SET_BLOCKS;
    const int64_t done = write_groups<RUN_SETS>(keys, upper, first, run, spare, words);
    write_groups<1>(keys, upper, first + done, run - done, 0, words + 4 * done);
    first += run, count -= run, words += 4 * run;
  }
}

// Up to BATCH_BLOCKS blocks of any streams.
struct PhiloxQueue {
  uint64_t keys[BATCH_BLOCKS] = {}, uppers[BATCH_BLOCKS] = {}, indices[BATCH_BLOCKS] = {};

  TMX_INLINE void set(int i, Philox stream, uint64_t index) {
    keys[i] = stream.key, uppers[i] = stream.upper, indices[i] = index;
  }

  // Writes the words of the first `count`, and perhaps of the others.
  TMX_INLINE void write(int count, int32_t* words) const {
    for (int first = 0; first < count; first += SET_BLOCKS) {
      // Loading each by itself lets the stores of `set` be forwarded.
      const auto halves = [&](const volatile uint64_t* x) {
        return split_each([&](int i) -> uint64_t { return x[first + i]; });
      };
      Block<SetWord> set = counter_of(halves(indices), halves(uppers));
      SetPair key = halves(keys);
#pragma GCC unroll 10
      for (int round = 0; round < PHILOX_ROUNDS; ++round, key = next_round_key(key)) {
        set = philox_round<SetWord, SetProduct>(set, key.low, key.high);
      }
      store_set(set.word, words + 4 * first);
    }
  }
};

// `Uniform::from_nearer_end` of WIDE_LANES draws, made negative for those in the lower half.
TMX_INLINE vdouble signed_ends(const int32_t* heads, const uint64_t* extensions) {
  // The low bits of the number 2^52 count in ones.
  const vword ones = bits_of(doubles(0x1p52));
  const vword head = bits_of(load_wide(heads) + 0x1.8p52) & UINT32_MAX;
  const vdouble q = from_nearer_end(head, load_as<vword>(extensions),
                                    [&](vword word) { return vdouble(word | ones) - 0x1p52; });
  return vdouble(bits_of(q) | ~head >> 31 << 63);
}

}  // namespace tmx
