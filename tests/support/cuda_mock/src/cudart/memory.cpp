// Device memory, pinned memory and copies.
//
// Device addresses lie in a range that is never readable, and their bytes in a second range right
// after it. No address is handed out twice, so work on memory that was freed crashes.
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

#include "runtime.h"

namespace {

constexpr size_t kRangeBytes = mock::kDeviceBytes * mock::kMostDevices;
constexpr size_t kDevicePageBytes = 2 << 20;
constexpr size_t kHostPageBytes = 4096;
// When only counting, small writes on the device still happen, since the host may read them back
// to decide what to do next. Large ones would cost time that a GPU's host does not spend.
constexpr size_t kMostBytesWhenCounting = 4096;

char* reserve_both_ranges() {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, 2 * kRangeBytes, PROT_NONE, flags, -1, 0);
  if (start == MAP_FAILED) {
    perror("cuda_mock: cannot reserve addresses for the devices");
    abort();
  }
  madvise(start, 2 * kRangeBytes, MADV_NOHUGEPAGE);
  return static_cast<char*>(start);
}

using Blocks = std::map<const void*, size_t>;  // each block's bytes, by its address

struct Memory {
  char* const start = reserve_both_ranges();
  std::mutex mutex;
  size_t handed_out[mock::kMostDevices] = {};
  Blocks allocated;
  Blocks pinned;
};

Memory& memory() {
  static Memory& only = *new Memory;  // never destroyed, as the streams' threads outlive main()
  return only;
}

size_t whole_pages(size_t bytes, size_t page_bytes) {
  return std::max<size_t>(1, (bytes + page_bytes - 1) / page_bytes) * page_bytes;
}

bool is_pinned(const void* address) {
  std::lock_guard lock(memory().mutex);
  const auto next = memory().pinned.upper_bound(address);
  if (next == memory().pinned.begin()) {
    return false;
  }
  const auto& [start, bytes] = *std::prev(next);
  return address < static_cast<const char*>(start) + bytes;
}

bool writes_on_device(size_t bytes) {
  return mock::computes_values || bytes <= kMostBytesWhenCounting;
}

void enqueue_copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  mock::enqueue(stream, [=] { memmove(mock::on_host(to), mock::on_host(from), bytes); });
}

// A copy into pageable memory has ended when the call returns.
void copy_to_host(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (mock::in_dry_run) {
    throw mock::NeedsResults{};
  }
  MOCK_COUNT("memcpy to host", 1);
  enqueue_copy(to, from, bytes, stream);
  if (!is_pinned(to)) {
    mock::wait_for_stream(stream);
  }
}

// Pageable memory has been read when the call returns. Pinned memory is read in the stream's turn.
void copy_from_host(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  MOCK_COUNT("memcpy from host", 1);
  if (!mock::computes_values || is_pinned(from)) {
    enqueue_copy(to, from, bytes, stream);
    return;
  }
  std::string staged(static_cast<const char*>(from), bytes);
  mock::enqueue(stream, [to, staged = std::move(staged)] {
    memcpy(mock::on_host(to), staged.data(), staged.size());
  });
}

}  // namespace

namespace mock {

int device_of(const void* address) {
  // An address below the start wraps around to a large offset.
  const size_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory().start);
  return offset < kRangeBytes ? static_cast<int>(offset / kDeviceBytes) : kHost;
}

char* on_host(const void* address) {
  char* bytes = static_cast<char*>(const_cast<void*>(address));
  return device_of(address) == kHost ? bytes : bytes + kRangeBytes;
}

}  // namespace mock

extern "C" {

cudaError_t cudaMalloc(void** address, size_t wanted) {
  RETURN_IF_ERROR(mock::use_context_outside_capture());
  MOCK_COUNT("cudaMalloc", 1);
  const int device = mock::current_device();
  const size_t bytes = whole_pages(wanted, kDevicePageBytes);
  std::lock_guard lock(memory().mutex);
  size_t& handed_out = memory().handed_out[device];
  if (bytes > mock::kDeviceBytes - handed_out) {
    return mock::fail(cudaErrorMemoryAllocation);
  }
  *address = memory().start + device * mock::kDeviceBytes + handed_out;
  handed_out += bytes;
  memory().allocated[*address] = bytes;
  mprotect(mock::on_host(*address), bytes, PROT_READ | PROT_WRITE);
  madvise(mock::on_host(*address), bytes, MADV_DONTFORK);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  RETURN_IF_ERROR(mock::use_context());
  if (!address) {
    return cudaSuccess;
  }
  cudaDeviceSynchronize();
  std::lock_guard lock(memory().mutex);
  const auto block = memory().allocated.extract(address);
  if (!block) {
    return mock::fail(cudaErrorInvalidValue);
  }
  madvise(mock::on_host(address), block.mapped(), MADV_DONTNEED);
  mprotect(mock::on_host(address), block.mapped(), PROT_NONE);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  RETURN_IF_ERROR(mock::use_context());
  std::lock_guard lock(memory().mutex);
  *total = mock::kDeviceBytes;
  *free = mock::kDeviceBytes - memory().handed_out[mock::current_device()];
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  RETURN_IF_ERROR(mock::use_context_outside_capture());
  std::lock_guard lock(memory().mutex);
  memory().pinned[address] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  RETURN_IF_ERROR(mock::use_context());
  cudaDeviceSynchronize();
  std::lock_guard lock(memory().mutex);
  memory().pinned.erase(address);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  RETURN_IF_ERROR(mock::use_context_outside_capture());
  MOCK_COUNT("cudaHostAlloc", 1);
  *address = aligned_alloc(kHostPageBytes, whole_pages(bytes, kHostPageBytes));
  if (!*address) {
    return mock::fail(cudaErrorMemoryAllocation);
  }
  return cudaHostRegister(*address, bytes, 0);
}

cudaError_t cudaFreeHost(void* address) {
  RETURN_IF_ERROR(cudaHostUnregister(address));
  free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  RETURN_IF_ERROR(mock::check_driver());
  *attributes = {};
  attributes->device = mock::device_of(address);
  if (attributes->device != mock::kHost) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->devicePointer = const_cast<void*>(address);
  } else if (is_pinned(address)) {
    attributes->type = cudaMemoryTypeHost;
    attributes->hostPointer = const_cast<void*>(address);
    attributes->device = mock::current_device();
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  RETURN_IF_ERROR(mock::use_context());
  if (mock::device_of(to) == mock::kHost) {
    copy_to_host(to, from, bytes, stream);
  } else if (mock::device_of(from) == mock::kHost) {
    copy_from_host(to, from, bytes, stream);
  } else {
    MOCK_COUNT("memcpy on device", 1);
    if (writes_on_device(bytes)) {
      enqueue_copy(to, from, bytes, stream);
    }
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  RETURN_IF_ERROR(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  RETURN_IF_ERROR(mock::use_context());
  MOCK_COUNT("memset", 1);
  if (writes_on_device(bytes)) {
    mock::enqueue(stream, [=] { memset(mock::on_host(address), value, bytes); });
  }
  return cudaSuccess;
}

cudaError_t cudaMemset(void* address, int value, size_t bytes) {
  return cudaMemsetAsync(address, value, bytes, nullptr);
}

}  // extern "C"
