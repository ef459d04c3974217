#include "kernel_table.h"

#if defined(__x86_64__)
DPL_BEGIN_TARGET("avx2,f16c")
#define DPL_VECTOR_BYTES 32
#include "vector_kernels.h"
DPL_END_TARGET

const dpl::KernelTable dpl::kAvx2Kernels = kTable;
#endif
