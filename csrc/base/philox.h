// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and how its bits are dealt to draws.
// This file defines the random streams: docs/internals/streams.md gives the same rule in words.
#pragma once

#include "base/common.h"

namespace tmx {

// Each use of a key has its own stream. A sampler that inverts a distribution at a `Uniform` also
// owns the next one, for its extensions. A rule of elementwise/rule.h owns its own plus every
// multiple of 256.
enum Stream : int {
  SPLIT = 0,
  FOLD_IN = 1,
  POISSON = 2,
  MULTINOMIAL = 4,
  RACE = 6,
  ALIAS = 8,
  RACE_LEADS = 10,
  UNIFORM = 12,
  EXPONENTIAL = 13,
  NORMAL = 14,
  GAMMA = 15,
  BETA = 16,
  DIRICHLET = 17,
  BINOMIAL = 18,
  COUNTS = 20,
  // Each of these has its Poisson count in the two streams that follow.
  NEGATIVE_BINOMIAL = 22,
  GENERALIZED_NEGATIVE_BINOMIAL = 25,
  TRUNCATED_NORMAL = 28,
  // Each of these three also owns every `digit_stream` of its own.
  BERNOULLI = 29,
  INTEGERS = 30,
  SHUFFLE = 31,
  CIPHER = 32,
  SEGMENT_RACE = 33,
};

template <class Word>
struct Block {
  Word word[4];
};

struct Product {
  uint32_t high, low;

  TMX_INLINE Product(uint32_t a, uint32_t b) : high(uint64_t(a) * b >> 32), low(uint64_t(a) * b) {}
};

// `Word` is uint32_t, or a vector of them with a Product of its own.
template <class Word, class WordProduct = Product>
TMX_INLINE Block<Word> philox_round(Block<Word> c, Word k0, Word k1) {
  const WordProduct p0(c.word[0], 0xD2511F53u), p1(c.word[2], 0xCD9E8D57u);
  return {{p1.high ^ (c.word[1] ^ k0), p1.low, p0.high ^ (c.word[3] ^ k1), p0.low}};
}

constexpr int PHILOX_ROUNDS = 10;
// Each round adds these two words to those of the key, with no carry between them.
constexpr uint64_t PHILOX_KEY_STEP = 0xBB67AE85'9E3779B9u;

// One stream of one key: the Philox key, and the upper half of the counter.
struct Philox {
  uint64_t key;
  uint64_t upper;

  TMX_INLINE uint32_t key0(int round) const {
    return uint32_t(key) + round * uint32_t(PHILOX_KEY_STEP);
  }
  TMX_INLINE uint32_t key1(int round) const {
    return uint32_t(key >> 32) + round * uint32_t(PHILOX_KEY_STEP >> 32);
  }

  TMX_INLINE Block<uint32_t> block(uint64_t index) const {
    Block<uint32_t> c = {
        {uint32_t(index), uint32_t(index >> 32), uint32_t(upper), uint32_t(upper >> 32)}};
    for (int round = 0; round < PHILOX_ROUNDS; ++round) {
      c = philox_round(c, key0(round), key1(round));
    }
    return c;
  }
};

// The odd multiplier, 2^64 over the golden ratio, keeps the streams of nearby keys far apart.
constexpr uint64_t STREAM_STEP = 0x9E3779B97F4A7C15u;

TMX_INLINE Philox open_stream(const uint64_t* key, int stream) {
  return {key[0], key[1] + uint64_t(stream) * STREAM_STEP};
}

TMX_INLINE uint64_t join(uint32_t low, uint32_t high) { return uint64_t(high) << 32 | low; }

// Measuring a uniform number u from the nearer end gives both ends all 96 bits. This is
// min(u, 1 - u), with half of the last bit added to u so that it is never 0. Flipping every bit of
// u gives 1 - u. `Wide` is uint64_t or a vector of them, and `convert` takes those under 2^32.
template <class Wide, class Convert>
TMX_INLINE auto from_nearer_end(Wide head, Wide extension, Convert convert) {
  const Wide flip = -(head >> 31), rest = extension ^ flip;
  // This rounds as a conversion of all 64 bits does, but needs no branch.
  const auto low = convert(rest >> 32) * 0x1p32 + convert(rest & UINT32_MAX);
  return (convert((head ^ flip) & UINT32_MAX) + (low + 0.5) * 0x1p-64) * 0x1p-32;
}

// A draw's uniform number, (head + extension / 2^64) / 2^32. The head alone settles nearly every
// draw, so the extension is computed only for those near a boundary between two outcomes.
struct Uniform {
  uint32_t head;
  uint64_t extension;

  TMX_INLINE bool is_upper() const { return head >> 31; }

  TMX_INLINE double from_nearer_end() const {
    return tmx::from_nearer_end(uint64_t(head), extension,
                                [](uint64_t word) { return double(uint32_t(word)); });
  }
};

// The heads of four consecutive draws are the words of one block.
TMX_INLINE uint32_t head_at(Philox heads, uint64_t number) {
  const Block<uint32_t> bits = heads.block(number >> 2);
  // bits.word[number % 4], by selects, since indexing by a variable would move the block out of a
  // GPU's registers.
  const uint32_t even = number & 2 ? bits.word[2] : bits.word[0];
  const uint32_t odd = number & 2 ? bits.word[3] : bits.word[1];
  return number & 1 ? odd : even;
}

// A draw's key, and its number among that key's draws.
struct Ticket {
  const uint64_t* key;
  uint64_t number;
};

// For a uniform number that has as many 32-bit digits as it takes. Those at each place have a
// stream.
TMX_INLINE int digit_stream(int stream, int place) { return stream + 256 * place; }

TMX_INLINE uint32_t digit_at(Ticket own, int stream, int place) {
  return head_at(open_stream(own.key, digit_stream(stream, place)), own.number);
}

// The keys of a call. Each serves `draws_per_key` consecutive draws. Where the input is a shard of
// a batch, a key has a third word: how many of its rows come before those that it serves here.
struct Keys {
  const uint64_t* data;
  int64_t draws_per_key, draws_per_row;
  int words, stream;
  int64_t skipped;  // The call's draws before draw 0, for a job that is a part of one.

  TMX_INLINE Ticket first_of(int64_t index) const {
    const uint64_t* key = data + words * index;
    return {key, words == 3 ? key[2] * draws_per_row : 0};
  }

  TMX_INLINE Ticket ticket(int64_t draw) const {
    draw += skipped;
    const Ticket first = first_of(draw / draws_per_key);
    return {first.key, first.number + draw % draws_per_key};
  }

  TMX_INLINE Philox heads(Ticket of) const { return open_stream(of.key, stream); }

  TMX_INLINE Philox extensions(Ticket of) const { return open_stream(of.key, stream + 1); }

  TMX_INLINE uint32_t head(int64_t draw) const {
    const Ticket own = ticket(draw);
    return head_at(heads(own), own.number);
  }

  TMX_INLINE Uniform complete(Ticket own, uint32_t head) const {
    const Block<uint32_t> bits = extensions(own).block(own.number);
    return {head, join(bits.word[0], bits.word[1])};
  }

  TMX_INLINE Uniform complete(int64_t draw, uint32_t head) const {
    return complete(ticket(draw), head);
  }
};

}  // namespace tmx
