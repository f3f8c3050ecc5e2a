// This process's view of the machine, and the way to ask Python.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pthread.h>

#include <map>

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

inline const c10::DispatchKeySet above_kernels =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks;

// A stream as one number, as stream_key gives it in driver.py: its card's index, then its id.
using StreamKey = int64_t;
constexpr StreamKey kNoStream = -1;
inline StreamKey key_of(int64_t index, c10::StreamId stream) { return index << 32 | stream; }
inline StreamKey current_key(int64_t index) { return key_of(index, current_stream[index]); }
inline StreamKey every_stream(StreamKey on_that_card) { return on_that_card | UINT32_MAX; }

template <class Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList() || value.isIntList()) return;
  for (const c10::IValue& item : value.toListRef()) each_tensor(item, visit);
}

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
