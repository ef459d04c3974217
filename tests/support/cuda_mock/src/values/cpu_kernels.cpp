// Computes an operator on the CPU: by torch's kernel, or here if that is missing or differs.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>

#include <map>

#include "values.h"

namespace {

using at::Tensor;
using c10::IValue;
using mock::Generator;
using mock::Stack;

// torch's has no argument for a generator, and would draw from the CPU's.
Stack dropout(const Stack& arguments, const Generator& generator) {
  const Tensor& input = arguments[0].toTensor();
  const bool is_training = arguments[2].isNone() || arguments[2].toBool();
  const double kept = is_training ? 1 - arguments[1].toDouble() : 1;
  const Tensor mask = at::empty_like(input).bernoulli_(kept, generator);
  return {input * mask / (kept > 0 ? kept : 1), mask};
}

// The next five are the steps of torch's SyncBatchNorm, which only CUDA has. They compute in
// float64, and their results are rounded when they are copied out.

Tensor wide(const IValue& value) {
  return value.toTensor().to(at::kDouble);
}

bool is_given(const IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

// One row for each channel.
Tensor by_channel(const IValue& value) {
  return wide(value).transpose(0, 1).flatten(1);
}

// Shapes one number for each channel so that it broadcasts over the input.
Tensor along_channels(const IValue& value, const Tensor& input) {
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return wide(value).view(shape);
}

Stack batch_norm_stats(const Stack& arguments, const Generator&) {
  const Tensor rows = by_channel(arguments[0]);
  const Tensor mean = rows.mean(1);
  const Tensor variance = (rows - mean.unsqueeze(1)).square().mean(1);
  return {mean, (variance + arguments[1].toDouble()).rsqrt()};
}

Stack batch_norm_gather_stats_with_counts(const Stack& arguments, const Generator&) {
  const double momentum = arguments[5].toDouble();
  const double eps = arguments[6].toDouble();
  const Tensor means = wide(arguments[1]);
  const Tensor variances = wide(arguments[2]).pow(-2) - eps;
  const Tensor counts = wide(arguments[7]).unsqueeze(1);
  const Tensor total = counts.sum();
  const Tensor mean = (counts * means).sum(0) / total;
  const Tensor squares = (counts * (variances + (means - mean).square())).sum(0);
  const auto track = [&](const IValue& running, const Tensor& latest) {
    if (is_given(running)) {
      running.toTensor().copy_(wide(running).lerp(latest, momentum));
    }
  };
  track(arguments[3], mean);
  track(arguments[4], squares / (total - 1));
  return {mean, (squares / total + eps).rsqrt()};
}

Stack batch_norm_elemt(const Stack& arguments, const Generator&) {
  const Tensor input = wide(arguments[0]);
  const IValue& weight = arguments[1];
  const IValue& bias = arguments[2];
  const Tensor mean = along_channels(arguments[3], input);
  const Tensor inverse_deviation = along_channels(arguments[4], input);
  Tensor output = (input - mean) * inverse_deviation;
  if (is_given(weight)) {
    output *= along_channels(weight, input);
  }
  if (is_given(bias)) {
    output += along_channels(bias, input);
  }
  return {output};
}

Stack batch_norm_backward_reduce(const Stack& arguments, const Generator&) {
  const Tensor gradient = by_channel(arguments[0]);
  const Tensor centered = by_channel(arguments[1]) - wide(arguments[2]).unsqueeze(1);
  const Tensor inverse_deviation = wide(arguments[3]);
  const Tensor sum = gradient.sum(1);
  const Tensor centered_sum = (gradient * centered).sum(1);
  return {sum, centered_sum, centered_sum * inverse_deviation, sum};
}

Stack batch_norm_backward_elemt(const Stack& arguments, const Generator&) {
  const Tensor gradient = wide(arguments[0]);
  const Tensor input = wide(arguments[1]);
  const Tensor centered = input - along_channels(arguments[2], input);
  const Tensor inverse_deviation = along_channels(arguments[3], input);
  const IValue& weight = arguments[4];
  const Tensor total = wide(arguments[7]).sum();
  const Tensor through_mean = along_channels(arguments[5], input) / total;
  const Tensor through_variance =
      centered * inverse_deviation.square() * along_channels(arguments[6], input) / total;
  const Tensor of_input = (gradient - through_mean - through_variance) * inverse_deviation;
  return {is_given(weight) ? of_input * along_channels(weight, input) : of_input};
}

const std::map<std::string, Stack (*)(const Stack&, const Generator&)> kSubstitutes = {
    {"aten::native_dropout", dropout},
    {"aten::batch_norm_stats", batch_norm_stats},
    {"aten::batch_norm_gather_stats_with_counts", batch_norm_gather_stats_with_counts},
    {"aten::batch_norm_elemt", batch_norm_elemt},
    {"aten::batch_norm_backward_reduce", batch_norm_backward_reduce},
    {"aten::batch_norm_backward_elemt", batch_norm_backward_elemt},
};

// Only CUDA's softmax can take half precision and give float32.
void widen_softmax(const std::string& name, Stack& arguments) {
  if ((name == "aten::_softmax" || name == "aten::_log_softmax") && arguments[2].toBool()) {
    arguments[0] = arguments[0].toTensor().to(at::kFloat);
    arguments[2] = false;
  }
  if (name == "aten::_softmax_backward_data" || name == "aten::_log_softmax_backward_data") {
    arguments[3] = arguments[1].toTensor().scalar_type();
  }
}

}  // namespace

void mock::run_on_cpu(const c10::OperatorHandle& op, Stack& stack, const Generator& generator) {
  const c10::FunctionSchema& schema = op.schema();
  if (kSubstitutes.contains(schema.name()) && schema.overload_name().empty()) {
    stack = kSubstitutes.at(schema.name())(stack, generator);
    return;
  }
  widen_softmax(schema.name(), stack);
  if (const auto index = schema.argumentIndexWithName("generator")) {
    stack[*index] = generator;
  }
  op.callBoxed(stack);
}
