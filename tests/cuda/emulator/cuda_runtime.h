// As much of CUDA as csrc/cuda uses, so that g++ can compile those files and a CPU can run them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static  // Blocks run one after another.
// libstdc++ spells the attribute of this name, but only inside __attribute__(()).
#define __noinline__

struct dim3 {
  unsigned x;
  explicit dim3(unsigned size = 1) : x(size) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInsufficientDriver,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorCallRequiresNewerDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidResourceHandle,
  cudaErrorLaunchFailure,
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);
cudaError_t emulate(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulate(*config, [&] { kernel(arguments...); });
}

void __syncthreads();
uint32_t __shfl_sync(unsigned mask, uint32_t value, int lane);

// Lets other threads run, as they may on a GPU between any two steps.
void let_others_run();

template <class Update>
unsigned long long update_atomically(unsigned long long* word, Update update) {
  let_others_run();
  const unsigned long long old = *word;
  *word = update(old);
  return old;
}

inline auto atomicAdd(unsigned long long* word, unsigned long long value) {
  return update_atomically(word, [=](auto old) { return old + value; });
}

inline auto atomicMin(unsigned long long* word, unsigned long long value) {
  return update_atomically(word, [=](auto old) { return value < old ? value : old; });
}

inline auto atomicMax(unsigned long long* word, unsigned long long value) {
  return update_atomically(word, [=](auto old) { return value > old ? value : old; });
}

inline auto atomicCAS(unsigned long long* word, unsigned long long expected,
                      unsigned long long value) {
  return update_atomically(word, [=](auto old) { return old == expected ? value : old; });
}
