// What all parts of the device share, and what Python reads and sets.
#pragma once
#include <ATen/core/Tensor.h>

#include <mutex>

namespace simgpu {

constexpr auto kType = c10::DeviceType::CUDA;
constexpr auto kKey = c10::DispatchKey::CUDA;
constexpr int kMaxDevices = 16;

// simgpu/native.py has the same fields in the same order.
struct State {
  int64_t used_bytes[kMaxDevices] = {};
  int64_t peak_bytes[kMaxDevices] = {};
  int64_t cap_bytes = 0;
  int64_t device_count = 0;
  int64_t attention = 0;
  bool hand_out_default_generators = false;
  // Callbacks into Python take the GIL, so none is called under `mutex`.
  void (*on_wait)(const char* cause) = nullptr;
  void (*before_kernel)() = nullptr;
  void (*after_kernel)(const char* name, const char* overload, const int64_t* argument_bytes,
                       int64_t result_bytes) = nullptr;
};

inline State state;
inline thread_local c10::DeviceIndex current_device = 0;

// Objects made with `*new` are never destroyed, since tensors are still freed while the process exits.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// This bit makes a device pointer invalid on the host, which faults on it as it would on a real one.
constexpr uintptr_t kDeviceBit = uintptr_t(1) << 55;

inline char* host_address(const void* pointer) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(pointer) & ~kDeviceBit);
}

struct Span {
  char* begin;
  char* end;

  size_t size() const { return end - begin; }
  bool overlaps(const Span& other) const { return begin < other.end && other.begin < end; }
};

}  // namespace simgpu
