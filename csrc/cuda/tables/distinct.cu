// The CUDA kernels of tables/distinct.h. A hash table of positions gives each key the first that
// has an equal one, comparing whole keys. Running sums over those first positions then number them.
#include "cuda/tables/counting.cuh"
#include "tables/distinct.h"

namespace tmx {
namespace {

// The positions that a warp takes when it counts or numbers the first ones.
constexpr int STRETCH = 1024;

struct Arrays {
  int64_t slot_count, groups;
  uint32_t* slots;    // The complement of a position, or 0: so the first position is the largest.
  int64_t* starts;    // For each stretch, or with several ranks each rank: its first number.
  uint32_t* numbers;  // At each first position.

  Arrays(const DistinctJob& job, Scratch& scratch)
      : slot_count(2 * job.keys.count),
        groups(job.ranks > 1 ? job.ranks : ceil_div(job.keys.count, STRETCH)),
        slots(scratch.take<uint32_t>(slot_count)),
        starts(scratch.take<int64_t>(groups)),
        numbers(slots) {}  // The slots are done with by then.
};

// Keys of many integers, which the lanes of a warp hash and compare together. Their identities
// choose only slots, and so need not be those of a KeyBatch.
struct WideKeys {
  const uint64_t* words;
  int64_t width;

  TMX_INLINE static bool suits(const KeyBatch& keys) { return keys.text.width >= 8 * WARP; }

  __device__ __forceinline__ explicit WideKeys(const Text& text)
      : words(reinterpret_cast<const uint64_t*>(text.data)), width(text.width / 8) {}

  __device__ __forceinline__ uint64_t identity(int64_t i, uint64_t seed) const {
    uint64_t own = scrambled(seed + Warp::rank());
    for (int64_t at = Warp::rank(); at < width; at += WARP) {
      own += scrambled(words[i * width + at] ^ own);
    }
    return across_lanes(own, Add());
  }

