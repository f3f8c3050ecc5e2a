// What Python cannot give torch: a device guard, allocators, hooks and a fast operator path.
// Every decision about time, sharing and wording is made in Python, which this code reaches through ask().
// One translation unit, loaded with ctypes. No exception may leave an extern "C" function.

#include <ATen/native/Resize.h>

#include "state.h"
#include "memory.h"
#include "driver.h"
#include "relabel.h"
#include "operators.h"

using namespace sim;

namespace {

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void resize_storage(const at::Tensor& bytes, int64_t nbytes) {
  TORCH_CHECK(bytes.storage().resizable(), "Trying to resize storage that is not resizable");
  Relabeller sides;
  sides.device = bytes.device();
  c10::Storage host = sides.to_host(bytes.storage());
  sides.land_uploads();
  at::native::resize_bytes_cpu(host.unsafeGetStorageImpl(), nbytes);
  sides.follow_resizes();
}

void define_helpers() {
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "devsafe_sim", std::nullopt, __FILE__, __LINE__);
  library.def("host(Tensor self) -> Tensor", [](const at::Tensor& self) { return Relabeller().to_host(self); });
  library.def("resize_storage(Tensor bytes, int nbytes) -> ()", &resize_storage);
  library.def("export_to(Tensor bytes, int fd, int offset) -> ()", &export_to);
  library.def("import_from(int fd, int offset, int nbytes, int index, int card) -> Tensor", &import_from);
}

}  // namespace

extern "C" {

const char* sim_install(const char* backend) {
  static std::string error;
  try {
    Silence silence;  // torch warns about each kernel that is overridden
    c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    device_type = c10::Device(backend).type();
    pthread_atfork(nullptr, nullptr, [] { forked = started.load(); });
    install_driver();
    define_helpers();
    route_operators();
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

void sim_set_generator(int index, c10::GeneratorImpl* generator) {
  default_generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int sim_device() { return current_index; }
void sim_set_device(int index) { current_index = index; }
int64_t sim_stream(int index) { return current_stream[index]; }
void sim_set_stream(int index, int64_t stream) { current_stream[index] = stream; }
Usage* sim_usage(int index) { return &usage[index]; }
void sim_pin(void* address, size_t nbytes) { pinned.mark(address, nbytes); }
void sim_zero_segment(c10::StorageImpl* storage) { zero_segment(block_of(*storage)); }

int64_t sim_card(c10::StorageImpl* storage) {
  Block* block = block_of(*storage);
  return block ? block->card : -1;
}

int64_t sim_export_offset(c10::StorageImpl* storage) {
  Block* block = block_of(*storage);
  return block ? block->export_offset : kForeign;
}

void sim_await_upload(c10::StorageImpl* storage) {
  if (Block* block = block_of(*storage)) block->awaits_upload = true;
}

}  // extern "C"
