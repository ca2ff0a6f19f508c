// As much of the CUDA runtime as nvcc's host code calls. Work is passed on to device.py.
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

namespace {

using Launch = int (*)(const char* kernel, int blocks, int threads, void** arguments, void* stream);
using Fill = int (*)(void* data, int value, size_t bytes, void* stream);

// Until the runner is connected, launches are dropped, so that the host's side can be timed.
Launch launch = [](const char*, int, int, void**, void*) { return 0; };
Fill fill = [](void* data, int value, size_t bytes, void*) {
  return int(!memset(data, value, bytes));
};
thread_local int processors = 1, current_device, times_device_was_set;

// From the host's stub for each kernel to its name in the PTX. It is filled while the library
// loads, perhaps before this file's globals are constructed.
std::map<const void*, const char*>& kernel_names() {
  static std::map<const void*, const char*> names;
  return names;
}

cudaError_t status_of(bool failed) { return failed ? cudaErrorLaunchFailure : cudaSuccess; }

}  // namespace

extern "C" {

__attribute__((visibility("default"))) void connect_runner(Launch launcher, Fill filler) {
  launch = launcher;
  fill = filler;
}

__attribute__((visibility("default"))) void set_processors(int count) { processors = count; }

__attribute__((visibility("default"))) int device_settings() { return times_device_was_set; }

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  if (grid.y * grid.z * block.y * block.z != 1 || config->dynamicSmemBytes || config->numAttrs) {
    return cudaErrorNotSupported;
  }
  return status_of(launch(kernel_names().at(stub), grid.x, block.x, arguments, config->stream));
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return status_of(fill(data, value, bytes, stream));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = processors;
  return attribute == cudaDevAttrMultiProcessorCount ? cudaSuccess : cudaErrorNotSupported;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device, ++times_device_was_set;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "the PTX runner does not support this call"; }

// nvcc's own code calls these as the library loads. Their unused parameters are left out.
void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) {
  kernel_names()[stub] = name;
}
void** __cudaRegisterFatBinary() { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

// And these for a launch with <<< >>>, which torchmx does not use.
cudaError_t __cudaPopCallConfiguration() { return cudaErrorNotSupported; }
cudaError_t __cudaGetKernel() { return cudaErrorNotSupported; }
cudaError_t __cudaLaunchKernel() { return cudaErrorNotSupported; }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return cudaErrorNotSupported;
}
}
