// Gives each operator its kernel for the simulated device.
#pragma once

#include <torch/library.h>

#include "collectives.h"
#include "graph.h"

namespace sim {

struct OnHost final : c10::OperatorKernel {
  Traits traits;
  OnHost(const c10::OperatorHandle& op, DispatchKey key) : traits(op, key) {}
  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) { run_on_host(op, traits, *stack); }
};

// For kernels that read no data, or only call other operators.
struct AsItIs final : c10::OperatorKernel {
  DispatchKey key;
  explicit AsItIs(DispatchKey key) : key(key) {}
  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) { op.callBoxedForDispatchKey(key, *stack); }
};

inline void copy(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) {
  const at::Tensor &to = torch::jit::peek(*stack, 0, 3).toTensor(), &from = torch::jit::peek(*stack, 1, 3).toTensor();
  static const Traits traits(op, DispatchKey::CPU);
  if (to.device() == from.device()) return run_on_host(op, traits, *stack);
  usable(to.is_cpu() ? from.device() : to.device());
  const at::Tensor& host = to.is_cpu() ? to : from;
  bool lazy = stack->back().toBool();  // a blocking copy is refused for its wait
  TORCH_CHECK(!capturing || !lazy || !host.is_cpu() || !host.numel() || pinned.holds(host.storage().data()),
              "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned.");
  static const auto transfer = c10::Dispatcher::singleton().findSchemaOrThrow("devsafe_sim::transfer", "");
  run_in_python(transfer, DispatchKeySet(DispatchKey::CPU), *stack);
}

// Unlike a read, an assignment moves its indices to the target, wherever that is.
inline void index_put(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) {
  static const Traits traits(op, DispatchKey::CPU);
  c10::IValue* arguments = &stack->back() + 1 - op.schema().arguments().size();
  c10::Device target = arguments[0].toTensor().device();
  arguments[1] = map_leaves(arguments[1], [&](const c10::IValue& index) -> c10::IValue {
    return index.isTensor() && index.toTensor().defined() && !index.toTensor().is_cpu() ? index.toTensor().to(target) : index;
  });
  at::Tensor values = arguments[2].toTensor();
  if (!values.is_cpu() && values.dim() == 0) arguments[2] = values = values.to(target);
  if (target.is_cpu() && values.is_cpu()) return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  run_on_host(op, traits, *stack);
}

inline void record_stream(const c10::OperatorHandle&, DispatchKeySet, Stack* stack) {
  c10::Stream stream = torch::jit::pop(*stack).toStream();
  c10::impl::getDeviceGuardImpl(device_type)->recordDataPtrOnStream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

// Our backend, bare or in torch's debugging wrapper, takes card tensors as they are.
// Any other, such as gloo, gets them as host tensors.
inline void collective(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  const auto& arguments = op.schema().arguments();
  auto group = torch::jit::peek(*stack, *op.schema().argumentIndexWithName("process_group"), arguments.size());
  if (c10::dispatchKeyToDeviceType(c10::toRuntimePerBackendFunctionalityKey(DispatchKey::Dense, keys.highestBackendKey())) != device_type) {
    return op.redispatchBoxed(keys, stack);
  }
  if (among(group.toCustomClass<c10d::ProcessGroup>()->getBackend(device_type)->getBackendName(), {"nccl", "hccl"})) {
    return run_in_python(op, keys, *stack);
  }
  Call(op, Traits(op, DispatchKey::CPU), *stack).run();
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
  if (dense && name == "aten::record_stream") return use(ours, KernelFunction::makeFromBoxedFunction<&record_stream>());
  if (dense && name == "aten::_index_put_impl_" && op.hasKernelForDispatchKey(host)) {
    return use(ours, KernelFunction::makeFromBoxedFunction<&index_put>());
  }
  if (name.starts_with("c10d::") && op.schema().argumentIndexWithName("process_group")) {
    if (dense) use(DispatchKey::BackendSelect, KernelFunction::makeFromBoxedFunction<&collective>());
    return;
  }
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
