// What the kernels of a CategoricalJob tell each other, in its scratch.
#pragma once

#include "cuda/logits/rows.cuh"
#include "logits/race_rule.h"

namespace tmx {

// A sum of up to 96 bits, by 32-bit atomics. On shared memory a 64-bit one is a spin loop.
struct Tally {
  uint32_t low, middle, high;

  // For an amount under 2^63.
  __device__ __forceinline__ void add(uint64_t amount) {
    const uint32_t first = uint32_t(amount);
    // An addition has carried if its result is less than what was added.
    const uint32_t second =
        uint32_t(amount >> 32) + (first && atomicAdd(&low, first) + first < first);
    if (second && atomicAdd(&middle, second) + second < second) atomicAdd(&high, 1u);
  }

  __device__ __forceinline__ void add(Tally other) {
    add(other.low);
    const bool carry =
        other.middle && atomicAdd(&middle, other.middle) + other.middle < other.middle;
    if (other.high + carry) atomicAdd(&high, other.high + carry);
  }

  __device__ __forceinline__ uint128 value() const {
    return uint128(high) << 64 | join(low, middle);
  }
};

// What is known of a row.
struct Plan {
  Settings settings;
  double largest;
  Cut cut;  // It keeps nothing if the row is bad.
  // For the passes over float32 rows: the lowest logit that has weight, if it is before or after
  // the cut's `last`.
  float lowest_before, lowest_after;
  uint32_t listed;    // How many categories asked for a place in the row's list.
  uint32_t relisted;  // The same, for narrowing.cuh.
  Tally total;        // Of the weights, if they are stored.
  struct {
    int bin;           // The bin that holds top-p's edge,
    double low, high;  // bounds on the logits in it,
    uint128 needed;    // and the mass that top-p takes from it.
  } nucleus;
  // For a race: as in Race, and for contenders.cuh the bar and how many stretches may reach it.
  Ticket ticket;
  double origin;
  float bar;
  uint32_t hopeful;

  __device__ __forceinline__ bool is_good() const { return cut.logit < double(INFINITY); }
  __device__ __forceinline__ bool has_top_p() const {
    return is_good() && settings.top_p < 1 && !settings.is_greedy();
  }

  __device__ __forceinline__ float weight(double logit, int64_t index) const {
    return is_good() && cut.keeps(logit, index) ? weight_of(logit, largest, settings.scale) : 0;
  }

  // After a change to the cut. Logits that are left have levels that an int32 holds.
  __device__ __forceinline__ void find_lowest() {
    Cut weighed = cut;
    weighed.raise_to(largest + 1.1 * LOWEST_LEVEL / settings.scale);
    const CutIn<float> narrow = cut_in<float>(weighed);
    const float above = value_in_order<float>(order_of(narrow.logit) + 1);
    lowest_before = narrow.last < 0 ? above : narrow.logit;
    lowest_after = narrow.last < INT64_MAX ? above : narrow.logit;
  }

  // The level of a logit from `lowest_before` up: `level_of` with fewer float64 instructions.
  __device__ __forceinline__ int32_t level(float logit) const {
    // Moving the sign, exponent and fraction to a float64's places gives logit * 2^-896 exactly.
    // The product moves them and repeats the sign, whose three spare copies are then cleared.
    const int64_t moved = int64_t(bit_cast<int32_t>(logit)) * (1 << 29);
    const double small = bit_cast<double>(moved & ~(int64_t(7) << 60));
    return __double2loint(fma(small, 0x1p896, -largest) * settings.scale + 0x1.8p52);
  }

  __device__ __forceinline__ int32_t level(double logit) const {
    return level_of(logit, largest, settings.scale);
  }
};

// The unit of a Plan's `total`. Integers add up alike in any order.
constexpr double TOTAL_UNIT = 0x1p-50;

TMX_INLINE uint64_t fixed_total(double sum) { return uint64_t(int64_t(sum / TOTAL_UNIT)); }

// Top-p tallies masses by level, eight bins to each halving. Lower levels have no mass.
constexpr int BINS = 512, BIN_SHIFT = LEVEL_BITS - 3;

TMX_INLINE int bin_of(int32_t level) { return -level >> BIN_SHIFT; }

// Narrowing sorts a row's categories into this many buckets.
constexpr int BUCKETS = 256;

// Sorted lists of categories.
struct Lists {
  Ranked* entries;
  int64_t* lengths;
};

// The scratch for rows `first` to `first + rows - 1`. Each array has a part for each row, or is
// null if the job has no use for it.
struct Batch {
  int64_t first, rows;
  int64_t segments, groups, room;  // For each row, of the arrays below.
  int64_t heats, places;           // For a race: the lists of a row, and the entries of a list.
  int64_t stretches, stretch;      // For contenders.cuh: those of a row, and the length of each.
  Plan* plans;
  uint64_t* segment_peaks;  // The `order_of` the largest value of each, as float64.
  uint32_t* group_peaks;    // That of the largest value or rough score of each, as float32.
  float* hopes;             // For a race, the upper bound on each group's rough scores.
  uint32_t* lists;          // With `room` for categories that a block must look at.
  Tally *bins, *buckets;
  Ranked* splitters;  // Where each bucket ends.
  double* sums;       // Of the weights of each segment.
  float* weights;     // For the multinomial kernels, if the rows are short or the draws many.
  Lists leaders, spare;

  // Whether any logit of a segment is inside the row's cut.
  __device__ __forceinline__ bool reaches(int64_t r, int64_t segment) const {
    return segment_peaks[r * segments + segment] >= order_of(plans[r].cut.logit);
  }

  __device__ __forceinline__ void list(int64_t r, int64_t category,
                                       uint32_t Plan::* count = &Plan::listed) const {
    const uint32_t place = atomicAdd(&(plans[r].*count), 1u);
    if (place < room) lists[r * room + place] = uint32_t(category);
  }
};

// Calls `visit(r, part)` for this team's share of the `parts` of each row of a batch.
template <class Team, class Visit>
__device__ __forceinline__ void for_parts(const Batch& batch, int64_t parts, Visit visit) {
  // They number under 2^32, or there would be more scratch than a batch may have.
  const uint32_t count = uint32_t(batch.rows * parts), each = uint32_t(parts);
  for (uint32_t i = team_index<Team>(); i < count; i += team_total<Team>())
    visit(i / each, i % each);
}

// The categories that a team looks at: those `listed` for a row, or all if its list has overflowed.
struct Pool {
  static constexpr int64_t WHOLE_ROW = INT64_MAX;

  LogitRow<double> row;
  const uint32_t* list;
  int64_t count;

  __device__ __forceinline__ Pool(const LogitBatch& job, const Batch& batch, int64_t r,
                                  int64_t listed)
      : row(job, batch.first + r), list(nullptr), count(job.categories) {
    if (listed <= batch.room) list = batch.lists + r * batch.room, count = listed;
  }

  __device__ __forceinline__ int64_t category(int64_t i) const { return list ? list[i] : i; }
};

}  // namespace tmx
