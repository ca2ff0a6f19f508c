// Finding the embedding row of each id: its own, or else one of the shared rows after those.
#pragma once

#include "tables/keys.h"

namespace tmx {

constexpr int64_t MOST_USES = 1 << 30;

// What eviction knows of a row: the last optimizer step in which it was used, and how often it was.
struct Usage {
  uint32_t step, uses;
};

struct Totals {
  uint64_t calls;   // Of this job, that recorded anything.
  uint64_t shared;  // The ids that those gave a shared row.
};

// The kernel reports ALL_GOOD, less 1 for each id that counts and has no row of its own. If there
// is one, and the caller asked for that report so as to admit such ids, then nothing is recorded.
struct RowsJob {
  Table table;
  KeyBatch ids;
  Strided identities;
  Values rows;  // Those that payloads number. With a width of 0, a payload is the row itself.
  int64_t own_rows, buckets;
  int64_t* out;
  Totals* totals;        // Null if nothing is to be recorded, as in eval mode.
  Usage* usage;          // For each of `own_rows`.
  const int64_t* times;  // How many uses each id counts for. If null, one.
  uint32_t step;

  // Given the id's payload, or NO_ROW.
  TMX_INLINE int64_t row_of(int64_t i, uint64_t payload) const {
    if (rows.width) payload = payload < uint64_t(rows.count) ? rows.load(payload) : NO_ROW;
    return payload < uint64_t(own_rows) ? payload : own_rows + ids.bucket(i, buckets);
  }

  TMX_INLINE int64_t times_of(int64_t i) const { return times ? times[i] : 1; }
};

}  // namespace tmx
