#include "alarm.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <cmath>
#include <mutex>
#include <system_error>
#include <utility>

namespace dpl {
namespace {

constexpr double kTickSeconds = 0.1;
constexpr int kMillisecondsForReport = 1000;

struct Alarm {
  std::mutex lock;
  bool is_ticking = false;
  double seconds_left = INFINITY;
  int descriptor = -1;
  std::string report;
};

[[noreturn]] void ring(const Alarm& alarm) {
  // A reader that has stopped reading must not keep the process alive.
  pollfd output{alarm.descriptor, POLLOUT, 0};
  if (poll(&output, 1, kMillisecondsForReport) > 0) {
    [[maybe_unused]] auto written = write(output.fd, alarm.report.data(), alarm.report.size());
  }
  _exit(1);
}

// Counts its naps rather than read a clock, so a suspension costs one tick however long it is.
void* tick(void* given) {
  auto* alarm = static_cast<Alarm*>(given);
  while (true) {
    usleep(static_cast<useconds_t>(kTickSeconds * 1e6));
    std::lock_guard<std::mutex> held(alarm->lock);
    alarm->seconds_left -= kTickSeconds;
    if (alarm->seconds_left < 0) ring(*alarm);
  }
}

}  // namespace

void set_alarm(double seconds, int descriptor, std::string report) {
  static Alarm* const alarm = new Alarm;  // never freed, since its thread outlives main()
  std::lock_guard<std::mutex> held(alarm->lock);
  alarm->seconds_left = seconds;
  alarm->descriptor = descriptor;
  alarm->report = std::move(report);
  if (!alarm->is_ticking && std::isfinite(seconds)) {
    pthread_t thread;
    if (const int error = pthread_create(&thread, nullptr, tick, alarm)) {
      throw std::system_error(error, std::generic_category());
    }
    alarm->is_ticking = true;
  }
}

}  // namespace dpl
