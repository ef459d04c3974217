// Reads a tensor's address and geometry through DLPack's exchange table, a C interface that torch
// publishes on its Tensor class. One such call replaces half a dozen attribute reads in Python,
// which for models with hundreds of tensors would cost more than the reduction itself.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

namespace dpl {

// The layout of DLPack's DLTensor.
struct TensorView {
  char* data;
  int32_t device_type, device_index;
  int32_t dims;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;  // in elements
  uint64_t byte_offset;

  char* address() const { return data + byte_offset; }
  bool is_on_cpu() const { return device_type == 1; }
  bool is_complex() const { return type_code == 5; }

  size_t bytes() const {
    size_t count = 1;
    for (int dim = 0; dim < dims; ++dim) count *= shape[dim];
    return count * type_bits * type_lanes / 8;
  }

  // Do the elements fill one run of memory, in whatever order?
  bool is_dense() const {
    int64_t run = 1;
    int dim = dims - 1;
    for (; dim >= 0 && (shape[dim] == 1 || strides[dim] == run); --dim) run *= shape[dim];
    if (dim < 0 || bytes() == 0) return true;
    std::vector<std::pair<int64_t, int64_t>> rest;
    for (; dim >= 0; --dim) {
      if (shape[dim] > 1) rest.emplace_back(strides[dim], shape[dim]);
    }
    std::sort(rest.begin(), rest.end());
    for (auto [stride, length] : rest) {
      if (stride != run) return false;
      run *= length;
    }
    return true;
  }
};

// The layout of DLPackExchangeAPI, in major version 1, as far as it is used.
struct ExchangeTable {
  uint32_t major, minor;
  const void* older_table;
  const void* unused[3];
  int (*view_of)(void* object, TensorView* view);
};

// A digest of some tensors: of all but their addresses and values, or of a sample of their values.
class Form {
 public:
  void add_none() { mix(-1); }
  void add_object(const void* address) { mix(reinterpret_cast<intptr_t>(address)); }

  void add(const TensorView& view) {
    mix(view.dims);
    mix(int64_t{view.device_type} << 32 | static_cast<uint32_t>(view.device_index));
    mix(view.type_code << 8 | view.type_bits);
    for (int dim = 0; dim < view.dims; ++dim) {
      mix(view.shape[dim]);
      mix(view.strides[dim]);
    }
  }

  // From the middle, since the first row of an embedding is often padding that never changes.
  void add_sample(const TensorView& view) {
    const size_t bytes = view.bytes();
    if (!view.is_on_cpu() || view.data == nullptr || !view.is_dense()) return;
    int64_t words[4] = {};
    const size_t length = std::min(bytes, sizeof words);
    std::memcpy(words, view.address() + (bytes - length) / 2 / sizeof words * sizeof words, length);
    for (int64_t word : words) mix(word);
  }

  uint64_t digest() const { return state_; }

 private:
  void mix(int64_t value) {
    state_ = (state_ ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15;
    state_ ^= state_ >> 29;
  }

  uint64_t state_ = 1;
};

}  // namespace dpl
