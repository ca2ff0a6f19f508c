// The CUDA kernels of `permutation`. A block of one warp takes a run of one key's places, so that
// it shuffles, or makes the cipher's keys, once for them all.
#include "cuda/base/teams.cuh"
#include "shuffles/permutation_rule.h"

namespace tmx {

// A warp's run: its key, and where it starts and ends among that key's places.
struct PlaceRun {
  const uint64_t* key;
  int64_t* out;
  int64_t start, end;

  __device__ __forceinline__ PlaceRun(const PermutationJob& job, int64_t run, int length) {
    const int64_t per_key = job.keys.draws_per_key, runs = ceil_div(per_key, length);
    key = job.keys.first_of(run / runs).key;
    out = static_cast<int64_t*>(job.out.data) + run / runs * per_key;
    start = run % runs * length, end = least(start + length, per_key);
  }

  template <class At>
  __device__ __forceinline__ void write(const PermutationJob& job, int64_t* first_bad,
                                        At at) const {
    for (int64_t i = start + Warp::rank(); i < end; i += WARP) {
      const int64_t place = job.index.data ? job.place_of(job.index.plain_integer_at(i)) : i;
      out[i] = place < 0 ? -1 : at(place);
      if (place < 0) report_bad(first_bad, i);
    }
  }
};

constexpr int SHUFFLED_RUN = 4096, ENCIPHERED_RUN = 256;

__global__ void __launch_bounds__(WARP)
    shuffle_places(TMX_ARGUMENT PermutationJob job, int64_t runs, int64_t* first_bad) {
  __shared__ uint16_t deck[MOST_SHUFFLED], partners[MOST_SHUFFLED];
  const int n = int(job.n);
  for (int64_t run = blockIdx.x; run < runs; run += gridDim.x) {
    const PlaceRun own(job, run, SHUFFLED_RUN);
    for (int step = Warp::rank(); step < n; step += WARP) {
      const uint32_t head = head_at(open_stream(own.key, SHUFFLE), step);
      deck[step] = step, partners[step] = swap_partner(own.key, n, step, head);
    }
    __syncthreads();
    for (int step = 0; step < n && Warp::rank() == 0; ++step) {
      const uint16_t partner = partners[step], moved = deck[partner];
      deck[partner] = deck[step], deck[step] = moved;
    }
    __syncthreads();
    own.write(job, first_bad, [&](int64_t place) { return int64_t(deck[place]); });
    __syncthreads();
  }
}

__global__ void __launch_bounds__(WARP)
    encipher_places(TMX_ARGUMENT PermutationJob job, Cipher cipher, int64_t runs,
                    int64_t* first_bad) {
  __shared__ Block<uint32_t> keys[Cipher::MOST_PAIRS];
  for (int64_t run = blockIdx.x; run < runs; run += gridDim.x) {
    const PlaceRun own(job, run, ENCIPHERED_RUN);
    if (Warp::rank() < cipher.pairs) {
      keys[Warp::rank()] = open_stream(own.key, CIPHER).block(Warp::rank());
    }
    __syncthreads();
    own.write(job, first_bad,
              [&](int64_t place) { return cipher.at(place, [&](int i) { return keys[i]; }); });
    __syncthreads();
  }
}

TMX_EXPORT const char* tmx_permutation(const PermutationJob* job, const Launch* launch) {
  const bool is_shuffled = job->n <= MOST_SHUFFLED;
  const int64_t per_key = job->keys.draws_per_key;
  const int64_t runs =
      job->out.count / per_key * ceil_div(per_key, is_shuffled ? SHUFFLED_RUN : ENCIPHERED_RUN);
  Queue queue(launch);
  if (is_shuffled) {
    queue.run<WARP>(shuffle_places, runs * WARP, *job, runs, launch->first_bad);
  } else {
    Cipher cipher;
    cipher.open(job->n);
    queue.run<WARP>(encipher_places, runs * WARP, *job, cipher, runs, launch->first_bad);
  }
  return queue.error();
}

}  // namespace tmx
