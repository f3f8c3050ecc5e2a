// Runs a device operator with its CPU kernel, after the checks and waits that a real backend makes.
#pragma once

#include <torch/library.h>

#include <unordered_set>

#include "collectives.h"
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

// Operators whose CUDA kernels check the device of every argument, and so take no scalar on the host.
inline auto& checked_operators = *new std::unordered_set<std::string>;

// What an operator does besides computing, worked out once.
struct Traits {
  DispatchKey key;
  bool waits;    // the host needs its result
  bool indexes;  // it takes indices on the host
  bool idle;     // it neither reads nor writes data
  bool collective;
  bool checked;
  bool floats_only;  // the CPU's kernel takes integers too, and CUDA's does not

  Traits(const c10::OperatorHandle& op, DispatchKey key) : key(key) {
    const std::string& name = op.operator_name().name;
    collective = name.starts_with("c10d::");
    waits = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) || collective;
    indexes = among(name, {"aten::index", "aten::_index_put_impl_"});
    idle = among(name, {"aten::empty", "aten::empty_strided", "aten::set_", "aten::resize_"});
    checked = checked_operators.contains(c10::toString(op.operator_name()));
    floats_only = device_type == c10::kCUDA && key == DispatchKey::CPU &&
                  among(name, {"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm", "aten::baddbmm_",
                               "aten::addbmm", "aten::addbmm_", "aten::addmv", "aten::addmv_", "aten::dot", "aten::vdot",
                               "aten::convolution", "aten::avg_pool2d", "aten::avg_pool3d",
                               "aten::max_pool2d_with_indices", "aten::max_pool3d_with_indices",
                               "aten::upsample_bilinear2d", "aten::upsample_bicubic2d",
                               "aten::_upsample_bilinear2d_aa", "aten::_upsample_bicubic2d_aa"});
  }
};

