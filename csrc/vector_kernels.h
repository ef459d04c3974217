// The kernels, written once for any vector width.
//
// Each kernels_*.cpp includes the headers that this needs, selects its instruction set, defines
// DPL_VECTOR_BYTES and includes this file. The vectors are explicit, because the compiler's own
// vectoriser turned the loop over the sources into scalar code from four sources on.

namespace dpl {
namespace {

constexpr size_t kVectorBytes = DPL_VECTOR_BYTES;

#include "vectors.h"

// This many vectors stay in registers while the sources are folded in.
constexpr size_t kTile = 4;
// The norm is taken block by block, while the result is still in the first-level cache.
constexpr size_t kBlockBytes = 8192;
// Squares go into this many partial sums whatever the vector width, which fixes their rounding.
constexpr size_t kLanes = 32;

template <Op op, class W>
inline Vector<W> fold(Vector<W> a, Vector<W> b) {
  if constexpr (op == Op::min) {
    return b != b ? b : b < a ? b : a;  // a NaN wins, as in torch
  } else if constexpr (op == Op::max) {
    return b != b ? b : b > a ? b : a;
  } else if constexpr (std::is_integral_v<W> && std::is_signed_v<W>) {
    using U = std::make_unsigned_t<W>;  // whose overflow is defined
    return (Vector<W>)fold<op, U>((Vector<U>)a, (Vector<U>)b);
  } else {
    return op == Op::sum ? a + b : a * b;
  }
}

template <class T, Op op, size_t vectors>
[[gnu::always_inline]] inline void reduce_tile(const Reduction& job, size_t at, size_t bytes) {
  using W = typename Element<T>::Wide;
  constexpr bool weighted = op == Op::sum && std::is_floating_point_v<W>;
  Vector<W> running[vectors];
#pragma GCC unroll 4
  for (size_t v = 0; v < vectors; ++v) {
    running[v] = load<T>(job.sources[0] + at + v * bytes, bytes);
    if constexpr (weighted) running[v] *= static_cast<W>(job.weights[0]);
  }
  for (int s = 1; s < job.source_count; ++s) {
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; ++v) {
      Vector<W> term = load<T>(job.sources[s] + at + v * bytes, bytes);
      if constexpr (weighted) term *= static_cast<W>(job.weights[s]);
      running[v] = fold<op, W>(running[v], term);
    }
  }
  typename Element<T>::Stored results[vectors];
#pragma GCC unroll 4
  for (size_t v = 0; v < vectors; ++v) {
    if (weighted && job.divisor != 1) running[v] /= static_cast<W>(job.divisor);
    results[v] = Element<T>::narrow(with_one_nan<W>(running[v]));
    std::memcpy(job.out + at + v * bytes, &results[v], bytes);
  }
  for (int c = 0; c < job.copy_count; ++c) {
    char* const copy = job.copies[c] + at;
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; ++v) std::memcpy(copy + v * bytes, &results[v], bytes);
  }
}

template <class T>
class Squares {
 public:
  void add(const char* data, size_t bytes) {
    const size_t whole = bytes / kRowBytes * kRowBytes;
    add_rows(data, whole);
    if (whole < bytes) {
      char padded[kRowBytes] = {};
      std::memcpy(padded, data + whole, bytes - whole);
      add_rows(padded, kRowBytes);
    }
  }

  double total() const {
    double sum = 0;
    for (size_t lane = 0; lane < kLanes; ++lane) sum += sums_[lane / kWidth][lane % kWidth];
    return sum;
  }

 private:
  using W = typename Element<T>::Wide;
  static constexpr size_t kRowBytes = kLanes * sizeof(T);
  static constexpr size_t kWidth = kVectorBytes / sizeof(double);

