// Runs a device operator with its CPU kernel, after the checks and waits that a real backend makes.
#pragma once

#include <unordered_set>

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
  bool takes_pointers;  // a Triton kernel, which reaches pinned memory and other cards
  bool floats_only;  // the CPU's kernel takes integers too, and CUDA's does not

  Traits(const c10::OperatorHandle& op, DispatchKey key) : key(key) {
    const std::string& name = op.operator_name().name;
    collective = name.starts_with("c10d::");
    waits = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) || collective ||
            among(name, {"aten::_linalg_eigh", "aten::_linalg_svd", "aten::linalg_eig", "aten::_linalg_eigvals", "aten::linalg_eigvals"}) ||
            (name == "aten::normal" && op.operator_name().overload_name.find("_Tensor") != std::string::npos);  // it checks `std`
    takes_pointers = name == "devsafe_sim::triton_kernel";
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

// Batch norm's schema does not say that it updates its statistics.
inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() ? argument.alias_info()->isWrite() : argument.name().starts_with("running_");
}

inline bool is_plain(const at::Tensor& tensor) { return tensor.layout() == c10::kStrided && !tensor.is_nested(); }

// One call: its arguments go to the host side, and its results come back.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const Traits& traits, Stack& stack)
      : op_(op), traits_(traits), stack_(stack), base_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    find_device();
    c10::impl::ExcludeDispatchKeyGuard below(above_kernels);
    convert_arguments();
    if (traits_.floats_only) refuse_integers();
    bool waits = traits_.indexes ? index_needs_host_ : traits_.waits && !size_given_;
    if (waits) ask("wait_stream", {device().index(), current_stream[device().index()]});
    land_late_copies();
    Kernel kernel = describe(waits);
    for (auto& seen : tensors_) if (writes_shared(seen)) seen.before = seen.host.clone();
    compute(kernel);
    sides_.follow_resizes(!traits_.idle);
    for (auto& seen : tensors_) if (seen.written) sides_.mirror(seen.ours, seen.host);
    for (auto& seen : tensors_) if (seen.before.defined()) hold_back(seen);
    for (size_t i = base_; i < stack_.size(); ++i) stack_[i] = map_leaves(stack_[i], [&](auto& value) { return result(value); });
  }

  // Makes the call a step of a graph's replay, with these storages for its results.
  void add_to(Kernel& replay, const std::vector<c10::Storage>& results) {
    find_device();
    convert_arguments();
    Step step{op_, stack_};
    for (auto& seen : tensors_) add_tensor(replay, seen.host, seen.written);
    for (auto& result : results) replay.spans.push_back(span_of(step.results.emplace_back(sides_.to_host(result)), true));
    land_late_copies();
    replay.replayed.push_back(std::move(step));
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
  bool size_given_ = false;  // so the host need not learn it

  void convert_arguments() {
    for (size_t i = 0; i < op_.schema().arguments().size(); ++i) convert(op_.schema().arguments()[i], stack_[base_ + i]);
  }

  void land_late_copies() const {
    for (auto& [ours, host] : sides_.storages()) land_copies(block_of(*ours.unsafeGetStorageImpl()), device().index());
  }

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
    kernel.step = Step{op_};
    for (size_t i = base_; i < stack_.size(); ++i) kernel.step->arguments.push_back(as_launched(stack_[i]));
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
    thread_has_context = true;
  }

  void convert(const c10::Argument& argument, c10::IValue& slot) {
    if (slot.isDevice() && slot.toDevice().type() == device_type) {
      slot = c10::Device(c10::kCPU);
    } else if (slot.isInt() && traits_.waits && argument.name() == "output_size") {
      size_given_ = true;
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
    bool written = is_written(argument);
    // A host index is uploaded by a blocking copy, and the host must learn how many entries a mask selects.
    if (is_index) index_needs_host_ |= tensor.is_cpu() || tensor.scalar_type() == c10::kBool;
    if (tensor.device() != device()) {
      if (traits_.takes_pointers) return tensor;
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
        if (int64_t nbytes = std::atoll(size + asked.size()); nbytes > ledger.capacity) ask("out_of_memory", {device().index(), nbytes});
      }
      sides_.follow_resizes(true);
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
    kernel.step->results = fresh_results(kernel.step->arguments, stack_, base_);
    for (auto& result : kernel.step->results) kernel.spans.push_back(span_of(result, true)), kernel.weight += result.nbytes();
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

}  // namespace sim
