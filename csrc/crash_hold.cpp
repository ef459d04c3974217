#include "crash_hold.h"

#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>

namespace dpl {
namespace {

const void* library = nullptr;
std::atomic<unsigned> seconds_to_hold{0};
std::atomic<bool> is_holding{false};
struct sigaction earlier_action;

const void* library_of(const void* code) {
  Dl_info found;
  return dladdr(code, &found) ? found.dli_fbase : nullptr;
}

const void* instruction_of([[maybe_unused]] const ucontext_t& context) {
#if defined(__linux__) && defined(__x86_64__)
  return reinterpret_cast<const void*>(context.uc_mcontext.gregs[REG_RIP]);
#elif defined(__linux__) && defined(__aarch64__)
  return reinterpret_cast<const void*>(context.uc_mcontext.pc);
#else
  return nullptr;
#endif
}

void on_fault(int number, siginfo_t* cause, void* context) {
  const bool was_sent = cause->si_code <= 0;
  if (!was_sent && library_of(instruction_of(*static_cast<ucontext_t*>(context))) == library) {
    is_holding = true;
    for (unsigned left = seconds_to_hold; left > 0;) left = sleep(left);
  }
  // On return the instruction faults again, and the earlier handler gets that.
  sigaction(number, &earlier_action, nullptr);
  if (was_sent) raise(number);
}

}  // namespace

void hold_crashes_in(const void* code, unsigned seconds) {
  seconds_to_hold = seconds;
  if (library != nullptr) return;
  library = library_of(code);
  if (library == nullptr) return;
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &earlier_action);
}

bool holds_crash() { return is_holding; }

}  // namespace dpl
