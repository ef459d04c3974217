// NCCL's collectives, messages and groups. Each call is checked, counted, and queued on its stream.
#include <cstring>
#include <utility>

#include "communicator.h"

namespace {

using mock::Call;
using mock::Piece;

constexpr int kNobody = -1;
constexpr int kEverybody = -2;

// One of a call's two buffers, and the ranks that it goes to or comes from.
struct Side {
  const void* buffer = nullptr;
  int peer = kNobody;
  bool has_piece_per_peer = false;

  const char* piece(int of_peer, size_t bytes) const {
    return static_cast<const char*>(buffer) + (has_piece_per_peer ? of_peer * bytes : 0);
  }
};

Side whole(const void* buffer, int peer) {
  return {buffer, peer, false};
}

Side piece_per_peer(const void* buffer) {
  return {buffer, kEverybody, true};
}

std::vector<Piece> pieces_of(const Side& side, int ranks, size_t bytes) {
  std::vector<Piece> pieces;
  for (int peer = 0; peer < ranks; ++peer) {
    if (side.peer == kEverybody || side.peer == peer) {
      pieces.push_back({peer, side.piece(peer, bytes), bytes});
    }
  }
  return pieces;
}

// When only counting, a call meets no other rank. The host may still read a small result, such as
// the ranks' sizes, so each rank is taken to have sent what this one has.
void answer_alone(const Side& input, const Side& output, int ranks, size_t bytes) {
  constexpr size_t kMostBytes = 256;
  if (input.peer == kNobody || output.peer == kNobody || bytes > kMostBytes) {
    return;
  }
  for (int peer = 0; peer < ranks; ++peer) {
    memmove(mock::on_host(output.piece(peer, bytes)), mock::on_host(input.buffer), bytes);
  }
}

// As in NCCL, a communicator's calls run in the order of their launch, whatever their streams.
void launch(const std::vector<Call>& calls) {
  MOCK_COUNT("nccl launch", 1);
  if (!mock::computes_values) {
    return;
  }
  const cudaStream_t stream = calls[0].stream;
  int callers_device = 0;
  cudaGetDevice(&callers_device);
  cudaSetDevice(calls[0].comm->device);
  for (const Call& call : calls) {
    cudaStreamWaitEvent(stream, call.comm->latest_call);
  }
  mock::enqueue(stream, [calls] { mock::transfer(calls); });
  for (const Call& call : calls) {
    cudaEventRecord(call.comm->latest_call, stream);
  }
  cudaSetDevice(callers_device);
}

thread_local int open_groups = 0;
thread_local std::vector<Call> grouped;

ncclResult_t submit(Call call, const Side& input, const Side& output) {
  const ncclComm& comm = *call.comm;
  if (comm.is_closed) {
    return mock::refuse(ncclInvalidArgument, "a call on a closed communicator");
  }
  if (call.op != mock::kNoReduction && !mock::can_reduce(call.type, call.op)) {
    return mock::refuse(ncclInvalidArgument, "this reduction is not mocked");
  }
  const size_t bytes = call.count * mock::width_of(call.type);
  const bool is_per_peer = input.has_piece_per_peer || output.has_piece_per_peer;
  MOCK_COUNT("nccl call", 1);
  MOCK_COUNT("nccl bytes", is_per_peer ? bytes * comm.size : bytes);
  if (bytes == 0) {
    return ncclSuccess;
  }
  for (const Side& side : {input, output}) {
    if (side.peer != kNobody && mock::device_of(side.buffer) != comm.device) {
      return mock::refuse(ncclInvalidArgument, "a buffer is not on the communicator's device");
    }
  }
  if (call.stream && mock::device_of_stream(call.stream) != comm.device) {
    return mock::refuse(ncclUnhandledCudaError, "a stream of another device");
  }
  if (mock::computes_values) {
    call.sends = pieces_of(input, comm.size, bytes);
    call.receives = pieces_of(output, comm.size, bytes);
  } else {
    answer_alone(input, output, comm.size, bytes);
  }
  ncclGroupStart();
  grouped.push_back(std::move(call));
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  ++open_groups;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (open_groups == 0) {
    return mock::refuse(ncclInvalidUsage, "no group is open");
  }
  --open_groups;
  if (open_groups == 0 && !grouped.empty()) {
    launch(std::exchange(grouped, {}));
  }
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const Call call{comm, stream, "all-reduce", count, type, op};
  return submit(call, whole(input, kEverybody), whole(output, kEverybody));
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  const Call call{comm, stream, "reduce", count, type, op};
  return submit(call, whole(input, root), whole(output, comm->rank == root ? kEverybody : kNobody));
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const Call call{comm, stream, "reduce-scatter", count, type, op};
  return submit(call, piece_per_peer(input), whole(output, kEverybody));
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const Call call{comm, stream, "all-gather", count, type};
  return submit(call, whole(input, kEverybody), piece_per_peer(output));
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  const Call call{comm, stream, "all-to-all", count, type};
  return submit(call, piece_per_peer(input), piece_per_peer(output));
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  const Call call{comm, stream, "broadcast", count, type};
  return submit(call, whole(input, comm->rank == root ? kEverybody : kNobody), whole(output, root));
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const Call call{comm, stream, "message", count, type};
  return submit(call, whole(input, peer), Side{});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const Call call{comm, stream, "message", count, type};
  return submit(call, Side{}, whole(output, peer));
}

}  // extern "C"
