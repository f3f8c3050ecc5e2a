// CUDA graphs. A capture notes each operator with the addresses of its tensors, and a replay runs them again there.
//
// A real capture computes nothing. This one has to, for the shapes of the results, so at its end it puts back what was
// overwritten and spoils what was made.
#pragma once

#include <c10/util/ScopeExit.h>

#include <set>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "call.h"

namespace sim {

class Graph;
inline thread_local Graph* capturing = nullptr;

class Graph {
 public:
  // Begins the capture.
  Graph(c10::DeviceIndex index, int64_t pool) : index_(index), pool_(pool) {
    std::lock_guard lock(blocks_mutex);
    ++cache.graphs_by_pool[pool];
    for (Block* block : blocks) if (block->pool == pool) older_.emplace(block, block->self);
    capturing = this, current_pool = pool;
  }

  ~Graph() {
    if (capturing == this) stop_capturing();
    std::lock_guard lock(blocks_mutex);
    if (--cache.graphs_by_pool[pool_]) return;
    cache.graphs_by_pool.erase(pool_);
    freed.erase(pool_);
  }

  static void stop_capturing() { capturing = nullptr, current_pool = 0; }

  // Runs a call and keeps it. It has `traits` if a CPU kernel does its work, and otherwise `keys` to dispatch it with.
  template <class Run>
  void record(const c10::OperatorHandle& op, const Traits* traits, DispatchKeySet keys, Stack& stack, const Run& run) {
    c10::impl::ExcludeDispatchKeyGuard below(above_kernels);
    const auto& parameters = op.schema().arguments();
    size_t base = stack.size() - parameters.size();
    Stack given(stack.begin() + base, stack.end());
    bool idle = traits && traits->idle;
    for (size_t i = 0; i < given.size() && !idle; ++i) {
      // A collective's schema does not say what it writes.
      if (is_written(parameters[i]) || op.schema().name().starts_with("c10d::")) each_tensor(given[i], [&](auto& tensor) { keep_bytes(tensor); });
      if (parameters[i].name() == "generator") given[i] = keep_state(given[i]);
    }
    {
      capturing = nullptr;  // what the call does inside, it will do again by itself
      auto resume = c10::make_scope_exit([&] { capturing = this; });
      run();
    }
    Node node{op, traits ? std::optional(*traits) : std::nullopt, keys};
    for (size_t i = base; i < stack.size(); ++i) each_tensor(stack[i], [&](auto& tensor) { by_address(tensor); });
    for (auto& result : fresh_results(given, stack, base)) node.results.push_back(by_address(result));
    if (idle) return;
    for (auto& value : given) {
      node.arguments.push_back(map_leaves(value, [&](const c10::IValue& leaf) -> c10::IValue {
        return leaf.isTensor() && leaf.toTensor().defined() ? by_address(leaf.toTensor()) : leaf;
      }));
    }
    nodes_.push_back(std::move(node));
  }

  // Called once the captured work has finished.
  void take_back() {
    std::lock_guard lock(backlog.mutex);
    for (auto kept = overwritten_.rbegin(); kept != overwritten_.rend(); ++kept) {
      std::memcpy(kept->address, kept->bytes.data(), kept->bytes.size());
    }
    // NaN in every float type. Integers get zeros, since a later capture may use them as indices.
    for (auto* storage : made_) std::memset(storage->mutable_data(), integers_.contains(storage) ? 0 : 0xFF, storage->nbytes());
    for (auto& [sequence, place] : states_) sequence->go_to(place);
    overwritten_.clear(), kept_.clear(), older_.clear(), made_.clear(), integers_.clear(), states_.clear();
  }

  // All is one kernel, but for copies and collectives, which divide it.
  void replay() const {
    c10::impl::ExcludeDispatchKeyGuard below(above_kernels);
    Kernel kernel{current_key(index_)};
    for (const Node& node : nodes_) {
      Stack stack = node.arguments;
      if (node.traits) {
        Call(node.op, *node.traits, stack).add_to(kernel, node.results);
        continue;
      }
      launch(std::exchange(kernel, Kernel{current_key(index_)}));
      node.op.redispatchBoxed(node.keys, &stack);
      for (auto& result : stack) {
        if (result.isCustomClass()) result.toCustomClass<c10d::Work>()->wait();
      }
    }
    launch(std::move(kernel));
  }

 private:
  struct Node {
    c10::OperatorHandle op;
    std::optional<Traits> traits;
    DispatchKeySet keys;
    Stack arguments;
    std::vector<c10::Storage> results;
  };
  struct Overwritten {
    c10::Storage storage;
    char* address;
    std::string bytes;
  };

