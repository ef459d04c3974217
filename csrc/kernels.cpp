// Chooses among the instruction sets at run time.
#include <stdexcept>

#include "kernel_table.h"

namespace dpl {
namespace {

struct InstructionSet {
  const char* name;
  const KernelTable* kernels;
};

std::vector<InstructionSet> available() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &kAvx512Kernels});
  }
  // Every processor with AVX2 also has F16C, for which older compilers cannot ask.
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", &kAvx2Kernels});
#endif
  sets.push_back({"baseline", &kBaselineKernels});
  return sets;
}

InstructionSet chosen = available().front();

const TypeKernels& kernels_for(Type type) { return chosen.kernels->by_type[static_cast<int>(type)]; }

}  // namespace

double reduce(const Reduction& job) {
  if (job.source_count == 0) {
    std::memset(job.out, 0, job.bytes);
    for (int c = 0; c < job.copy_count; ++c) std::memset(job.copies[c], 0, job.bytes);
    return 0;
  }
  return kernels_for(job.type).reduce[static_cast<int>(job.op)](job);
}

double squared_norm(Type type, const char* data, size_t bytes) {
  if (type > Type::bf16) throw std::invalid_argument("a norm needs a floating type");
  return kernels_for(type).squared_norm(data, bytes);
}

uint64_t checksum(const char* data, size_t bytes) { return chosen.kernels->checksum(data, bytes); }

void mark_rows(const char* data, size_t rows, size_t row_bytes, char* marks) {
  for (size_t row = 0; row < rows; ++row, data += row_bytes) {
    // All bytes are zero if the first is, and each equals the next.
    marks[row] = row_bytes > 0 && (data[0] != 0 || std::memcmp(data, data + 1, row_bytes - 1) != 0);
  }
}

void trade(char* box, char* taken, const char* given, size_t bytes, Stores to_taken) {
  chosen.kernels->trade(box, taken, given, bytes, to_taken);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (InstructionSet set : available()) names.push_back(set.name);
  return names;
}

std::string instruction_set() { return chosen.name; }

void use_instruction_set(const std::string& name) {
  for (InstructionSet set : available()) {
    if (name == set.name) {
      chosen = set;
      return;
    }
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

}  // namespace dpl
