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

  // TensorFlow's choice among `buckets`. It is 0 for a string with damaged offsets.
  TMX_INLINE uint64_t bucket(int64_t i, uint64_t buckets) const {
    if (buckets == 1 || is_damaged(i)) return 0;
    if (text.is_given()) return fingerprint(text.at(i)) % buckets;
    const uint64_t key = integer(i);
    const bool negative = int64_t(key) < 0 && integers.dtype != U64;
    return fingerprint(negative ? -key : key, negative) % buckets;
  }
};

// Keys that are not `needed` get 0.
struct BucketJob {
  KeyBatch keys;
  const uint8_t* needed;
  uint64_t buckets;
  uint64_t* out;

  // False if the key's offsets are damaged.
  TMX_INLINE bool assign(int64_t i) const {
    out[i] = needed[i] ? keys.bucket(i, buckets) : 0;
    return !(needed[i] && keys.is_damaged(i));
  }
};

}  // namespace tmx
