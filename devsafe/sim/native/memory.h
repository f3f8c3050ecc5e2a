// Device memory is host memory with a label and a charge against the card.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>

#include "cache.h"

namespace sim {

// Whether this thread has used a card. One that has not is taken by the runtime to mean the current one.
inline thread_local bool thread_has_context = false;

inline c10::Device with_context(c10::Device device) {
  device = usable(device);
  if (!usage[device.index()].contexts) ask("make_context", {device.index()});
  thread_has_context = true;
  return device;
}

// Host memory whose addresses matter after its tensor is gone, because a graph or another stream may still use them.
// It is handed out again, as a card's would be. Other memory simply goes back to the host.
struct Region {
  c10::DataPtr memory;
  size_t nbytes;
  StreamKey home;
  int64_t pool;
  std::map<char*, size_t> tenants;  // the parts that tensors have
  std::atomic<int> captures{0};
  bool listed = false;  // in `freed`

  char* begin() const { return static_cast<char*>(memory.get()); }

  // The size and the start of the smallest vacant part that holds `wanted` bytes. The start is null if none does.
  std::pair<size_t, char*> vacancy(size_t wanted) const {
    std::pair<size_t, char*> best{SIZE_MAX, nullptr};
    char* start = begin();
    auto offer = [&](char* end) {
      if (start + wanted <= end) best = std::min(best, {size_t(end - start), start});
    };
    for (auto [address, size] : tenants) offer(address), start = address + rounded(size);
    offer(begin() + nbytes);
    return best;
  }
};

inline void leave_region(void* region) { delete static_cast<std::shared_ptr<Region>*>(region); }

inline c10::DataPtr pointer_into(const std::shared_ptr<Region>& region, char* address) {
  return {address, new std::shared_ptr<Region>(region), &leave_region, c10::kCPU};
}

constexpr int64_t kPrivate = -1, kForeign = -2;

struct Block {
  c10::Storage host;
  c10::DeviceIndex index;
  int64_t card, charge;
  StreamKey home;  // the stream that may reuse it once it is freed
  int64_t pool;
  Segment* segment;
  char* address;  // where it was made; a resize or an export moves the bytes of `host`
  std::shared_ptr<Region> region;
  std::shared_ptr<Block> self;  // until it is freed; a graph may keep the rest for longer
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> owner;
  int64_t export_offset = kPrivate;
  std::deque<int64_t> loans;             // for each export, the byte of the arena that its receiver clears
  std::atomic<bool> awaits_copy{false};  // a late copy or a collective has yet to use it
  bool lent = false;                     // another stream has used it
  bool recorded = false;                 // by record_stream
  c10::DataPtr before_export;  // another thread may still be reading it
  std::list<Block*>::iterator place;

  bool is_in_place() const { return address && host.data() == address && export_offset == kPrivate; }

  void make_region() {
    if (region || !is_in_place()) return;
    region.reset(new Region{{}, host.nbytes(), home, pool, {{address, host.nbytes()}}});
    region->memory = host.set_data_ptr(pointer_into(region, address));
  }
};

// Never destroyed: tensors may outlive static destructors.
inline auto& blocks_mutex = *new std::mutex;
inline auto& blocks = *new std::list<Block*>;
inline auto& parked = *new std::list<Block*>;  // exports that were dropped while a receiver had them
inline auto& freed = *new std::map<int64_t, std::list<std::shared_ptr<Region>>>;  // with vacant parts, by pool
inline std::atomic<bool> any_freed{false};
inline int arena = -1;  // the file of ipc.py

inline void tell_profiler(const Block& block, int64_t change) {
  if (!change || !c10::memoryProfilingEnabled()) return;
  const Usage& used = usage[block.index];
  c10::reportMemoryUsageToProfiler(block.address, change, used.bytes.current + change, used.reserved.current, {device_type, block.index});
}

inline void free_block(Block* block) {
  std::shared_ptr<Block> last = std::move(block->self);
  tell_profiler(*block, -block->charge);
  std::lock_guard lock(blocks_mutex);
  blocks.erase(block->place);
  if (block->segment) block->segment->used -= block->charge;
  usage[block->index].bytes.add(-block->charge);
  usage[block->index].blocks.add(-(block->charge > 0));
  if (block->recorded || block->awaits_copy || !block->is_in_place()) return;
  if (block->pool && !cache.graphs_by_pool.contains(block->pool)) return;
  if (block->lent) block->make_region();
  if (!block->region) return;
  block->region->tenants.erase(block->address);
  if (!std::exchange(block->region->listed, true)) freed[block->pool].push_back(block->region);
  any_freed = true;
}

inline bool is_on_loan(Block* block) {
  char held = 0;
  while (!block->loans.empty() && pread(arena, &held, 1, block->loans.front()) == 1 && !held) block->loans.pop_front();
  return !block->loans.empty();
}

// torch does this in ipc_collect(), whenever an export is dropped, and when an allocation finds nothing in the cache.
inline void collect_parked() {
  std::vector<Block*> returned;
  {
    std::lock_guard lock(blocks_mutex);
    parked.remove_if([&](Block* block) { return !is_on_loan(block) && (returned.push_back(block), true); });
  }
  for (Block* block : returned) free_block(block);
}

inline void release(void* context) {
  Block* block = static_cast<Block*>(context);
  if (forked) return block->self.reset();  // the charge is the parent's
  if (block->loans.empty()) return free_block(block);
  {
    std::lock_guard lock(blocks_mutex);
    parked.push_back(block);
  }
  collect_parked();
}

// What a graph has of a block: its address. The block is freed when its tensor goes, all the same.
struct Captured {
  std::shared_ptr<Block> block;