// One call: its arguments go to the host side, and its results come back.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const Traits& traits, Stack& stack)
      : op_(op), traits_(traits), stack_(stack), base_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    find_device();
    c10::impl::ExcludeDispatchKeyGuard below(above_kernels);
    for (size_t i = 0; i < op_.schema().arguments().size(); ++i) convert(op_.schema().arguments()[i], stack_[base_ + i]);
    if (traits_.floats_only) refuse_integers();
    bool waits = traits_.indexes ? index_needs_host_ : traits_.waits;
    if (waits) ask("wait_stream", {device().index(), current_stream[device().index()]});
    for (auto& [ours, host] : sides_.storages()) land_copies(block_of(*ours.unsafeGetStorageImpl()), device().index());
    Kernel kernel = describe(waits);
    for (auto& seen : tensors_) if (writes_shared(seen)) seen.before = seen.host.clone();
    compute(kernel);
    sides_.follow_resizes();
    for (auto& seen : tensors_) if (seen.written) sides_.mirror(seen.ours, seen.host);
    for (auto& seen : tensors_) if (seen.before.defined()) hold_back(seen);
    for (size_t i = base_; i < stack_.size(); ++i) stack_[i] = map_leaves(stack_[i], [&](auto& value) { return result(value); });
  }

 private:
  struct Seen { at::Tensor ours, host; bool written; at::Tensor before; };
  const c10::OperatorHandle& op_;
  const Traits& traits_;
  Stack& stack_;
  size_t base_;
  Relabeller sides_;
  c10::SmallVector<Seen, 6> tensors_;
  bool index_needs_host_ = false;

  static bool is_plain(const at::Tensor& tensor) { return tensor.layout() == c10::kStrided && !tensor.is_nested(); }

  Kernel describe(bool waits) {
    Kernel kernel{current_key(device().index()), 0, {}, !waits && !traits_.idle && traits_.key == DispatchKey::CPU};
    if (traits_.idle) return kernel;
    if (!std::all_of(tensors_.begin(), tensors_.end(), [](Seen& seen) { return is_plain(seen.host); })) {
      kernel.movable = false;
      for (auto& [ours, host] : sides_.storages()) kernel.spans.push_back(span_of(host, true));
      return kernel;
    }
    // A collective's schema does not say what it writes.
    for (auto& seen : tensors_) add_tensor(kernel, seen.host, seen.written || traits_.collective);
    if (!kernel.movable) return kernel;
    kernel.op = op_;
    for (size_t i = base_; i < stack_.size(); ++i) kernel.arguments.push_back(as_launched(stack_[i]));
    return kernel;
  }

  // A kernel takes a generator's state and a host scalar's value when it is launched.
  c10::IValue as_launched(const c10::IValue& argument) const {
    if (argument.isGenerator()) return argument.toGenerator().clone();
    if (!argument.isTensor()) return argument;
    const at::Tensor& tensor = argument.toTensor();
    bool on_card = std::any_of(tensors_.begin(), tensors_.end(), [&](const Seen& seen) { return seen.host.is_same(tensor); });
    return on_card || !tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  }

  bool writes_shared(const Seen& seen) const {
    return seen.written && !traits_.idle && is_plain(seen.host) && seen.host.numel() && is_shared(seen.host.storage());
  }

  // Other processes see a write only once it has been waited for.
  void hold_back(const Seen& seen) const {
    if (seen.host.sizes() != seen.before.sizes()) return;
    Stack stack{seen.ours, seen.before};
    call_python("devsafe_sim::hold_back", &stack);
  }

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

  void convert(const c10::Argument& argument, c10::IValue& slot) {
    if (slot.isDevice() && slot.toDevice().type() == device_type) {
      slot = c10::Device(c10::kCPU);
    } else if (slot.isBool() && argument.name() == "pin_memory") {
      TORCH_CHECK(!slot.toBool() || device_type == c10::kMPS, "Only dense CPU tensors can be pinned");
    } else if (slot.isStorage()) {
      TORCH_CHECK(slot.toStorage().device() == device(), "Attempted to set the storage of a tensor on device \"", device(),
                  "\" to a storage on different device \"", slot.toStorage().device(), "\". The devices must match.");
      slot = sides_.to_host(slot.toStorage());
    } else if (slot.isGenerator() || (slot.isNone() && argument.name() == "generator")) {
      at::Generator generator = slot.isNone() ? default_generators[device().index()] : slot.toGenerator();
      TORCH_CHECK(generator.device().type() == device_type, "Expected a '", device_type,
                  "' device type for generator but found '", generator.device().type(), "'");
      slot = generator.get<Generator>()->sequence->host();
    } else if (slot.isTensor() || slot.isList()) {
      bool is_index = traits_.indexes && argument.name() == "indices";
      slot = map_leaves(slot, [&](const c10::IValue& value) -> c10::IValue {
        return value.isTensor() && value.toTensor().defined() ? convert(argument, value.toTensor(), is_index) : value;
      });
    }
  }

  at::Tensor convert(const c10::Argument& argument, const at::Tensor& tensor, bool is_index) {
    bool written = argument.alias_info() ? argument.alias_info()->isWrite() : argument.name().starts_with("running_");
    // A host index is uploaded by a blocking copy, and the host must learn how many entries a mask selects.
    if (is_index) index_needs_host_ |= tensor.is_cpu() || tensor.scalar_type() == c10::kBool;
    if (tensor.device() != device()) {
      TORCH_CHECK(!traits_.indexes || written || argument.name() != "self",
                  "indices should be either on cpu or on the same device as the indexed tensor (", tensor.device(), ")");
      bool host_by_design = is_index || among(argument.name(), {"input_lengths", "target_lengths", "cpu_nested_shape_example"});
      if (!tensor.is_cpu() || !(host_by_design || (tensor.dim() == 0 && !written && takes_host_scalar(argument, tensor)))) refuse_mixture(argument, tensor);
      return tensor;
    }
    for (auto& seen : tensors_) {
      if (seen.ours.is_same(tensor)) return seen.written |= written, seen.host;
    }
    at::Tensor host = sides_.to_host(tensor);
    if (tensor.requires_grad()) host.set_requires_grad(true);  // some kernels save less for backward without it
    return tensors_.emplace_back(Seen{tensor, std::move(host), written}).host;
  }

  bool takes_host_scalar(const c10::Argument& argument, const at::Tensor& scalar) const {
    if (traits_.checked && !scalar.unsafeGetTensorImpl()->is_wrapped_number()) return false;
    const std::string& name = op_.operator_name().name;
    return argument.name() != "index" && !name.ends_with("_loss") && !among(name, {"aten::clamp", "aten::clamp_"});
  }

  void refuse_integers() const {
    // Dtypes that differ are left to the CPU's kernel, which reports that first.
    c10::ScalarType dtype = tensors_[0].host.scalar_type();
    auto alike = [&](const Seen& seen) { return seen.written || (seen.host.scalar_type() == dtype && seen.host.numel()); };
    if (!c10::isIntegralType(dtype, true) || !std::all_of(tensors_.begin(), tensors_.end(), alike)) return;
    std::string name = op_.operator_name().name.substr(std::size("aten::") - 1);
    if (name == "mm") name = "addmm";
    if (name == "bmm") name = "baddbmm";
    TORCH_CHECK_NOT_IMPLEMENTED(false, '"', name, "_cuda\" not implemented for '", dtype, "'");
  }

  void refuse_mixture(const c10::Argument& argument, const at::Tensor& stray) {
    const char* expected = "Expected all tensors to be on the same device, but ";
    const std::string& name = op_.operator_name().name;
    bool elementwise = op_.hasTag(at::Tag::pointwise) || name.ends_with("_loss") || name.ends_with("_put_impl_");
    TORCH_CHECK(!elementwise, expected, "found at least two devices, ", device(), " and ", stray.device(), "!");
    TORCH_CHECK(false, expected, "got ", argument.name(), " is on ", stray.device(), ", different from other tensors on ",
                device(), " (when checking argument in method ", name, ")");
  }

  void compute(Kernel& kernel) {
    auto dispatch = [&] { op_.redispatchBoxed(DispatchKeySet(traits_.key), &stack_); };
    try {
      if (traits_.collective) {
        backlog.run(kernel, [] {});  // it may block, and so must not hold the backlog's lock
        return dispatch();
      }
      backlog.run(kernel, [&] { dispatch(), add_results(kernel); });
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

  void add_results(Kernel& kernel) {
    for (auto& [ours, host] : sides_.storages()) {
      if (ours.nbytes() == host.nbytes()) continue;
      // The kernel has moved the bytes, so those that used the old place can no longer be undone.
      char* old = static_cast<char*>(ours.mutable_data());
      kernel.spans.append({{old, old + ours.nbytes(), true}, span_of(host, true)});
      kernel.movable = false;
    }
    if (!kernel.movable) return;
    for (size_t i = base_; i < stack_.size(); ++i) each_tensor(stack_[i], [&](auto& result) { kernel.movable &= is_plain(result); });
    if (!kernel.movable) return;
    kernel.results = kernel.fresh_results(stack_, base_);
    for (auto& result : kernel.results) kernel.spans.push_back(span_of(result, true)), kernel.weight += result.nbytes();
  }

  c10::IValue result(const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    for (auto& seen : tensors_) if (seen.host.is_same(value.toTensor())) return seen.ours;
    const at::Tensor& host = value.toTensor();
    TORCH_CHECK_TYPE(device_type != c10::kMPS || c10::toRealValueType(host.scalar_type()) != c10::kDouble,
                     "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
                     "Please use float32 instead.");
    if (is_plain(host) && !sides_.knows(host.storage())) reuse_freed(host.storage(), device().index(), !traits_.idle);
    return sides_.to_device(host);
  }
};

struct OnHost final : c10::OperatorKernel {
  Traits traits;
  OnHost(const c10::OperatorHandle& op, DispatchKey key) : traits(op, key) {}
  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) { Call(op, traits, *stack).run(); }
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
  if (to.device() == from.device()) return Call(op, traits, *stack).run();
  usable(to.is_cpu() ? from.device() : to.device());
  call_python("devsafe_sim::transfer", stack);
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
  Call(op, traits, *stack).run();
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
  if (c10::dispatchKeyToDeviceType(c10::toRuntimePerBackendFunctionalityKey(DispatchKey::Dense, keys.highestBackendKey())) != device_type ||
      among(group.toCustomClass<c10d::ProcessGroup>()->getBackend(device_type)->getBackendName(), {"nccl", "hccl"})) {
    return op.redispatchBoxed(keys, stack);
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
