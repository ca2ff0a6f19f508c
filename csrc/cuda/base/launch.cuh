// Queuing kernels on torch's stream, and saying plainly why that failed.
#pragma once

#include <cuda_runtime.h>

#include "base/launch.h"

// A kernel's argument, read in place even where it is indexed by a variable.
#define TMX_ARGUMENT const __grid_constant__

// Launch bounds that allow a thread so many registers. With 64, a multiprocessor runs 1,024
// threads. Left to itself, ptxas may take far more, or spill some to reach a round number.
#define TMX_BOUNDS(threads, registers) __launch_bounds__(threads, 65536 / ((threads) * (registers)))

namespace tmx {

constexpr int WARP = 32;
constexpr int THREADS = 256;  // In a block, unless a kernel says otherwise.
constexpr int MOST_THREADS = 512;

// Keeps the first error of a job, and skips the steps after it.
class Queue {
 public:
  explicit Queue(const Launch* launch) : stream_(static_cast<cudaStream_t>(launch->stream)) {
    // Setting the current device again would replace a green context with the primary one.
    int current;
    status_ = cudaGetDevice(&current);
    if (status_ == cudaSuccess && current != launch->device) {
      status_ = cudaSetDevice(launch->device);
    }
    if (status_ == cudaSuccess) {
      status_ =
          cudaDeviceGetAttribute(&processors_, cudaDevAttrMultiProcessorCount, launch->device);
    }
  }

  // Starts `wanted` threads, in whole blocks.
  template <class... Parameters, class... Arguments>
  void run_all(int block, void (*kernel)(Parameters...), int64_t wanted,
               const Arguments&... arguments) {
    if (status_ != cudaSuccess || wanted == 0) return;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(unsigned(ceil_div(wanted, block)));
    config.blockDim = dim3(block);
    config.stream = stream_;
    status_ = cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  // Starts up to `wanted`, for a kernel that loops over its work. A few waves of blocks suffice.
  template <class Kernel, class... Arguments>
  void run_in_blocks(int block, Kernel kernel, int64_t wanted, const Arguments&... arguments) {
    run_all(block, kernel, least(wanted, int64_t(processors_) * 32 * block), arguments...);
  }

  template <int BLOCK = THREADS, class Kernel, class... Arguments>
  void run(Kernel kernel, int64_t wanted, const Arguments&... arguments) {
    run_in_blocks(BLOCK, kernel, wanted, arguments...);
  }

  void clear(void* data, int64_t bytes, uint8_t byte = 0) {
    if (status_ == cudaSuccess) status_ = cudaMemsetAsync(data, byte, bytes, stream_);
  }

  const char* error() const {
    switch (status_) {
      case cudaSuccess:
        return nullptr;
      case cudaErrorInsufficientDriver:
      case cudaErrorCallRequiresNewerDriver:
        return "the NVIDIA driver is missing, or too old for the CUDA toolkit that built torchmx. "
               "Update the driver, or reinstall torchmx with CUDA_HOME set to an older toolkit";
      case cudaErrorNoKernelImageForDevice:
      case cudaErrorUnsupportedPtxVersion:
      case cudaErrorJitCompilerNotFound:
      case cudaErrorJitCompilationDisabled:
        return "torchmx has no code for this GPU, nor PTX that this driver can compile. Reinstall "
               "it on this machine, or with the GPU's compute capability in TORCH_CUDA_ARCH_LIST";
      default:
        return cudaGetErrorString(status_);
    }
  }

 private:
  cudaStream_t stream_;
  cudaError_t status_;
  int processors_ = 0;
};

// Queued before each job that is checked. It is weak, since every source includes it.
TMX_EXPORT __attribute__((weak)) const char* tmx_reset_first_bad(const void*,
                                                                 const Launch* launch) {
  Queue queue(launch);
  queue.clear(launch->first_bad, sizeof ALL_GOOD, uint8_t(ALL_GOOD));
  return queue.error();
}

// A job with many rows takes them in batches whose scratch fits this, or singly.
constexpr int64_t BATCH_SCRATCH = 32 << 20;

inline int64_t rows_in_a_batch(int64_t rows, int64_t bytes_for_each) {
  return least(rows, greatest(int64_t(1), BATCH_SCRATCH / greatest(bytes_for_each, int64_t(1))));
}

// Deals out a job's scratch as arrays. From a null start, it tells how much they take.
class Scratch {
 public:
  explicit Scratch(void* start) : start_(reinterpret_cast<uintptr_t>(start)) {}

  // Null if `n` is 0.
  template <class T>
  T* take(int64_t n) {
    const uintptr_t address = n ? start_ + size_ : 0;
    size_ += ceil_div(n * sizeof(T), 16) * 16;
    return reinterpret_cast<T*>(address);
  }

  int64_t size() const { return size_; }

 private:
  uintptr_t start_;
  int64_t size_ = 0;
};

__device__ __forceinline__ int64_t thread_index() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t thread_total() { return int64_t(gridDim.x) * blockDim.x; }

// CUDA's atomics take this type, which is not uint64_t on Linux.
template <class Word>
__device__ __forceinline__ unsigned long long* atomic(Word* word) {
  static_assert(sizeof(Word) == 8);
  return reinterpret_cast<unsigned long long*>(word);
}

__device__ __forceinline__ void report_bad(int64_t* first_bad, int64_t index) {
  if (first_bad) atomicMin(atomic(first_bad), static_cast<unsigned long long>(index));
}

}  // namespace tmx
