// The CUDA kernels that build and probe the hash table of table.h, with a thread for each key.
#include "cuda/quads.cuh"
#include "cuda/teams.cuh"

namespace tmx {

__device__ __forceinline__ uint64_t tag_of(const Strided& keys, int64_t i, uint64_t seed) {
  const bool plain = keys.dtype == I64 && keys.dims == 1;
  return (plain ? static_cast<const int64_t*>(keys.data)[i * keys.strides[0]]
                : keys.integer_at(i)) ^
         seed;
}

// Where the payload of `tag` goes, taking a slot if it has none; null if the table is crowded.
// Slots are tried in order and never given up, so two threads with one tag meet in one slot.
__device__ __forceinline__ uint64_t* claim(const Table& table, uint64_t tag, int& added) {
  if (tag < HEADER_TAGS) {
    added += atomicCAS(atomic(table.header->present + tag), 0, 1) == 0;
    return table.header->payload + tag;
  }
  int64_t index = table.home(tag);
  for (int probe = 0; probe < MAX_PROBES; ++probe, index = table.after(index)) {
    Bucket& bucket = table.buckets[index];
    for (int slot = 0; slot < SLOTS; ++slot) {
      uint64_t seen = *static_cast<volatile uint64_t*>(bucket.tag + slot);
      if (seen == EMPTY) seen = atomicCAS(atomic(bucket.tag + slot), EMPTY, tag);
      added += seen == EMPTY;
      if (seen == EMPTY || seen == tag) return bucket.payload + slot;
    }
  }
  return nullptr;
}

// Leaves in each payload the complement of its key's first position: from zero, the largest wins.
__global__ void __launch_bounds__(THREADS) claim_slots(TMX_ARGUMENT BuildJob job) {
  int added = 0;
  for (int64_t i = thread_index(); i < job.keys.count; i += thread_total()) {
    if (uint64_t* payload = claim(job.table, tag_of(job.keys, i, job.seed), added)) {
      atomicMax(atomic(payload), ~static_cast<unsigned long long>(i));
    } else {
      atomicMax(atomic(&job.table.header->crowded), 1ull);
    }
  }
  const unsigned long long total = Warp::scan(int64_t(added), Add()).total;
  if (Warp::rank() == 0 && total) atomicAdd(atomic(&job.table.header->size), total);
}

__device__ __forceinline__ void settle(uint64_t& payload, const Values& values) {
  if (payload) payload = values.data ? values.load(~payload) : ~payload;
}

__global__ void __launch_bounds__(THREADS) settle_payloads(TMX_ARGUMENT BuildJob job) {
  for (int64_t i = thread_index(); i < job.table.bucket_count * SLOTS; i += thread_total()) {
    settle(job.table.buckets[i / SLOTS].payload[i % SLOTS], job.values);
  }
  if (thread_index() == 0) {
    Header& header = *job.table.header;
    header.layout = TABLE_LAYOUT;
    header.seed = job.seed;
    for (uint64_t& payload : header.payload) settle(payload, job.values);
  }
}

// Where the payload of `tag` is, or null. A probe of a damaged table ends as a miss.
__device__ __forceinline__ const uint64_t* find(const Table& table, uint64_t tag) {
  if (tag < HEADER_TAGS) return table.header->present[tag] ? table.header->payload + tag : nullptr;
  int64_t index = table.home(tag);
  for (int probe = 0; probe < MAX_PROBES; ++probe, index = table.after(index)) {
    const Bucket& bucket = table.buckets[index];
    const Quad<uint64_t> tags = *reinterpret_cast<const Quad<uint64_t>*>(bucket.tag);
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      if (tags.at[slot] == tag) return bucket.payload + slot;
    }
    if (tags.at[SLOTS - 1] == EMPTY) break;
  }
  return nullptr;
}

__global__ void __launch_bounds__(THREADS) look_up_payloads(TMX_ARGUMENT LookupJob job) {
  const uint64_t seed = job.table.header->seed;
  const uint64_t missing = job.answer == PRESENCE ? 0 : job.fallback.load(0);
  for (int64_t i = thread_index(); i < job.keys.count; i += thread_total()) {
    const uint64_t* payload = find(job.table, tag_of(job.keys, i, seed));
    job.out.store(i, !payload ? missing : job.answer == PRESENCE ? 1 : *payload);
  }
}

// A warp finds 32 rows, then copies them together, a `Unit` a thread, so that it is coalesced.
template <class Unit>
__global__ void __launch_bounds__(THREADS) look_up_rows(TMX_ARGUMENT LookupJob job) {
  const uint64_t seed = job.table.header->seed;
  const int64_t units = job.out.width / sizeof(Unit);
  for (int64_t first = team_index<Warp>() * WARP; first < job.keys.count; first += thread_total()) {
    const int64_t i = first + Warp::rank();
    const uint64_t* row = i < job.keys.count ? find(job.table, tag_of(job.keys, i, seed)) : nullptr;
    const char* own = row && *row < uint64_t(job.rows.count) ? job.rows.data + *row * job.out.width
                                                             : job.fallback.data;
    Unit* out = reinterpret_cast<Unit*>(job.out.data) + first * units;
    for (int64_t unit = Warp::rank(); unit < WARP * units; unit += WARP) {
      const int lane = int(unit / units);
      const Unit* source = reinterpret_cast<const Unit*>(from_lane(own, lane));
      if (first + lane < job.keys.count) out[unit] = source[unit - lane * units];
    }
  }
}

TMX_EXPORT const char* tmx_build_table(const BuildJob* job, const Launch* launch) {
  Queue queue(launch);
  queue.clear(job->table.header, (job->table.bucket_count + 1) * sizeof(Bucket));
  queue.run(claim_slots, job->keys.count, *job);
  queue.run(settle_payloads, job->table.bucket_count * SLOTS, *job);
  return queue.error();
}

TMX_EXPORT const char* tmx_look_up(const LookupJob* job, const Launch* launch) {
  if (!holds_quad(job->table.buckets->tag)) return "slots must start at a multiple of 16 bytes";
  const uintptr_t bits = job->out.width | reinterpret_cast<uintptr_t>(job->rows.data) |
                         reinterpret_cast<uintptr_t>(job->fallback.data);
  Queue queue(launch);
  queue.run(job->answer != ROW ? look_up_payloads
            : bits % 16 == 0   ? look_up_rows<Quad<uint32_t>>
            : bits % 4 == 0    ? look_up_rows<uint32_t>
                               : look_up_rows<uint8_t>,
            job->keys.count, *job);
  return queue.error();
}

}  // namespace tmx
