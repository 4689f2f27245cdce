// The current device, streams and events. Kernels run at once, so a stream is only a name.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>

#include "late_copies.h"

namespace simgpu {

class DeviceGuardImpl final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return state.device_count; }
  c10::Device getDevice() const override { return {kType, current_device}; }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < state.device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  void synchronizeDevice(c10::DeviceIndex) const override { wait_for_device("synchronize"); }

  c10::Stream getStream(c10::Device device) const override { return stream(device, current_streams_[index(device)]); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream(device, ++last_stream_); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams_[next.device_index()], next.id()));
  }

  void synchronizeStream(const c10::Stream&) const override { wait_for_device("stream.synchronize"); }

  bool queryStream(const c10::Stream&) const override {
    late_copies.finish_through(INT64_MAX);
    return true;
  }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    as_event(*event) = {std::chrono::steady_clock::now(), late_copies.started()};
  }

  void block(void*, const c10::Stream&) const override {}
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  void synchronizeEvent(void* event) const override {
    if (event) wait_for_device("event.synchronize", as_event(event).last_copy);
  }

  bool queryEvent(void* event) const override {
    if (event) late_copies.finish_through(as_event(event).last_copy);
    return true;
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(as_event(end).time - as_event(start).time).count();
  }

 private:
  struct Event {
    std::chrono::steady_clock::time_point time;
    int64_t last_copy;
  };

  static Event& as_event(void* event) { return *static_cast<Event*>(event); }
  static c10::DeviceIndex index(c10::Device device) { return device.has_index() ? device.index() : current_device; }

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, index(device)), id);
  }

  static inline thread_local c10::StreamId current_streams_[kMaxDevices] = {};
  static inline std::atomic<c10::StreamId> last_stream_ = 0;
};

}  // namespace simgpu
