// A card's random generator. As in CUDA, its whole state is a seed and an offset, which programs save and edit.
// The numbers come from the CPU's engine, which cannot jump, so its sequence is cut into laps that are short to replay.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include "state.h"

namespace sim {

class Sequence {
 public:
  struct Place { uint64_t seed = c10::default_rng_seed_val, offset = 0; };

  Place place() {
    std::lock_guard lock(host_.mutex());
    return count_draws(), place_;
  }

  void go_to(Place place) {
    std::lock_guard lock(host_.mutex());
    place_ = place;
    counted_.reset();
  }

  // The CPU generator that the next kernel draws from.
  at::Generator host() {
    std::lock_guard lock(host_.mutex());
    count_draws();
    if (!counted_) cpu()->set_engine(counted_.emplace(engine_at(place_)));
    // The CPU makes normal numbers in pairs and keeps the spare one, which a seed and an offset cannot describe.
    cpu()->set_next_float_normal_sample(std::nullopt);
    cpu()->set_next_double_normal_sample(std::nullopt);
    return host_;
  }

 private:
  // What a word from the engine adds to the offset. DTensor adds a shard's size to the offset and expects unrelated
  // numbers, so any remainder selects another sequence. Hence a prime, times the 4 that CUDA requires.
  static constexpr uint64_t kStep = 4 * 1000003;
  static constexpr uint64_t kLap = 1 << 22;  // words

  at::Generator host_ = at::detail::createCPUGenerator();
  Place place_;
  std::optional<at::mt19937> counted_;  // the engine as it is at `place_`, once that has been worked out

  at::CPUGeneratorImpl* cpu() const { return host_.get<at::CPUGeneratorImpl>(); }

  // The engine makes its words in blocks. This draws the first of the next one.
  static void skip_to_next_block(at::mt19937& engine) {
    at::mt19937_data_pod data = engine.data();
    data.left_ = 1;
    engine.set_data(data);
    engine();
  }

  static at::mt19937 engine_at(Place place) {
    uint64_t remainder = place.offset % kStep, lap = place.offset / kStep / kLap, words = place.offset / kStep % kLap;
    uint64_t seed = place.seed;
    if (remainder || lap) seed = c10::twang_mix64(c10::twang_mix64(seed) + lap * kStep + remainder);
    at::mt19937 engine(seed);
    if (!words) return engine;
    for (engine(), --words; words >= at::MERSENNE_STATE_N; words -= at::MERSENNE_STATE_N) skip_to_next_block(engine);
    while (words--) engine();
    return engine;
  }

  // Adds to the offset what kernels have drawn since it was last counted.
  void count_draws() {
    if (!counted_) return;
    at::mt19937_data_pod now = cpu()->engine().data();
    int64_t drawn = counted_->data().left_ - now.left_;
    for (; counted_->data().state_ != now.state_; drawn += at::MERSENNE_STATE_N) skip_to_next_block(*counted_);
    counted_->set_data(now);
    uint64_t into_lap = place_.offset / kStep % kLap + drawn;
    if (into_lap >= kLap) {
      drawn += kLap - into_lap % kLap;
      counted_.reset();
    }
    place_.offset += drawn * kStep;
  }
};

struct Generator final : c10::GeneratorImpl {
  std::shared_ptr<Sequence> sequence;  // graphsafe_get_state shares it

  explicit Generator(c10::DeviceIndex index, std::shared_ptr<Sequence> sequence = std::make_shared<Sequence>())
      : GeneratorImpl({device_type, index}, c10::DispatchKeySet(c10::computeDispatchKey({}, {}, device_type))), sequence(sequence) {}

  uint64_t current_seed() const override { return sequence->place().seed; }
  uint64_t get_offset() const override { return sequence->place().offset; }
  void set_current_seed(uint64_t seed) override { sequence->go_to({seed, 0}); }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom(true)), current_seed(); }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    sequence->go_to({current_seed(), offset});
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Sequence::Place place = sequence->place();
    at::TensorBase state = at::detail::empty_cpu({int64_t(sizeof place)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &place, sizeof place);
    return state.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    Sequence::Place place;
    TORCH_CHECK(state.numel() == sizeof place || state.numel() == sizeof place.seed, "RNG state is wrong size");
    std::memcpy(&place, state.data(), state.numel());
    set_current_seed(place.seed);
    set_offset(place.offset);
  }

  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device_.index(), sequence);
  }

  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().type() == device_type, "Expected a ", device_type, " generator, but got one on ", other->device());
    sequence = static_cast<Generator*>(other.get())->sequence;
  }

  Generator* clone_impl() const override {
    auto* twin = new Generator(device_.index());
    twin->sequence->go_to(sequence->place());
    return twin;
  }
};
inline auto* default_generators = new at::Generator[kMaxCards];

}  // namespace sim
