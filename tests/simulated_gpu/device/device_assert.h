// CUDA checks indices and probabilities inside the kernel. After one such check fails, no kernel runs again.
#pragma once
#include "state.h"

namespace simgpu {

inline auto& failed_assert = *new std::string;

inline void check_no_assert_failed() {
  Lock lock(mutex);
  TORCH_CHECK(failed_assert.empty(), "CUDA error: device-side assert triggered, by ", failed_assert);
}

// Turns a CPU kernel's error into a device-side assert, if CUDA would have found it only on the device.
inline void raise_if_device_assert(const std::string& kernel, const std::string& message) {
  auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  if (says("imension out of range")) return;
  if (says("out of range") || says("out of bounds") || says("out of DATA bounds") || says("between 0 and 1") ||
      says("probability tensor")) {
    Lock lock(mutex);
    failed_assert = kernel + ": " + message;
  }
  check_no_assert_failed();
}

}  // namespace simgpu
