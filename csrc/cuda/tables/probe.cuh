// Probing the hash table of tables/slots.h, with a thread for each key.
#pragma once

#include "cuda/base/quads.cuh"
#include "tables/slots.h"

namespace tmx {

// Where the payload of `tag` is, or null. A probe of a damaged table ends as a miss.
__device__ __forceinline__ uint64_t* find(const Table& table, uint64_t tag) {
  if (tag < HEADER_TAGS) return table.header->present[tag] ? table.header->payload + tag : nullptr;
  int64_t index = table.home(tag);
  for (int probe = 0; probe < MAX_PROBES; ++probe, index = table.after(index)) {
    Bucket& bucket = table.buckets[index];
    const Quad<uint64_t> tags = *reinterpret_cast<const Quad<uint64_t>*>(bucket.tag);
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      if (tags.at[slot] == tag) return bucket.payload + slot;
    }
    if (tags.at[SLOTS - 1] == EMPTY) break;
  }
  return nullptr;
}

inline const char* alignment_error(const Table& table) {
  return holds_quad(table.buckets->tag) ? nullptr : "slots must start at a multiple of 16 bytes";
}

}  // namespace tmx
