// The CUDA kernels for strings, with a thread for each. They never report damaged offsets, which
// would mean waiting: such a string is absent from every table, and goes to bucket 0.
#include "cuda/tables/probe.cuh"
#include "tables/keys.h"

namespace tmx {

__device__ __forceinline__ uint64_t identity_of(const IdentifyJob& job, Span string) {
  if (string.length < 0) return IMPOSTOR;
  if (string.length < 8) return short_identity(string, job.strings);
  const uint64_t seed = job.table.header->seed, identity = long_identity(string, seed);
  const uint64_t* row = job.stored.is_given() ? find(job.table, identity ^ seed) : nullptr;
  return row && !same_bytes(string, job.stored.at(*row)) ? IMPOSTOR : identity;
}

__global__ void __launch_bounds__(THREADS) identify(TMX_ARGUMENT IdentifyJob job) {
  for (int64_t i = thread_index(); i < job.strings.count; i += thread_total()) {
    job.out[i] = identity_of(job, job.strings.at(i));
  }
}

__global__ void __launch_bounds__(THREADS) assign_buckets(TMX_ARGUMENT BucketJob job) {
  for (int64_t i = thread_index(); i < job.keys.count; i += thread_total()) job.assign(i);
}

__global__ void __launch_bounds__(THREADS) copy_strings(TMX_ARGUMENT CopyJob job) {
  for (int64_t i = thread_index(); i < job.count; i += thread_total()) job.copy(i);
}

TMX_EXPORT const char* tmx_identify(const IdentifyJob* job, const Launch* launch) {
  if (const char* error = alignment_error(job->table)) return error;
  Queue queue(launch);
  queue.run(identify, job->strings.count, *job);
  return queue.error();
}

TMX_EXPORT const char* tmx_assign_buckets(const BucketJob* job, const Launch* launch) {
  Queue queue(launch);
  queue.run(assign_buckets, job->keys.count, *job);
  return queue.error();
}

TMX_EXPORT const char* tmx_copy_strings(const CopyJob* job, const Launch* launch) {
  Queue queue(launch);
  queue.run(copy_strings, job->count, *job);
  return queue.error();
}

}  // namespace tmx
