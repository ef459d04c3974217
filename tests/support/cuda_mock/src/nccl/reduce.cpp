// NCCL's types and its arithmetic. A half-precision total is rounded after each rank, as in a ring.
#include <algorithm>

#include "communicator.h"

namespace {

template <class Number>
Number combine(ncclRedOp_t op, Number a, Number b) {
  switch (op) {
    case ncclProd:
      return a * b;
    case ncclMax:
      return a > b ? a : b;
    case ncclMin:
      return a < b ? a : b;
    default:
      return a + b;
  }
}

template <class Stored, class Computed = Stored>
void reduce_as(ncclRedOp_t op, const std::vector<const char*>& inputs, size_t count, char* output) {
  Stored* totals = reinterpret_cast<Stored*>(output);
  std::copy_n(reinterpret_cast<const Stored*>(inputs[0]), count, totals);
  for (size_t rank = 1; rank < inputs.size(); ++rank) {
    const Stored* elements = reinterpret_cast<const Stored*>(inputs[rank]);
    for (size_t i = 0; i < count; ++i) {
      totals[i] = Stored(combine<Computed>(op, totals[i], elements[i]));
    }
  }
  if (op == ncclAvg) {
    for (size_t i = 0; i < count; ++i) {
      totals[i] = Stored(Computed(totals[i]) / Computed(inputs.size()));
    }
  }
}

struct Type {
  size_t width;
  decltype(&reduce_as<float>) reduce;
};

// In the order of ncclDataType_t. The last two are the float8 types.
constexpr Type kTypes[ncclNumTypes] = {
    {1, reduce_as<int8_t>},
    {1, reduce_as<uint8_t>},
    {4, reduce_as<int32_t>},
    {4, reduce_as<uint32_t>},
    {8, reduce_as<int64_t>},
    {8, reduce_as<uint64_t>},
    {2, reduce_as<__half, float>},
    {4, reduce_as<float>},
    {8, reduce_as<double>},
    {2, reduce_as<__nv_bfloat16, float>},
    {1, nullptr},
    {1, nullptr},
};

}  // namespace

namespace mock {

size_t width_of(ncclDataType_t type) {
  return kTypes[type].width;
}

bool can_reduce(ncclDataType_t type, ncclRedOp_t op) {
  return op < ncclNumOps && kTypes[type].reduce;
}

void reduce(ncclDataType_t type, ncclRedOp_t op, const std::vector<const char*>& inputs,
            size_t count, char* output) {
  kTypes[type].reduce(op, inputs, count, output);
}

}  // namespace mock
