// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and how its bits are dealt to draws.
// This file defines the random streams: docs/reproducibility.md gives the same rule in words.
#pragma once

#include "common.h"

namespace tmx {

// Each use of a key has its own stream. A sampler also owns the next one, for its tails.
enum Stream : int { SPLIT = 0, FOLD_IN = 1, POISSON = 2, MULTINOMIAL = 4, RACE = 6, ALIAS = 8 };

template <class Word>
struct Block {
  Word word[4];
};

// `Word` is uint32_t, or a vector of them for which this is specialized.
template <class Word>
struct Product {
  Word high, low;

  TMX_INLINE Product(Word a, uint32_t b) : high(uint64_t(a) * b >> 32), low(uint64_t(a) * b) {}
};

template <class Word>
TMX_INLINE Block<Word> philox_round(Block<Word> c, Word k0, Word k1) {
  const Product<Word> p0(c.word[0], 0xD2511F53u), p1(c.word[2], 0xCD9E8D57u);
  return {{p1.high ^ (c.word[1] ^ k0), p1.low, p0.high ^ (c.word[3] ^ k1), p0.low}};
}

constexpr int PHILOX_ROUNDS = 10;

// One stream of one key: the Philox key, and the upper half of the counter.
struct Philox {
  uint64_t key;
  uint64_t upper;

  TMX_INLINE uint32_t key0(int round) const { return uint32_t(key) + round * 0x9E3779B9u; }
  TMX_INLINE uint32_t key1(int round) const { return uint32_t(key >> 32) + round * 0xBB67AE85u; }

  TMX_INLINE Block<uint32_t> block(uint64_t index) const {
    Block<uint32_t> c = {
        {uint32_t(index), uint32_t(index >> 32), uint32_t(upper), uint32_t(upper >> 32)}};
    for (int round = 0; round < PHILOX_ROUNDS; ++round) {
      c = philox_round(c, key0(round), key1(round));
    }
    return c;
  }
};

TMX_INLINE Philox open_stream(const uint64_t* key, int stream) {
  return {key[0], key[1] + uint64_t(stream) * 0x9E3779B97F4A7C15u};
}

TMX_INLINE uint64_t join(uint32_t low, uint32_t high) { return uint64_t(high) << 32 | low; }

// A draw's uniform number, (head + tail / 2^64) / 2^32. The head alone settles nearly every draw,
// so the tail is computed only for those near a boundary between two outcomes.
struct Uniform {
  uint32_t head;
  uint64_t tail;
};

// The keys of a call. Each serves `draws_per_key` consecutive elements of the output.
struct Keys {
  const uint64_t* data;
  int64_t draws_per_key;
  int stream;
  int64_t skipped;  // The call's draws before draw 0, for a job that is a part of one.

  TMX_INLINE Philox heads(int64_t key) const { return open_stream(data + 2 * key, stream); }

  TMX_INLINE uint32_t head(int64_t draw) const {
    draw += skipped;
    const int64_t index = draw % draws_per_key;
    const Block<uint32_t> bits = heads(draw / draws_per_key).block(index >> 2);
    // Selects, since indexing by a variable would move the block out of a GPU's registers.
    const uint32_t even = index & 2 ? bits.word[2] : bits.word[0];
    const uint32_t odd = index & 2 ? bits.word[3] : bits.word[1];
    return index & 1 ? odd : even;
  }

  TMX_INLINE Uniform complete(int64_t draw, uint32_t head) const {
    draw += skipped;
    const Philox tails = open_stream(data + 2 * (draw / draws_per_key), stream + 1);
    const Block<uint32_t> bits = tails.block(draw % draws_per_key);
    return {head, join(bits.word[0], bits.word[1])};
  }
};

}  // namespace tmx
