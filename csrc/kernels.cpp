#include "kernels.h"

#include <algorithm>
#include <stdexcept>

#include "elements.h"

namespace dpl {
namespace {

// A tile's running values stay in registers while the sources are folded in.
constexpr size_t kTile = 64;
// The norm is taken block by block, while the result is still in the first-level cache.
constexpr size_t kBlock = 2048;
// Squares go into this many partial sums whatever the vector width, which fixes their rounding.
constexpr size_t kLanes = 32;

template <Op op, class W>
inline W fold(W a, W b) {
  if constexpr (op == Op::min) {
    return (b < a) | (b != b) ? b : a;  // a NaN wins, as in torch
  } else if constexpr (op == Op::max) {
    return (b > a) | (b != b) ? b : a;
  } else if constexpr (std::is_integral_v<W>) {
    using Wrapping = std::common_type_t<unsigned, std::make_unsigned_t<W>>;
    const auto x = static_cast<Wrapping>(a), y = static_cast<Wrapping>(b);
    return static_cast<W>(op == Op::sum ? x + y : x * y);
  } else {
    return op == Op::sum ? a + b : a * b;
  }
}

template <class T, Op op, class Count>
inline void reduce_tile(const Reduction& job, size_t first, Count count) {
  using E = Element<T>;
  using W = typename E::Wide;
  constexpr bool weighted = op == Op::sum && std::is_floating_point_v<W>;
  const auto term = [](T value, W weight) {
    return weighted ? static_cast<W>(E::widen(value) * weight) : E::widen(value);
  };
  W running[kTile];
  const T* source = reinterpret_cast<const T*>(job.sources[0]) + first;
  W weight = weighted ? static_cast<W>(job.weights[0]) : W{1};
  for (size_t i = 0; i < count; ++i) running[i] = term(source[i], weight);
  for (int s = 1; s < job.source_count; ++s) {
    source = reinterpret_cast<const T*>(job.sources[s]) + first;
    if constexpr (weighted) weight = static_cast<W>(job.weights[s]);
    for (size_t i = 0; i < count; ++i) running[i] = fold<op>(running[i], term(source[i], weight));
  }
  if (weighted && job.divisor != 1) {
    const W divisor = static_cast<W>(job.divisor);
    for (size_t i = 0; i < count; ++i) running[i] /= divisor;
  }
  T result[kTile];
  for (size_t i = 0; i < count; ++i) result[i] = E::narrow(running[i]);
  T* out = reinterpret_cast<T*>(job.out) + first;
  for (size_t i = 0; i < count; ++i) out[i] = result[i];
  if (job.copy != nullptr) {
    T* copy = reinterpret_cast<T*>(job.copy) + first;
    for (size_t i = 0; i < count; ++i) copy[i] = result[i];
  }
}

struct Squares {
  double lanes[kLanes] = {};

  template <class T>
  void add(const T* values, size_t count) {
    double sums[kLanes];
    for (size_t j = 0; j < kLanes; ++j) sums[j] = lanes[j];
    size_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 1  // left as a loop, it is vectorised across the lanes
      for (size_t j = 0; j < kLanes; ++j) sums[j] += square(values[i + j]);
    }
    for (size_t j = 0; j < kLanes; ++j) lanes[j] = sums[j];
    for (size_t j = 0; i + j < count; ++j) lanes[j] += square(values[i + j]);
  }

  template <class T>
  static double square(T value) {
    const double wide = static_cast<double>(Element<T>::widen(value));
    return wide * wide;
  }

