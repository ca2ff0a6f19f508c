// The CUDA kernels of `sample_poisson`. A thread makes the four draws of one Philox block by the
// float32 shortcuts, and leaves the rare rest to the rule, which also finds bad rates.
#include "cuda/elementwise/four_draws.cuh"
#include "cuda/elementwise/shortcuts.cuh"
#include "elementwise/poisson_rule.h"

namespace tmx {

static __device__ __noinline__ void draw_by_rule(const PoissonJob* job, int64_t draw, uint32_t head,
                                                 int64_t* first_bad) {
  const int64_t count = poisson_count(element_of(&job->rates, draw / job->draws),
                                      job->keys.complete(draw, head), job->out.largest());
  store_sample(&job->out, draw, count);
  if (count < 0) report_bad(first_bad, draw);
}

// Undecided draws wait here for a second kernel, in which whole warps run the rule. Otherwise 31
// lanes would wait on the float64 arithmetic of one.
struct Backlog {
  int64_t capacity;
  unsigned long long* count;  // It may pass the capacity.
  int64_t* draws;

  // False if there is no room.
  __device__ __forceinline__ bool add(int64_t draw) const {
    // Looking first spares the atomic where most draws are undecided, as at huge rates.
    if (capacity == 0 || int64_t(*static_cast<volatile unsigned long long*>(count)) >= capacity) {
      return false;
    }
    const int64_t place = atomicAdd(count, 1);
    if (place < capacity) draws[place] = draw;
    return place < capacity;
  }
};

// A small call would not repay a second launch.
static int64_t backlog_capacity(const PoissonJob& job) {
  return job.out.count < (1 << 16) ? 0 : job.out.count / 64;
}

__global__ void __launch_bounds__(THREADS)
    draw_backlog(TMX_ARGUMENT PoissonJob job, Backlog backlog, int64_t* first_bad) {
  const int64_t count = least(int64_t(*backlog.count), backlog.capacity);
  for (int64_t i = thread_index(); i < count; i += thread_total()) {
    const int64_t draw = backlog.draws[i];
    draw_by_rule(&job, draw, job.keys.head(draw), first_bad);
  }
}

template <class Real>
__device__ __forceinline__ Quad<Real> rates_of(const PoissonJob& job, int64_t draw, int count) {
  if (job.draws == 1) return Run<Real>(job.rates, draw, count).quad(0);
  int64_t source = draw / job.draws, left = (source + 1) * job.draws - draw;
  Real rate = Real(element_of(&job.rates, source));
  Quad<Real> rates;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (j == left && j < count) {
      rate = Real(element_of(&job.rates, ++source));
      left += job.draws;
    }
    rates.at[j] = rate;
  }
  return rates;
}

// `Real` holds every value of the rates' dtype.
template <class Real>
__global__ void __launch_bounds__(THREADS)
    draw_poisson(TMX_ARGUMENT PoissonJob job, int64_t quads, Backlog backlog, int64_t* first_bad) {
  const uint32_t largest = uint32_t(least(job.out.largest(), int64_t(INT32_MAX)));
  for (int64_t quad = thread_index(); quad < quads; quad += thread_total()) {
    const FourDraws own(job.keys, quad, quads);
    const int64_t draw = own.first;
    const int count = own.count;
    const Quad<Real> rates = rates_of<Real>(job, draw, count);
    const Block<uint32_t> heads = own.words(POISSON);
    const Quad<int32_t> counts = by_shortcuts(rates, heads);
    store_quad(job.out, draw, count, counts);
    const auto own_count = [&](int j) { return uint32_t(counts.at[j]); };  // UNDECIDED is largest.
    const uint32_t highest =
        greatest(greatest(own_count(0), own_count(1)), greatest(own_count(2), own_count(3)));
    if (highest <= largest) continue;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < count && own_count(j) > largest && !backlog.add(draw + j)) {
        draw_by_rule(&job, draw + j, heads.word[j], first_bad);
      }
    }
  }
}

TMX_EXPORT int64_t tmx_poisson_scratch(const PoissonJob* job) {
  const int64_t capacity = backlog_capacity(*job);
  return capacity ? (1 + capacity) * int64_t(sizeof(int64_t)) : 0;
}

TMX_EXPORT const char* tmx_poisson(const PoissonJob* job, const Launch* launch) {
  const int64_t quads = quads_of(job->keys, job->out);
  Backlog backlog = {backlog_capacity(*job), static_cast<unsigned long long*>(launch->scratch)};
  Queue queue(launch);
  if (backlog.capacity) {
    backlog.draws = reinterpret_cast<int64_t*>(backlog.count + 1);
    queue.clear(backlog.count, sizeof *backlog.count);
  }
  // Half a million threads would fill any card twice, so then each takes two quads for one set-up.
  const int64_t threads = quads < (1 << 19) ? quads : quads / 2;
  queue.run(fits_float(job->rates.dtype) ? draw_poisson<float> : draw_poisson<double>, threads,
            *job, quads, backlog, launch->first_bad);
  queue.run(draw_backlog, backlog.capacity, *job, backlog, launch->first_bad);
  return queue.error();
}

}  // namespace tmx
