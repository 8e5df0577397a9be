// The part of the simulated CUDA device that Python cannot supply. See simulator.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {

constexpr c10::DeviceIndex kDevices = 2;
thread_local c10::DeviceIndex selected = 0;

// Tracks each thread's current device. Everything runs at once, so streams and events do nothing.
struct DeviceGuard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return c10::Device(c10::kCUDA, selected); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    selected = device.has_index() ? device.index() : selected;
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

// Answers torch's questions about whether CUDA is there.
struct Hooks final : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void init() const override {}
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return selected; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

void release(void* storage) { delete static_cast<c10::Storage*>(storage); }

// Returns a tensor that shares the memory of `source`, and claims to be on `device`.
at::Tensor alias_on(const at::Tensor& source, c10::Device device) {
  auto* owner = new c10::Storage(source.storage());
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(),
                       c10::DataPtr(owner->mutable_data(), owner, release, device),
                       c10::GetCPUAllocator(), /*resizable=*/device.is_cpu());
  const auto key = device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), source.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(
      source.sizes(), source.strides(), source.storage_offset());
  return alias;
}

}  // namespace

// This library is loaded before torch, so the dynamic linker prefers this definition to torch's.
const at::CUDAHooksInterface& at::detail::getCUDAHooks() {
  static const Hooks* hooks = new Hooks();
  return *hooks;
}

// Call this after torch is imported, since a CUDA build of torch registers a guard of its own.
extern "C" void install() {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)].store(new DeviceGuard());
  (new torch::Library(torch::Library::DEF, "simulated", std::nullopt, __FILE__, __LINE__))
      ->def("alias_on", alias_on);
}

// Selects a device, unless `index` is negative, and returns the one that was selected before.
extern "C" int exchange_device(int index) {
  return DeviceGuard().exchangeDevice(c10::Device(c10::kCUDA, index < 0 ? -1 : index)).index();
}
