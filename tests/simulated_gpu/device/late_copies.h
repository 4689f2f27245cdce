// Non-blocking copies from and to pinned memory, which end only when the host waits for the device.
#pragma once
#include <deque>

#include "allocators.h"

namespace simgpu {

class LateCopies {
 public:
  // `pinned` has just been copied. A target shows poison until its copy ends; a source must stay as it is.
  void start(const at::Tensor& pinned, bool is_target) {
    Span span = span_of(pinned);
    Lock lock(mutex);
    pending_.push_back({++started_, pinned.storage(), span, std::string(span.begin, span.end), is_target});
    if (is_target) memset(span.begin, kPoison, span.size());
  }

  // The number of the latest copy.
  int64_t started() const {
    Lock lock(mutex);
    return started_;
  }

  void finish_through(int64_t number) {
    std::vector<Copy> finished;  // Outlives the lock, since dropping a storage can take the GIL.
    Lock lock(mutex);
    while (!pending_.empty() && pending_.front().number <= number) {
      Copy& copy = finished.emplace_back(std::move(pending_.front()));
      pending_.pop_front();
      if (copy.storage.data() > copy.span.begin ||
          copy.span.end > static_cast<const char*>(copy.storage.data()) + copy.storage.nbytes()) {
        continue;  // The storage was resized, and CUDA's allocator would have kept the old block for the copy.
      }
      if (copy.is_target) {
        memcpy(copy.span.begin, copy.bytes.data(), copy.span.size());
      } else {
        TORCH_CHECK(memcmp(copy.span.begin, copy.bytes.data(), copy.span.size()) == 0,
                    "Simulated GPU race: the host wrote pinned memory that a non-blocking copy was still reading");
      }
    }
  }

  // The device runs copies in order, so a new one sees what earlier ones did to the same memory.
  void finish_those_on(const at::Tensor& pinned) {
    int64_t last = 0;
    {
      Lock lock(mutex);
      for (auto& copy : pending_) {
        if (copy.span.overlaps(span_of(pinned))) last = copy.number;
      }
    }
    finish_through(last);
  }

 private:
  struct Copy {
    int64_t number;
    c10::Storage storage;
    Span span;
    std::string bytes;
    bool is_target;
  };

  static Span span_of(const at::Tensor& dense) {
    auto* begin = static_cast<char*>(dense.data_ptr());
    return {begin, begin + dense.nbytes()};
  }

  std::deque<Copy> pending_;
  int64_t started_ = 0;
};

inline auto& late_copies = *new LateCopies;

// The host waits until the device has done the copies up to `last_copy`: by default, all.
inline void wait_for_device(const char* cause, int64_t last_copy = INT64_MAX) {
  if (auto on_wait = state.on_wait) on_wait(cause);
  late_copies.finish_through(last_copy);
}

}  // namespace simgpu
