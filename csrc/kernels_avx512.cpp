#include "kernel_table.h"

#if defined(__x86_64__)
DPL_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl")
#define DPL_VECTOR_BYTES 64
#include "vector_kernels.h"
DPL_END_TARGET

const dpl::KernelTable dpl::kAvx512Kernels = kTable;
#endif
