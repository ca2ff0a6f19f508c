// A hash table's memory, which the CPU and CUDA both build and probe: rows of eight 64-bit words.
//
//   row 0   | layout | seed | size | crowded | present 0, 1  | payload 0, 1 |     the header
//   row 1.. | tag 0 | tag 1 | tag 2 | tag 3 | payload 0 | ... | payload 3   |     the buckets
//
// A key's tag is `key ^ seed`. It lives in the first bucket with room at or after its home, and a
// bucket fills from slot 0, so a probe ends at a bucket whose last slot is EMPTY. A bucket is one
// cache line. Tags 0 and 1 mean EMPTY and REMOVED; the two keys with those tags live in the header,
// so no key is reserved. A payload is a value of up to eight bytes, or the number of a value's row.
//
// Exported programs hold this memory, so a change to it or to `home` needs a new TABLE_LAYOUT, and
// the old one must still be read.
#pragma once

#include "base/tensors.h"

namespace tmx {

constexpr uint64_t TABLE_LAYOUT = 0x746d785f74620001;
constexpr int SLOTS = 4;
constexpr uint64_t EMPTY = 0;
constexpr uint64_t REMOVED = 1;
constexpr uint64_t HEADER_TAGS = 2;
constexpr uint64_t NO_ROW = UINT64_MAX;

// A random hash never gets near this many full buckets in a row; a damaged table ends here.
constexpr int64_t MAX_PROBES = 1024;

struct Bucket {
  uint64_t tag[SLOTS];
  uint64_t payload[SLOTS];
};

struct Header {
  uint64_t layout, seed, size;
  uint64_t crowded;  // Set if a key found no slot within MAX_PROBES.
  uint64_t present[HEADER_TAGS];
  uint64_t payload[HEADER_TAGS];
};

// Every bit of `a` reaches the whole result, the top ones too, which a plain product would strand.
TMX_INLINE uint64_t folded_product(uint64_t a, uint64_t b) {
  const uint128 product = uint128(a) * b;
  return uint64_t(product) ^ uint64_t(product >> 64);
}

// A hash whose high bits are the good ones.
TMX_INLINE uint64_t scrambled(uint64_t tag) {
  return folded_product(tag, 0x9E3779B97F4A7C15u) * 0xD6E8FEB86659FD93u;
}

TMX_INLINE int64_t place_among(uint64_t hash, int64_t places) {
  return int64_t(uint128(hash) * uint64_t(places) >> 64);
}

struct Table {
  Header* header;
  Bucket* buckets;
  int64_t bucket_count;

  TMX_INLINE int64_t home(uint64_t tag) const { return place_among(scrambled(tag), bucket_count); }

  TMX_INLINE int64_t after(int64_t bucket) const {
    return bucket + 1 == bucket_count ? 0 : bucket + 1;
  }
};

// `count` contiguous values of `width` bytes each.
struct Values {
  char* data;
  int64_t width, count;

  // For widths 1, 2, 4 and 8: the value as a payload, and back.
  TMX_INLINE uint64_t load(int64_t i) const {
    if (width == 8) return reinterpret_cast<const uint64_t*>(data)[i];
    if (width == 4) return reinterpret_cast<const uint32_t*>(data)[i];
    if (width == 2) return reinterpret_cast<const uint16_t*>(data)[i];
    return reinterpret_cast<const uint8_t*>(data)[i];
  }

  TMX_INLINE void store(int64_t i, uint64_t payload) const {
    if (width == 8) reinterpret_cast<uint64_t*>(data)[i] = payload;
    if (width == 4) reinterpret_cast<uint32_t*>(data)[i] = uint32_t(payload);
    if (width == 2) reinterpret_cast<uint16_t*>(data)[i] = uint16_t(payload);
    if (width == 1) reinterpret_cast<uint8_t*>(data)[i] = uint8_t(payload);
  }
};

enum Change : int {
  BUILD,   // Fills uninitialized memory. Among equal keys the first wins.
  REHASH,  // The same, from another table: `keys` are its buckets' tags, and `values` its buckets.
  INSERT,  // Adds keys to a table with room for them all, or overwrites. The last wins.
  REMOVE,  // Leaves REMOVED in a slot, which stays taken until the next REHASH.
};

// With no `values`, a key's payload is its position. `seed` is the table's own.
struct ChangeJob {
  Table table;
  Strided keys;
  Values values;
  uint64_t seed;
  int change;

  TMX_INLINE uint64_t tag_of(int64_t key) const { return change == REHASH ? key : key ^ seed; }

  TMX_INLINE uint64_t payload_of(int64_t i) const {
    if (change == REHASH)
      return reinterpret_cast<Bucket*>(values.data)[i / SLOTS].payload[i % SLOTS];
    return values.data ? values.load(i) : i;
  }
};

// What a lookup writes for each key.
enum Answer : int { PAYLOAD, ROW, PRESENCE };

struct LookupJob {
  Table table;
  Strided keys;
  int answer;
  Values rows;      // For ROW: the values that payloads number.
  Values fallback;  // The one value for absent keys; unused for PRESENCE.
  Values out;
};

}  // namespace tmx
