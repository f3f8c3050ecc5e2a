// Lets a kernel overtake those of other streams that nothing has ordered before it, as on a card.
//
// A kernel must run when it is launched, since its caller needs the shapes of its results. So the backlog keeps
// the kernels that the host has not waited for, with the bytes that they overwrote. When a new kernel races with
// some of them, those are undone, the new one runs, and they are run again. A program with no race never gets there.
#pragma once

#include <ATen/core/Generator.h>

#include <list>
#include <random>
#include <string_view>

#include "state.h"

namespace sim {

// For each stream, the tick up to which its work is meant.
using Clock = std::map<StreamKey, int64_t>;

// Bytes of host memory that a kernel uses, from the first element of a tensor to its last.
struct Span {
  char *begin, *end;
  bool written;
  bool shared = false;  // with other processes

  bool conflicts(const Span& other) const { return (written || other.written) && begin < other.end && other.begin < end; }
  std::string_view bytes() const { return {begin, size_t(end - begin)}; }
};

// The storages among the values from `first` on that are not those of an argument.
inline std::vector<c10::Storage> fresh_results(const torch::jit::Stack& arguments, const torch::jit::Stack& stack, size_t first) {
  std::vector<c10::Storage> known, fresh;
  for (const auto& value : arguments) each_tensor(value, [&](const at::Tensor& tensor) { known.push_back(tensor.storage()); });
  for (size_t i = first; i < stack.size(); ++i) {
    each_tensor(stack[i], [&](const at::Tensor& tensor) {
      auto same = [&](const c10::Storage& other) { return other.is_alias_of(tensor.storage()); };
      if (tensor.has_storage() && tensor.storage().nbytes() && std::none_of(known.begin(), known.end(), same)) {
        known.push_back(tensor.storage());
        fresh.push_back(tensor.storage());
      }
    });
  }
  return fresh;
}

// A call of a CPU kernel that can be made again, with its results going where they went before.
struct Step {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<c10::Storage> results;

  void run() const {
    c10::impl::ExcludeDispatchKeyGuard below(above_kernels);
    torch::jit::Stack stack = arguments;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    std::vector<c10::Storage> fresh = fresh_results(arguments, stack, 0);
    for (size_t i = 0; i < std::min(fresh.size(), results.size()); ++i) {
      std::memcpy(results[i].mutable_data(), fresh[i].data(), std::min(fresh[i].nbytes(), results[i].nbytes()));
    }
  }
};

struct Kernel {
  StreamKey stream;
  int64_t tick = 0;  // its place in the order of launch; given beforehand to a copy that lands late
  c10::SmallVector<Span, 6> spans;
  // False once its effect cannot be taken back: the host or another process has seen it, or it has lost a race.
  bool movable = true;
  bool sleeps = false;
  std::shared_ptr<const Clock> follows;  // the work of other streams that it waits for
  int missed_waits = 0;
  size_t weight = 0;  // the host memory that it keeps alive

  std::optional<Step> step;
  std::vector<Step> replayed;  // a graph has many, whose results are among its spans
  std::vector<std::pair<char*, std::string>> overwritten;
  size_t shared_digest = 0;

  bool within(const Clock& clock) const {
    for (StreamKey key : {stream, every_stream(stream)}) {
      if (auto found = clock.find(key); found != clock.end() && tick <= found->second) return true;
    }
    return false;
  }

  bool precedes(const Kernel& later) const { return stream == later.stream || (later.follows && within(*later.follows)); }

  bool conflicts(const Kernel& other) const {
    for (const Span& span : spans) {
      for (const Span& theirs : other.spans) if (span.conflicts(theirs)) return true;
    }
    return false;
  }

  size_t digest_of_shared() const {
    size_t digest = 0;
    for (const Span& span : spans) if (span.shared) digest = digest * 31 + std::hash<std::string_view>()(span.bytes());
    return digest;
  }

