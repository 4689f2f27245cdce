// CPU tensors over the bytes of device tensors, for the time of one kernel.
#pragma once
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include "allocators.h"

namespace simgpu {

class HostViews {
 public:
  explicit HostViews(const std::string& kernel) : kernel_(kernel) {}

  // Device tensors that share a storage get views that share one, so that a kernel sees their aliasing.
  at::Tensor view(const at::Tensor& tensor, bool written) {
    check_access(tensor, written);
    c10::Storage storage;
    for (auto& each : views_) {
      if (each.device.is_same(tensor)) {
        each.written |= written;
        return each.host;
      }
      if (each.device.storage().is_alias_of(tensor.storage())) storage = each.host.storage();
    }
    if (!storage) {
      c10::DataPtr borrowed(host_address(tensor.storage().data()), c10::Device(c10::kCPU));
      storage = c10::Storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(borrowed),
                             c10::GetCPUAllocator(), /*resizable=*/true);
    }
    return views_.emplace_back(View{tensor, tensor_over(storage, c10::DispatchKey::CPU, tensor), written}).host;
  }

  // A kernel may have resized its `out=` arguments.
  void write_back() {
    for (auto& [device, host, written] : views_) {
      if (!written) continue;
      if (host.storage().data() != host_address(device.storage().data())) {
        size_t bytes = host.storage().nbytes();
        device_allocator.resize(device.storage().unsafeGetStorageImpl(), bytes);
        if (bytes) device_allocator.copy_data(device.storage().mutable_data(), host.storage().data(), bytes);
      }
      if (host.sizes() != device.sizes() || host.strides() != device.strides()) {
        device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

  bool aliases_argument(const at::Tensor& result) const {
    return std::any_of(views_.begin(), views_.end(),
                       [&](const View& each) { return each.host.storage().is_alias_of(result.storage()); });
  }

  at::Tensor to_device(const at::Tensor& result) const {
    for (auto& each : views_) {
      if (each.host.is_same(result)) return each.device;
    }
    for (auto& each : views_) {
      if (each.host.storage().is_alias_of(result.storage())) return tensor_over(each.device.storage(), kKey, result);
    }
    size_t bytes = end_offset(result);
    c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, &device_allocator, /*resizable=*/true);
    if (bytes) device_allocator.copy_data(storage.mutable_data(), result.storage().data(), bytes);
    return tensor_over(storage, kKey, result);
  }

 private:
  struct View {
    at::Tensor device;
    at::Tensor host;
    bool written;
  };

  void check_access(const at::Tensor& tensor, bool written) const {
    if (tensor.numel() == 0 || kernel_ == "aten::resize_" || kernel_ == "aten::is_set_to") return;
    TORCH_CHECK(end_offset(tensor) <= tensor.storage().nbytes(), "CUDA error: an illegal memory access in ", kernel_,
                ": the storage was freed");
    char* base = host_address(tensor.storage().data());
    Span span{base + tensor.storage_offset() * tensor.itemsize(), base + end_offset(tensor)};
    check_not_in_flight(kernel_, span, written);
  }

  static size_t end_offset(const at::Tensor& tensor) {
    return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                            tensor.storage_offset());
  }

  static at::Tensor tensor_over(c10::Storage storage, c10::DispatchKey key, const at::Tensor& like) {
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    tensor._set_conj(like.is_conj());
    tensor._set_neg(like.is_neg());
    return tensor;
  }

  const std::string& kernel_;
  std::vector<View> views_;
};

}  // namespace simgpu
