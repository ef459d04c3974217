// Arithmetic on plain memory, compiled once per instruction set and chosen at run time.
// Every instruction set gives the same bits: the order of operations is fixed by the source.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace dpl {

constexpr size_t kCacheLine = 64;

// plugin/dpl/comm/kernels.py numbers these in the same order.
enum class Type { f32, f64, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64, count };
enum class Op { sum, min, max, prod, count };

// out = (weights[0] * sources[0] op weights[1] * sources[1] op ...) / divisor, from left to right.
// Weights and the divisor apply to floating sums only. `out` may be a source.
struct Reduction {
  Type type;
  Op op;
  const char* const* sources;
  const double* weights;
  int source_count;  // with none, the result is zero
  double divisor;
  char* out;
  size_t bytes;
  bool want_norm;
  char* const* copies = nullptr;  // further places for the result, which may be sources too
  int copy_count = 0;
};

// Returns the squared norm of the result if it is wanted, else 0.
double reduce(const Reduction& reduction);
double squared_norm(Type type, const char* data, size_t bytes);
uint64_t checksum(const char* data, size_t bytes);
// marks[row] = does the row hold any set bit? So -0.0 counts, and all ranks end with its sum.
void mark_rows(const char* data, size_t rows, size_t row_bytes, char* marks);

// Stores that pass the cache need not read their lines first, but the next reader must.
enum class Stores { cached, past_cache };

// Moves the box's bytes to `taken`, and those of `given`, unless that is null, into the box.
void trade(char* box, char* taken, const char* given, size_t bytes, Stores to_taken);

// The instruction sets that this processor runs, the widest first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace dpl