  void remember() {
    for (const Span& span : spans) if (span.written) overwritten.emplace_back(span.begin, span.bytes());
    shared_digest = digest_of_shared();
  }

  void undo() {
    for (auto& [address, bytes] : overwritten) std::memcpy(address, bytes.data(), bytes.size());
    if (!step) return;
    for (auto& result : step->results) std::memset(result.mutable_data(), 0, result.nbytes());
  }

  void redo() {
    movable = false;
    try {
      if (step) step->run();
      for (const Step& each : replayed) each.run();
    } catch (const std::exception&) {
      // The race gave it input that it cannot take, so its results stay unwritten.
    }
  }
};

class Backlog {
 public:
  std::recursive_mutex mutex;  // held while any kernel runs
  std::atomic<int64_t> ticks{0};
  std::atomic<bool> several_streams{false};

  void configure(double late, uint64_t seed) { late_ = late, random_.seed(seed); }

  // Until a second stream exists only the latest small kernels are kept, which costs next to nothing.
  size_t max_weight() const { return several_streams ? 256 << 20 : 1 << 20; }
  size_t max_length() const { return several_streams ? 512 : 32; }

  // `compute` does the kernel's work, and may add to its spans and results.
  template <class Compute>
  void run(Kernel& kernel, const Compute& compute) {
    Kernels dropped;  // freeing a tensor may need Python's lock, so that comes after ours is released
    std::lock_guard lock(mutex);
    if (!kernel.tick) kernel.tick = ++ticks;
    kernel.follows = followed_[kernel.stream];
    auto [place, overtaken] = overtake(kernel);
    if (!overtaken.empty() || std::uniform_real_distribution()(random_) >= late_) kernel.movable = false;
    if (kernel.movable) kernel.remember();
    try {
      compute();
    } catch (...) {
      for (Kernel* other : overtaken) other->redo();
      throw;
    }
    for (Kernel* other : overtaken) other->redo();
    if (kernel.spans.empty() && !kernel.sleeps) return;
    // The caller frees what a kernel that cannot move was holding.
    Kernel& kept = *kernels_.insert(place, {kernel.stream, kernel.tick, kernel.spans, false, kernel.sleeps, kernel.follows});
    if (kernel.movable && kernel.weight <= max_weight()) kept = std::move(kernel);
    weight_ += kept.weight;
    while (weight_ > max_weight() || kernels_.size() > max_length()) drop(kernels_.begin(), dropped);
  }

  void follow(StreamKey stream, const Clock& clock) {
    std::lock_guard lock(mutex);
    Clock merged = followed_[stream] ? *followed_[stream] : Clock();
    for (auto [other, tick] : clock) merged[other] = std::max(merged[other], tick);
    followed_[stream] = std::make_shared<const Clock>(std::move(merged));
  }

  // The host begins to wait. A kernel that was to read shared memory does so now, after other processes' writes.
  void catch_up(const Clock& clock) {
    std::lock_guard lock(mutex);
    Kernel others{kNoStream, INT64_MAX};
    for (Kernel& kernel : kernels_) {
      if (!kernel.movable || !kernel.within(clock) || kernel.digest_of_shared() == kernel.shared_digest) continue;
      for (const Span& span : kernel.spans) if (span.shared) others.spans.push_back({span.begin, span.end, true});
    }
    for (Kernel* kernel : overtake(others).undone) kernel->redo();
  }

  // Other processes may now take it that this one has read their memory.
  void settle_shared() {
    std::lock_guard lock(mutex);
    for (Kernel& kernel : kernels_) {
      for (const Span& span : kernel.spans) if (span.shared) kernel.movable = false;
    }
  }