  void add_rows(const char* data, size_t bytes) {
    Vector<double> sums[kLanes / kWidth];
    std::memcpy(sums, sums_, sizeof sums);
    for (size_t row = 0; row < bytes; row += kRowBytes) {
      // Keeps memory busy during this arithmetic. In a reduction that fetches the next block.
      const size_t ahead = reinterpret_cast<size_t>(data) + row + kBlockBytes;
      for (size_t line = 0; line < kRowBytes; line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(ahead + line), 0, 2);
      }
#pragma GCC unroll 16
      for (size_t v = 0; v < kLanes / kWidth; ++v) {
        const Vector<double> values = as_doubles(data + row, v);
        sums[v] += values * values;
      }
    }
    std::memcpy(sums_, sums, sizeof sums);
  }

  static Vector<double> as_doubles(const char* row, size_t index) {
    if constexpr (std::is_same_v<W, double>) {
      return load<T>(row + index * kVectorBytes);
    } else {
      const Floats floats = load<T>(row + index / 2 * sizeof(typename Element<T>::Stored));
      return half_as_doubles(floats, index % 2);
    }
  }

  Vector<double> sums_[kLanes / kWidth] = {};
};

template <class T, Op op>
double reduce_all(const Reduction& shared) {
  const Reduction job = shared;  // a private copy cannot alias the output, so it stays in registers
  constexpr size_t vector = sizeof(typename Element<T>::Stored);
  constexpr bool has_norm = op == Op::sum && !std::is_integral_v<T>;
  Squares<std::conditional_t<has_norm, T, double>> squares;
  for (size_t block = 0; block < job.bytes; block += kBlockBytes) {
    const size_t end = job.bytes - block < kBlockBytes ? job.bytes : block + kBlockBytes;
    size_t at = block;
    for (; at + kTile * vector <= end; at += kTile * vector) {
      reduce_tile<T, op, kTile>(job, at, vector);
    }
    for (; at + vector <= end; at += vector) reduce_tile<T, op, 1>(job, at, vector);
    if (at < end) reduce_tile<T, op, 1>(job, at, end - at);
    if (has_norm && job.want_norm) squares.add(job.out + block, end - block);
  }
  return job.want_norm ? squares.total() : 0;
}

template <class T>
double squared_norm_of(const char* data, size_t bytes) {
  Squares<T> squares;
  squares.add(data, bytes);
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

void trade_plainly(char* box, char* taken, const char* given, size_t bytes) {
  std::memcpy(taken, box, bytes);
  if (given) std::memcpy(box, given, bytes);
}

void trade_bytes(char* box, char* taken, const char* given, size_t bytes, Stores to_taken) {
  // Each run past the cache ends in a fence, which a short one does not repay.
  const bool past_cache = to_taken == Stores::past_cache && bytes >= kBlockBytes;
  if (!given && !past_cache) return trade_plainly(box, taken, given, bytes);
  size_t at = past_cache ? -reinterpret_cast<size_t>(taken) % kCacheLine : 0;
  trade_plainly(box, taken, given, at);
  for (; at + kTile * kVectorBytes <= bytes; at += kTile * kVectorBytes) {
    Words held[kTile], fresh[kTile];
    for (size_t v = 0; v < kTile; ++v) held[v] = load<uint32_t>(box + at + v * kVectorBytes);
    if (given) {
      for (size_t v = 0; v < kTile; ++v) fresh[v] = load<uint32_t>(given + at + v * kVectorBytes);
      for (size_t v = 0; v < kTile; ++v) store(box + at + v * kVectorBytes, fresh[v]);
    }
    for (size_t v = 0; v < kTile; ++v) {
      (past_cache ? store_past_cache : store)(taken + at + v * kVectorBytes, held[v]);
    }
  }
  trade_plainly(box + at, taken + at, given ? given + at : nullptr, bytes - at);
  if (past_cache) finish_stores_past_cache();
}

template <class T>
constexpr TypeKernels kKernelsFor = {
    {reduce_all<T, Op::sum>, reduce_all<T, Op::min>, reduce_all<T, Op::max>,
     reduce_all<T, Op::prod>},
    squared_norm_of<std::conditional_t<std::is_integral_v<T>, double, T>>,  // unused for integers
};

constexpr KernelTable kTable = {
    {kKernelsFor<float>, kKernelsFor<double>, kKernelsFor<Float16>, kKernelsFor<BFloat16>,
     kKernelsFor<int8_t>, kKernelsFor<int16_t>, kKernelsFor<int32_t>, kKernelsFor<int64_t>,
     kKernelsFor<uint8_t>, kKernelsFor<uint16_t>, kKernelsFor<uint32_t>, kKernelsFor<uint64_t>},
    checksum_of,
    trade_bytes,
};

}  // namespace
}  // namespace dpl
