// How each element type is widened for arithmetic and narrowed again.
//
// The conversions are branch-free integer code rather than F16C or NEON instructions, so that the
// compiler vectorises them for every instruction set and all of them produce the same bits.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace dpl {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class To, class From>
inline To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// A mask instead of `?:`, which the vectoriser refuses when an arm could raise a float exception.
inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

template <class T>
struct Element {
  using Wide = T;
  static Wide widen(T value) { return value; }
  static T narrow(Wide value) {
    // Which of two NaNs an addition keeps depends on the operand order that the compiler chose.
    if constexpr (std::is_floating_point_v<T>) {
      return value == value ? value : std::numeric_limits<T>::quiet_NaN();
    }
    return value;
  }
};

template <>
struct Element<BFloat16> {
  using Wide = float;
  static float widen(BFloat16 value) { return same_bits<float>(uint32_t{value.bits} << 16); }
  static BFloat16 narrow(float value) {
    const uint32_t bits = same_bits<uint32_t>(value);
    const uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return {static_cast<uint16_t>(choose(value == value, nearest_even, 0x7FC0))};
  }
};

template <>
struct Element<Float16> {
  using Wide = float;
  static constexpr uint32_t kRebias = uint32_t{127 - 15} << 23;

  static float widen(Float16 value) {
    const int32_t magnitude = value.bits & 0x7FFF;
    const uint32_t normal = (static_cast<uint32_t>(magnitude) << 13) + kRebias;
    const uint32_t subnormal = same_bits<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    uint32_t bits = choose(magnitude < 0x0400, subnormal, normal);
    bits = choose(magnitude >= 0x7C00, normal + kRebias, bits);
    return same_bits<float>(bits | (uint32_t{value.bits} & 0x8000) << 16);
  }

  static Float16 narrow(float value) {
    const uint32_t bits = same_bits<uint32_t>(value);
    const int32_t magnitude = static_cast<int32_t>(bits & 0x7FFFFFFF);
    const uint32_t normal = (magnitude - kRebias + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    // Floats from 0.5 to 1 lie 2^-24 apart, as float16's subnormals do, so the adder rounds for us.
    const uint32_t subnormal =
        same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5f) - same_bits<uint32_t>(0.5f);
    uint32_t half = choose(magnitude < same_bits<int32_t>(0x1p-14f), subnormal, normal);
    half = choose(magnitude >= same_bits<int32_t>(0x1p16f), 0x7C00, half);
    half |= (bits >> 16) & 0x8000;
    return {static_cast<uint16_t>(choose(magnitude > 0x7F800000, 0x7E00, half))};
  }
};

}  // namespace dpl