  // The host has waited. No stream lags for ever: one that is passed twice catches up, unless it sleeps.
  void finish(const Clock& clock) {
    Kernels dropped;
    std::lock_guard lock(mutex);
    std::vector<Kernel*> done;
    for (auto end = kernels_.end(); end != kernels_.begin();) {
      auto kernel = std::prev(end);
      if (kernel->within(clock) || leads_to_any(*kernel, done)) {
        done.push_back(&*kernel);
        drop(kernel, dropped);
      } else {
        kernel->missed_waits += !done.empty();
        end = kernel;
      }
    }
    while (!kernels_.empty() && kernels_.front().missed_waits >= 2 && !kernels_.front().sleeps) drop(kernels_.begin(), dropped);
  }

  // Whether a write to `span` on `stream` could overtake a kernel.
  bool races(StreamKey stream, Span span) {
    std::lock_guard lock(mutex);
    Kernel writer{stream, INT64_MAX, {span}};
    writer.follows = followed_[stream];
    auto racing = [&](Kernel& other) { return other.movable && !other.precedes(writer) && other.conflicts(writer); };
    return std::any_of(kernels_.begin(), kernels_.end(), racing);
  }

 private:
  using Kernels = std::list<Kernel>;
  Kernels kernels_;  // in an order in which a card could have run them, to leave memory as it is now
  size_t weight_ = 0;
  std::map<StreamKey, std::shared_ptr<const Clock>> followed_;
  double late_ = 1;
  std::mt19937_64 random_;

  void drop(Kernels::iterator kernel, Kernels& dropped) {
    weight_ -= kernel->weight;
    dropped.splice(dropped.end(), kernels_, kernel);
  }

  struct Opening {
    Kernels::iterator place;
    std::vector<Kernel*> undone;  // for the caller to redo
  };

  // Finds `kernel` a place ahead of those that it races with, and undoes the ones whose results it changes.
  Opening overtake(const Kernel& kernel) {
    auto races = [&](Kernel& other) { return other.stream != kernel.stream && other.conflicts(kernel) && !other.precedes(kernel); };
    if (std::none_of(kernels_.begin(), kernels_.end(), races)) return {kernels_.end()};

    // A kernel whose result is fixed may still be put later, so long as that result would be the same.
    std::vector<Kernel*> fixed, ahead;
    std::list<Kernels::iterator> free;
    for (auto other = kernels_.end(); other != kernels_.begin();) {
      --other;
      bool is_fixed = !other->movable || other->tick > kernel.tick || any_conflict(fixed, *other);
      if (is_fixed) fixed.push_back(&*other);
      if (other->precedes(kernel) || (is_fixed && other->conflicts(kernel)) || leads_to_any(*other, ahead)) ahead.push_back(&*other);
      else free.push_front(other);
    }

    Opening opening{kernels_.end()};
    std::vector<Kernel*> behind;
    for (auto other : free) {
      bool changes = other->conflicts(kernel) || any_conflict(opening.undone, *other);
      auto leads_here = [&](Kernel* earlier) { return leads_to(*earlier, *other); };
      if (!changes && std::none_of(behind.begin(), behind.end(), leads_here)) continue;
      if (changes) opening.undone.push_back(&*other);
      if (behind.empty()) opening.place = other;
      behind.push_back(&*other);
      kernels_.splice(kernels_.end(), kernels_, other);
    }
    for (auto other = opening.undone.rbegin(); other != opening.undone.rend(); ++other) (*other)->undo();
    return opening;
  }

  // Whether two kernels of the list must keep their order.
  static bool leads_to(const Kernel& earlier, const Kernel& later) { return earlier.precedes(later) || earlier.conflicts(later); }

  static bool leads_to_any(const Kernel& kernel, const std::vector<Kernel*>& later) {
    return std::any_of(later.begin(), later.end(), [&](Kernel* other) { return leads_to(kernel, *other); });
  }

  static bool any_conflict(const std::vector<Kernel*>& kernels, const Kernel& kernel) {
    return std::any_of(kernels.begin(), kernels.end(), [&](Kernel* other) { return other->conflicts(kernel); });
  }
};
inline auto& backlog = *new Backlog;

}  // namespace sim
