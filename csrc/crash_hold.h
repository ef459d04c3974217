// Keeps a crash inside one library from ending the process at once. MPICH dereferences a null
// request when it sends to a rank that it knows to be dead, and no call says beforehand that it
// knows. The launcher would then blame this rank, and its last step would be lost.
#pragma once

namespace dpl {

// From now on, a thread that has a segmentation fault in the library that contains `code` sleeps
// for `seconds` before the process crashes. Any other fault goes straight to the handler that was
// there before. A later call changes only the time.
void hold_crashes_in(const void* code, unsigned seconds);

// True once a thread sleeps in this way. It keeps the library's locks, and its callers'.
bool holds_crash();

}  // namespace dpl
