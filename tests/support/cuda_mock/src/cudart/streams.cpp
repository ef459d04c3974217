// Streams and events. A stream is a thread with a queue, so the host runs ahead as it does of a
// GPU. No stream waits for the default one by itself, since torch makes only non-blocking streams.
#include <pthread.h>
#include <unistd.h>

#include <thread>

#include "runtime.h"

namespace {

struct Streams {
  std::mutex mutex;
  CUstream_st defaults[mock::kMostDevices];
  std::vector<cudaStream_t> all;

  Streams() {
    for (int device = 0; device < mock::kMostDevices; ++device) {
      defaults[device].device = device;
      all.push_back(&defaults[device]);
    }
  }
};

Streams& streams() {
  static Streams& only = *new Streams;  // never destroyed, as their threads outlive main()
  return only;
}

mock::Work next_work(cudaStream_t stream) {
  std::unique_lock lock(streams().mutex);
  stream->got_work.wait(lock, [&] { return !stream->work.empty(); });
  mock::Work work = std::move(stream->work.front());
  stream->work.pop_front();
  return work;
}

void serve(cudaStream_t stream) {
  pthread_setname_np(pthread_self(), "mock-stream");
  const bool is_default = stream == &streams().defaults[stream->device];
  const std::atomic<int>& lag = is_default ? mock::default_stream_lag : mock::other_streams_lag;
  while (true) {
    mock::Work work = next_work(stream);
    if (const int microseconds = lag) {
      usleep(microseconds);
    }
    work();
    work = nullptr;  // frees what it holds before the lock is taken, as that can call CUDA
    std::lock_guard lock(streams().mutex);
    ++stream->done;
    stream->finished_work.notify_all();
  }
}

CUevent_st end_of(cudaStream_t handle) {
  const cudaStream_t stream = mock::resolve(handle);
  std::lock_guard lock(streams().mutex);
  return {stream->device, stream, stream->queued, stream->capture};
}

// A copy, since the event can be recorded again or destroyed while something waits for it.
CUevent_st place_of(cudaEvent_t event) {
  std::lock_guard lock(streams().mutex);
  return *event;
}

bool is_reached(const CUevent_st& place) {
  return !place.stream || place.stream->done >= place.position;
}

void wait_for(const CUevent_st& place) {
  if (mock::in_dry_run) {
    throw mock::NeedsResults{};
  }
  std::unique_lock lock(streams().mutex);
  while (!is_reached(place)) {
    place.stream->finished_work.wait(lock);
  }
}

}  // namespace

namespace mock {

thread_local bool in_dry_run = false;

std::mutex& streams_mutex() {
  return streams().mutex;
}

const std::vector<cudaStream_t>& all_streams() {
  return streams().all;
}

cudaStream_t resolve(cudaStream_t stream) {
  const bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? &streams().defaults[current_device()] : stream;
}

int device_of_stream(cudaStream_t stream) {
  return resolve(stream)->device;
}

void wait_for_stream(cudaStream_t stream) {
  wait_for(end_of(stream));
}

void enqueue(cudaStream_t handle, Work work) {
  if (in_dry_run) {
    return;
  }
  if (!computes_values) {
    work();
    return;
  }
  const cudaStream_t stream = resolve(handle);
  std::lock_guard lock(streams().mutex);
  if (stream->capture) {
    stream->capture->work.push_back(std::move(work));
    return;
  }
  if (stream->queued == 0) {  // not sooner, as torch makes streams by the dozen and uses few
    std::thread(serve, stream).detach();
  }
  ++stream->queued;
  stream->work.push_back(std::move(work));
  stream->got_work.notify_one();
}

}  // namespace mock

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  RETURN_IF_ERROR(mock::use_context_outside_capture());
  MOCK_COUNT("sync", 1);
  std::unique_lock lock(streams().mutex);
  const std::vector<cudaStream_t> all = streams().all;
  lock.unlock();
  for (const cudaStream_t stream : all) {
    if (stream->device == mock::current_device()) {
      mock::wait_for_stream(stream);
    }
  }
  return mock::check_driver();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* made, unsigned, int priority) {
  RETURN_IF_ERROR(mock::use_context());
  const cudaStream_t stream = new CUstream_st;
  stream->device = mock::current_device();
  stream->priority = priority;
  std::lock_guard lock(streams().mutex);
  streams().all.push_back(stream);
  *made = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* made, unsigned flags) {
  return cudaStreamCreateWithPriority(made, flags, 0);
}

// The stream is kept, since its work must still run and events may point to it.
cudaError_t cudaStreamDestroy(cudaStream_t) {
  return mock::check_driver();
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = mock::resolve(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  RETURN_IF_ERROR(mock::use_context());
  CUevent_st end = end_of(stream);
  return cudaEventQuery(&end);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  RETURN_IF_ERROR(mock::use_context_outside_capture());
  MOCK_COUNT("sync", 1);
  mock::wait_for_stream(stream);
  return mock::check_driver();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  RETURN_IF_ERROR(mock::use_context());
  MOCK_COUNT("stream wait", 1);
  const cudaStream_t stream = mock::resolve(handle);
  const CUevent_st place = place_of(event);
  if (place.capture) {  // which is how a further stream joins a capture
    stream->capture = place.capture;
    return cudaSuccess;
  }
  if (stream->capture) {
    return mock::fail(cudaErrorStreamCaptureIsolation);
  }
  if (mock::computes_values && !mock::ignores_waits) {
    mock::enqueue(stream, [place] { wait_for(place); });
  }
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  RETURN_IF_ERROR(mock::use_context());
  mock::enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  RETURN_IF_ERROR(mock::use_context());
  MOCK_COUNT("event create", 1);
  *event = new CUevent_st{.device = mock::current_device()};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  RETURN_IF_ERROR(mock::check_driver());
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  RETURN_IF_ERROR(mock::use_context());
  MOCK_COUNT("event record", 1);
  const CUevent_st end = end_of(stream);
  std::lock_guard lock(streams().mutex);
  if (end.device != event->device) {
    return mock::fail(cudaErrorInvalidResourceHandle);
  }
  *event = end;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  RETURN_IF_ERROR(mock::use_context_outside_capture());
  MOCK_COUNT("event query", 1);
  std::lock_guard lock(streams().mutex);
  return is_reached(*event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  RETURN_IF_ERROR(mock::use_context_outside_capture());
  MOCK_COUNT("sync", 1);
  wait_for(place_of(event));
  return mock::check_driver();
}

// The time of work on a mock says nothing about a GPU.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 0;
  return cudaSuccess;
}

}  // extern "C"
