// One instruction set's kernels, and the headers that vector_kernels.h needs to define them.
// Those must come before an instruction set is selected, or their inline code would require it.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels.h"

#define DPL_PRAGMA(words) _Pragma(#words)
#if defined(__clang__)
#define DPL_BEGIN_TARGET(names) \
  DPL_PRAGMA(clang attribute push(__attribute__((target(names))), apply_to = function))
#define DPL_END_TARGET DPL_PRAGMA(clang attribute pop)
#else
#define DPL_BEGIN_TARGET(names) DPL_PRAGMA(GCC target(names))
#define DPL_END_TARGET
#endif

namespace dpl {

struct TypeKernels {
  double (*reduce[static_cast<int>(Op::count)])(const Reduction&);
  double (*squared_norm)(const char*, size_t);
};

struct KernelTable {
  TypeKernels by_type[static_cast<int>(Type::count)];
  uint64_t (*checksum)(const char*, size_t);
  void (*trade)(char*, char*, const char*, size_t, Stores);
};

extern const KernelTable kBaselineKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace dpl
