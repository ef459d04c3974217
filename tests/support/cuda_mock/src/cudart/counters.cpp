// Counts the calls of all mocks, for benchmarks and tests.
#include <map>

#include "runtime.h"

namespace {

struct Counters {
  std::mutex mutex;
  std::map<std::string, std::atomic<long>> totals;
};

Counters& counters() {
  static Counters& only = *new Counters;  // never destroyed, as torch makes calls during exit
  return only;
}

}  // namespace

std::atomic<long>& mock::counter(const char* name) {
  std::lock_guard lock(counters().mutex);
  return counters().totals[name];
}

// Returns the totals as a JSON object, which lasts until this thread calls again.
extern "C" const char* cuda_mock_counts() {
  static thread_local std::string text;
  std::lock_guard lock(counters().mutex);
  text = "{";
  const char* separator = "";
  for (const auto& [name, total] : counters().totals) {
    text += separator + ('"' + name + "\": ") + std::to_string(total);
    separator = ", ";
  }
  text += "}";
  return text.c_str();
}
