// Runs a device operator with its CPU kernel, after the checks and waits that a real backend makes.
#pragma once

#include <torch/library.h>

#include "driver.h"
#include "relabel.h"

namespace sim {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

inline bool among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Rebuilds `value` with `change` applied to each leaf of its lists.
template <class Change>
c10::IValue map_leaves(const c10::IValue& value, const Change& change) {
  if (!value.isList()) return change(value);
  if (value.isIntList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_leaves(list.get(i), change));
  return list;
}

// One call: its arguments go to the host side, and its results come back.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack& stack) : op_(op), stack_(stack), base_(stack.size() - op.schema().arguments().size()) {}

  void run(DispatchKey host_key, bool waits, bool indexes) {
    static const DispatchKeySet above_kernels = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
                                                c10::python_ks;
    find_device();
    c10::impl::ExcludeDispatchKeyGuard below(above_kernels);
    for (size_t i = 0; i < op_.schema().arguments().size(); ++i) convert(op_.schema().arguments()[i], stack_[base_ + i], indexes);
    if (indexes ? index_needs_host_ : waits) ask("wait_stream", {device().index(), current_stream[device().index()]});
    sides_.land_uploads();
    compute(host_key);
    sides_.follow_resizes();
    for (auto& seen : tensors_) if (seen.written) sides_.mirror(seen.ours, seen.host);
    for (size_t i = base_; i < stack_.size(); ++i) stack_[i] = map_leaves(stack_[i], [&](auto& value) { return result(value); });
  }

 private:
  struct Seen { at::Tensor ours, host; bool written; };
  const c10::OperatorHandle& op_;
  Stack& stack_;
  size_t base_;
  Relabeller sides_;
  c10::SmallVector<Seen, 6> tensors_;
  bool index_needs_host_ = false;

  c10::Device device() const { return sides_.device; }

  void find_device() {
    std::optional<c10::Device> found;
    for (size_t i = base_; i < stack_.size() && !found; ++i) {
      map_leaves(stack_[i], [&](const c10::IValue& value) {
        std::optional<c10::Device> own;
        if (value.isTensor() && value.toTensor().defined()) own = value.toTensor().device();
        if (value.isDevice()) own = value.toDevice();
        if (!found && own && own->type() == device_type) found = own;
        return value;
      });
    }
    // With no tensor on the device, only a generator can have led here.
    TORCH_CHECK(found || std::none_of(stack_.begin() + base_, stack_.end(), std::mem_fn(&c10::IValue::isGenerator)),
                "Expected a 'cpu' device type for generator but found '", device_type, "'");
    sides_.device = usable(found.value_or(device_type));
  }

  void convert(const c10::Argument& argument, c10::IValue& slot, bool indexes) {
    if (slot.isDevice() && slot.toDevice().type() == device_type) {
      slot = c10::Device(c10::kCPU);
    } else if (slot.isStorage()) {
      TORCH_CHECK(slot.toStorage().device() == device(), "Attempted to set the storage of a tensor on device \"", device(),
                  "\" to a storage on different device \"", slot.toStorage().device(), "\". The devices must match.");
      slot = sides_.to_host(slot.toStorage());
    } else if (slot.isGenerator() || (slot.isNone() && argument.name() == "generator")) {
      at::Generator generator = slot.isNone() ? default_generators[device().index()] : slot.toGenerator();
      TORCH_CHECK(generator.device().type() == device_type, "Expected a '", device_type,
                  "' device type for generator but found '", generator.device().type(), "'");
      slot = generator.get<Generator>()->host;
    } else if (slot.isTensor() || slot.isList()) {
      bool is_index = indexes && argument.name() == "indices";
      slot = map_leaves(slot, [&](const c10::IValue& value) -> c10::IValue {
        return value.isTensor() && value.toTensor().defined() ? convert(argument, value.toTensor(), is_index, indexes) : value;
      });
    }
  }

