// A batch of keys of any kind, for the kernels that need more of a key than its identity.
#pragma once

#include "tables/fingerprint.h"

namespace tmx {

// The keys are `text` if that is given, and else `integers`.
struct KeyBatch {
  Text text;
  Strided integers;
  int64_t count;

  TMX_INLINE int64_t integer(int64_t i) const { return integers.plain_integer_at(i); }

  TMX_INLINE bool is_damaged(int64_t i) const { return text.is_given() && text.at(i).length < 0; }

  // As in strings.h. An integer is its own.
  TMX_INLINE uint64_t identity(int64_t i, uint64_t seed) const {
    if (!text.is_given()) return integer(i);
    const Span key = text.at(i);
    if (key.length < 0) return IMPOSTOR;
    return key.length < 8 ? short_identity(key, text) : long_identity(key, seed);
  }

  // All strings with damaged offsets count as one.
  TMX_INLINE bool are_equal(int64_t i, int64_t j) const {
    if (!text.is_given()) return integer(i) == integer(j);
    const Span key = text.at(i);
    if (key.length >= 8) return same_bytes(key, text.at(j));
    return key.length == text.at(j).length && identity(i, 0) == identity(j, 0);
  }

  // It is 0 for a string with damaged offsets.
  TMX_INLINE uint64_t fingerprint_at(int64_t i) const {
    if (text.is_given()) return is_damaged(i) ? 0 : fingerprint(text.at(i));
    const uint64_t key = integer(i);
    const bool negative = int64_t(key) < 0 && integers.dtype != U64;
    return fingerprint(negative ? -key : key, negative);
  }

  // TensorFlow's choice among `buckets`.
  TMX_INLINE uint64_t bucket(int64_t i, uint64_t buckets) const {
    return buckets == 1 ? 0 : fingerprint_at(i) % buckets;
  }
};

// Keys that are not `needed` get 0.
struct BucketJob {
  KeyBatch keys;
  const uint8_t* needed;  // If null, all are.
  uint64_t buckets;       // 0 stands for 2^64, which gives the whole fingerprint.
  uint64_t* out;

  // False if the key's offsets are damaged.
  TMX_INLINE bool assign(int64_t i) const {
    const bool is_needed = !needed || needed[i];
    const uint64_t whole = is_needed ? keys.fingerprint_at(i) : 0;
    out[i] = is_needed && buckets ? whole % buckets : whole;
    return !(is_needed && keys.is_damaged(i));
  }
};

}  // namespace tmx
