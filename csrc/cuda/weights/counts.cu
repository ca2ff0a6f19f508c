// The CUDA kernel of `sample_counts`. The trees of weights/counts_rule.h are cut into *tiers* of up
// to ten levels. A block takes a tile of a tier's lowest level, with all that the tier has above
// it, in shared memory. Launches go up the tiers with sums, and then down with counts.
#include "cuda/base/teams.cuh"
#include "cuda/elementwise/shortcuts.cuh"
#include "elementwise/rule.h"
#include "weights/counts_rule.h"

namespace tmx {
namespace {

constexpr int TIER_LEVELS = 10, TILE = 1 << TIER_LEVELS;
// Most levels of a tile have few nodes, so small blocks leave fewer threads idle.
constexpr int TILE_THREADS = 128;

// Going down, the count of each node takes the place of its sum. A bad row's counts are -1.
struct Tier {
  int64_t rows;
  int levels, low, high;   // Of the trees, and the lowest and highest of the tier.
  double *bottom, *roots;  // The nodes at `low` and `high`. Null for the weights and for the top.

  TMX_INLINE int64_t size(int level) const { return rows << (levels - level); }
  TMX_INLINE int64_t row_of(int level, int64_t place) const { return place >> (levels - level); }

  // The index in the result of a leaf, or -1 if it is padding.
  TMX_INLINE int64_t element_at(int64_t place, int64_t categories) const {
    const int64_t own = place & ((int64_t(1) << levels) - 1);
    return own < categories ? row_of(0, place) * categories + own : -1;
  }
};

// Calls `visit(place, node)` for a tile's nodes at one level, and waits for the block. The tile is
// a heap: the halves of node i are 2i and 2i + 1.
template <class Visit>
__device__ __forceinline__ void for_level(const Tier& tier, int64_t tile, int level, Visit visit) {
  const int width = TILE >> (level - tier.low);
  const int count = int(least(tier.size(level) - tile * width, int64_t(width)));
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += TILE_THREADS) visit(tile * width + i, width + i);
  __syncthreads();
}

__device__ __forceinline__ void split(const ElementwiseJob& job, const Tier& tier, int level,
                                      int64_t place, double total, double* halves) {
  if (total <= 0) {
    halves[0] = halves[1] = total;
    return;
  }
  const Ticket own = job.keys.ticket(tier.row_of(level, place) * job.categories +
                                     number_of_node(place, level, tier.levels, job.categories));
  const uint32_t head = head_at(job.keys.heads(own), own.number);
  const double p = lighter_chance(halves[0], halves[1]);
  double lighter = binomial_by_shortcuts(total, p, head);
  if (lighter < 0) lighter = binomial_count(total, p, job.keys.complete(own, head));
  halves[0] = left_count(halves[0], halves[1], total, lighter);
  halves[1] = total - halves[0];
}

// Unless it `splits`, it only stores the sums at the roots.
__global__ void __launch_bounds__(TILE_THREADS)
    split_counts(TMX_ARGUMENT ElementwiseJob job, Tier tier, bool splits, int64_t* first_bad) {
  __shared__ double nodes[2 * TILE];
  for (int64_t tile = blockIdx.x; tile * TILE < tier.size(tier.low); tile += gridDim.x) {
    for_level(tier, tile, tier.low, [&](int64_t place, int node) {
      if (tier.bottom) return void(nodes[node] = tier.bottom[place]);
      const int64_t element = tier.element_at(place, job.categories);
      nodes[node] = element < 0 ? 0 : leaf_of(element_of(&job.inputs[1].tensor, element));
    });
    for (int level = tier.low + 1; level <= tier.high; ++level) {
      for_level(tier, tile, level,
                [&](int64_t, int node) { nodes[node] = nodes[2 * node] + nodes[2 * node + 1]; });
    }
    for_level(tier, tile, tier.high, [&](int64_t place, int node) {
      if (!splits) return void(tier.roots[place] = nodes[node]);
      nodes[node] =
          tier.roots ? tier.roots[place]
                     : total_at_root(trials_at(job.inputs[0], place), nodes[node], job.out.dtype);
    });
    if (!splits) continue;
    for (int level = tier.high; level > tier.low; --level) {
      for_level(tier, tile, level, [&](int64_t place, int node) {
        split(job, tier, level, place, nodes[node], nodes + 2 * node);
      });
    }
    for_level(tier, tile, tier.low, [&](int64_t place, int node) {
      if (tier.bottom) return void(tier.bottom[place] = nodes[node]);
      const int64_t element = tier.element_at(place, job.categories), count = int64_t(nodes[node]);
      if (element < 0) return;
      const bool is_exact = count <= largest_exact(job.out.dtype);
      job.out.store(element, is_exact ? count : -1);
      if (!is_exact || (count < 0 && element % job.categories == 0)) report_bad(first_bad, element);
    });
  }
}

struct Tiers {
  Tier at[MAX_COUNTED_LOG2 / TIER_LEVELS];
  int count = 0;

  Tiers(const ElementwiseJob& job, Scratch& scratch) {
    Tier tier = {job.out.count / job.categories, levels_for(job.categories)};
    do {
      tier.low = tier.high, tier.high = least(tier.low + TIER_LEVELS, tier.levels);
      tier.bottom = tier.roots;
      tier.roots = scratch.take<double>(tier.high < tier.levels ? tier.size(tier.high) : 0);
      at[count++] = tier;
    } while (tier.high < tier.levels);
  }
};

}  // namespace

TMX_EXPORT int64_t tmx_counts_scratch(const ElementwiseJob* job) {
  Scratch scratch(nullptr);
  Tiers(*job, scratch);
  return scratch.size();
}

TMX_EXPORT const char* tmx_counts(const ElementwiseJob* job, const Launch* launch) {
  Queue queue(launch);
  Scratch scratch(launch->scratch);
  const Tiers tiers(*job, scratch);
  const auto run = [&](const Tier& tier, bool splits) {
    queue.run<TILE_THREADS>(split_counts, ceil_div(tier.size(tier.low), TILE) * TILE_THREADS, *job,
                            tier, splits, launch->first_bad);
  };
  for (int i = 0; i < tiers.count - 1; ++i) run(tiers.at[i], false);
  for (int i = tiers.count - 1; i >= 0; --i) run(tiers.at[i], true);
  return queue.error();
}

}  // namespace tmx
