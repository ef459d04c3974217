// Stream capture and graphs. A replay runs the captured work on one stream, in the order of
// capture.
#include <utility>

#include "runtime.h"

namespace {

// A capture in the global mode forbids some calls to all threads that have not relaxed their mode.
std::atomic<cudaGraph_t> global_capture = nullptr;
thread_local cudaStreamCaptureMode mode_of_thread = cudaStreamCaptureModeGlobal;

}  // namespace

cudaError_t mock::use_context_outside_capture() {
  RETURN_IF_ERROR(use_context());
  const cudaGraph_t graph = global_capture;
  if (graph && mode_of_thread == cudaStreamCaptureModeGlobal) {
    graph->is_valid = false;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mode_of_thread);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const cudaGraph_t graph = new CUgraph_st;
  std::lock_guard lock(mock::streams_mutex());
  mock::resolve(stream)->capture = graph;
  if (mode == cudaStreamCaptureModeGlobal) {
    global_capture = graph;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  std::lock_guard lock(mock::streams_mutex());
  *graph = mock::resolve(stream)->capture;
  if (!*graph) {
    return mock::fail(cudaErrorIllegalState);
  }
  global_capture = nullptr;
  for (const cudaStream_t each : mock::all_streams()) {
    if (each->capture == *graph) {
      each->capture = nullptr;
    }
  }
  return (*graph)->is_valid ? cudaSuccess : mock::fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  RETURN_IF_ERROR(mock::use_context());
  const cudaGraph_t capture = mock::resolve(stream)->capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) {
    *id = reinterpret_cast<uintptr_t>(capture);
  }
  if (graph) {
    *graph = capture;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const mock::Work& work : reinterpret_cast<cudaGraph_t>(executable)->work) {
    mock::enqueue(stream, work);
  }
  return cudaSuccess;
}

// A graph is kept: it is also its own executable, and its address is the id of its capture.
cudaError_t cudaGraphDestroy(cudaGraph_t) {
  return mock::check_driver();
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  return mock::check_driver();
}

}  // extern "C"
