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
#include <shared_mutex>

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
  int64_t bytes = 0, peak = 0, blocks = 0, allocated_bytes = 0, allocated_blocks = 0, limit = INT64_MAX;
};
inline Usage usage[kMaxCards];

constexpr int64_t kPrivate = -1, kForeign = -2;

struct Block {
  c10::Storage host;
  c10::DeviceIndex index;
  int64_t card, charge;
  int64_t export_offset = kPrivate;
  std::atomic<bool> awaits_upload{false};
  c10::DataPtr before_export;  // another thread may still be reading it
  std::list<Block*>::iterator place;
};

// Never destroyed: tensors may outlive static destructors.
inline auto& blocks = *new std::list<Block*>;
inline auto& blocks_mutex = *new std::mutex;
inline auto& relocation = *new std::shared_mutex;  // kernels share it, an export owns it

inline void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (forked) return;  // the charge is the parent's
  std::lock_guard lock(blocks_mutex);
  blocks.erase(block->place);
  ledger.add(block->card, -block->charge);
  usage[block->index].bytes -= block->charge;
  usage[block->index].blocks -= block->charge > 0;
}

inline Block* block_of(const c10::StorageImpl& storage) { return storage.data_ptr().cast_context<Block>(&release); }

inline c10::DataPtr label(c10::Storage host, c10::Device device, int64_t card, int64_t charge) {
  Usage& used = usage[device.index()];
  for (int attempt = 0; used.bytes + charge > used.limit || !ledger.take(card, charge); ++attempt) {
    ask("out_of_memory", {device.index(), charge, attempt});  // frees what it can, or raises
  }
  auto* block = new Block{std::move(host), device.index(), card, charge};
  std::lock_guard lock(blocks_mutex);
  block->place = blocks.insert(blocks.end(), block);
  used.peak = std::max(used.peak, used.bytes += charge);
  used.allocated_bytes += charge;
  used.blocks += charge > 0;
  used.allocated_blocks += charge > 0;
  return {block->host.mutable_data(), block, &release, device};
}

inline c10::DataPtr label(c10::Storage host, c10::Device device) {
  int64_t rounded = (host.nbytes() + 511) / 512 * 512;  // as torch's caching allocator does
  return label(std::move(host), device, card_at[device.index()], rounded);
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

inline c10::DataPtr map_shared(int64_t fd, int64_t offset, size_t nbytes, bool owner) {
  struct Mapping { void* address; size_t nbytes; bool owner; };
  void* address = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  TORCH_CHECK(address != MAP_FAILED, "The simulator could not map shared device memory: ", std::strerror(errno));
  auto unmap = [](void* context) {
    std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(context));
    if (mapping->owner && !forked) madvise(mapping->address, mapping->nbytes, MADV_REMOVE);
    munmap(mapping->address, mapping->nbytes);
  };
  return {address, new Mapping{address, nbytes, owner}, unmap, c10::kCPU};
}

// Moves a storage's bytes into a file that other processes can map.
inline void export_to(const at::Tensor& bytes, int64_t fd, int64_t offset) {
  c10::StorageImpl& storage = *bytes.storage().unsafeGetStorageImpl();
  Block* block = block_of(storage);
  c10::DataPtr shared = map_shared(fd, offset, storage.nbytes(), true);
  std::unique_lock lock(relocation);
  std::memcpy(shared.get(), storage.data(), storage.nbytes());
  block->before_export = block->host.set_data_ptr(std::move(shared));
  block->export_offset = offset;
  storage.mutable_data_ptr().release_context();
  storage.set_data_ptr_noswap({block->host.mutable_data(), block, &release, storage.device()});
}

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

  c10::DataPtr allocate(size_t nbytes) override;

  void mark(void* address, size_t nbytes) {
    std::lock_guard lock(mutex);
    if (nbytes) sizes[static_cast<char*>(address)] = nbytes;
    else sizes.erase(static_cast<char*>(address));
  }

  bool holds(const void* address) {
    if (forked) return false;  // a thread of the parent may have held the mutex
    std::lock_guard lock(mutex);
    auto found = sizes.upper_bound(static_cast<const char*>(address));
    return found != sizes.begin() && (--found, address < found->first + found->second);
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
  bool record_event(void*, void*, c10::Stream) override { return true; }  // an unfinished copy holds its block
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};
inline auto& pinned = *new PinnedAllocator;

inline c10::DataPtr PinnedAllocator::allocate(size_t nbytes) {
  if (!nbytes) return {nullptr, c10::kCPU};
  size_t size = c10::llvm::PowerOf2Ceil(nbytes);
  std::lock_guard lock(mutex);
  if (spare[size].empty()) {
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
