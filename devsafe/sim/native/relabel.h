// Views device tensors as CPU tensors, and CPU results as device tensors, without copying.
#pragma once

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/DeviceGuard.h>

#include "launch.h"

namespace sim {

// Lives for one operator call, and remembers what it has relabelled so that aliases stay aliases.
class Relabeller {
 public:
  c10::Device device{c10::kCPU};  // where results go

  at::Tensor to_host(const at::Tensor& tensor) { return twin(tensor, c10::kCPU); }
  at::Tensor to_device(const at::Tensor& tensor) { return twin(tensor, device); }

  c10::Storage to_host(const c10::Storage& storage) {
    for (auto& [ours, host] : storages_) if (ours.is_alias_of(storage)) return host;
    Block* block = block_of(*storage.unsafeGetStorageImpl());
    if (block && block->home != current_key(block->index)) block->lent = true;
    note_owner(storage);
    // Memory that came through DLPack or a storage slice has no block.
    c10::Storage host = block ? block->host
                              : c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), {storage.mutable_data(), c10::kCPU});
    return storages_.emplace_back(storage, host).second;
  }

  c10::Storage to_device(const c10::Storage& host) {
    for (auto& [ours, known] : storages_) if (known.is_alias_of(host)) return ours;
    auto ours = c10::make_storage_impl(c10::StorageImpl::use_byte_size_t(), host.nbytes(), label(host, device),
                                       &device_allocator, true, device);
    return note_owner(storages_.emplace_back(std::move(ours), host).first);
  }

  bool knows(const c10::Storage& host) const {
    return std::any_of(storages_.begin(), storages_.end(), [&](auto& pair) { return pair.second.is_alias_of(host); });
  }

  // Each storage on the device, with its twin on the host.
  const auto& storages() const { return storages_; }

  // A kernel may have grown a storage, as `out=` and `resize_` do. `filled` says that it has written values there.
  void follow_resizes(bool filled) {
    for (auto& [ours, host] : storages_) {
      if (ours.nbytes() == host.nbytes()) continue;
      Block* old = block_of(*ours.unsafeGetStorageImpl());
      c10::Storage grown = host;
      if (old && old->region && old->export_offset == kPrivate) {  // the old block stays where a graph may know it
        c10::DataPtr memory = host.set_data_ptr(pointer_into(old->region, old->address));
        grown = c10::Storage(c10::Storage::use_byte_size_t(), host.nbytes(), std::move(memory), c10::GetCPUAllocator(), true);
        host.set_nbytes(ours.nbytes());
      }
      reuse_freed(grown, ours.device().index(), filled || ours.nbytes());
      try {
        ours.set_data_ptr_noswap(label(grown, ours.device()));
        ours.set_nbytes(grown.nbytes());
        note_owner(ours);
      } catch (...) {  // the card is full, and the old bytes may already have moved
        auto& pointer = ours.mutable_data_ptr();
        ours.set_data_ptr_noswap({host.mutable_data(), pointer.release_context(), &release, ours.device()});
        host.set_nbytes(ours.nbytes());
        throw;
      }
    }
  }

  // Gives `to` the shape and the memory of `from`, which is on the other side.
  void mirror(const at::Tensor& to, const at::Tensor& from) {
    auto member = [&](const at::Tensor& part) { return twin(part, to.device()); };
    c10::TensorImpl* impl = to.unsafeGetTensorImpl();
    if (from.is_sparse()) {
      auto* source = static_cast<at::SparseTensorImpl*>(from.unsafeGetTensorImpl());
      auto* sparse = static_cast<at::SparseTensorImpl*>(impl);
      bool was_allowed = impl->allow_tensor_metadata_change();
      impl->set_allow_tensor_metadata_change(true);
      sparse->raw_resize_(source->sparse_dim(), source->dense_dim(), from.sizes());
      sparse->set_indices_and_values_unsafe(member(source->indices()), member(source->values()));
      sparse->set_coalesced(source->coalesced());
      impl->set_allow_tensor_metadata_change(was_allowed);
    } else if (from.layout() != c10::kStrided) {
      auto* source = static_cast<at::SparseCsrTensorImpl*>(from.unsafeGetTensorImpl());
      static_cast<at::SparseCsrTensorImpl*>(impl)->set_member_tensors(
          member(source->compressed_indices()), member(source->plain_indices()), member(source->values()), from.sizes());
    } else if (!from.is_nested()) {
      c10::Storage storage = to.is_cpu() ? to_host(from.storage()) : to_device(from.storage());
      if (!storage.is_alias_of(to.storage())) impl->set_storage_keep_dtype(std::move(storage));
      if (to.sizes() != from.sizes() || to.strides() != from.strides() || to.storage_offset() != from.storage_offset()) {
        impl->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
      }
      impl->_set_conj(from.is_conj());
      impl->_set_neg(from.is_neg());
    }
  }

 private:
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 6> storages_;

  static const c10::Storage& note_owner(const c10::Storage& ours) {
    Block* block = ours.data_ptr().cast_context<Block>(&release);
    if (!block || block->owner) return ours;
    std::lock_guard lock(blocks_mutex);
    block->owner.emplace(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(ours.unsafeGetStorageImpl()));
    return ours;
  }

  at::Tensor twin(const at::Tensor& from, c10::Device side) {
    c10::DispatchKeySet keys(c10::computeDispatchKey(c10::kFloat, from.layout(), side));
    if (from.layout() != c10::kStrided) {
      c10::DeviceGuard guard(side);
      at::Tensor to = from.is_sparse() ? at::detail::make_tensor<at::SparseTensorImpl>(keys, from.dtype())
                                       : at::detail::make_tensor<at::SparseCsrTensorImpl>(keys, side, from.layout(), from.dtype());
      return mirror(to, from), to;
    }
    if (from.is_nested()) {
      auto* nested = at::native::get_nested_tensor_impl(from);
      return at::detail::make_tensor<at::native::NestedTensorImpl>(
          twin(nested->get_unsafe_storage_as_tensor(), side), nested->get_nested_sizes(), nested->get_nested_strides(),
          nested->get_storage_offsets());
    }
    TORCH_CHECK_NOT_IMPLEMENTED(!from.is_quantized(), "Quantized device tensors cannot be simulated. Keep them on the CPU.");
    c10::Storage storage = side.is_cpu() ? to_host(from.storage()) : to_device(from.storage());
    if (from._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
    at::Tensor to = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, from.dtype());
    return mirror(to, from), to;
  }
};

}  // namespace sim
