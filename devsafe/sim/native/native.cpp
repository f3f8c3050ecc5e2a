// What Python cannot give torch: a device guard, allocators, hooks and a fast operator path.
// Decisions about waits, sharing and wording are made in Python, which this code reaches through ask().
// One translation unit, loaded with ctypes. No exception may leave an extern "C" function.

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <cxxabi.h>

#include <exception>
#include <sstream>

#include "state.h"
#include "memory.h"
#include "driver.h"
#include "relabel.h"
#include "operators.h"
#include "profiler.h"

using namespace sim;

namespace {

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Python passes a clock as streams and ticks in turn.
Clock clock_of(int count, const int64_t* numbers) {
  Clock clock;
  for (int i = 0; i < count; i += 2) clock[numbers[i]] = numbers[i + 1];
  return clock;
}

void define_helpers() {
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "devsafe_sim", std::nullopt, __FILE__, __LINE__);
  library.def("host(Tensor self) -> Tensor", [](const at::Tensor& self) { return Relabeller().to_host(self); });
  library.def("resize_storage(Tensor bytes, int nbytes) -> ()", &resize_storage);
  library.def("copy_on(Tensor to, Tensor source, int stream, int tick, bool movable, bool from_host) -> ()", &copy_on);
  library.def("new_backend", &new_backend);
  library.def("export_to(Tensor bytes, int fd, int offset) -> ()", &export_to);
  library.def("import_from(int fd, int offset, int nbytes, int index, int card) -> Tensor", &import_from);
  library.def("tensor_at(int address) -> Tensor?", &tensor_at);
  library.def("blocks_in_pool(int pool) -> int[]", &blocks_in_pool);
  library.def("replay(int graph) -> ()", [](int64_t graph) { reinterpret_cast<Graph*>(graph)->replay(); });
  // These take a lazily conjugated or negated view as it is. By default torch would hand them a copy.
  for (auto key : {DispatchKey::Conjugate, DispatchKey::Negative}) {
    for (const char* name : {"host", "copy_on"}) library.impl(name, torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

// Older releases of torch leave it to the vendor to say what autograd does with an operator that has no formula.
void supply_autograd_fallback() {
  auto key = c10::DispatchKey::AutogradPrivateUse1;
  if (device_type != c10::kPrivateUse1 || c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) return;
  auto& library = *new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
  library.fallback(torch::autograd::basicAutogradNotImplementedFallback());
}

}  // namespace

extern "C" {

// GCC 14 and later call this when an exception leaves a noexcept function. Their libstdc++ defines it, but torch may
// have loaded the system's older one, as it does beside conda's compiler.
[[gnu::visibility("hidden")]] void __cxa_call_terminate(void* exception) noexcept {
  if (exception) abi::__cxa_begin_catch(exception);  // so that std::terminate prints it
  std::terminate();
}

const char* sim_install(const char* backend, const char* checked, double late, int64_t seed, int64_t max_pinned) {
  static std::string error;
  try {
    Silence silence;  // torch warns about each kernel that is overridden
    c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    device_type = c10::Device(backend).type();
    std::istringstream names(checked);
    for (std::string name; names >> name;) checked_operators.insert(name);
    backlog.configure(late, seed);
    pinned.limit = max_pinned;
    pthread_atfork(nullptr, nullptr, [] { forked = started.load(); });
    install_driver();
    install_profiler();
    define_helpers();
    route_operators();
    supply_autograd_fallback();
    return nullptr;
  } catch (const std::exception& caught) {
    return (error = caught.what()).c_str();
  }
}

void sim_start(int count, const int64_t* cards, int fd, int slot, int64_t* held, int64_t* peaks, int64_t capacity) {
  std::copy(cards, cards + count, card_at);
  visible = count;
  ledger = {fd, slot, held, peaks, capacity};
  started = true;
}

void sim_route(const char* name, const char* overload) {
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  if (auto op = c10::Dispatcher::singleton().findSchema({name, overload})) route(*op, DispatchKey::Dense);
}

void sim_set_generator(int index, c10::GeneratorImpl* generator) {
  default_generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int sim_device() { return current_index; }
void sim_set_device(int index) { current_index = index; }
int64_t sim_stream(int index) { return current_stream[index]; }
void sim_set_stream(int index, int64_t stream) { current_stream[index] = stream; }
Usage* sim_usage(int index) { return &usage[index]; }
bool sim_pin(void* address, size_t nbytes) { return pinned.mark(address, nbytes); }
bool sim_charge(int index, int64_t nbytes) { return ledger.take(card_at[index], nbytes); }
void sim_zero_segment(c10::StorageImpl* storage) { zero_segment(block_of(*storage)); }

int64_t sim_card(c10::StorageImpl* storage) {
  Block* block = block_of(*storage);
  return block ? block->card : -1;
}

int64_t sim_export_offset(c10::StorageImpl* storage) {
  Block* block = block_of(*storage);
  return block ? block->export_offset : kForeign;
}

void sim_lend(c10::StorageImpl* storage, int fd, int64_t counter) {
  std::lock_guard lock(blocks_mutex);
  arena = fd;
  Block* block = block_of(*storage);
  is_on_loan(block);  // forgets the loans that have ended
  block->loans.push_back(counter);
}

void sim_collect_parked() { collect_parked(); }

void sim_empty_cache() {
  std::lock_guard lock(blocks_mutex);
  for (int index = 0; index < visible; ++index) cache.empty(index);
}

Graph* sim_begin_capture(int index, int64_t pool) { return new Graph(index, pool); }
void sim_stop_capturing() { Graph::stop_capturing(); }
void sim_take_back(Graph* graph) { graph->take_back(); }
void sim_delete_graph(Graph* graph) {
  if (!forked) delete graph;
}

void sim_await_copy(c10::StorageImpl* storage) {
  if (Block* block = block_of(*storage)) block->awaits_copy = true;
}

int64_t sim_tick() { return ++backlog.ticks; }
void sim_follow(StreamKey stream, int count, const int64_t* clock) { backlog.follow(stream, clock_of(count, clock)); }
void sim_catch_up(int count, const int64_t* clock) { backlog.catch_up(clock_of(count, clock)); }
void sim_finish(int count, const int64_t* clock) { backlog.finish(clock_of(count, clock)); }
void sim_settle_shared() { backlog.settle_shared(); }

void sim_sleep(StreamKey stream) {
  Kernel kernel{stream, 0, {}, false, true};
  backlog.run(kernel, [] {});
}

}  // extern "C"
