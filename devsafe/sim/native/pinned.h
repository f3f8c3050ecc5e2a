// Pinned memory, which is recycled.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/llvmMathExtras.h>

#include "memory.h"

namespace sim {

// Like torch's: power-of-two blocks, the last one freed is the next one given, and its bytes are not cleared.
struct PinnedAllocator final : at::HostAllocator {
  std::mutex mutex;
  std::map<const char*, size_t> sizes;
  std::map<size_t, std::vector<void*>> spare;
  size_t total = 0, limit = SIZE_MAX;

  c10::DataPtr allocate(size_t nbytes) override;

  // Pins memory that the program has allocated, or unpins it given no size. False if that would pass the limit.
  bool mark(void* address, size_t nbytes) {
    std::lock_guard lock(mutex);
    if (total + nbytes > limit) return false;
    auto* start = static_cast<char*>(address);
    total += nbytes - std::exchange(sizes[start], nbytes);
    if (!nbytes) sizes.erase(start);
    return true;
  }

  void empty_cache() override {
    std::lock_guard lock(mutex);
    for (auto& [size, addresses] : std::exchange(spare, {})) {
      for (void* address : addresses) total -= size, sizes.erase(static_cast<char*>(address)), c10::free_cpu(address);
    }
  }

  bool holds(const void* address) {
    if (forked) return false;  // a thread of the parent may have held the mutex
    std::lock_guard lock(mutex);
    auto found = sizes.upper_bound(static_cast<const char*>(address));
    return found != sizes.begin() && (--found, address < found->first + found->second);
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
  bool record_event(void*, void*, c10::Stream) override { return true; }  // an unfinished copy holds its block
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};
inline auto& pinned = *new PinnedAllocator;

inline c10::DataPtr PinnedAllocator::allocate(size_t nbytes) {
  if (!nbytes) return {nullptr, c10::kCPU};
  size_t size = c10::llvm::PowerOf2Ceil(nbytes);
  if (!forked && std::none_of(usage, usage + kMaxCards, std::mem_fn(&Usage::contexts))) with_context(device_type);
  std::unique_lock lock(mutex);
  if (spare[size].empty()) {
    if (total + size > limit) lock.unlock(), ask("refuse_pinning", {int64_t(size)});
    total += size;
    spare[size].push_back(std::memset(c10::alloc_cpu(size), 0, size));
    sizes[static_cast<char*>(spare[size].back())] = size;
  }
  void* address = spare[size].back();
  spare[size].pop_back();
  auto recycle = [](void* block) {
    if (forked) return;
    std::lock_guard lock(pinned.mutex);
    pinned.spare[pinned.sizes[static_cast<char*>(block)]].push_back(block);
  };
  return {address, address, recycle, c10::kCPU};
}

}  // namespace sim
