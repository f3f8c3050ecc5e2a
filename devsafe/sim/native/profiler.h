// The events with which torch's profiler times a device's operators. They read the host's clock.
#pragma once

#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "state.h"

namespace sim {

struct ProfilerEvents final : torch::profiler::impl::ProfilerStubs {
  using Event = torch::profiler::impl::ProfilerVoidEventStub;

  static int64_t nanoseconds(const Event* event) { return *static_cast<int64_t*>(event->get()); }

  void record(c10::DeviceIndex* device, Event* event, int64_t* cpu_ns) const override {
    int64_t now = c10::getTime();
    if (device) *device = current_index;
    if (cpu_ns) *cpu_ns = now;
    *event = std::make_shared<int64_t>(now);
  }
  float elapsed(const Event* first, const Event* second) const override { return (nanoseconds(second) - nanoseconds(first)) / 1e3; }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> visit) const override {
    for (int index = 0; index < visible; ++index) visit(index);
  }
  void synchronize() const override { ask("wait_device", {usable(device_type).index()}); }
};

inline void install_profiler() {
  if (device_type == c10::kCUDA) torch::profiler::impl::registerCUDAMethods(new ProfilerEvents);
  if (device_type == c10::kPrivateUse1) torch::profiler::impl::registerPrivateUse1Methods(new ProfilerEvents);
}

}  // namespace sim
