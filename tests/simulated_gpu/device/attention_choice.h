// Which attention kernel CUDA would choose for these inputs.
#pragma once
#include "state.h"

namespace simgpu {

// The values of torch's SDPBackend.
enum Attention : int64_t { kMath = 0, kFlash = 1, kEfficient = 2, kCudnn = 3 };

inline int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const std::optional<at::Tensor>& mask, double /*dropout*/, bool is_causal,
                                std::optional<double> /*scale*/, bool enable_gqa) {
  bool can_fuse = query.dim() == 4 && query.scalar_type() != at::kDouble && query.numel() > 0 &&
                  query.stride(3) == 1 && key.stride(3) == 1 && value.stride(3) == 1 && query.size(0) == key.size(0);
  if (state.attention == kMath || !can_fuse) return kMath;

  bool is_16_bit = query.itemsize() == 2;
  bool has_mask = mask && mask->defined();
  bool same_heads = query.size(1) == key.size(1);
  int64_t head_dim = query.size(3);
  if (is_16_bit && !has_mask && head_dim == value.size(3) && (!is_causal || query.size(2) == key.size(2)) &&
      (enable_gqa || same_heads)) {
    return state.attention == kCudnn && head_dim % 8 == 0 ? kCudnn : kFlash;
  }
  bool is_aligned = head_dim % (is_16_bit ? 8 : 4) == 0 && (!has_mask || mask->stride(-1) == 1);
  return same_heads && is_aligned ? kEfficient : kMath;
}

}  // namespace simgpu
