// Makes the values of cuda tensors real, by taking over each operator that has a CUDA kernel.
//
// torch's own CUDA code runs first, with its checks and allocations, as a dry run that queues
// nothing. The CPU kernel is then queued on the current stream, on aliases that do not own their
// memory. So a missing wait, or memory that is freed too early, gives wrong numbers.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>
#include <fnmatch.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>

#include "mock.h"
#include "values.h"

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using mock::Generator;
using mock::Stack;

// The exceptions, as patterns of the shell.

// These have CUDA code but launch no kernel, so they are left alone.
const std::vector<const char*> kWithoutKernel = {
    "empty*",      "resize_",           "resize_as_",          "set_",
    "is_set_to",   "record_stream",     "_local_scalar_dense", "is_pinned",
    "_pin_memory", "_fused_sdp_choice", "_efficientzerotensor"};
// These have no CUDA kernel of their own in the dispatcher, and yet they launch one.
const std::vector<const char*> kWithHiddenKernel = {"copy_", "ldexp", "ldexp_"};
// These read their own results to go on, or call a library that is not mocked, so a dry run fails.
const std::vector<const char*> kWithoutDryRun = {
    "nonzero*", "unique*", "_unique*", "masked_select", "_linalg_*", "_fft_*", "_embedding_bag*"};
// Of the operators on sparse tensors only these are taken over, and they get no dry run either.
const std::vector<const char*> kSparse = {"_coalesce", "add",  "add_",      "mul",        "mul_",
                                          "div",       "div_", "_to_dense", "native_norm"};

bool is_among(const OperatorHandle& op, const std::vector<const char*>& patterns) {
  const std::string name = op.schema().name().substr(strlen("aten::"));
  return std::ranges::any_of(
      patterns, [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

using Change = std::function<Tensor(const Tensor&)>;

IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) {
    changed.push_back(map_tensors(item, change));
  }
  return changed;
}

Stack map_tensors(const Stack& values, const Change& change) {
  Stack changed;
  for (const IValue& value : values) {
    changed.push_back(map_tensors(value, change));
  }
  return changed;
}

template <class Values>
std::vector<Tensor> tensors_in(const Values& values) {
  std::vector<Tensor> found;
  map_tensors(values, [&](const Tensor& tensor) {
    found.push_back(tensor);
    return tensor;
  });
  return found;
}

// The tensor as a kernel sees it: the device's memory by address, and the host's by value.
Tensor for_kernel(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  }
  char* bytes = mock::on_host(tensor.const_data_ptr());
  Tensor alias = at::from_blob(bytes, tensor.sizes(), tensor.strides(), tensor.dtype());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// The CUDA generator's seed and offset decide the numbers, so saving and restoring it works.
Generator generator_for(const OperatorHandle& op, const Stack& arguments, c10::Device device) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) {
    return std::nullopt;
  }
  const auto index = op.schema().argumentIndexWithName("generator");
  const at::Generator cuda = index && arguments[*index].isGenerator()
                                 ? arguments[*index].toGenerator()
                                 : at::globalContext().defaultGenerator(device);
  // The CPU's generator uses only 32 bits of its seed, so both numbers are hashed into those.
  constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  constexpr uint64_t kLargestPrimeOf32Bits = 4294967291;
  const uint64_t mixed = cuda.current_seed() * kOddMultiplier + cuda.get_offset();
  return at::detail::createCPUGenerator(mixed % kLargestPrimeOf32Bits);
}

void copy_result(const IValue& output, const IValue& computed) {
  const std::vector<Tensor> targets = tensors_in(output);
  const std::vector<Tensor> sources = tensors_in(computed);
  for (size_t i = 0; i < std::min(targets.size(), sources.size()); ++i) {
    // By-products may differ between devices, such as batch norm's saved statistics in evaluation.
    if (targets[i].numel() == sources[i].numel()) {
      targets[i].copy_(sources[i].reshape(targets[i].sizes()));
    }
  }
}

// Queues the work that fills the results, which the dry run has allocated.
void enqueue_on_cpu(const OperatorHandle& op, const Stack& arguments, const Stack& results,
                    c10::Device device, const Generator& generator) {
  const Stack inputs = map_tensors(arguments, for_kernel);
  Stack outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    const bool is_an_argument = op.schema().returns()[i].alias_info();  // which is changed in place
    outputs.push_back(is_an_argument ? IValue() : map_tensors(results[i], for_kernel));
  }
  mock::enqueue(c10::cuda::getCurrentCUDAStream(device.index()), [=] {
    try {
      c10::InferenceMode no_autograd;
      Stack computed = inputs;
      mock::run_on_cpu(op, computed, generator);
      for (size_t i = 0; i < outputs.size(); ++i) {
        copy_result(outputs[i], computed[i]);
      }
    } catch (const c10::Error& error) {
      mock::fail_device(op.schema().name() + ": " + error.what_without_backtrace());
    } catch (const std::exception& error) {
      mock::fail_device(op.schema().name() + ": " + error.what());
    }
  });
}