  c10::DeviceIndex index_;
  int64_t pool_;
  std::vector<Node> nodes_;
  std::map<Block*, c10::Storage> storages_;
  // These last until the capture is taken back.
  std::vector<Overwritten> overwritten_;
  std::set<std::pair<char*, char*>> kept_;
  std::map<Block*, std::shared_ptr<Block>> older_;  // what other graphs have made in the pool
  std::set<c10::StorageImpl*> made_, integers_;
  std::map<std::shared_ptr<Sequence>, Sequence::Place> states_;

  // The same memory, in a storage that does not own it.
  c10::Storage by_address(const c10::Storage& storage) {
    Block* block = block_of(*storage.unsafeGetStorageImpl());
    if (!block) return storage;
    if (!storages_.contains(block)) {
      c10::DataPtr address(storage.mutable_data(), new Captured(block), &Captured::destroy, storage.device());
      storages_[block] = c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(address));
      if (block->pool == pool_ && !older_.contains(block)) made_.insert(storages_[block].unsafeGetStorageImpl());
    }
    return storages_[block];
  }

  at::Tensor by_address(const at::Tensor& tensor) {
    TORCH_CHECK_NOT_IMPLEMENTED(is_plain(tensor), "Sparse and nested tensors in a CUDA graph cannot be simulated by devsafe. "
                                                  "Use dense tensors, or run this on real hardware.");
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number() || tensor._is_zerotensor()) return tensor;
    // What a kernel takes from pageable memory, such as a scalar, is among its arguments, so the graph has the value.
    if (tensor.is_cpu() && !pinned.holds(tensor.storage().data())) return tensor.clone();
    at::Tensor same = empty_tensor_on(by_address(tensor.storage()), tensor.dtype());
    same.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    same._set_conj(tensor.is_conj());
    same._set_neg(tensor.is_neg());
    if (tensor.requires_grad()) same.set_requires_grad(true);
    if (c10::isIntegralType(tensor.scalar_type(), true)) integers_.insert(same.storage().unsafeGetStorageImpl());
    return same;
  }

  void keep_bytes(const at::Tensor& tensor) {
    at::Tensor written = by_address(tensor);
    if (made_.contains(written.storage().unsafeGetStorageImpl())) return;
    Kernel extent;
    add_tensor(extent, written, true);
    for (const Span& span : extent.spans) {
      if (kept_.emplace(span.begin, span.end).second) overwritten_.push_back({written.storage(), span.begin, std::string(span.bytes())});
    }
  }

  // A generator that goes on drawing from the same sequence, though the program's own is given another.
  c10::IValue keep_state(const c10::IValue& argument) {
    at::Generator generator = argument.isNone() ? default_generators[index_] : argument.toGenerator();
    if (generator.device().type() != device_type) return argument;
    auto sequence = generator.get<Generator>()->sequence;
    states_.emplace(sequence, sequence->place());
    return at::make_generator<Generator>(index_, sequence);
  }

  static void launch(Kernel kernel) {
    if (kernel.replayed.empty()) return;
    auto order = [](const Span& span) { return std::tuple(span.begin, span.end, span.written); };
    auto& spans = kernel.spans;
    std::sort(spans.begin(), spans.end(), [&](auto& a, auto& b) { return order(a) < order(b); });
    spans.erase(std::unique(spans.begin(), spans.end(), [&](auto& a, auto& b) { return order(a) == order(b); }), spans.end());
    kernel.weight = 0;
    for (const Span& span : spans) kernel.weight += span.bytes().size();
    auto writes_shared = [](const Span& span) { return span.written && span.shared; };
    kernel.movable = kernel.weight <= backlog.max_weight() && std::none_of(spans.begin(), spans.end(), writes_shared);

    // If it has to run again, it draws the same numbers.
    std::vector<Step> steps = kernel.replayed;
    std::map<c10::GeneratorImpl*, at::Generator> as_launched;
    for (Step& step : kernel.replayed) {
      for (c10::IValue& value : step.arguments) {
        if (!value.isGenerator()) continue;
        at::Generator generator = value.toGenerator();
        value = as_launched.try_emplace(generator.unsafeGetGeneratorImpl(), generator.clone()).first->second;
      }
    }
    backlog.run(kernel, [&] {
      for (const Step& step : steps) step.run();
    });
  }
};

inline void run_on_host(const c10::OperatorHandle& op, const Traits& traits, Stack& stack) {
  auto run = [&] { Call(op, traits, stack).run(); };
  if (!capturing) return run();
  capturing->record(op, &traits, {}, stack, run);
}

// A copy across the bus, or a collective.
inline void run_in_python(const c10::OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
  auto run = [&] { op.redispatchBoxed(keys, &stack); };
  if (!capturing) return run();
  capturing->record(op, nullptr, keys, stack, run);
}

}  // namespace sim
