// Device memory with a peak and a cap, and pinned host memory.
#pragma once
#include <c10/core/CachingDeviceAllocator.h>

#include "in_flight.h"

namespace simgpu {

// Reads as NaN or -1, so that using memory before it is written shows.
constexpr int kPoison = 0xFF;
// CUDA's caching allocator rounds to this.
constexpr size_t kBlockBytes = 512;

inline size_t rounded_to_blocks(size_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes; }

inline Span allocate_poisoned(size_t bytes) {
  auto* data = static_cast<char*>(aligned_alloc(kBlockBytes, bytes));
  TORCH_CHECK(data, "The host has no room for ", bytes, " bytes of a simulated GPU's memory");
  memset(data, kPoison, bytes);
  return {data, data + bytes};
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t wanted_bytes) override {
    c10::Device device(kType, current_device);
    if (wanted_bytes == 0) return {nullptr, device};
    int64_t bytes = rounded_to_blocks(wanted_bytes);
    Lock lock(mutex);
    int64_t& used = state.used_bytes[current_device];
    TORCH_CHECK_WITH(OutOfMemoryError, used + bytes <= state.cap_bytes, "CUDA out of memory. Tried to allocate ",
                     bytes, " bytes, with ", used, " of ", state.cap_bytes, " in use.");
    auto* block = new Block{allocate_poisoned(bytes), current_device};
    used += bytes;
    state.peak_bytes[current_device] = std::max(state.peak_bytes[current_device], used);
    auto* pointer = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(block->span.begin) | kDeviceBit);
    return {pointer, block, release, device};
  }

  void resize(c10::StorageImpl* storage, size_t bytes) {
    c10::DeviceGuard guard(storage->device());
    auto data = allocate(bytes);
    if (size_t kept = std::min(bytes, storage->nbytes())) copy_data(data.get(), storage->data(), kept);
    storage->set_data_ptr_noswap(std::move(data));
    storage->set_nbytes(bytes);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(host_address(to), host_address(from), bytes);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = state.used_bytes[device];
    stats.allocated_bytes[0].peak = stats.reserved_bytes[0].peak = state.peak_bytes[device];
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {state.cap_bytes - state.used_bytes[device], state.cap_bytes};
  }

  void resetPeakStats(c10::DeviceIndex device) override { state.peak_bytes[device] = state.used_bytes[device]; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

 private:
  struct Block {
    Span span;
    c10::DeviceIndex device;
  };

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    warn_if_freed_in_flight(block->span);
    Lock lock(mutex);
    state.used_bytes[block->device] -= block->span.size();
    free(block->span.begin);
  }
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    Span span = allocate_poisoned(rounded_to_blocks(std::max<size_t>(bytes, 1)));
    Lock lock(mutex);
    ends_[span.begin] = span.end;
    return {span.begin, span.begin, release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }

  static bool holds(const void* pointer) {
    auto* address = static_cast<const char*>(pointer);
    Lock lock(mutex);
    auto after = ends_.upper_bound(address);
    return after != ends_.begin() && address < std::prev(after)->second;
  }

 private:
  static void release(void* data) {
    Lock lock(mutex);
    ends_.erase(static_cast<char*>(data));
    free(data);
  }

  static inline auto& ends_ = *new std::map<const char*, const char*>;
};

inline auto& device_allocator = *new DeviceAllocator;
inline auto& pinned_allocator = *new PinnedAllocator;

}  // namespace simgpu
