// Kernel launches, which are checked and counted. No device code ever runs.
// The code that nvcc generates calls the names with underscores, which the headers in crt/ declare.
#include "runtime.h"

namespace {

// The streams of the launches that <<<...>>> has configured and not yet made.
thread_local std::vector<cudaStream_t> configured;

}  // namespace

cudaError_t mock::launch_kernel(cudaStream_t stream) {
  RETURN_IF_ERROR(use_context());
  MOCK_COUNT("kernel", 1);
  // Outside a dry run no CPU kernel stands in for this one, so its results would be missing.
  if (computes_values && !in_dry_run) {
    return fail(cudaErrorLaunchFailure);
  }
  if (device_of_stream(stream) != current_device()) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  return cudaSuccess;
}

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

char __cudaInitModule() {
  return 1;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(function));
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured.push_back(stream);
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured.back();
  configured.pop_back();
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return mock::launch_kernel(stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return mock::launch_kernel(stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return mock::launch_kernel(config->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = 80;
  attributes->binaryVersion = 80;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

}  // extern "C"