  explicit Captured(Block* from) : block(from->self) {
    std::lock_guard lock(blocks_mutex);
    block->make_region();
    if (block->region) ++block->region->captures;
  }
  ~Captured() {
    if (block->region) --block->region->captures;
  }
  static void destroy(void* captured) { delete static_cast<Captured*>(captured); }
};

inline Block* block_of(const c10::StorageImpl& storage) {
  if (Block* block = storage.data_ptr().cast_context<Block>(&release)) return block;
  Captured* captured = storage.data_ptr().cast_context<Captured>(&Captured::destroy);
  return captured ? captured->block.get() : nullptr;
}

// Lands the late copies that work on the current stream must find in the block.
inline void land_copies(Block* block, c10::DeviceIndex index) {
  if (!block || !block->awaits_copy) return;
  auto buffer = reinterpret_cast<int64_t>(block->host.unsafeGetStorageImpl());
  block->awaits_copy = ask("touch", {buffer, index, current_stream[index]});
}

// In torch's order: the cache, parked exports, the card, and the card again with the cache emptied.
inline Segment* reserve(c10::DeviceIndex index, int64_t nbytes) {
  std::unique_lock lock(blocks_mutex);
  if (Segment* segment = cache.take(index, nbytes, false)) return segment;
  lock.unlock(), collect_parked(), lock.lock();
  if (Segment* segment = cache.take(index, nbytes, true)) return segment;
  ++usage[index].retries;
  cache.empty(index);
  if (Segment* segment = cache.take(index, nbytes, true)) return segment;
  lock.unlock();
  ask("out_of_memory", {index, nbytes});
  return nullptr;  // that has raised
}

inline c10::DataPtr label(c10::Storage host, c10::Device device, int64_t card, int64_t charge) {
  if (host.nbytes()) with_context(device);
  c10::DeviceIndex index = device.index();
  Segment* segment = charge ? reserve(index, charge) : nullptr;
  char* address = static_cast<char*>(host.mutable_data());
  auto* region = host.data_ptr().cast_context<std::shared_ptr<Region>>(&leave_region);
  auto* block = new Block{host, index, card, charge, current_key(index), current_pool, segment, address, region ? *region : nullptr};
  block->self.reset(block);
  tell_profiler(*block, charge);
  std::lock_guard lock(blocks_mutex);
  block->place = blocks.insert(blocks.end(), block);
  usage[index].bytes.add(charge);
  usage[index].blocks.add(charge > 0);
  return {address, block, &release, device};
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
  auto segment_size = [](Block* block) { return block->charge < 10 << 20 ? sim::segment_size(block->charge) : 0; };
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

inline at::Tensor empty_tensor_on(c10::Storage storage, caffe2::TypeMeta dtype = caffe2::TypeMeta::Make<uint8_t>()) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(c10::kByte, c10::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
}

inline at::Tensor import_from(int64_t fd, int64_t offset, int64_t nbytes, int64_t index, int64_t card) {
  c10::Storage host(c10::Storage::use_byte_size_t(), nbytes, map_shared(fd, offset, nbytes, false));
  c10::Device device(device_type, index);
  c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes, label(host, device, card, 0));
  block_of(*storage.unsafeGetStorageImpl())->export_offset = kForeign;
  return empty_tensor_on(std::move(storage));
}

// A tensor on the storage that holds `address`, for a kernel that has found the address in a table.
inline std::optional<at::Tensor> tensor_at(int64_t address) {
  c10::intrusive_ptr<c10::StorageImpl> storage;
  {
    std::lock_guard lock(blocks_mutex);
    for (Block* block : blocks) {
      uint64_t offset = address - reinterpret_cast<int64_t>(block->host.data());
      if (!storage && offset < block->host.nbytes() && block->owner) storage = block->owner->lock();
    }
  }
  if (!storage) return std::nullopt;
  return empty_tensor_on(c10::Storage(std::move(storage)));
}

// The card, the address and the size of each tensor in a graph's pool.
inline std::vector<int64_t> blocks_in_pool(int64_t pool) {
  std::lock_guard lock(blocks_mutex);
  std::vector<int64_t> numbers;
  for (Block* block : blocks) {
    if (block->pool != pool || !block->charge) continue;
    numbers.insert(numbers.end(), {block->index, reinterpret_cast<int64_t>(block->address), int64_t(block->host.nbytes())});
  }
  return numbers;
}

}  // namespace sim
