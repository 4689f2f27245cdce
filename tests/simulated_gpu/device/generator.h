// A random generator whose state is a seed and an offset, as that of CUDA's Philox.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "state.h"

namespace simgpu {

class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  explicit GeneratorImpl(c10::DeviceIndex device)
      : c10::GeneratorImpl(c10::Device(kType, device < 0 ? current_device : device), c10::DispatchKeySet(kKey)) {}

  void set_current_seed(uint64_t seed) override { philox_ = {seed, 0}; }
  uint64_t current_seed() const override { return philox_.seed; }
  void set_offset(uint64_t offset) override { philox_.offset = offset; }
  uint64_t get_offset() const override { return philox_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return philox_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.dtype() == at::kByte && bytes.numel() == sizeof philox_,
                "RNG state is wrong size or type");
    memcpy(&philox_, bytes.data(), sizeof philox_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({int64_t(sizeof philox_)}, at::kByte);
    memcpy(bytes.data_ptr(), &philox_, sizeof philox_);
    return bytes.getIntrusivePtr();
  }

  // A CPU generator for one kernel's draws. The odd constants, SplitMix64's, spread seed and offset over all bits.
  at::Generator for_next_kernel() {
    philox_.offset += 4;
    uint64_t mixed = philox_.seed * 0x9E3779B97F4A7C15 + philox_.offset * 0xBF58476D1CE4E5B9;
    return at::detail::createCPUGenerator(mixed ^ (mixed >> 32));
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* clone = new GeneratorImpl(device_.index());
    clone->philox_ = philox_;
    return clone;
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } philox_;
};

inline const at::Generator& default_generator(c10::DeviceIndex device) {
  static auto* generators = new at::Generator[kMaxDevices];
  Lock lock(mutex);
  auto& generator = generators[device < 0 ? current_device : device];
  if (!generator.defined()) generator = at::make_generator<GeneratorImpl>(device);
  return generator;
}

}  // namespace simgpu