  at::Tensor convert(const c10::Argument& argument, const at::Tensor& tensor, bool is_index, bool indexes) {
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    // A host index is uploaded by a blocking copy, and the host must learn how many entries a mask selects.
    if (is_index) index_needs_host_ |= tensor.is_cpu() || tensor.scalar_type() == c10::kBool;
    if (tensor.device() != device()) {
      TORCH_CHECK(!indexes || written || argument.name() != "self",
                  "indices should be either on cpu or on the same device as the indexed tensor (", tensor.device(), ")");
      bool host_by_design = is_index || among(argument.name(), {"input_lengths", "target_lengths", "cpu_nested_shape_example"});
      if (!tensor.is_cpu() || !(host_by_design || (tensor.dim() == 0 && !written && takes_host_scalar(argument)))) refuse_mixture(argument, tensor);
      return tensor;
    }
    for (auto& seen : tensors_) {
      if (seen.ours.is_same(tensor)) return seen.written |= written, seen.host;
    }
    at::Tensor host = sides_.to_host(tensor);
    if (tensor.requires_grad()) host.set_requires_grad(true);  // some kernels save less for backward without it
    return tensors_.emplace_back(Seen{tensor, std::move(host), written}).host;
  }

  bool takes_host_scalar(const c10::Argument& argument) const {
    const std::string& name = op_.operator_name().name;
    return argument.name() != "index" && !name.ends_with("_loss") && !among(name, {"aten::clamp", "aten::clamp_"});
  }

  void refuse_mixture(const c10::Argument& argument, const at::Tensor& stray) {
    const char* expected = "Expected all tensors to be on the same device, but ";
    const std::string& name = op_.operator_name().name;
    bool elementwise = op_.hasTag(at::Tag::pointwise) || name.ends_with("_loss") || name.ends_with("_put_impl_");
    TORCH_CHECK(!elementwise, expected, "found at least two devices, ", device(), " and ", stray.device(), "!");
    TORCH_CHECK(false, expected, "got ", argument.name(), " is on ", stray.device(), ", different from other tensors on ",
                device(), " (when checking argument in method ", name, ")");
  }

  void compute(DispatchKey host_key) {
    try {
      std::shared_lock lock(relocation);
      op_.redispatchBoxed(DispatchKeySet(host_key), &stack_);
    } catch (const c10::Error& error) {
      // A request too big for the host is usually too big for the card, and should be reported as that.
      constexpr std::string_view asked = "you tried to allocate ";
      if (const char* size = std::strstr(error.what_without_backtrace(), asked.data())) {
        if (int64_t nbytes = std::atoll(size + asked.size()); nbytes > ledger.capacity) ask("out_of_memory", {device().index(), nbytes, 1});
      }
      sides_.follow_resizes();
      throw;
    }
  }

  c10::IValue result(const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    for (auto& seen : tensors_) if (seen.host.is_same(value.toTensor())) return seen.ours;
    return sides_.to_device(value.toTensor());
  }
};

struct OnHost final : c10::OperatorKernel {
  DispatchKey key;
  bool waits, indexes;

  OnHost(const c10::OperatorHandle& op, DispatchKey key)
      : key(key),
        waits(op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)),
        indexes(among(op.operator_name().name, {"aten::index", "aten::_index_put_impl_"})) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) { Call(op, *stack).run(key, waits, indexes); }
};

// For kernels that read no data, or only call other operators.
struct AsItIs final : c10::OperatorKernel {
  DispatchKey key;
  explicit AsItIs(DispatchKey key) : key(key) {}
  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) { op.callBoxedForDispatchKey(key, *stack); }
};

inline void copy(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) {
  const at::Tensor &to = torch::jit::peek(*stack, 0, 3).toTensor(), &from = torch::jit::peek(*stack, 1, 3).toTensor();
  if (to.device() == from.device()) return Call(op, *stack).run(DispatchKey::CPU, false, false);
  usable(to.is_cpu() ? from.device() : to.device());
  call_python("devsafe_sim::transfer", stack);
}

