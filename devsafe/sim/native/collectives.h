// The torch.distributed backend that stands for NCCL or HCCL. It hands each call to nccl.Group.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "state.h"

namespace sim {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

// Calls the method of that name on the group, with the arguments that it takes.
inline std::vector<int64_t> tell_group(int64_t group, const std::string& method, torch::jit::Stack arguments = {}) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (auto& argument : arguments) list.push_back(std::move(argument));
  torch::jit::Stack stack{group, method, std::move(list)};
  call_python("devsafe_sim::tell_group", &stack);
  return stack[0].toIntVector();
}

// As with NCCL, the future is complete from the start, and waiting for either orders the current stream.
struct Work final : c10d::Work {
  int64_t group, serial;
  Tensors outputs;
  bool blocks_host;
  c10::Device device;
  c10::Event end{device_type};
  c10::intrusive_ptr<c10::ivalue::Future> future;

  // `ticket` is the card, the stream and the serial number of the call.
  Work(int64_t group, const std::vector<int64_t>& ticket, Tensors results, bool blocks_host)
      : group(group), serial(ticket[2]), outputs(std::move(results)), blocks_host(blocks_host), device(device_type, ticket[0]) {
    c10::Stream stream(c10::Stream::UNSAFE, device, ticket[1]);
    c10::StreamGuard on(stream);
    end.record(stream);
    future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
    future->markCompleted(outputs);
  }

  bool isCompleted() override { return end.query(); }
  bool isSuccess() const override { return true; }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
  uint64_t getSequencenumber() const override { return serial; }
  void blockCurrentStream() override { synchronize(); }

  void synchronize() override {
    end.block(c10::Stream(c10::Stream::UNSAFE, device, current_stream[device.index()]));
    c10d::Work::synchronize();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    bool blocking = tell_group(group, "wait", {serial, int64_t(timeout.count())})[0];
    if (blocks_host || blocking) end.synchronize();
    return true;
  }
};

// The overrides carry no `override`, so that a method which a release of torch lacks or has renamed is harmless.
struct Backend final : c10d::Backend {
  using Handle = c10::intrusive_ptr<c10d::Work>;
  std::string name;

  Backend(int rank, int size, std::string name) : c10d::Backend(rank, size), name(std::move(name)) {}

