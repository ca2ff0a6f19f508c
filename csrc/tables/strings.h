// Batches of strings, and the 64-bit identities under which a table files them.
//
// A string of up to 7 bytes is its own identity: its bytes, with its length in the top byte. A
// longer one has a seeded hash with the top bit set. No two stored strings share an identity (the
// table takes another seed if they do), so one comparison of bytes confirms a match. Exported
// programs hold identities, so a change here needs a new TABLE_LAYOUT.
#pragma once

#include "tables/slots.h"

namespace tmx {

// The identity given to a string whose hash is that of another, stored one. No string has it.
constexpr uint64_t IMPOSTOR = uint64_t(8) << 56;

struct Span {
  const uint8_t* data;
  int64_t length;  // -1 if its offsets are damaged.

  // Little-endian, as every supported processor is.
  template <class Word = uint64_t>
  TMX_INLINE uint64_t word(int64_t at) const {
    Word value;
    memcpy(&value, data + at, sizeof value);
    return value;
  }
};

// Arrow's layout: string i is the bytes from offset i to offset i + 1. A key of several integers is
// handled as the string of their bytes as int64. Those have one `width`, and no offsets.
struct Text {
  const uint8_t* data;
  const void* offsets;
  int64_t width, size, count;
  bool wide;  // Whether the offsets are int64 or int32.

  TMX_INLINE bool is_given() const { return offsets || width; }

  // For prefetching. In integers, since `i` may be any payload of a damaged table.
  TMX_INLINE const void* offset_address(uint64_t i) const {
    return reinterpret_cast<const void*>(uintptr_t(offsets) + i * (wide ? 8 : 4));
  }

  TMX_INLINE int64_t offset(int64_t i) const {
    return wide ? static_cast<const int64_t*>(offsets)[i] : static_cast<const int32_t*>(offsets)[i];
  }

  TMX_INLINE Span at(uint64_t i) const {
    if (i >= uint64_t(count)) return {data, -1};
    if (width) return {data + i * width, width};
    const int64_t begin = offset(i), end = offset(i + 1);
    if (begin < 0 || begin > end || end > size) return {data, -1};
    return {data + begin, end - begin};
  }
};

TMX_INLINE uint64_t short_identity(Span s, const Text& text) {
  uint64_t bytes = 0;
  if (text.size - (s.data - text.data) >= 8) {
    bytes = s.word(0) & ((uint64_t(1) << 8 * s.length) - 1);
  } else {
    for (int i = 0; i < s.length; ++i) bytes |= uint64_t(s.data[i]) << 8 * i;
  }
  return bytes | uint64_t(s.length) << 56;
}

// For 8 bytes or more. Both factors hold the seed, so no string is known to zero a product.
TMX_INLINE uint64_t long_identity(Span s, uint64_t seed) {
  const uint64_t salt = seed * 0xD6E8FEB86659FD93u + 0x2545F4914F6CDD1Du;
  uint64_t state = folded_product(seed ^ 0x9E3779B97F4A7C15u, salt + s.length);
  int64_t at = 0;
  for (; at + 16 < s.length; at += 16) {
    state += folded_product(s.word(at) ^ salt, s.word(at + 8) ^ state);
  }
  state += folded_product(s.word(least(at, s.length - 8)) ^ salt, s.word(s.length - 8) ^ state);
  return state | uint64_t(1) << 63;
}

// For an `a` of 8 bytes or more.
TMX_INLINE bool same_bytes(Span a, Span b) {
  if (a.length != b.length) return false;
  uint64_t difference = a.word(a.length - 8) ^ b.word(a.length - 8);
  for (int64_t at = 0; at + 8 <= a.length; at += 8) difference |= a.word(at) ^ b.word(at);
  return difference == 0;
}

// With no `stored` text, identities are not confirmed. Payloads number the stored strings.
struct IdentifyJob {
  Table table;
  Text strings, stored;
  uint64_t* out;
};

// The CPU finds strings in one kernel, which probes for each once. `lookup.keys` is not used.
struct StringLookupJob {
  LookupJob lookup;
  Text strings, stored;
};

// Fills string i of `out` from `source` at starts[i], or from `fallback` if that is negative.
struct CopyJob {
  const uint8_t *source, *fallback;
  const int64_t *starts, *offsets;
  uint8_t* out;
  int64_t count;

  TMX_INLINE void copy(int64_t i) const {
    const int64_t length = offsets[i + 1] - offsets[i];
    if (length) memcpy(out + offsets[i], starts[i] < 0 ? fallback : source + starts[i], length);
  }
};

}  // namespace tmx