  __device__ __forceinline__ bool are_equal(int64_t i, int64_t j) const {
    uint64_t difference = 0;
    for (int64_t at = Warp::rank(); at < width; at += WARP) {
      difference |= words[i * width + at] ^ words[j * width + at];
    }
    return !__any_sync(ALL_LANES, difference != 0);
  }
};

// A team for each key.
template <class Team, class Keys>
__device__ __forceinline__ void claim_for(const Keys& keys, const DistinctJob& job,
                                          const Arrays& own) {
  const bool leads = Team::rank() == 0;
  for (int64_t i = team_index<Team>(); i < job.keys.count; i += team_total<Team>()) {
    const uint32_t mark = ~uint32_t(i);
    int64_t at = place_among(scrambled(keys.identity(i, job.seed) ^ job.seed), own.slot_count);
    for (;; at = at + 1 == own.slot_count ? 0 : at + 1) {
      uint32_t seen = leads ? *static_cast<volatile uint32_t*>(own.slots + at) : 0;
      if (leads && !seen) seen = atomicCAS(own.slots + at, 0u, mark);
      seen = Team::scan(seen, Max()).total;
      if (!seen) break;
      if (keys.are_equal(i, ~seen)) {
        if (leads && seen < mark) atomicMax(own.slots + at, mark);
        break;
      }
    }
    if (leads) job.inverse[i] = at;
  }
}

// It leaves each key's slot in the inverse.
__global__ void TMX_BOUNDS(THREADS, 64) claim_firsts(TMX_ARGUMENT DistinctJob job, Arrays own) {
  if (WideKeys::suits(job.keys)) return claim_for<Warp>(WideKeys(job.keys.text), job, own);
  claim_for<Alone>(job.keys, job, own);
}

// The group in which a key is counted, or -1 if it is not the first of its kind.
__device__ __forceinline__ int64_t group_of(const DistinctJob& job, int64_t i, bool is_first) {
  return !is_first ? -1 : job.ranks > 1 ? job.owner(job.keys.identity(i, 0)) : i / STRETCH;
}

// It leaves each key's first position in the inverse.
__global__ void __launch_bounds__(THREADS) count_firsts(TMX_ARGUMENT DistinctJob job, Arrays own) {
  for_whole_warps(job.keys.count, [&](int64_t i, bool is_inside) {
    const int64_t first = is_inside ? job.inverse[i] = ~own.slots[job.inverse[i]] : -1;
    const int64_t group = group_of(job, i, first == i);
    const Alike alike(group);
    if (group >= 0 && alike.rank() == 0) atomicAdd(atomic(own.starts + group), alike.size());
  });
}

// One block.
__global__ void __launch_bounds__(MOST_THREADS)
    sum_groups(TMX_ARGUMENT DistinctJob job, Arrays own) {
  int64_t total = 0;
  for (int64_t first = 0; first < own.groups; first += WholeBlock::size()) {
    const int64_t group = first + WholeBlock::rank();
    const int64_t size = group < own.groups ? own.starts[group] : 0;
    const Scan<int64_t> scan = WholeBlock::scan(size, Add());
    if (group < own.groups) own.starts[group] = total + scan.before;
    if (job.ranks > 1 && group < own.groups) job.sizes[group] = size;
    total += scan.total;
  }
  if (job.ranks == 1 && WholeBlock::rank() == 0) job.sizes[0] = total;
}

__global__ void __launch_bounds__(THREADS) number_firsts(TMX_ARGUMENT DistinctJob job, Arrays own) {
  const int64_t n = job.keys.count;
  for (int64_t stretch = team_index<Warp>(); stretch * STRETCH < n; stretch += team_total<Warp>()) {
    int64_t next = job.ranks > 1 ? 0 : own.starts[stretch];
    for (int64_t start = stretch * STRETCH; start < least(n, (stretch + 1) * STRETCH);
         start += WARP) {
      const int64_t i = start + Warp::rank();
      const bool is_first = i < n && job.inverse[i] == i;
      const int64_t group = group_of(job, i, is_first);
      const Alike alike(group);
      int64_t number = next;
      if (job.ranks > 1) {
        if (is_first && alike.rank() == 0) {
          number = atomicAdd(atomic(own.starts + group), alike.size());
        }
        number = from_lane(number, alike.first_lane());
      }
      next += __popc(__ballot_sync(ALL_LANES, is_first));
      if (!is_first) continue;
      number += alike.rank();
      own.numbers[i] = uint32_t(number), job.index[number] = i;
      if (job.counts) job.counts[number] = 1;
    }
  }
}

__global__ void __launch_bounds__(THREADS) number_all(TMX_ARGUMENT DistinctJob job, Arrays own) {
  for_whole_warps(job.keys.count, [&](int64_t i, bool is_inside) {
    const int64_t first = is_inside ? job.inverse[i] : i;
    const int64_t number = is_inside ? job.inverse[i] = own.numbers[first] : -1;
    if (!job.counts) return;
    const Alike alike(first == i ? -1 : number);
    if (first != i && alike.rank() == 0) atomicAdd(atomic(job.counts + number), alike.size());
  });
}

}  // namespace

TMX_EXPORT int64_t tmx_distinct_scratch(const DistinctJob* job) {
  Scratch scratch(nullptr);
  Arrays(*job, scratch);
  return scratch.size();
}

TMX_EXPORT const char* tmx_distinct(const DistinctJob* job, const Launch* launch) {
  Queue queue(launch);
  Scratch scratch(launch->scratch);
  const Arrays own(*job, scratch);
  const int64_t n = job->keys.count;
  queue.clear(launch->scratch, scratch.size());
  queue.run(claim_firsts, WideKeys::suits(job->keys) ? n * WARP : n, *job, own);
  queue.run(count_firsts, n, *job, own);
  queue.run<MOST_THREADS>(sum_groups, MOST_THREADS, *job, own);
  queue.run(number_firsts, ceil_div(n, STRETCH) * WARP, *job, own);
  queue.run(number_all, n, *job, own);
  return queue.error();
}

}  // namespace tmx
