// libcuda.so.1: the few calls of the driver that torch and dpl make themselves.
#include <cuda.h>

#include "mock.h"

extern "C" {

CUresult cuInit(unsigned) {
  return mock::device_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "error in the mock";
  return CUDA_SUCCESS;
}

// The driver and the runtime number their modes and errors alike.
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  auto runtime_mode = static_cast<cudaStreamCaptureMode>(*mode);
  const cudaError_t error = cudaThreadExchangeStreamCaptureMode(&runtime_mode);
  *mode = static_cast<CUstreamCaptureMode>(runtime_mode);
  return static_cast<CUresult>(error);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = mock::has_context(device);
  return CUDA_SUCCESS;
}

// torch only asks whether there is one.
CUresult cuCtxGetCurrent(CUcontext* context) {
  static char any;
  *context = reinterpret_cast<CUcontext>(&any);
  return CUDA_SUCCESS;
}

}  // extern "C"
