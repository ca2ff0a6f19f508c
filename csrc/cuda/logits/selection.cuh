// A block finds where a running sum over items, by falling key, reaches a target. It does not sort:
// each pass settles eight bits of that item's key (radix selection).
#pragma once

#include "cuda/logits/plans.cuh"

namespace tmx {

struct Item {
  uint64_t key, mass;  // One of no mass does not count.
};

struct Edge {
  uint64_t key;
  // What is still needed of the items with that key, and at least what they have.
  uint128 needed, mass;
};

// The same over `count` tallies, by rising index, which is the edge's key. For a warp.
static __device__ __noinline__ Edge find_bin(const Tally* bins, int count, uint128 needed) {
  const int each = count / WARP, first = each * Warp::rank();
  uint128 own = 0;
  for (int i = 0; i < each; ++i) own += bins[first + i].value();
  uint128 before = Warp::scan(own, Add()).before;
  const int lane = across_lanes(before < needed ? Warp::rank() : 0, Max());
  Edge edge = {};
  for (int i = 0; i < each && before < needed; ++i) {
    edge = {uint64_t(first + i), needed - before, bins[first + i].value()};
    before += edge.mass;
  }
  return {from_lane(edge.key, lane), from_lane(edge.needed, lane), from_lane(edge.mass, lane)};
}

constexpr int DIGITS = 256;

// `item(i)` gives each of `count`. `needed` is positive, and at most their mass.
template <class Items>
__device__ __forceinline__ Edge select_edge(int64_t count, Items item, uint128 needed) {
  __shared__ Tally bins[DIGITS];
  __shared__ Edge found;
  // Bits that all keys share need no pass. With ties or few bits of precision, those are most.
  uint128 seen = 0;
  for (int64_t i = WholeBlock::rank(); i < count; i += WholeBlock::size()) {
    const Item own = item(i);
    if (own.mass) seen |= uint128(own.key) << 64 | ~own.key;
  }
  seen = WholeBlock::scan(seen, [](uint128 a, uint128 b) { return a | b; }).total;
  uint64_t open = uint64_t(seen >> 64) & uint64_t(seen);
  Edge edge = {uint64_t(seen >> 64) & ~open, needed, ~uint128(0) >> 1};
  while (open) {
    const int shift = greatest(56 - __clzll(open), 0);
    for (int i = WholeBlock::rank(); i < DIGITS; i += WholeBlock::size()) bins[i] = {};
    __syncthreads();
    for (int64_t i = WholeBlock::rank(); i < count; i += WholeBlock::size()) {
      const Item own = item(i);
      // The highest digit has the first bin.
      if ((own.key & ~open) == edge.key) bins[~own.key >> shift & (DIGITS - 1)].add(own.mass);
    }
    __syncthreads();
    if (WholeBlock::rank() < WARP) {
      const Edge own = find_bin(bins, DIGITS, edge.needed);
      if (Warp::rank() == 0) found = own;
    }
    __syncthreads();
    const uint64_t digit = uint64_t(DIGITS - 1) << shift;
    edge = {edge.key | (~found.key << shift & digit & open), found.needed, found.mass};
    open &= ~digit;
  }
  return edge;
}

// A value that `k` of `count` group peaks reach. It is the kth largest of them, or for a small k of
// the peaks of sets of groups, which are fewer and give nearly the same.
static __device__ __noinline__ float reached_by(const uint32_t* peaks, int64_t count, int64_t k) {
  constexpr int MOST_SETS = 4096;
  __shared__ uint32_t of_sets[MOST_SETS];
  const int sets = int(least(greatest(8 * k, int64_t(WholeBlock::size())), int64_t(MOST_SETS)));
  if (count > sets && 2 * k <= sets) {
    // `select_edge` gives each thread the items that it writes here.
    for (int set = WholeBlock::rank(); set < sets; set += WholeBlock::size()) {
      uint32_t peak = 0;
      for (int64_t i = set; i < count; i += sets) peak = greatest(peak, peaks[i]);
      of_sets[set] = peak;
    }
    peaks = of_sets, count = sets;
  }
  const auto item = [=](int64_t i) { return Item{peaks[i], 1}; };
  return value_in_order<float>(uint32_t(select_edge(count, item, k).key));
}

// What is selected among a pool's logits. LARGEST counts logits. HEAVIEST sums the masses in
// top-p's bin. FIRST_TIES counts the logits that equal `tie`, by rising index.
struct Selection {
  enum Kind { LARGEST, HEAVIEST, FIRST_TIES } kind;
  const Plan* plan;
  double tie;

  __device__ __forceinline__ Item item(int64_t category, double logit) const {
    if (kind == FIRST_TIES) return {~uint64_t(category), logit == tie};
    if (kind == LARGEST) return {order_of(logit), 1};
    const int32_t level = plan->level(logit);
    const bool counts = plan->cut.keeps(logit, category) && bin_of(level) == plan->nucleus.bin;
    return {order_of(logit), counts ? mass_of(weight_at_level(level)) : 0};
  }
};

static __device__ __noinline__ Edge select_in(const Pool& pool, Selection wanted, uint128 needed) {
  const auto item = [&](int64_t i) {
    const int64_t category = pool.category(i);
    return wanted.item(category, pool.row.at(category));
  };
  return select_edge(pool.count, item, needed);
}

}  // namespace tmx
