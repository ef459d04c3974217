// The settings that docs/mock-gpus.md lists.
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

#include "runtime.h"

namespace mock {

int setting(const char* variable, int otherwise) {
  const char* text = getenv(variable);
  return text ? atoi(text) : otherwise;
}

const bool computes_values = setting("CUDA_MOCK_VALUES", 0);
std::atomic<int> ignores_waits = setting("CUDA_MOCK_IGNORE_WAITS", 0);
std::atomic<int> default_stream_lag = setting("CUDA_MOCK_LAG_DEFAULT", 0);
std::atomic<int> other_streams_lag = setting("CUDA_MOCK_LAG_OTHERS", 0);

}  // namespace mock

extern "C" {

// Changes a setting in a running process. Returns its earlier value, or -1 if it cannot be changed.
int cuda_mock_set(const char* variable, int value) {
  const std::string_view name = variable;
  if (name == "CUDA_MOCK_IGNORE_WAITS") {
    return mock::ignores_waits.exchange(value);
  }
  if (name == "CUDA_MOCK_LAG_DEFAULT") {
    return mock::default_stream_lag.exchange(value);
  }
  if (name == "CUDA_MOCK_LAG_OTHERS") {
    return mock::other_streams_lag.exchange(value);
  }
  return -1;
}

// Replaces libc's. A rank of dpl spins on it while it waits for a peer, and a benchmark that reads
// the processor's clock would count that as work.
int sched_yield() noexcept {
  static const bool sleeps = mock::setting("CUDA_MOCK_NO_SPIN", 0);
  return sleeps ? usleep(1000) : syscall(SYS_sched_yield);
}

}  // extern "C"
