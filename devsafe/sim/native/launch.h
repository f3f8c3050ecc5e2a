// Puts work on host memory into the backlog: a copy, or the reuse of memory that was freed too early.
#pragma once

#include "backlog.h"
#include "memory.h"

namespace sim {

inline Span span_of(const c10::Storage& host, bool written) {
  char* begin = static_cast<char*>(host.mutable_data());
  return {begin, begin + host.nbytes(), written, is_shared(host)};
}

inline void add_tensor(Kernel& kernel, const at::Tensor& host, bool written) {
  if (!host.numel() || !host.storage().data()) return;
  Span whole = span_of(host.storage(), written);
  int64_t last = 0;
  for (int64_t dim = 0; dim < host.dim(); ++dim) last += (host.size(dim) - 1) * host.stride(dim);
  char* begin = whole.begin + host.storage_offset() * host.itemsize();
  char* end = std::min(whole.end, begin + (last + 1) * host.itemsize());
  if (begin >= end) return;
  kernel.spans.push_back({begin, end, written, whole.shared});
  kernel.weight += end - begin;
  if ((written && whole.shared) || kernel.weight > backlog.max_weight()) kernel.movable = false;
}

// `to.copy_(from)` as a kernel on `stream`. `tick` is 0 unless the copy was launched earlier.
inline void copy_on(const at::Tensor& to, const at::Tensor& from, StreamKey stream, int64_t tick, bool movable, bool from_host) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  c10::impl::ExcludeDispatchKeyGuard below(above_kernels);
  Kernel kernel{stream, tick, {}, movable};
  add_tensor(kernel, to, true);
  if (!from_host) add_tensor(kernel, from, false);
  if (kernel.movable) {
    kernel.step = Step{op, {to, from_host ? from.clone() : from, false}};  // the host may refill its own memory
  }
  backlog.run(kernel, [&] { to.copy_(from); });
}

// The bytes of `host` are about to move, so whatever has used them can no longer be taken back.
inline void pin_users(const c10::Storage& host, c10::DeviceIndex index) {
  Kernel kernel{current_key(index), 0, {span_of(host, true)}, false};
  backlog.run(kernel, [] {});
}

// As torch's allocator does, gives a new tensor memory that its stream has freed, though a graph or another stream
// still uses it. `filled` says that the tensor has its values already.
inline void reuse_freed(const c10::Storage& host, c10::DeviceIndex index, bool filled) {
  if (!any_freed || !host.nbytes()) return;
  std::list<std::shared_ptr<Region>> regions, unused;
  std::unique_lock lock(blocks_mutex);
  if (freed.contains(current_pool)) regions.swap(freed[current_pool]);
  lock.unlock();  // the backlog's lock comes first
  for (auto next = regions.begin(); next != regions.end();) {
    auto at = next++;
    Region& region = **at;
    if (!region.captures && !backlog.races(region.home, {region.begin(), region.begin() + region.nbytes, true})) {
      unused.splice(unused.end(), regions, at);
    }
  }

  lock.lock();
  for (auto& region : unused) region->listed = false;
  std::shared_ptr<Region> chosen;
  std::pair<size_t, char*> best{SIZE_MAX, nullptr};
  for (auto& region : regions) {
    if (region->home != current_key(index) || is_small(region->nbytes) != is_small(host.nbytes())) continue;
    if (auto vacancy = region->vacancy(host.nbytes()); vacancy.first < best.first) best = vacancy, chosen = region;
  }
  char* address = best.second;
  if (chosen) chosen->tenants[address] = host.nbytes();
  freed[current_pool].splice(freed[current_pool].begin(), regions);
  if (freed[current_pool].empty()) freed.erase(current_pool);
  any_freed = !freed.empty();
  lock.unlock();

  if (!chosen) return;
  Kernel kernel{chosen->home, 0, {span_of(host, true), {address, address + host.nbytes(), true}}, false};
  if (filled) backlog.run(kernel, [&] { std::memcpy(address, host.data(), host.nbytes()); });
  host.set_data_ptr_noswap(pointer_into(chosen, address));
}

// Moves a storage's bytes into a file that other processes can map.
inline void export_to(const at::Tensor& bytes, int64_t fd, int64_t offset) {
  c10::StorageImpl& storage = *bytes.storage().unsafeGetStorageImpl();
  Block* block = block_of(storage);
  c10::DataPtr shared = map_shared(fd, offset, storage.nbytes(), true);
  pin_users(block->host, block->index);
  std::lock_guard lock(backlog.mutex);
  std::memcpy(shared.get(), storage.data(), storage.nbytes());
  block->before_export = block->host.set_data_ptr(std::move(shared));
  block->export_offset = offset;
  storage.mutable_data_ptr().release_context();
  storage.set_data_ptr_noswap({block->host.mutable_data(), block, &release, storage.device()});
}

// As on a card, the old memory is freed and new memory is taken. FSDP frees its parameters this way.
inline void resize_storage(const at::Tensor& bytes, int64_t nbytes) {
  const c10::Storage& storage = bytes.storage();
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceIndex index = bytes.device().index();
  Block* block = block_of(*storage.unsafeGetStorageImpl());
  c10::Storage host(c10::Storage::use_byte_size_t(), nbytes, c10::GetCPUAllocator(), true);
  reuse_freed(host, index, false);
  c10::DataPtr fresh = label(host, bytes.device());
  if (int64_t kept = std::min<int64_t>(nbytes, storage.nbytes())) {
    land_copies(block, index);
    Kernel kernel{current_key(index), 0, {span_of(block->host, false), span_of(host, true)}, false};
    backlog.run(kernel, [&] { std::memcpy(host.mutable_data(), storage.data(), kept); });
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(nbytes);
}

}  // namespace sim