  double total() const {
    double sum = 0;
    for (double lane : lanes) sum += lane;
    return sum;
  }
};

template <class T, Op op>
double reduce_all(const Reduction& shared) {
  const Reduction job = shared;  // a private copy cannot alias the output, so it stays in registers
  const size_t count = job.bytes / sizeof(T);
  Squares squares;
  for (size_t block = 0; block < count; block += kBlock) {
    const size_t end = std::min(count, block + kBlock);
    size_t i = block;
    for (; i + kTile <= end; i += kTile) {
      reduce_tile<T, op>(job, i, std::integral_constant<size_t, kTile>{});
    }
    if (i < end) reduce_tile<T, op>(job, i, end - i);
    if constexpr (op == Op::sum && !std::is_integral_v<T>) {
      if (job.want_norm) squares.add(reinterpret_cast<const T*>(job.out) + block, end - block);
    }
  }
  return job.want_norm ? squares.total() : 0;
}

template <class T>
double squared_norm_of(const char* data, size_t bytes) {
  Squares squares;
  squares.add(reinterpret_cast<const T*>(data), bytes / sizeof(T));
  return squares.total();
}

// Each word is weighted by an odd number of its own, so any single change or swap shows.
uint64_t checksum_of(const char* data, size_t bytes) {
  uint64_t sum = 0;
  const size_t words = bytes / 4;
  for (size_t i = 0; i < words; ++i) {
    uint32_t word;
    std::memcpy(&word, data + 4 * i, 4);
    sum += uint64_t{word} * static_cast<uint32_t>(2 * i + 1);
  }
  for (size_t i = 4 * words; i < bytes; ++i) sum = sum * 257 + static_cast<uint8_t>(data[i]);
  return sum;
}

// `flatten` inlines the whole kernel, which is what compiles it for the wrapper's instruction set.
template <auto kernel, class... Args>
[[gnu::flatten]] auto run_baseline(Args... args) {
  return kernel(args...);
}

#if defined(__x86_64__)
template <auto kernel, class... Args>
[[gnu::flatten, gnu::target("avx2")]] auto run_avx2(Args... args) {
  return kernel(args...);
}

template <auto kernel, class... Args>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] auto run_avx512(Args... args) {
  return kernel(args...);
}
#endif

enum Level { kBaseline, kAvx2, kAvx512 };
const char* const kLevelNames[] = {"baseline", "avx2", "avx512"};

Level widest_level() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return kAvx2;
#endif
  return kBaseline;  // SSE2 on x86-64, NEON on AArch64
}

Level level = widest_level();

template <auto kernel, class... Args>
auto dispatch(Args... args) {
#if defined(__x86_64__)
  if (level == kAvx512) return run_avx512<kernel>(args...);
  if (level == kAvx2) return run_avx2<kernel>(args...);
#endif
  return run_baseline<kernel>(args...);
}

template <class Visitor>
auto visit(Type type, Visitor visitor) {
  switch (type) {
    case Type::f32: return visitor(float{});
    case Type::f64: return visitor(double{});
    case Type::f16: return visitor(Float16{});
    case Type::bf16: return visitor(BFloat16{});
    case Type::i8: return visitor(int8_t{});
    case Type::i16: return visitor(int16_t{});
    case Type::i32: return visitor(int32_t{});
    case Type::i64: return visitor(int64_t{});
    case Type::u8: return visitor(uint8_t{});
    case Type::u16: return visitor(uint16_t{});
    case Type::u32: return visitor(uint32_t{});
    case Type::u64: return visitor(uint64_t{});
    default: throw std::invalid_argument("unknown element type");
  }
}

}  // namespace

size_t size_of(Type type) {
  return visit(type, [](auto element) { return sizeof element; });
}

double reduce(const Reduction& job) {
  if (job.source_count == 0) {
    std::memset(job.out, 0, job.bytes);
    if (job.copy != nullptr) std::memset(job.copy, 0, job.bytes);
    return 0;
  }
  return visit(job.type, [&](auto element) {
    using T = decltype(element);
    switch (job.op) {
      case Op::sum: return dispatch<reduce_all<T, Op::sum>>(job);
      case Op::min: return dispatch<reduce_all<T, Op::min>>(job);
      case Op::max: return dispatch<reduce_all<T, Op::max>>(job);
      case Op::prod: return dispatch<reduce_all<T, Op::prod>>(job);
      default: throw std::invalid_argument("unknown reduction");
    }
  });
}

double squared_norm(Type type, const char* data, size_t bytes) {
  return visit(type, [&](auto element) -> double {
    using T = decltype(element);
    if constexpr (std::is_integral_v<T>) {
      throw std::invalid_argument("a norm needs a floating type");
    } else {
      return dispatch<squared_norm_of<T>>(data, bytes);
    }
  });
}

uint64_t checksum(const char* data, size_t bytes) { return dispatch<checksum_of>(data, bytes); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (int each = widest_level(); each >= kBaseline; --each) names.push_back(kLevelNames[each]);
  return names;
}

std::string instruction_set() { return kLevelNames[level]; }

void use_instruction_set(const std::string& name) {
  for (int each = widest_level(); each >= kBaseline; --each) {
    if (name == kLevelNames[each]) {
      level = static_cast<Level>(each);
      return;
    }
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

}  // namespace dpl
