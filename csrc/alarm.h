// Ends the process at a deadline, from a thread that never needs the GIL. A call of CUDA that is
// stuck behind a lost transfer may hold the GIL, and then no Python thread can keep a deadline.
#pragma once

#include <string>

namespace dpl {

// After `seconds`, writes `report` to the descriptor and exits with status 1. Each call replaces
// the previous one, and an infinite time turns the alarm off. Time for which the process is
// suspended does not count. A forked child has no alarm, and must not set one.
void set_alarm(double seconds, int descriptor, std::string report);

}  // namespace dpl
