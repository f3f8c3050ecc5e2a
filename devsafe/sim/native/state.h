// This process's view of the machine, and the way to ask Python.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>

namespace sim {

constexpr int kMaxCards = 16;  // MAX_CARDS and SLOTS in machine.py
constexpr int kSlots = 256;

inline c10::DeviceType device_type;
inline std::atomic<bool> started{false};
inline bool forked = false;
inline int visible = 0;
inline int64_t card_at[kMaxCards];  // from this process's index to the physical card
inline thread_local c10::DeviceIndex current_index = 0;
inline thread_local c10::StreamId current_stream[kMaxCards] = {};

// Going through the dispatcher carries Python's exceptions, KeyboardInterrupt too. A ctypes callback would drop them.
inline void call_python(const char* name, torch::jit::Stack* stack) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Calls the method of that name on driver.Driver.
inline int64_t ask(const char* question, std::vector<int64_t> numbers = {}) {
  torch::jit::Stack stack{question, std::move(numbers)};
  call_python("devsafe_sim::ask", &stack);
  return stack[0].toInt();
}

// Starts the runtime on first use, as a driver does, and checks the index.
inline c10::Device usable(c10::Device device) {
  if (!started || forked) ask("start");
  c10::DeviceIndex index = device.has_index() ? device.index() : current_index;
  if (index >= visible) ask("refuse_index", {index});
  return {device_type, index};
}

}  // namespace sim
