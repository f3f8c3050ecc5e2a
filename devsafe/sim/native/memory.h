// Device memory is host memory with a label and a charge against the card. Pinned memory is recycled.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/llvmMathExtras.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <list>
#include <map>

#include "state.h"

namespace sim {

// The table that all processes share. A process writes only its own slot, so a kill cannot corrupt it.
struct Ledger {
  int fd, slot;
  int64_t *held, *peaks, capacity;

  bool alive(int other) const {
    struct flock probe = {};
    probe.l_type = F_WRLCK, probe.l_start = other, probe.l_len = 1;
    return other == slot || (fcntl(fd, F_GETLK, &probe) == 0 && probe.l_type != F_UNLCK);
  }

  int64_t total(int64_t card, bool living_only) const {
    int64_t sum = 0;
    for (int other = 0; other < kSlots; ++other) {
      int64_t nbytes = held[card * kSlots + other];
      if (!living_only || (nbytes && alive(other))) sum += nbytes;
    }
    return sum;
  }

  void add(int64_t card, int64_t nbytes) { __atomic_fetch_add(&held[card * kSlots + slot], nbytes, __ATOMIC_SEQ_CST); }

  bool take(int64_t card, int64_t nbytes) {
    add(card, nbytes);
    int64_t peak = peaks[card];
    if (total(card, false) <= peak) return true;  // the usual case needs no system call
    int64_t now = total(card, true);
    if (now > capacity) return add(card, -nbytes), false;
    while (now > peak && !__atomic_compare_exchange_n(&peaks[card], &peak, now, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
    return true;
  }
};
inline Ledger ledger;

struct Usage {  // Usage in driver.py
  int64_t bytes = 0, peak = 0, blocks = 0, allocated_bytes = 0, allocated_blocks = 0, limit = INT64_MAX, contexts = 0, peak_blocks = 0;
};
inline Usage usage[kMaxCards];

inline c10::Device with_context(c10::Device device) {
  device = usable(device);
  if (!usage[device.index()].contexts) ask("make_context", {device.index()});
  return device;
}

constexpr int64_t kPrivate = -1, kForeign = -2;

struct Block {
  c10::Storage host;
  c10::DeviceIndex index;
  int64_t card, charge;
  StreamKey home;  // the stream that may reuse it once it is freed
  int64_t export_offset = kPrivate;
  std::atomic<bool> awaits_copy{false};  // a late copy or a collective has yet to use it
  bool lent = false;                     // another stream has used it
  bool recorded = false;                 // by record_stream
  c10::DataPtr before_export;  // another thread may still be reading it
  std::list<Block*>::iterator place;
};

// Never destroyed: tensors may outlive static destructors.
inline auto& blocks = *new std::list<Block*>;
inline auto& blocks_mutex = *new std::mutex;

// Memory that is back with its own stream, while another stream may still use it.
struct Freed {
  c10::Storage host;
  StreamKey home;
  size_t taken = 0;
};
inline auto& freed = *new std::list<Freed>;
inline std::atomic<bool> any_freed{false};

inline void tell_profiler(const Block& block, int64_t change) {
  if (!change || !c10::memoryProfilingEnabled()) return;
  int64_t total = usage[block.index].bytes + change;
  c10::reportMemoryUsageToProfiler(block.host.mutable_data(), change, total, total, {device_type, block.index});
}

inline void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (forked) return;  // the charge is the parent's
  tell_profiler(*block, -block->charge);
  std::lock_guard lock(blocks_mutex);
  blocks.erase(block->place);
  ledger.add(block->card, -block->charge);
  usage[block->index].bytes -= block->charge;
  usage[block->index].blocks -= block->charge > 0;
  if (block->lent && !block->recorded && !block->awaits_copy && block->export_offset == kPrivate) {
    freed.push_back({block->host, block->home});
    any_freed = true;
  }
}

inline Block* block_of(const c10::StorageImpl& storage) { return storage.data_ptr().cast_context<Block>(&release); }

// Lands the late copies that work on the current stream must find in the block.
inline void land_copies(Block* block, c10::DeviceIndex index) {
  if (!block || !block->awaits_copy) return;
  auto buffer = reinterpret_cast<int64_t>(block->host.unsafeGetStorageImpl());
  block->awaits_copy = ask("touch", {buffer, index, current_stream[index]});
}

inline int64_t rounded(int64_t nbytes) { return (nbytes + 511) / 512 * 512; }  // as torch's caching allocator does

inline c10::DataPtr label(c10::Storage host, c10::Device device, int64_t card, int64_t charge) {
  if (host.nbytes()) with_context(device);
  Usage& used = usage[device.index()];
  for (int attempt = 0; used.bytes + charge > used.limit || !ledger.take(card, charge); ++attempt) {
    ask("out_of_memory", {device.index(), charge, attempt});  // frees what it can, or raises
  }
  auto* block = new Block{std::move(host), device.index(), card, charge, current_key(device.index())};
  tell_profiler(*block, charge);
  std::lock_guard lock(blocks_mutex);
  block->place = blocks.insert(blocks.end(), block);
  used.peak = std::max(used.peak, used.bytes += charge);
  used.allocated_bytes += charge;
  used.peak_blocks = std::max(used.peak_blocks, used.blocks += charge > 0);
  used.allocated_blocks += charge > 0;
  return {block->host.mutable_data(), block, &release, device};
}

inline c10::DataPtr label(c10::Storage host, c10::Device device) {
  int64_t charge = rounded(host.nbytes());
  return label(std::move(host), device, card_at[device.index()], charge);
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    c10::Device device = usable(device_type);
    return label(c10::Storage(c10::Storage::use_byte_size_t(), nbytes, c10::GetCPUAllocator(), true), device);
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
};
inline auto& device_allocator = *new DeviceAllocator;

// Zeroes `target` and the tensors that torch's allocator would have packed beside it: those up to 1 MiB fill
// 2 MiB segments, and those under 10 MiB fill 20 MiB segments.
inline void zero_segment(Block* target) {
  auto segment_size = [](Block* block) -> int64_t {
    return block->charge <= (1 << 20) ? 2 << 20 : block->charge < (10 << 20) ? 20 << 20 : 0;
  };
  std::lock_guard lock(blocks_mutex);
  std::vector<Block*> segment;
  int64_t filled = 0;
  for (Block* block : blocks) {
    if (!block->charge || block->card != target->card || segment_size(block) != segment_size(target)) continue;
    if ((filled += block->charge) > segment_size(target)) {
      if (std::count(segment.begin(), segment.end(), target)) break;
      segment.clear(), filled = block->charge;
    }
    segment.push_back(block);
  }
  for (Block* block : segment) std::memset(block->host.mutable_data(), 0, block->host.nbytes());
}

struct Mapping {
  void* address;
  size_t nbytes;
  bool owner;
};

inline void unmap(void* context) {
  std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(context));
  if (mapping->owner && !forked) madvise(mapping->address, mapping->nbytes, MADV_REMOVE);
  munmap(mapping->address, mapping->nbytes);
}

inline c10::DataPtr map_shared(int64_t fd, int64_t offset, size_t nbytes, bool owner) {
  void* address = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  TORCH_CHECK(address != MAP_FAILED, "The simulator could not map shared device memory: ", std::strerror(errno));
  return {address, new Mapping{address, nbytes, owner}, &unmap, c10::kCPU};
}

inline bool is_shared(const c10::Storage& host) { return host.data_ptr().get_deleter() == &unmap; }

inline at::Tensor import_from(int64_t fd, int64_t offset, int64_t nbytes, int64_t index, int64_t card) {
  c10::Storage host(c10::Storage::use_byte_size_t(), nbytes, map_shared(fd, offset, nbytes, false));
  c10::Device device(device_type, index);
  c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes, label(host, device, card, 0));
  block_of(*storage.unsafeGetStorageImpl())->export_offset = kForeign;
  c10::DispatchKeySet keys(c10::computeDispatchKey(c10::kByte, c10::kStrided, device));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, caffe2::TypeMeta::Make<uint8_t>());
}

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
