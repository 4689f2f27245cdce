// Runs an operator's CPU kernel on device tensors, under CUDA's rules.
#pragma once
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "device_assert.h"
#include "generator.h"
#include "host_views.h"
#include "late_copies.h"

namespace simgpu {

// Filled from Python, as "aten::name.overload".
inline auto& operators_taking_cpu_scalars = *new std::set<std::string>;
inline auto& operators_that_wait = *new std::set<std::string>;

// Replaces each tensor in `value` by `visit(tensor, is_in_list)`.
template <class Visit>
void map_tensors(c10::IValue& value, Visit visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = visit(value.toTensor(), false);
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      c10::IValue item = list.get(i);
      if (item.isTensor() && item.toTensor().defined()) list.set(i, visit(item.toTensor(), true));
    }
    value = list;
  }
}

// The device memory under a tensor's elements. Those of an expanded dimension count once.
inline int64_t distinct_bytes(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || tensor.numel() == 0) return 0;
  int64_t bytes = tensor.itemsize();
  for (int64_t dim = 0; dim < tensor.dim(); dim++) {
    if (tensor.stride(dim) != 0) bytes *= tensor.size(dim);
  }
  return bytes;
}

inline void begin_kernel() {
  check_no_assert_failed();
  if (auto before_kernel = state.before_kernel) before_kernel();
}

class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : op_(op),
        schema_(op.schema()),
        name_(schema_.name()),
        full_name_(name_ + "." + schema_.overload_name()),
        stack_(stack),
        views_(name_) {}

  void run() {
    c10::Device device = take_device();
    begin_kernel();
    c10::DeviceGuard guard(device);
    for (size_t i = 0; i < schema_.arguments().size(); i++) move_argument_to_host(i, device);
    if (operators_that_wait.count(full_name_)) wait_for_device(name_.c_str());
    run_cpu_kernel();
    views_.write_back();
    int64_t result_bytes = move_results_to_device();
    if (auto after_kernel = state.after_kernel) {
      std::vector<int64_t> argument_bytes(schema_.arguments().size());
      for (auto& [i, tensor] : device_arguments_) argument_bytes[i] += distinct_bytes(tensor);
      after_kernel(name_.c_str(), schema_.overload_name().c_str(), argument_bytes.data(), result_bytes);
    }
  }

 private:
  c10::IValue& argument(size_t i) { return (*stack_)[stack_->size() - schema_.arguments().size() + i]; }

  // The first GPU that the arguments name. A `device=` argument becomes the CPU.
  c10::Device take_device() {
    std::optional<c10::Device> device;
    for (size_t i = 0; i < schema_.arguments().size(); i++) {
      map_tensors(argument(i), [&](const at::Tensor& tensor, bool) {
        if (!device && tensor.is_cuda()) device = tensor.device();
        return tensor;
      });
      if (argument(i).isDevice() && argument(i).toDevice().is_cuda()) {
        if (!device) device = argument(i).toDevice();
        argument(i) = c10::Device(c10::kCPU);
      }
    }
    TORCH_CHECK(device, "Expected a 'cpu' device type for generator but found 'cuda'");
    return *device;
  }

  void move_argument_to_host(size_t i, c10::Device device) {
    const auto& declared = schema_.arguments()[i];
    bool written = declared.alias_info() && declared.alias_info()->isWrite();
    map_tensors(argument(i), [&](const at::Tensor& tensor, bool is_in_list) {
      bool is_index = is_in_list && (name_ == "aten::index" || name_ == "aten::_index_put_impl_");
      if (is_index && tensor.is_cpu()) wait_for_device("index on host");
      if (is_index && tensor.is_cuda() && tensor.scalar_type() == at::kBool) wait_for_device("mask index");
      if (tensor.device() == device) {
        device_arguments_.emplace_back(i, tensor);
        return views_.view(tensor, written);
      }
      bool is_scalar = !is_in_list && tensor.dim() == 0 && operators_taking_cpu_scalars.count(full_name_);
      bool is_ctc_target = name_ == "aten::_ctc_loss" && i > 0;
      TORCH_CHECK(tensor.is_cpu() && !written && (is_scalar || is_index || is_ctc_target),
                  "Expected all tensors to be on the same device, but found ", device, " and ", tensor.device(), "! (",
                  name_, ", argument ", declared.name(), ")");
      return tensor;
    });
    if (declared.name() == "generator") {
      at::Generator generator = argument(i).isGenerator() ? argument(i).toGenerator() : default_generator(-1);
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      argument(i) = generator.get<GeneratorImpl>()->for_next_kernel();
    }
  }

  void run_cpu_kernel() {
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    try {
      auto half = half_type_of_product();
      if (half) cast_stack_top(schema_.arguments().size(), at::kFloat);
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack_);
      if (half) cast_stack_top(schema_.returns().size(), *half);
    } catch (const c10::Error& error) {
      raise_if_device_assert(name_, error.what_without_backtrace());
      throw;
    }
  }

  // A 16-bit product is summed in fp32 and rounded once, as on tensor cores. Many CPUs are also far faster so.
  std::optional<at::ScalarType> half_type_of_product() const {
    static const auto& products = *new std::set<std::string>{
        "aten::mm.", "aten::bmm.", "aten::addmm.", "aten::baddbmm.", "aten::convolution.", "aten::convolution_backward."};
    if (!products.count(full_name_)) return std::nullopt;
    at::ScalarType type = device_arguments_.at(0).second.scalar_type();
    for (auto& [i, tensor] : device_arguments_) {
      if (tensor.scalar_type() != type) return std::nullopt;  // The CPU's kernel refuses it, as CUDA's does.
    }
    return type == at::kBFloat16 || type == at::kHalf ? std::optional(type) : std::nullopt;
  }

  void cast_stack_top(size_t count, at::ScalarType type) {
    for (size_t i = stack_->size() - count; i < stack_->size(); i++) {
      map_tensors((*stack_)[i], [&](const at::Tensor& tensor, bool) { return tensor.to(type); });
    }
  }

  // Returns the bytes of the results that are new.
  int64_t move_results_to_device() {
    int64_t new_bytes = 0;
    for (size_t i = stack_->size() - schema_.returns().size(); i < stack_->size(); i++) {
      map_tensors((*stack_)[i], [&](const at::Tensor& on_host, bool) {
        at::Tensor result = views_.to_device(on_host);
        if (!views_.aliases_argument(on_host)) new_bytes += distinct_bytes(result);
        return result;
      });
    }
    return new_bytes;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const std::string& name_;
  const std::string full_name_;
  torch::jit::Stack* stack_;
  HostViews views_;
  std::vector<std::pair<size_t, at::Tensor>> device_arguments_;
};