void write_back(const IValue& argument, const IValue& copy, c10::Device device) {
  const std::vector<Tensor> targets = tensors_in(argument);
  const std::vector<Tensor> sources = tensors_in(copy);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!targets[i].is_sparse()) {
      targets[i].resize_(sources[i].sizes());
    }
    targets[i].copy_(sources[i].to(device));
  }
}

// The host waits for the stream here, as it does on a GPU in an operator that reads its results.
Stack compute_on_copies(const OperatorHandle& op, const Stack& arguments, c10::Device device,
                        const Generator& generator) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack copies = map_tensors(arguments, [](const Tensor& tensor) { return tensor.cpu(); });
  Stack results = copies;
  mock::run_on_cpu(op, results, generator);
  results = map_tensors(results, [&](const Tensor& tensor) { return tensor.to(device); });
  size_t next_result = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!schema.is_mutable({c10::SchemaArgType::input, i})) {
      continue;
    }
    write_back(arguments[i], copies[i], device);
    if (next_result < results.size() && schema.returns()[next_result].alias_info()) {
      results[next_result++] = arguments[i];
    }
  }
  return results;
}

// The device that would run a kernel. There is none for a copy to or from the host, or for an
// operator that only makes a tensor, which other operators then fill.
std::optional<c10::Device> device_of_kernel(const OperatorHandle& op, const Stack& arguments) {
  std::vector<Tensor> tensors = tensors_in(arguments);
  std::erase_if(tensors, [](const Tensor& tensor) { return !tensor.is_cuda(); });
  if (tensors.size() < (op.schema().name() == "aten::copy_" ? 2 : 1)) {
    return std::nullopt;
  }
  return tensors.back().device();
}

struct DryRun {
  DryRun() {
    mock::in_dry_run = true;
  }
  ~DryRun() {
    mock::in_dry_run = false;
  }
};

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(c10::SafeKernelFunction original, bool has_dry_run)
      : original_(std::move(original)), has_dry_run_(has_dry_run) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (mock::in_dry_run) {  // of an outer operator, whose CPU kernel covers this one
      if (!has_dry_run_) {
        throw mock::NeedsResults{};
      }
      original_.callBoxed(op, keys, stack);
      return;
    }
    const Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
    const std::optional<c10::Device> device = device_of_kernel(op, arguments);
    if (!device) {
      original_.callBoxed(op, keys, stack);
      return;
    }
    // Before the dry run, which advances the generator.
    const Generator generator = generator_for(op, arguments, *device);
    std::optional<Stack> results = dry_run(op, keys, arguments);
    if (results) {
      enqueue_on_cpu(op, arguments, *results, *device, generator);
    } else {
      results = compute_on_copies(op, arguments, *device, generator);
    }
    stack->resize(stack->size() - arguments.size());
    stack->insert(stack->end(), results->begin(), results->end());
  }

 private:
  // The results without their values, or nothing if even their shapes depend on values.
  std::optional<Stack> dry_run(const OperatorHandle& op, c10::DispatchKeySet keys, Stack stack) {
    if (!has_dry_run_) {
      return std::nullopt;
    }
    try {
      DryRun guard;
      original_.callBoxed(op, keys, &stack);
      return stack;
    } catch (const mock::NeedsResults&) {
      return std::nullopt;
    }
  }

  c10::SafeKernelFunction original_;
  bool has_dry_run_;
};

bool is_view(const OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  return !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
}

void take_over(torch::Library& library, const OperatorHandle& op, c10::DispatchKey key,
               bool has_dry_run) {
  auto kernel = std::make_unique<Kernel>(op.getComputedKernelForDispatchKey(key), has_dry_run);
  library.impl(toString(op.operator_name()).c_str(),
               torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
}

// These have no CPU kernels.
void turn_off_cudnn_and_fused_attention() {
  at::Context& context = at::globalContext();
  context.setUserEnabledCuDNN(false);
  context.setSDPUseFlash(false);
  context.setSDPUseMemEfficient(false);
  context.setSDPUseCuDNN(false);
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// tools/sitecustomize.py calls this once torch is imported.
extern "C" void cuda_mock_install() {
  using c10::DispatchKey;
  turn_off_cudnn_and_fused_attention();
  IgnoreWarnings ignore;  // torch warns of a kernel that is overridden
  c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  // Never destroyed, as that would give the operators back.
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten" || is_view(*op) || is_among(*op, kWithoutKernel)) {
      continue;
    }
    if (op->hasKernelForDispatchKey(DispatchKey::CUDA) || is_among(*op, kWithHiddenKernel)) {
      take_over(library, *op, DispatchKey::CUDA, !is_among(*op, kWithoutDryRun));
    }
    if (op->hasKernelForDispatchKey(DispatchKey::SparseCUDA) && is_among(*op, kSparse)) {
      take_over(library, *op, DispatchKey::SparseCUDA, false);
    }
  }
}
