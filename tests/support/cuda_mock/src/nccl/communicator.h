// What the parts of libnccl.so.2 share.
#pragma once

#include <nccl.h>

#include <string>
#include <vector>

#include "mock.h"

namespace mock {

constexpr int kMostRanks = 8;

// A ring buffer from one rank to another.
struct Pipe {
  static constexpr size_t kBytes = 1 << 20;
  std::atomic<size_t> written;
  std::atomic<size_t> read;
  char bytes[kBytes];
};

// The memory that a communicator's ranks share. It begins as zeros.
struct Shared {
  std::atomic<int> joined;
  char gpus[kMostRanks][256];          // each rank's host and device
  Pipe pipes[kMostRanks][kMostRanks];  // by sender, then by receiver
};

// A part of a buffer on the device, which goes to one peer or comes from it.
struct Piece {
  int peer;
  const char* address;
  size_t bytes;
};

constexpr ncclRedOp_t kNoReduction = ncclNumOps;

// One rank's part in a call. A reduction combines what it receives, into the first piece's place.
struct Call {
  ncclComm_t comm;
  cudaStream_t stream;
  const char* kind;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op = kNoReduction;
  std::vector<Piece> sends = {};
  std::vector<Piece> receives = {};
};

// Prints why a call fails, and returns the result.
ncclResult_t refuse(ncclResult_t result, const char* why);

// Runs a group of calls, as NCCL's kernel would. It returns when all their bytes have moved, or a
// communicator is aborted. Calls that do not match their peers' crash the device.
void transfer(const std::vector<Call>& calls);

size_t width_of(ncclDataType_t type);
bool can_reduce(ncclDataType_t type, ncclRedOp_t op);
// Combines the ranks' elements in the order of the ranks, so that all get the same bits.
void reduce(ncclDataType_t type, ncclRedOp_t op, const std::vector<const char*>& inputs,
            size_t count, char* output);

}  // namespace mock

struct ncclComm {
  int size;
  int rank;
  int device = 0;
  mock::Shared* shared = nullptr;
  cudaEvent_t latest_call = nullptr;
  std::atomic<bool> is_closed = false;
};
