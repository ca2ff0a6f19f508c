// The CUDA kernels that build and change a table, with a thread for each key.
#include "cuda/base/teams.cuh"
#include "cuda/tables/probe.cuh"

namespace tmx {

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
  atomicMax(atomic(&table.header->crowded), 1ull);
  return nullptr;
}

__device__ __forceinline__ void add_to_size(const Table& table, int added) {
  const unsigned long long total = Warp::scan(int64_t(added), Add()).total;
  if (Warp::rank() == 0 && total) atomicAdd(atomic(&table.header->size), total);
}

// Leaves in each payload the complement of its key's first position: from zero, the largest wins.
__global__ void TMX_BOUNDS(THREADS, 64) claim_new_slots(TMX_ARGUMENT ChangeJob job) {
  int added = 0;
  for (int64_t i = thread_index(); i < job.keys.count; i += thread_total()) {
    const uint64_t tag = job.tag_of(job.keys.plain_integer_at(i));
    if (job.change == REHASH && tag < HEADER_TAGS) continue;
    if (uint64_t* payload = claim(job.table, tag, added)) {
      atomicMax(atomic(payload), ~static_cast<unsigned long long>(i));
    }
  }
  add_to_size(job.table, added);
}

__device__ __forceinline__ void settle(uint64_t& payload, const ChangeJob& job) {
  if (payload) payload = job.payload_of(~payload);
}

__global__ void __launch_bounds__(THREADS) settle_payloads(TMX_ARGUMENT ChangeJob job) {
  for (int64_t i = thread_index(); i < job.table.bucket_count * SLOTS; i += thread_total()) {
    settle(job.table.buckets[i / SLOTS].payload[i % SLOTS], job);
  }
  if (thread_index() == 0) {
    Header& header = *job.table.header;
    header.layout = TABLE_LAYOUT;
    header.seed = job.seed;
    for (uint64_t& payload : header.payload) settle(payload, job);
  }
}

// An insert holds an election in each payload, a kernel for each stage: the last position wins.
// `places` has the address of each key's payload, until that key loses.
__global__ void __launch_bounds__(THREADS)
    claim_slots(TMX_ARGUMENT ChangeJob job, uint64_t** places) {
  int added = 0;
  for (int64_t i = thread_index(); i < job.keys.count; i += thread_total()) {
    places[i] = claim(job.table, job.tag_of(job.keys.plain_integer_at(i)), added);
    if (places[i]) atomicMin(atomic(places[i]), 0ull);
  }
  add_to_size(job.table, added);
}

enum Stage : int { VOTE, COUNT, WRITE };

__global__ void __launch_bounds__(THREADS)
    elect(TMX_ARGUMENT ChangeJob job, uint64_t** places, int stage) {
  for (int64_t i = thread_index(); i < job.keys.count; i += thread_total()) {
    uint64_t* payload = places[i];
    if (!payload) continue;
    if (stage == VOTE) atomicMax(atomic(payload), static_cast<unsigned long long>(i));
    if (stage == COUNT && *payload != uint64_t(i)) places[i] = nullptr;
    if (stage == WRITE) *payload = job.payload_of(i);
  }
}

__global__ void TMX_BOUNDS(THREADS, 64) remove_keys(TMX_ARGUMENT ChangeJob job) {
  int added = 0;
  for (int64_t i = thread_index(); i < job.keys.count; i += thread_total()) {
    const uint64_t tag = job.tag_of(job.keys.plain_integer_at(i));
    if (tag < HEADER_TAGS) {
      added -= atomicCAS(atomic(job.table.header->present + tag), 1, 0) == 1;
    } else if (uint64_t* payload = find(job.table, tag)) {
      added -= atomicCAS(atomic(payload - SLOTS), tag, REMOVED) == tag;
    }
  }
  add_to_size(job.table, added);
}

TMX_EXPORT int64_t tmx_change_table_scratch(const ChangeJob* job) {
  return job->change == INSERT ? job->keys.count * sizeof(int64_t) : 0;
}

TMX_EXPORT const char* tmx_change_table(const ChangeJob* job, const Launch* launch) {
  Queue queue(launch);
  if (job->change == REMOVE) {
    queue.run(remove_keys, job->keys.count, *job);
  } else if (job->change == INSERT) {
    uint64_t** places = static_cast<uint64_t**>(launch->scratch);
    queue.run(claim_slots, job->keys.count, *job, places);
    for (int stage = VOTE; stage <= WRITE; ++stage) {
      queue.run(elect, job->keys.count, *job, places, stage);
    }
  } else {
    queue.clear(job->table.header, (job->table.bucket_count + 1) * sizeof(Bucket));
    queue.run(claim_new_slots, job->keys.count, *job);
    queue.run(settle_payloads, job->table.bucket_count * SLOTS, *job);
  }
  return queue.error();
}

}  // namespace tmx