inline void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& returns = op.schema().returns();
  bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  if (is_view || op.schema().name() == "aten::set_") {  // These touch no data, so the CPU's code serves as it is.
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } else {
    Launch(op, stack).run();
  }
}

inline at::Tensor& copy(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  static const std::string name = "aten::copy_";
  begin_kernel();
  bool is_late = false;
  const at::Tensor& on_host = target.is_cuda() ? source : target;
  if (on_host.is_cpu() && target.numel() > 0) {
    is_late = non_blocking && on_host.is_non_overlapping_and_dense() && PinnedAllocator::holds(on_host.data_ptr());
    if (is_late) {
      late_copies.finish_those_on(on_host);
    } else if (target.is_cpu()) {  // Into pageable memory, even a non-blocking copy waits.
      wait_for_device("copy to host");
    } else if (!non_blocking) {
      wait_for_device("copy to device");
    }
  }
  HostViews views(name);
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  (target.is_cuda() ? views.view(target, true) : target).copy_(source.is_cuda() ? views.view(source, false) : source);
  if (is_late) late_copies.start(on_host, target.is_cpu());
  if (auto after_kernel = state.after_kernel) {
    int64_t argument_bytes[] = {distinct_bytes(target), distinct_bytes(source), 0};
    after_kernel(name.c_str(), "", argument_bytes, 0);
  }
  return target;
}

inline at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<at::Device> device, std::optional<bool> pin_memory,
                        std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(at::Device(kType)));
  return at::detail::empty_generic(size, &device_allocator, c10::DispatchKeySet(kKey), c10::dtype_or_default(dtype),
                                   format);
}

inline at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                                std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(at::Device(kType)));
  return at::detail::empty_strided_generic(size, stride, &device_allocator, c10::DispatchKeySet(kKey),
                                           c10::dtype_or_default(dtype));
}

}  // namespace simgpu
