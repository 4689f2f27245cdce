// Registers a `cuda` device over host memory with a CPU build of torch, and gives Python its entry points.
// The parts are headers of this one file, because torch's headers take most of the time to compile.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include <sstream>

#include "attention_choice.h"
#include "kernels.h"
#include "streams.h"

using namespace simgpu;

C10_REGISTER_GUARD_IMPL(CUDA, simgpu::DeviceGuardImpl);

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return state.device_count; }
  DeviceIndex deviceCount() const override { return state.device_count; }
  DeviceIndex current_device() const override { return simgpu::current_device; }
  DeviceIndex getCurrentDevice() const override { return simgpu::current_device; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Device getDeviceFromPtr(void*) const override { return {kType, simgpu::current_device}; }
  bool isPinnedPtr(const void* pointer) const override { return PinnedAllocator::holds(pointer); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  const Generator& getDefaultGenerator(DeviceIndex device) const override { return default_generator(device); }

  Generator getNewGenerator(DeviceIndex device) const override {
    if (state.hand_out_default_generators) return default_generator(device);
    return make_generator<simgpu::GeneratorImpl>(device);
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

static std::set<std::string> split_words(const char* text) {
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), {}};
}

extern "C" {

State* simgpu_state() { return &state; }

// Gives every operator that has a CPU kernel and no CUDA kernel one. Each argument is a list of operators.
void simgpu_register_kernels(const char* taking_cpu_scalars, const char* waiting, const char* also) {
  operators_taking_cpu_scalars = split_words(taking_cpu_scalars);
  operators_that_wait = split_words(waiting);
  auto without_cpu_kernel = split_words(also);
  c10::SetAllocator(kType, &device_allocator);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);

  auto& library = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library.impl("empty.memory_format", simgpu::empty);
  library.impl("empty_strided", simgpu::empty_strided);
  library.impl("copy_", simgpu::copy);
  for (auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(kKey)) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || without_cpu_kernel.count(name.name)) {
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_operator>());
    }
  }
}

// Returns the device that was current. A negative one changes nothing.
int simgpu_exchange_device(int device) {
  int previous = current_device;
  if (device >= 0) current_device = device;
  return previous;
}

// Returns false if the device has no room.
bool simgpu_resize_storage(c10::StorageImpl* storage, size_t bytes) {
  try {
    device_allocator.resize(storage, bytes);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

void simgpu_begin_flight(int64_t id, void* address, size_t bytes, bool written, const char* collective) {
  Lock lock(mutex);
  in_flight[id] = {{host_address(address), host_address(address) + bytes}, written, collective};
}

void simgpu_end_flight(int64_t id) {
  Lock lock(mutex);
  in_flight.erase(id);
}

}  // extern "C"
