// What the parts of libcudart.so.13 share.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <vector>

#include "mock.h"

// CUDA's headers declare these three types and leave their contents to the runtime.

struct CUgraph_st {
  std::vector<mock::Work> work;
  std::atomic<bool> is_valid = true;
};

struct CUstream_st {
  int device = 0;
  int priority = 0;
  long queued = 0;  // pieces of work since the stream was made
  long done = 0;
  std::deque<mock::Work> work;
  std::condition_variable got_work;
  std::condition_variable finished_work;
  cudaGraph_t capture = nullptr;
};

// A place in a stream's work. An event that was never recorded has no stream.
struct CUevent_st {
  int device = 0;
  cudaStream_t stream = nullptr;
  long position = 0;
  cudaGraph_t capture = nullptr;
};

#define RETURN_IF_ERROR(call)               \
  do {                                      \
    if (const cudaError_t error = (call)) { \
      return error;                         \
    }                                       \
  } while (false)

namespace mock {

constexpr int kMostDevices = 8;
constexpr size_t kDeviceBytes = size_t{80} << 30;

// settings.cpp

int setting(const char* variable, int otherwise);
extern std::atomic<int> ignores_waits;
extern std::atomic<int> default_stream_lag;  // microseconds before each piece of work
extern std::atomic<int> other_streams_lag;

// devices.cpp

int current_device();
// Returns the error, and keeps it for cudaGetLastError.
cudaError_t fail(cudaError_t error);
// Fails with no device, in a forked child, and after a kernel has crashed.
cudaError_t check_driver();
// Also opens a context on the current device, as most of CUDA's calls do.
cudaError_t use_context();

// streams.cpp

// Guards all streams and events.
std::mutex& streams_mutex();
// The caller must hold that mutex.
const std::vector<cudaStream_t>& all_streams();
// Turns the handles that stand for the default stream into the current device's.
cudaStream_t resolve(cudaStream_t stream);
void wait_for_stream(cudaStream_t stream);

// graphs.cpp

// As use_context(), for the calls that CUDA forbids during a capture.
cudaError_t use_context_outside_capture();

}  // namespace mock
