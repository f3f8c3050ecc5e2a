// The interfaces through which torch's core reaches a backend: device guard and hooks.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "generator.h"
#include "launch.h"
#include "pinned.h"

namespace sim {

inline c10::DeviceIndex count() noexcept {
  try {
    return started ? visible : ask("count");
  } catch (...) {
    return 0;
  }
}

// torch leaves the driver alone if the card is current already. Otherwise selecting it makes a context there.
inline c10::DeviceIndex select(c10::Device device) {
  device = usable(device);
  if (device.index() != current_index) with_context(device);
  return std::exchange(current_index, device.index());
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  // An event is a number. Numbers are reused, so Python's table stays small with no call from a destructor.
  mutable std::mutex mutex;
  mutable std::vector<int64_t> spare_events;
  mutable int64_t events = 0;
  // As in torch, each card has a pool of 32 streams for each of four priorities, and hands them out in turn.
  mutable std::atomic<int64_t> streams[kMaxCards][4] = {};

  static int64_t id(void* event) { return reinterpret_cast<int64_t>(event); }
  static Stream make(Device device, c10::StreamId stream) { return Stream(Stream::UNSAFE, device, stream); }

  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return count(); }
  Device getDevice() const override { return {device_type, current_index}; }
  void setDevice(Device device) const override { select(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    return setDevice(device), before;
  }

  Stream getStream(Device device) const override { return device = usable(device), make(device, current_stream[device.index()]); }
  Stream getDefaultStream(Device device) const override { return make(usable(device), 0); }
  Stream getNewStream(Device device, int priority) const override {
    device = with_context(device);
    backlog.several_streams = true;
    int pool = std::clamp(-priority, 0, 3);
    return make(device, 1 + pool * 32 + streams[device.index()][pool]++ % 32);
  }
  Stream getStreamFromGlobalPool(Device device, bool urgent) const override { return getNewStream(device, urgent ? -3 : 0); }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    Block* block = pointer.cast_context<Block>(&release);
    if (block && block->home != key_of(stream.device_index(), stream.id())) block->recorded = true;
  }
  Stream exchangeStream(Stream stream) const override {
    return make(stream.device(), std::exchange(current_stream[stream.device_index()], stream.id()));
  }
  bool queryStream(const Stream& stream) const override { return ask("query_stream", {stream.device_index(), stream.id()}); }
  void synchronizeStream(const Stream& stream) const override { ask("wait_stream", {stream.device_index(), stream.id()}); }
  void synchronizeDevice(c10::DeviceIndex index) const override { ask("wait_device", {usable({device_type, index}).index()}); }

  void record(void** event, const Stream& stream, c10::DeviceIndex index, c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "Event device index ", int(index),
                " does not match recording stream's device index ", int(stream.device_index()), ".");
    if (!*event) {
      std::lock_guard lock(mutex);
      if (spare_events.empty()) spare_events.push_back(++events);
      *event = reinterpret_cast<void*>(spare_events.back());
      spare_events.pop_back();
    }
    thread_has_context = true;
    ask("record", {id(*event), stream.device_index(), stream.id()});
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    std::lock_guard lock(mutex);
    if (event) spare_events.push_back(id(event));
  }
  void block(void* event, const Stream& stream) const override {
    if (event) ask("follow", {id(event), stream.device_index(), stream.id()});
  }
  bool queryEvent(void* event) const override { return !event || ask("query_event", {id(event)}); }
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    // torch does not select the event's card for this call, so in a new thread the runtime takes card 0.
    if (device_type == c10::kCUDA && !thread_has_context) with_context(device_type);
    ask("wait_event", {id(event)});
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    return ask("nanoseconds_between", {id(first), id(second)}) / 1e6;
  }
};

template <class Interface>
struct Hooks : Interface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return count() > 0; }
  void init() const override { usable(device_type); }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return usage[index].contexts; }
  c10::DeviceIndex deviceCount() const override { return count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override { return select({device_type, index}); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(current_index, usable({device_type, index}).index());
  }
  c10::Device getDeviceFromPtr(void*) const override { return {device_type, current_index}; }
  bool isPinnedPtr(const void* address) const override { return pinned.holds(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generators[usable({device_type, index}).index()];
  }
};

inline int64_t most_fft_plans[kMaxCards];  // only a setting, since no plan is ever made

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return count() > 0; }
  int getNumGPUs() const override { return count(); }
  c10::DeviceIndex current_device() const override { return current_index; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  void deviceSynchronize(c10::DeviceIndex index) const override { ask("wait_device", {index}); }
  bool hasCuSOLVER() const override { return true; }
  bool hasCuBLASLt() const override { return true; }
  int64_t cuFFTGetPlanCacheMaxSize(c10::DeviceIndex index) const override { return most_fft_plans[usable({device_type, index}).index()]; }
  void cuFFTSetPlanCacheMaxSize(c10::DeviceIndex index, int64_t size) const override { most_fft_plans[usable({device_type, index}).index()] = size; }
  int64_t cuFFTGetPlanCacheSize(c10::DeviceIndex) const override { return 0; }
  void cuFFTClearPlanCache(c10::DeviceIndex) const override {}
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  std::string showConfig() const override { return "  - CUDA is simulated by devsafe\n"; }
};

struct MpsHooks final : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
  c10::Allocator* getMPSDeviceAllocator() const override { return &device_allocator; }
  void deviceSynchronize() const override { ask("wait_device", {0}); }
};

// torch keeps one hooks object per built-in backend and has no way to swap it, so build ours in its place.
template <class Ours, class Interface>
void replace(const Interface& theirs) {
  static_assert(sizeof(Ours) == sizeof(Interface));
  new (const_cast<Interface*>(&theirs)) Ours;
}

inline void install_driver() {
  std::fill_n(most_fft_plans, kMaxCards, 4096);
  c10::impl::DeviceGuardImplRegistrar guard(device_type, new Guard);
  c10::SetAllocator(device_type, &device_allocator, UINT8_MAX);
  at::setHostAllocator(device_type, &pinned, UINT8_MAX);
  // On the CUDA wheel, real CUDA must neither be the accelerator nor time DDP with its own events.
  replace<at::CUDAHooksInterface>(at::detail::getCUDAHooks());
  auto host_timer = [](c10::Device) { return c10d::TimerRegistry()->Create(c10::kCPU, c10::Device(c10::kCPU)); };
  c10d::TimerRegistry()->Register(device_type, host_timer, c10::REGISTRY_PREFERRED);
  if (device_type == c10::kCUDA) replace<CudaHooks>(at::detail::getCUDAHooks());
  else if (device_type == c10::kMPS) replace<MpsHooks>(at::detail::getMPSHooks());
  else at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
}

}  // namespace sim
