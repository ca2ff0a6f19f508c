// Narrows a selection that has too many candidates for one block, as with a large top-k, or top-p
// on a flat row. A sample of the row splits it into buckets, by falling logit and then rising
// index, so that ties are split too (sample select). A pass tallies the buckets, and a second lists
// that of the edge. The sample decides only how long that list is.
#pragma once

#include "cuda/logits/selection.cuh"
#include "cuda/logits/sorting.cuh"

namespace tmx {

// A block selects among this many by itself.
TMX_INLINE int64_t most_for_a_block(const LogitBatch& job) { return 2048 + job.categories / 64; }

TMX_INLINE bool may_narrow(const LogitBatch& job) {
  return job.categories > 2 * most_for_a_block(job);
}

// Each of the top k costs a block the reading of a group.
TMX_INLINE bool narrows_top_k(const LogitBatch& job, int64_t k) {
  return may_narrow(job) && k < job.categories && k > least(job.categories / 32, int64_t(1024));
}

__device__ __forceinline__ bool is_narrowed(const LogitBatch& job, const Plan& plan,
                                            Selection::Kind kind) {
  if (kind == Selection::LARGEST) return plan.is_good() && narrows_top_k(job, plan.settings.top_k);
  return plan.has_top_p() && may_narrow(job) && plan.listed > most_for_a_block(job);
}

__device__ __forceinline__ uint128 needed_of(const Plan& plan, Selection::Kind kind) {
  return kind == Selection::LARGEST ? plan.settings.top_k : plan.nucleus.needed;
}

// For a block, ahead of the passes.
__device__ __forceinline__ void clear_buckets(const Batch& batch, int64_t r) {
  if (!batch.buckets) return;
  for (int i = WholeBlock::rank(); i < BUCKETS; i += WholeBlock::size()) {
    batch.buckets[r * BUCKETS + i] = {};
  }
}

__device__ __forceinline__ Ranked by_logit(int64_t category, double logit) {
  return {logit, 0, 0, category};
}

// Calls `visit(entry, mass)` for each category of a block's part of a row that has any.
template <class Visit>
__device__ __forceinline__ void for_candidates(const LogitRow<double>& row, Selection wanted,
                                               int64_t part, int64_t parts, Visit visit) {
#pragma unroll 1
  for (int64_t i = part * BUCKETS + threadIdx.x; i < row.length; i += parts * BUCKETS) {
    const double logit = row.at(i);
    if (const uint64_t mass = wanted.item(i, logit).mass) visit(by_logit(i, logit), mass);
  }
}

// Each block of a row sorts the same sample, with a thread for each bucket.
__global__ void __launch_bounds__(BUCKETS)
    tally_buckets(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch, int64_t parts,
                  Selection::Kind kind) {
  __shared__ Ranked splitters[BUCKETS];
  __shared__ Tally buckets[BUCKETS];
  for_parts<WholeBlock>(batch, parts, [&](int64_t r, int64_t part) {
    const Plan* plan = batch.plans + r;
    if (!is_narrowed(job, *plan, kind)) return;
    const LogitRow<double> row(job, batch.first + r);
    // Steps of the golden ratio cover the row evenly, and fall in with no period of its logits.
    const int64_t sampled = uint64_t(threadIdx.x * 0x9E3779B9u) * row.length >> 32;
    splitters[threadIdx.x] = by_logit(sampled, row.at(sampled)), buckets[threadIdx.x] = {};
    sort_ranked<WholeBlock>(splitters, BUCKETS);
    for_candidates(row, {kind, plan}, part, parts, [&](Ranked entry, uint64_t mass) {
      buckets[count_before(splitters, BUCKETS - 1, entry)].add(mass);
    });
    __syncthreads();
    batch.buckets[r * BUCKETS + threadIdx.x].add(buckets[threadIdx.x]);
    if (part == 0) batch.splitters[r * BUCKETS + threadIdx.x] = splitters[threadIdx.x];
  });
}

__global__ void __launch_bounds__(BUCKETS)
    list_edge_buckets(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch, int64_t parts,
                      Selection::Kind kind) {
  for_parts<WholeBlock>(batch, parts, [&](int64_t r, int64_t part) {
    const Plan* plan = batch.plans + r;
    if (!is_narrowed(job, *plan, kind)) return;
    const int bucket =
        int(find_bin(batch.buckets + r * BUCKETS, BUCKETS, needed_of(*plan, kind)).key);
    const Ranked* end = batch.splitters + r * BUCKETS + bucket;
    const LogitRow<double> row(job, batch.first + r);
    for_candidates(row, {kind, plan}, part, parts, [&](Ranked entry, uint64_t) {
      if (bucket > 0 && !Precedes()(end[-1], entry)) return;
      if (bucket < BUCKETS - 1 && Precedes()(*end, entry)) return;
      batch.list(r, entry.index, &Plan::relisted);
    });
  });
}

// What a block has left to select from.
struct Remainder {
  bool is_bucket;
  Pool pool;
  uint128 needed;

  __device__ __forceinline__ Remainder(const LogitBatch& job, const Batch& batch, int64_t r,
                                       Selection::Kind kind)
      : is_bucket(is_narrowed(job, batch.plans[r], kind)),
        pool(job, batch, r, is_bucket ? batch.plans[r].relisted : batch.plans[r].listed),
        needed(needed_of(batch.plans[r], kind)) {
    is_bucket = is_bucket && pool.list;
    if (is_bucket) needed = find_bin(batch.buckets + r * BUCKETS, BUCKETS, needed).needed;
  }
};

}  // namespace tmx