inline void refuse(const c10::OperatorHandle& op, DispatchKeySet keys, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(), " cannot be simulated for ", keys.highestPriorityTypeId(),
                              " tensors: devsafe runs operators with their CPU kernels, and this one has none. "
                              "Use a plain PyTorch path, or run this part on real hardware.");
}

inline c10::BackendComponent backend() { return c10::toBackendComponent(c10::computeDispatchKey({}, {}, device_type)); }

inline void keep(c10::RegistrationHandleRAII handle) { new c10::RegistrationHandleRAII(std::move(handle)); }

inline void route(const c10::OperatorHandle& op, DispatchKey functionality) {
  using c10::KernelFunction;
  DispatchKey host = c10::toRuntimePerBackendFunctionalityKey(functionality, c10::BackendComponent::CPUBit);
  DispatchKey ours = c10::toRuntimePerBackendFunctionalityKey(functionality, backend());
  auto use = [&](DispatchKey key, KernelFunction kernel) {
    keep(c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "devsafe.sim"));
  };
  auto as_it_is = [](DispatchKey key) { return KernelFunction::makeFromBoxedFunctor(std::make_unique<AsItIs>(key)); };
  const std::string& name = op.operator_name().name;
  const auto& returns = op.schema().returns();
  bool dense = functionality == DispatchKey::Dense;
  bool view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  bool metadata = name.starts_with("aten::_nested_tensor_s") || among(name, {"aten::copy_", "aten::copy_sparse_to_sparse_", "aten::is_set_to"}) ||
                  (functionality == DispatchKey::NestedTensor && among(name, {"aten::_to_copy", "aten::empty_like"}));
  // These are composites that pick a vendor's kernel by device, so they run whole on the host.
  bool whole = dense && among(name, {"aten::convolution", "aten::_convolution", "aten::convolution_backward"});

  if (dense && name == "aten::copy_") return use(ours, KernelFunction::makeFromBoxedFunction<&copy>());
  if (functionality != DispatchKey::Quantized && (whole || op.hasKernelForDispatchKey(host))) {
    return use(ours, view || metadata ? as_it_is(host) : KernelFunction::makeFromBoxedFunctor(std::make_unique<OnHost>(op, host)));
  }
  if (!op.hasKernelForDispatchKey(ours)) return;
  // A real CUDA kernel holds the key. Use what the CPU would.
  for (auto composite : {DispatchKey::CompositeExplicitAutograd, DispatchKey::CompositeExplicitAutogradNonFunctional,
                         DispatchKey::CompositeImplicitAutograd}) {
    if (!op.hasKernelForDispatchKey(composite)) continue;
    if (dense && composite == DispatchKey::CompositeImplicitAutograd) {
      use(c10::getAutogradKeyFromBackend(backend()), as_it_is(composite));
    }
    return use(ours, as_it_is(composite));
  }
  use(ours, KernelFunction::makeFromBoxedFunction<&refuse>());
}

inline void route_operators() {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto names = dispatcher.getAllOpNames();
  for (auto functionality : {DispatchKey::Dense, DispatchKey::Sparse, DispatchKey::SparseCsr, DispatchKey::NestedTensor, DispatchKey::Quantized}) {
    for (const auto& name : names) {
      auto op = dispatcher.findSchema(name);
      if (op && among(name.getNamespace().value_or(""), {"aten", "c10d"})) route(*op, functionality);
    }
    DispatchKey ours = c10::toRuntimePerBackendFunctionalityKey(functionality, backend());
    if (!dispatcher.hasBackendFallbackForDispatchKey(ours)) {
      keep(dispatcher.registerFallback(ours, c10::KernelFunction::makeFromBoxedFunction<&refuse>(), "devsafe.sim"));
    }
  }
}

}  // namespace sim
