// The life of a communicator. Its ranks meet in shared memory, so they must be on one machine.
#include "communicator.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace {

std::string name_of(const ncclUniqueId& id) {
  unsigned long number;
  memcpy(&number, id.internal, sizeof number);
  return "/nccl-mock-" + std::to_string(number);
}

mock::Shared* open_shared(const std::string& name) {
  const int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
  if (file < 0) {
    return nullptr;
  }
  void* address = MAP_FAILED;
  if (ftruncate(file, sizeof(mock::Shared)) == 0) {
    address = mmap(nullptr, sizeof(mock::Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  close(file);
  return address == MAP_FAILED ? nullptr : static_cast<mock::Shared*>(address);
}

// With different values of NCCL_HOSTID, NCCL takes ranks on one GPU to be on different hosts.
void announce_gpu(const ncclComm& comm) {
  const char* host = getenv("NCCL_HOSTID");
  auto& gpu = comm.shared->gpus[comm.rank];
  snprintf(gpu, sizeof gpu, "%d on %s", mock::installed_number(comm.device), host ? host : "");
}

bool shares_its_gpu(const ncclComm& comm) {
  for (int peer = 0; peer < comm.size; ++peer) {
    if (peer != comm.rank && strcmp(comm.shared->gpus[peer], comm.shared->gpus[comm.rank]) == 0) {
      return true;
    }
  }
  return false;
}

}  // namespace

ncclResult_t mock::refuse(ncclResult_t result, const char* why) {
  fprintf(stderr, "cuda_mock: NCCL: %s\n", why);
  return result;
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) {
  return "error in the mock";
}

const char* ncclGetLastError(ncclComm_t) {
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  if (size > mock::kMostRanks) {
    return mock::refuse(ncclInvalidArgument, "too many ranks for the mock");
  }
  const std::string name = name_of(id);
  const ncclComm_t comm = new ncclComm{.size = size, .rank = rank, .shared = open_shared(name)};
  *made = comm;
  if (!comm->shared) {
    return mock::refuse(ncclSystemError, "no shared memory");
  }
  if (cudaGetDevice(&comm->device) || cudaEventCreate(&comm->latest_call)) {
    return ncclUnhandledCudaError;
  }
  announce_gpu(*comm);
  if (++comm->shared->joined == size) {
    shm_unlink(name.c_str());
  }
  while (comm->shared->joined < size) {
    usleep(1000);
  }
  if (shares_its_gpu(*comm)) {
    return mock::refuse(ncclInvalidUsage, "two ranks have one GPU");
  }
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (comm->is_closed || cudaEventSynchronize(comm->latest_call)) {
    return ncclInvalidArgument;
  }
  return ncclSuccess;
}

// A closed communicator is kept, so that a later use of it is refused and does not crash.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (ncclCommFinalize(comm)) {
    return mock::refuse(ncclInvalidArgument, "destroyed twice, or in a forked child");
  }
  comm->is_closed = true;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->is_closed = true;
  return ncclSuccess;
}

// A lost peer goes unnoticed, as it can between the GPUs of one host.
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

}  // extern "C"
