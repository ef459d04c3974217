// SSE2 on x86-64 and NEON on AArch64, which every such processor has.
#include "kernel_table.h"

#define DPL_VECTOR_BYTES 16
#include "vector_kernels.h"

const dpl::KernelTable dpl::kBaselineKernels = kTable;
