// Runs a kernel's threads as fibers, a block at a time.
//
// A warp runs as far ahead as it can before the next one starts, and the order of blocks and of
// warps alternates, so a missing barrier shows as a wrong result. Races between blocks and the
// memory model are beyond it.
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <mutex>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// The tests set these. Work on any other stream than `emulated_stream` is refused.
extern "C" {
__attribute__((visibility("default"))) int emulated_processors = 1;
__attribute__((visibility("default"))) cudaStream_t emulated_stream = nullptr;
}

namespace {

constexpr int WARP = 32, MAX_THREADS = 256;

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
  jmp_buf resume;
  State state;
  uint32_t offered, received;
  int wanted_lane;
  bool started;
  alignas(16) char stack[1 << 16];
};

Fiber fibers[MAX_THREADS];
jmp_buf scheduler;
const std::function<void()>* body;
std::mutex one_launch_at_a_time;

// Unlike swapcontext, these jumps make no system call.
__attribute__((noinline)) void pause_in(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    (*body)();
    pause_in(DONE);
  }
}

__attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  Fiber& fiber = fibers[thread];
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

// Until every lane is done or at a barrier. False if only some lanes came to a shuffle.
bool run_warp(int first) {
  Fiber* lanes = fibers + first;
  for (;;) {
    int ready = 0, shuffling = 0;
    for (int lane = 0; lane < WARP; ++lane) {
      if (lanes[lane].state == READY) resume(first + lane);
      ready += lanes[lane].state == READY;
      shuffling += lanes[lane].state == AT_SHUFFLE;
    }
    if (ready) continue;
    if (shuffling < WARP) return shuffling == 0;
    for (int lane = 0; lane < WARP; ++lane) {
      lanes[lane].received = lanes[lanes[lane].wanted_lane % WARP].offered;
      lanes[lane].state = READY;
    }
  }
}

// False if only some threads came to a shuffle or a barrier.
bool run_block(bool backwards) {
  const int threads = blockDim.x;
  for (;;) {
    for (int i = 0; i < threads; ++i) fibers[i].state = READY;
    for (int first = 0; first < threads; first += WARP) {
      if (!run_warp(backwards ? threads - WARP - first : first)) return false;
    }
    int done = 0;
    for (int i = 0; i < threads; ++i) done += fibers[i].state == DONE;
    if (done) return done == threads;
  }
}

}  // namespace

cudaError_t emulate(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  if (config.stream != emulated_stream) return cudaErrorInvalidResourceHandle;
  if (config.gridDim.x == 0 || config.blockDim.x % WARP || config.blockDim.x > MAX_THREADS) {
    return cudaErrorInvalidConfiguration;
  }
  const std::lock_guard<std::mutex> lock(one_launch_at_a_time);
  body = &thread, gridDim = config.gridDim, blockDim = config.blockDim;
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = i % 2 ? i / 2 : gridDim.x - 1 - i / 2;
    if (!run_block(i % 2)) {
      for (Fiber& fiber : fibers) fiber.started = false;
      return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

void __syncthreads() { pause_in(AT_BARRIER); }
void let_others_run() { pause_in(READY); }

uint32_t __shfl_sync(unsigned, uint32_t value, int lane) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = value, fiber.wanted_lane = lane;
  pause_in(AT_SHUFFLE);
  return fiber.received;
}

cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulated_processors;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  if (stream != emulated_stream) return cudaErrorInvalidResourceHandle;
  memset(data, value, bytes);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidResourceHandle) return "not the current stream";
  return error == cudaErrorLaunchFailure ? "threads diverged at a barrier" : "bad launch shape";
}
