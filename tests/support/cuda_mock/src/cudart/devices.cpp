// Errors, and the devices with their contexts. Each device looks like an A100.
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <utility>

#include "runtime.h"

namespace {

// As in CUDA, the list ends before the first entry that names no device.
std::vector<int> visible_devices() {
  const int installed = std::min(mock::setting("CUDA_MOCK_DEVICES", 2), mock::kMostDevices);
  std::vector<int> visible;
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) {
    for (int number = 0; number < installed; ++number) {
      visible.push_back(number);
    }
    return visible;
  }
  while (true) {
    char* end;
    const long number = strtol(list, &end, 10);
    if (end == list || number < 0 || number >= installed) {
      return visible;
    }
    visible.push_back(number);
    list = *end == ',' ? end + 1 : end;
  }
}

struct Driver {
  std::vector<int> visible = visible_devices();
  std::atomic<bool> has_context[mock::kMostDevices] = {};
  std::atomic<cudaError_t> lasting_error = cudaSuccess;
};

Driver& driver();

// CUDA cannot be used in the child of a process that has started the driver.
void disable_in_child() {
  driver().lasting_error = cudaErrorInitializationError;
}

Driver& start_driver() {
  pthread_atfork(nullptr, nullptr, disable_in_child);
  return *new Driver;  // never destroyed, as the streams' threads outlive main()
}

Driver& driver() {
  static Driver& only = start_driver();
  return only;
}

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;

// tools/nvidia-smi gives the same buses and UUIDs.
int bus_of(int device) {
  return 1 + mock::installed_number(device);
}

cudaError_t check_device(int device) {
  RETURN_IF_ERROR(mock::check_driver());
  if (device < 0 || device >= mock::device_count()) {
    return mock::fail(cudaErrorInvalidDevice);
  }
  return cudaSuccess;
}

}  // namespace

namespace mock {

int device_count() {
  return driver().visible.size();
}

int installed_number(int device) {
  return driver().visible.at(device);
}

bool has_context(int device) {
  return driver().has_context[device];
}

int current_device() {
  return current;
}

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

void fail_device(const std::string& why) {
  fprintf(stderr, "cuda_mock: a kernel failed: %s\n", why.c_str());
  driver().lasting_error = cudaErrorAssert;
}

cudaError_t check_driver() {
  const cudaError_t error = device_count() ? driver().lasting_error.load() : cudaErrorNoDevice;
  return error ? fail(error) : cudaSuccess;
}

cudaError_t use_context() {
  RETURN_IF_ERROR(check_driver());
  driver().has_context[current].store(true, std::memory_order_relaxed);
  return cudaSuccess;
}

}  // namespace mock

extern "C" {

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorAssert:
      return "device-side assert triggered (mock: the cause was printed)";
    case cudaErrorInitializationError:
      return "initialization error (mock: a call in a forked child)";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle (mock: it belongs to another device)";
    case cudaErrorLaunchFailure:
      return "mock: nothing computes this kernel; see values/operators.cpp";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorNotSupported:
      return "not mocked";
    default:
      return "error in the mock";
  }
}

const char* cudaGetErrorName(cudaError_t error) {
  return cudaGetErrorString(error);
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  if (result) {
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = mock::device_count();
  return mock::check_driver();
}

cudaError_t cudaGetDevice(int* device) {
  RETURN_IF_ERROR(mock::check_driver());
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  RETURN_IF_ERROR(check_device(device));
  current = device;
  return mock::use_context();
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  RETURN_IF_ERROR(check_device(device));
  snprintf(text, length, "0000:%02x:00.0", bus_of(device));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  RETURN_IF_ERROR(check_device(device));
  *properties = {};
  strcpy(properties->name, "Mock GPU");
  memset(properties->uuid.bytes, bus_of(device), sizeof properties->uuid.bytes);
  properties->pciBusID = bus_of(device);
  properties->major = 8;
  properties->totalGlobalMem = mock::kDeviceBytes;
  properties->unifiedAddressing = 1;
  properties->l2CacheSize = 40 << 20;
  properties->multiProcessorCount = 108;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  std::ranges::copy(std::array{1024, 1024, 64}, properties->maxThreadsDim);
  std::ranges::copy(std::array{INT32_MAX, 65535, 65535}, properties->maxGridSize);
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = 163 << 10;
  properties->sharedMemPerMultiprocessor = 163 << 10;
  properties->regsPerBlock = 65536;
  properties->regsPerMultiprocessor = 65536;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties;
  RETURN_IF_ERROR(cudaGetDeviceProperties(&properties, device));
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = properties.major;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = properties.multiProcessorCount;
      break;
    case cudaDevAttrMaxThreadsPerBlock:
      *value = properties.maxThreadsPerBlock;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = properties.maxGridSize[0];
      break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *value = properties.sharedMemPerBlock;
      break;
    case cudaDevAttrWarpSize:
      *value = properties.warpSize;
      break;
    default:
      *value = 0;
  }
  return cudaSuccess;
}

}  // extern "C"