  const std::string getBackendName() const { return name; }
  bool supportsSplitting() const { return true; }
  bool supportsCoalescing() const { return true; }
  c10::intrusive_ptr<Options> getBackendOptions() { return c10::make_intrusive<Options>(name); }
  void setSequenceNumberForGroup() {}
  uint64_t getSequenceNumberForGroup() { return tell("sequence_number")[0]; }
  void setTimeout(std::chrono::milliseconds timeout) { tell("set_timeout", {int64_t(timeout.count())}); }
  void eagerConnectSingleDevice(at::Device device) { tell("connect", {int64_t(device.index())}); }
  c10d::ErrorType getError() { return tell("has_failed")[0] ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS; }
  void shutdown() { tell("shutdown"); }
  void abort() { tell("abort"); }
  void startCoalescing() { tell("start_coalescing"); }
  Handle endCoalescing() { return launch("end_coalescing", {}, {}); }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>&, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) {
    std::vector<int64_t> members(ranks.begin(), ranks.end());
    int64_t child = tell("split", {members, options->group_name, int64_t(options->timeout.count())})[0];
    return c10::intrusive_ptr<c10d::Backend>::reclaim_copy(reinterpret_cast<c10d::Backend*>(child));
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
    return launch("broadcast", tensors, {options.asyncOp, only(tensors), options.rootRank});
  }
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
    return launch("all_reduce", tensors, {options.asyncOp, only(tensors), reduction(options.reduceOp)});
  }
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) { return allreduce(tensors, options); }
  Handle allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
    return each(tensors, [&](size_t i) {
      return launch("all_reduce", tensors, {options.asyncOp, tensors[i], reduction(options.reduceOp)});
    });
  }
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
    return launch("reduce", tensors, {options.asyncOp, only(tensors), reduction(options.reduceOp), options.rootRank});
  }

  Handle allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
    return launch("all_gather", only(outputs), {options.asyncOp, only(outputs), only(inputs)});
  }
  Handle all_gather_single(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) {
    return launch("all_gather_into_tensor", {output}, {options.asyncOp, output, input});
  }
  Handle all_gather_single_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
    return each(outputs, [&](size_t i) { return launch("all_gather_into_tensor", outputs, {options.asyncOp, outputs[i], inputs.at(i)}); });
  }
  Handle gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
    Tensors gathered = outputs.empty() ? Tensors() : only(outputs);
    return launch("gather", gathered, {options.asyncOp, gathered, only(inputs), options.rootRank});
  }
  Handle scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
    return launch("scatter", outputs, {options.asyncOp, only(outputs), inputs.empty() ? Tensors() : only(inputs), options.rootRank});
  }

  Handle reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) {
    return launch("reduce_scatter", outputs, {options.asyncOp, only(outputs), only(inputs), reduction(options.reduceOp)});
  }
  Handle reduce_scatter_single(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& options) {
    return launch("reduce_scatter_tensor", {output}, {options.asyncOp, output, input, reduction(options.reduceOp)});
  }
  Handle reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
    return each(outputs, [&](size_t i) {
      return launch("reduce_scatter_tensor", outputs, {options.asyncOp, outputs[i], inputs.at(i), reduction(options.reduceOp)});
    });
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
    return launch("all_to_all", outputs, {options.asyncOp, outputs, inputs});
  }
  Handle all_to_all_single(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                           std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions& options) {
    return launch("all_to_all_single", {output}, {options.asyncOp, output, input, output_sizes, input_sizes});
  }

  Handle send(Tensors& tensors, int peer, int) { return launch("send", tensors, {true, only(tensors), peer}); }
  Handle recv(Tensors& tensors, int peer, int) { return launch("recv", tensors, {true, only(tensors), peer}); }
  Handle recvAnysource(Tensors&, int) { TORCH_CHECK_NOT_IMPLEMENTED(false, "ProcessGroupNCCL does not support recvAnysource"); }
  Handle barrier(const c10d::BarrierOptions& options) {
    return c10::make_intrusive<Work>(getID(), tell("barrier", {options.device_ids}), Tensors(), true);
  }

  // The names that these have in older releases.
  Handle _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) {
    return all_gather_single(output, input, options);
  }
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
    return all_gather_single_coalesced(outputs, inputs, options);
  }
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& options) {
    return reduce_scatter_single(output, input, options);
  }
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
    return reduce_scatter_single_coalesced(outputs, inputs, options);
  }
  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes, std::vector<int64_t>& input_sizes,
                       const c10d::AllToAllOptions& options) {
    return all_to_all_single(output, input, output_sizes, input_sizes, options);
  }

 private:
  std::vector<int64_t> tell(const char* method, torch::jit::Stack arguments = {}) { return tell_group(getID(), method, std::move(arguments)); }

  Handle launch(const char* method, Tensors outputs, torch::jit::Stack arguments) {
    RECORD_USER_SCOPE(name + ":" + profiler_name(method));
    if (auto bound = getBoundDeviceId()) tell("bind", {int64_t(bound->index())});
    return c10::make_intrusive<Work>(getID(), tell(method, std::move(arguments)), std::move(outputs), false);
  }

  static std::string profiler_name(std::string method) {
    if (method == "all_gather_into_tensor") return "_all_gather_base";
    if (method == "reduce_scatter_tensor") return "_reduce_scatter_base";
    return method == "all_to_all_single" ? "all_to_all" : method;
  }

  // The calls go to one stream, so the last one stands for all.
  template <class Launch>
  Handle each(const Tensors& tensors, const Launch& launch_one) {
    TORCH_CHECK_VALUE(!tensors.empty(), "Tensor list must be nonempty");
    Handle last;
    for (size_t i = 0; i < tensors.size(); ++i) last = launch_one(i);
    return last;
  }

  template <class Item>
  static const Item& only(const std::vector<Item>& items) {
    TORCH_CHECK_VALUE(items.size() == 1, "Expecting one tensor only but got multiple");
    return items[0];
  }

  // The operation's number, and the factor of PREMUL_SUM.
  static c10::IValue reduction(const c10d::ReduceOp& op) {
    double factor = 1;
    if (auto* given = static_cast<c10d::NCCLPreMulSumSupplement*>(op.supplement_.get())) {
      factor = given->tensor_factor.defined() ? given->tensor_factor.item<double>() : given->double_factor;
    }
    return c10::ivalue::Tuple::create(int64_t(op.op_), factor);
  }
};

// Python can take a backend only out of a process group.
inline int64_t new_backend(c10::intrusive_ptr<c10d::ProcessGroup> holder, std::string name) {
  auto backend = c10::make_intrusive<Backend>(holder->getRank(), holder->getSize(), std::move(name));
  holder->setBackend(device_type, c10d::ProcessGroup::CUSTOM, backend);
  return backend->getID();
}

}  // namespace sim
