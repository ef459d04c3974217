// What the parts of values.so share.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

namespace mock {

using Stack = std::vector<c10::IValue>;
using Generator = std::optional<at::Generator>;

// Replaces the arguments, which are CPU tensors, by the results that the CUDA kernel would give.
void run_on_cpu(const c10::OperatorHandle& op, Stack& stack, const Generator& generator);

}  // namespace mock
